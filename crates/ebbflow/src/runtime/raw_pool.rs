//! A pool for callers that name blocks by address and streams by handle.

use super::graphs;
use super::library::Library;
use super::pointers::{Live, Pointers};
use super::streams::{Registered, Streams};
use super::tags::TagArenas;
use crate::backend::CaptureState;
use crate::sync::Arc;
use crate::{Block, Error, Pool, Result, Stream};
use std::any::Any;
use std::ops::Range;

/// Matches no stream.
const UNREGISTERED: usize = usize::MAX;

pub(super) struct Entry {
    pub block: Block,
    /// The stream that it was allocated on, if that is registered.
    stream: usize,
    /// Few blocks have any, and entries are copied on the quick path.
    pub extras: Option<Box<Extras>>,
    /// What [`graphs::now`] said when a framework allocated it.
    pub born: u32,
    library: Library,
}

#[derive(Default)]
pub(super) struct Extras {
    /// Keeps the registered streams that it is marked on from being unregistered.
    marks: Vec<Arc<Stream>>,
    /// What lets other processes open it.
    pub offer: Option<Arc<dyn Any + Send + Sync>>,
}

impl Entry {
    #[inline(always)]
    pub fn of_framework(block: Block, library: Library) -> Self {
        Self { block, stream: UNREGISTERED, extras: None, born: graphs::now(), library }
    }
}

impl Live for Entry {
    #[inline(always)]
    fn bytes(&self) -> u64 {
        self.block.len()
    }

    #[inline(always)]
    fn library(&self) -> Library {
        self.library
    }
}

/// A pool with its tables of pointers and streams. Dropping it frees what is still allocated, and blocks the host until
/// the work on that is done.
///
/// Each `unsafe` method takes a handle that must be a stream of the pool's device during the call, and that no other
/// thread is unregistering.
pub struct RawPool {
    pool: Pool,
    pub(super) blocks: Pointers<Entry>,
    pub(super) streams: Streams,
    pub(super) tags: TagArenas,
    /// Whether all fronts share it.
    is_default: bool,
}

impl RawPool {
    /// One that is its caller's own. Does not block.
    pub fn new(pool: Pool) -> Self {
        Self::with(pool, false)
    }

    pub(super) fn with(pool: Pool, is_default: bool) -> Self {
        let streams = Streams::new(pool.device());
        Self { pool, blocks: Pointers::hashed(), streams, tags: TagArenas::new(), is_default }
    }

    /// The pool itself.
    #[inline(always)]
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// The pool, for a call that allocates or that freezes an arena: the thread's tag applies. May block.
    #[inline(always)]
    pub fn for_allocating(&self) -> Result<&Pool> {
        graphs::catch_up();
        self.follow_tag().map(|()| &self.pool)
    }

    /// The same for allocating on a stream, which spares a capture there that the pool has not been told of.
    ///
    /// # Safety
    /// See [`RawPool`].
    #[inline(always)]
    pub(super) unsafe fn for_allocating_on(&self, raw: usize) -> Result<&Pool> {
        // SAFETY: passed on to the caller.
        let state = || unsafe { self.stream(raw) }.capture_state(self.pool.device());
        graphs::catch_up_unless(|| !matches!(state(), Ok(CaptureState::None)));
        self.follow_tag().map(|()| &self.pool)
    }

