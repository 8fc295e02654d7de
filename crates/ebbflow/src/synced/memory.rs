//! The memory behind one side, and the handle that keeps it alive.

use super::forecast::Clock;
use super::lock::StateLock;
use super::residents::{Enrolment, Residents};
use crate::backend::private_copy::PrivateCopy;
use crate::backend::{lock, process};
use crate::sync::{Arc, Mutex, Weak};
use crate::{Block, Fence, HostBlock, HostPool, Pool, Result, Stream};
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

enum Owner {
    Host(Mutex<HostBlock>),
    Device(Mutex<Block>, Pool),
    Caller,
    ForkedChild { _copy: PrivateCopy },
}

pub(super) struct Memory {
    /// It changes only under the buffer's lock, while nothing else holds the memory.
    address: AtomicU64,
    pub capacity: usize,
    owner: Owner,
    /// Whether the address has been out where it could be used without a guard.
    was_lent: AtomicBool,
    /// The generation and the era of the process that pinned it, whose later children share it.
    pinned_in: Option<(u32, u32)>,
    /// Last, so that it ends only once the block is free.
    enrolment: Option<Enrolment>,
}

impl Memory {
    pub fn on_host(pool: &HostPool, (capacity, alignment): (usize, usize), buffer: &Weak<StateLock>) -> Result<Self> {
        let block = pool.alloc_aligned(capacity as u64, alignment as u64)?;
        let address = block.as_ptr().expose_provenance() as u64;
        let enrolment = Some(Residents::of(block.source(), true)?.enrol(buffer));
        let pinned_in = block.is_pinned().then(|| (process::generation(), process::era()));
        Ok(Self { owner: Owner::Host(Mutex::new(block)), pinned_in, enrolment, ..Self::adopted(address, capacity) })
    }

    pub fn on_device(
        pool: &Pool,
        (capacity, alignment): (usize, usize),
        stream: &Stream,
        buffer: &Weak<StateLock>,
    ) -> Result<Self> {
        let block = pool.alloc_aligned(capacity as u64, alignment as u64, stream)?;
        let (address, enrolment) = (block.address(), Some(Residents::of(pool, false)?.enrol(buffer)));
        let owner = Owner::Device(Mutex::new(block), pool.clone());
        Ok(Self { owner, enrolment, ..Self::adopted(address, capacity) })
    }

    pub fn adopted(address: u64, capacity: usize) -> Self {
        Self {
            address: address.into(),
            capacity,
            owner: Owner::Caller,
            was_lent: false.into(),
            pinned_in: None,
            enrolment: None,
        }
    }

    pub fn in_child(copy: PrivateCopy, capacity: usize) -> Self {
        let address = copy.as_ptr().expose_provenance() as u64;
        Self { owner: Owner::ForkedChild { _copy: copy }, ..Self::adopted(address, capacity) }
    }

    /// Whether this is a forked child, and the bytes are its parent's too.
    pub fn is_parents(&self) -> bool {
        self.pinned_in.is_some_and(|(generation, _)| generation != process::generation())
    }

    /// Whether a forked child may have yet to copy the bytes from this address.
    pub fn may_be_a_childs(&self) -> bool {
        self.pinned_in.is_some_and(|(_, era)| era != process::era())
    }

    pub fn is_with(&self, residents: &Residents) -> bool {
        self.enrolment.as_ref().is_some_and(|enrolment| enrolment.is_with(residents))
    }

    pub fn clock(&self) -> Option<&Clock> {
        self.enrolment.as_ref().map(Enrolment::clock)
    }

    /// The pool that the block is from, on the host as on a device.
    pub fn source(&self) -> Option<Pool> {
        match &self.owner {
            Owner::Host(block) => Some(lock(block).source().clone()),
            _ => self.pool().cloned(),
        }
    }

    /// Runs `action` on the block, and follows it if it moves.
    pub fn with_block(&self, action: impl FnOnce(&mut Block)) {
        let act = |block: &mut Block| {
            let before = block.address();
            action(block);
            if block.address() != before {
                self.set_address(block.address());
            }
        };
        match &self.owner {
            Owner::Host(block) => lock(block).inner().map_or((), act),
            Owner::Device(block, _) => act(&mut lock(block)),
            Owner::Caller | Owner::ForkedChild { .. } => {}
        }
    }

    pub fn set_address(&self, address: u64) {
        self.address.store(address, Relaxed);
    }

    /// What spilling would free, unless the block has to stay.
    pub fn spillable_bytes(&self) -> Option<u64> {
        let Owner::Device(block, pool) = &self.owner else { return None };
        lock(block).can_move().then(|| (self.capacity as u64).next_multiple_of(pool.device().info().alignment))
    }

    /// How often a sleep has discarded the contents of the block's arena.
    pub fn discards(&self) -> u64 {
        if let Owner::Device(block, _) = &self.owner { lock(block).discards() } else { 0 }
    }

    pub fn note_lent(&self) {
        self.was_lent.store(true, Relaxed);
    }

    pub fn was_lent(&self) -> bool {
        self.was_lent.load(Relaxed)
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.owner, Owner::Caller)
    }

    pub fn is_host_block(&self) -> bool {
        matches!(self.owner, Owner::Host(_))
    }

    pub fn pool(&self) -> Option<&Pool> {
        match &self.owner {
            Owner::Device(_, pool) => Some(pool),
            _ => None,
        }
    }

    pub fn at(&self, offset: usize) -> u64 {
        self.address.load(Relaxed) + offset as u64
    }

    /// Meaningful only for host memory.
    pub fn pointer(&self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.at(offset) as usize)
    }

    /// Makes the free of a device block wait for `stream`.
    pub fn mark_used_on(&self, stream: &Stream) -> Result<()> {
        match &self.owner {
            Owner::Device(block, _) => lock(block).mark_used_on(stream),
            _ => Ok(()),
        }
    }

    /// Makes the free of a host block wait for `fence`.
    pub fn hold_until(&self, fence: Fence) {
        if let Owner::Host(block) = &self.owner {
            lock(block).hold_until(fence);
        }
    }
}

/// Keeps the memory that a guard pointed into allocated, after the guard has ended and even after the
/// [`Synced`](crate::Synced) has moved or been dropped. Clones are cheap.
///
/// It gives no right to use the memory: what is there may be stale, or in use by a transfer. It cannot keep
/// adopted memory alive. Dropping it blocks only as dropping a [`Block`] does.
#[derive(Clone)]
pub struct KeepAlive(Option<Arc<Memory>>);

impl KeepAlive {
    pub(super) fn new(memory: Option<&Arc<Memory>>) -> Self {
        if let Some(Owner::Device(block, _)) = memory.map(|memory| &memory.owner) {
            // Whoever is handed the address may use it on streams that we never hear of.
            lock(block).mark_used_everywhere();
        }
        Self(memory.inspect(|memory| memory.note_lent()).cloned())
    }
}

impl fmt::Debug for KeepAlive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeepAlive({} bytes)", self.0.as_ref().map_or(0, |memory| memory.capacity))
    }
}
