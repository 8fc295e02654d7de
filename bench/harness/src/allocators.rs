//! The allocators under test, behind one interface.

use crate::Outcome;
use ebbflow::{Block, Pool, Stream};
use libloading::Library;

pub trait Allocator: Sync {
    type Block;
    /// Announces a stream that lasts for as long as the allocator is used.
    fn register(&self, _stream: &Stream) {}
    /// Exits on failure, since a figure from half a trace means nothing.
    fn alloc(&self, bytes: u64, stream: &Stream) -> Self::Block;
    fn free(&self, block: Self::Block, stream: &Stream);
    fn peak_held(&self) -> u64;
}

#[cold]
fn give_up(reason: impl std::fmt::Display) -> ! {
    eprintln!("{reason}");
    std::process::exit(1)
}

impl Allocator for Pool {
    type Block = Block;

    #[inline(always)]
    fn alloc(&self, bytes: u64, stream: &Stream) -> Block {
        Pool::alloc(self, bytes, stream).unwrap_or_else(|error| give_up(error))
    }

    #[inline(always)]
    fn free(&self, block: Block, _stream: &Stream) {
        drop(block);
    }

    fn peak_held(&self) -> u64 {
        self.stats().peak_held_bytes
    }
}

/// A library that implements `peers/peer.h`.
pub struct Peer {
    register: Option<extern "C" fn(usize)>,
    alloc: extern "C" fn(u64, usize) -> u64,
    free: extern "C" fn(u64, u64, usize),
    peak_held: extern "C" fn() -> u64,
}

impl Peer {
    pub fn load(path: &str) -> Outcome<Self> {
        // SAFETY: the library is one of ours, with the signatures of `peer.h`, and is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            library.get::<extern "C" fn()>("peer_init")?();
            Ok(Self {
                register: library.get("peer_register").ok().map(|symbol| *symbol),
                alloc: *library.get("peer_alloc")?,
                free: *library.get("peer_free")?,
                peak_held: *library.get("peer_peak_held")?,
            })
        }
    }
}

impl Allocator for Peer {
    type Block = (u64, u64);

    fn register(&self, stream: &Stream) {
        self.register.inspect(|register| register(stream.raw()));
    }

    #[inline(always)]
    fn alloc(&self, bytes: u64, stream: &Stream) -> (u64, u64) {
        match (self.alloc)(bytes, stream.raw()) {
            0 => give_up("out of memory"),
            address => (address, bytes),
        }
    }

    #[inline(always)]
    fn free(&self, (address, bytes): (u64, u64), stream: &Stream) {
        (self.free)(address, bytes, stream.raw());
    }

    fn peak_held(&self) -> u64 {
        (self.peak_held)()
    }
}