    /// The registered stream, which cannot be unregistered while the result lives, or else a borrowed one.
    ///
    /// # Safety
    /// See [`RawPool`]. That holds whenever the result is used, too.
    pub unsafe fn stream(&self, raw: usize) -> Arc<Stream> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.streams.registered(raw).cloned().unwrap_or_else(|| Stream::borrow(self.pool.device(), raw).into())
        }
    }

    /// Like [`Pool::alloc`]. Zero bytes give the address 0, which is not to be freed.
    ///
    /// # Safety
    /// See [`RawPool`].
    #[inline(always)]
    pub unsafe fn alloc(&self, bytes: u64, raw: usize) -> Result<u64> {
        // SAFETY: passed on to the caller.
        if let Some(stream) = unsafe { self.streams.registered(raw) }
            && let Some(block) = self.try_hit(bytes, stream)
        {
            return Ok(self.add(block, raw));
        }
        // SAFETY: passed on to the caller.
        unsafe { self.alloc_aligned(bytes, 1, raw) }
    }

    #[inline(always)]
    pub(super) fn try_hit(&self, bytes: u64, stream: &Stream) -> Option<Block> {
        let is_usual = !graphs::is_behind() && !Self::may_be_tagged();
        if is_usual { self.pool.try_hit(bytes, stream.key(), stream.lane_hint()) } else { None }
    }

    /// Like [`Pool::alloc_aligned`].
    ///
    /// # Safety
    /// See [`RawPool`].
    #[inline(never)]
    pub unsafe fn alloc_aligned(&self, bytes: u64, alignment: u64, raw: usize) -> Result<u64> {
        // SAFETY: passed on to the caller.
        let (pool, stream) = unsafe { (self.for_allocating_on(raw)?, self.stream(raw)) };
        let alloc = || pool.alloc_aligned(bytes, alignment, &stream);
        // A framework announces its captures for its own allocations, and an extension may allocate in one.
        let block = match self.is_default && pool.device().is_capturing() {
            true => graphs::following(pool, Library::C, &stream, alloc),
            false => alloc(),
        }?;
        Ok(if block.is_empty() { 0 } else { self.add(block, if stream.is_borrowed() { UNREGISTERED } else { raw }) })
    }

    #[inline(always)]
    fn add(&self, block: Block, stream: usize) -> u64 {
        let address = block.address();
        self.blocks.add(address, Entry { block, stream, extras: None, born: 0, library: Library::C });
        address
    }

    /// Like [`Block::free_on`]. An address that [`RawPool::alloc`] did not give is an error that changes nothing.
    ///
    /// # Safety
    /// See [`RawPool`].
    #[inline(always)]
    pub unsafe fn free(&self, address: u64, raw: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        let free = |entry: Entry| if entry.stream == raw { Ok(()) } else { unsafe { self.free_on(entry, raw) } };
        self.blocks.take(address, Library::C, free)
    }

    #[inline(never)]
    unsafe fn free_on(&self, entry: Entry, raw: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        entry.block.free_on(&*unsafe { self.stream(raw) })
    }

    /// Like [`Block::mark_used_on`].
    ///
    /// # Safety
    /// See [`RawPool`].
    pub unsafe fn mark_used_on(&self, address: u64, raw: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        let stream = unsafe { self.stream(raw) };
        let mark = self.pool.mark_for(&stream)?;
        self.blocks.change(address, |entry| {
            entry.block.add_mark(mark);
            if !stream.is_borrowed() {
                let marks = &mut entry.extras.get_or_insert_default().marks;
                if !marks.iter().any(|mark| Arc::ptr_eq(mark, &stream)) {
                    marks.push(stream.clone());
                }
            }
        })
    }

    /// The block that `address` lies in, whichever library's it is, unless that library keeps its blocks itself.
    /// Does not block.
    pub fn find(&self, address: u64) -> Option<Range<u64>> {
        self.blocks.find(address)
    }

    /// Has the stream take the quick path from now on. Does not block.
    ///
    /// # Safety
    /// `raw` is a stream of the pool's device until it is unregistered, or this is dropped.
    pub unsafe fn register(&self, raw: usize) -> Result<()> {
        if self.streams.is_implicit(raw) {
            return Ok(());
        }
        // SAFETY: both of those end the registration.
        let new = unsafe { Registered::adopt(self.pool.device(), raw) };
        // A handle that cannot be fenced would fail other streams' calls later.
        match new.stream().fence() {
            Ok(_) | Err(Error::Capturing(_)) => self.streams.register(new),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// The handle of a new, registered stream, which unregistering destroys. Does not block.
    pub fn create_stream(&self) -> Result<usize> {
        let stream = self.pool.device().create_stream()?;
        let raw = stream.raw();
        self.streams.register(Registered::own(stream));
        Ok(raw)
    }

    /// Blocks the host until the stream's work is done, and no call on any thread can use its handle any more.
    ///
    /// # Safety
    /// No other call is given the stream meanwhile.
    pub unsafe fn unregister(&self, raw: usize) -> Result<()> {
        if self.streams.is_implicit(raw) {
            return Ok(());
        }
        // SAFETY: the reference is not used after the stream is unregistered below.
        let stream = unsafe { self.streams.registered(raw) };
        let stream = stream.ok_or_else(|| Error::InvalidArgument("the stream is not registered".into()))?;
        if Arc::strong_count(stream) > 1 || self.blocks.any(|entry| entry.stream == raw) {
            return Err(Error::StreamInUse);
        }
        stream.synchronize()?;
        // SAFETY: passed on to the caller.
        unsafe { self.streams.unregister(raw) }.into_iter().for_each(|registered| self.forget(registered));
        Ok(())
    }

    fn forget(&self, registered: Registered) {
        // If its frees cannot be fenced now, a later fence on all streams covers them.
        if !matches!(self.pool.forget_stream(registered.stream()), Err(Error::Forked)) {
            registered.end();
        }
    }

    /// Like [`Pool::trim`], and for the memory of graphs that are gone too.
    pub fn trim(&self) -> Result<u64> {
        graphs::catch_up();
        self.pool.trim()
    }
}

impl Drop for RawPool {
    /// A synced buffer or a tag may keep the pool alive, and by the time that ends the registered streams may be gone.
    fn drop(&mut self) {
        self.blocks.free_all();
        // There is nobody to report to.
        let _ = self.pool.trim();
        self.streams.unregister_all().into_iter().for_each(|registered| self.forget(registered));
    }
}
