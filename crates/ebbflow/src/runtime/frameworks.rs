//! Allocating for frameworks, under the rule of their own allocators: see [`Stream::strict`].

use super::gpus::Gpu;
use super::graphs;
use super::library::{Counted, Library};
use super::raw_pool::Entry;
use super::streams::Lasting;
use crate::{Block, Result, Stream};
use std::borrow::Cow;
use std::sync::atomic::Ordering::Relaxed;

impl Gpu {
    #[inline(always)]
    unsafe fn lasting(&self, handle: usize, lasting: bool) -> Option<&Lasting> {
        let streams = &self.raw().streams;
        // SAFETY: the caller says that it is never destroyed, and the default stream is always found.
        streams.lasting(handle).or_else(|| lasting.then(|| unsafe { streams.add_lasting(handle) }))
    }

    /// The stream behind `handle`. Once it has been called `lasting`, it takes the pool's quick path. Does not block.
    ///
    /// # Safety
    /// `handle` is a stream of this GPU: for good if `lasting`, and otherwise whenever the result is used.
    pub unsafe fn stream(&self, handle: usize, lasting: bool) -> Stream {
        // SAFETY: passed on to the caller.
        unsafe {
            let known = self.lasting(handle, lasting);
            known.map_or_else(|| Stream::borrow(self.pool.device(), handle), |known| known.plain.clone())
        }
    }

    /// The same stream for `library` to allocate on.
    ///
    /// # Safety
    /// As for [`Gpu::stream`].
    #[inline(always)]
    pub unsafe fn strict_stream(&self, library: Library, handle: usize, lasting: bool) -> Cow<'_, Stream> {
        // SAFETY: passed on to the caller.
        match unsafe { self.lasting(handle, lasting) } {
            Some(known) => Cow::Borrowed(known.strict(library)),
            // SAFETY: passed on to the caller.
            None => Cow::Owned(unsafe { Stream::borrow(self.pool.device(), handle) }.strict(library.number())),
        }
    }

    /// Counts a block that `library` keeps itself as its own, for as long as the result lives.
    #[inline]
    pub fn count(&'static self, library: Library, block: &Block) -> Counted {
        self.counters[library as usize].count(block.len())
    }

    /// Allocates for a library that keeps only the address: on `stream`, or with none, memory that is idle. If the
    /// stream is capturing, the memory lasts as long as the graph. Zero bytes give 0. Blocks as [`crate::Pool::alloc`]
    /// does.
    ///
    /// # Safety
    /// `stream` is a stream of this GPU during this call.
    #[inline]
    pub unsafe fn alloc_for(&self, library: Library, bytes: u64, stream: Option<usize>) -> Result<u64> {
        // SAFETY: passed on to the caller.
        let pool = unsafe { self.raw().for_allocating_on(stream.unwrap_or(0)) }?;
        let block = match stream {
            None => pool.alloc_idle(bytes),
            // SAFETY: the default stream always exists.
            Some(0) => pool.alloc(bytes, &*unsafe { self.strict_stream(library, 0, true) }),
            // SAFETY: passed on to the caller.
            Some(handle) => unsafe { self.alloc_on_borrowed(library, bytes, handle) },
        }?;
        Ok(if block.is_empty() { 0 } else { self.keep(block, library) })
    }

    /// The same on the default stream, if that takes only the quick path. Does not block.
    #[inline]
    pub fn hit_for(&self, library: Library, bytes: u64) -> Option<u64> {
        let stream = self.raw().streams.lasting(0)?.strict(library);
        self.raw().try_hit(bytes, stream).map(|block| self.keep(block, library))
    }

    #[inline(always)]
    pub(super) fn keep(&self, block: Block, library: Library) -> u64 {
        let address = block.address();
        self.raw().blocks.add(address, Entry::of_framework(block, library));
        address
    }

    /// Even a lasting stream is borrowed here, since only then does the pool notice a capture that it was not told of.
    unsafe fn alloc_on_borrowed(&self, library: Library, bytes: u64, handle: usize) -> Result<Block> {
        let hint = self.raw().streams.lane_hint(handle, library);
        let key = self.pool.peek_at_stream(handle).map(|key| key.of_library(library.number()));
        if let Some(block) = key.and_then(|key| self.pool.try_hit(bytes, key, hint)) {
            return Ok(block);
        }
        // SAFETY: passed on to the caller.
        let stream = unsafe { Stream::borrow(self.pool.device(), handle) }.strict(library.number());
        let block = graphs::following(&self.pool, library, &stream, || self.pool.alloc(bytes, &stream));
        hint.store(stream.lane_hint().load(Relaxed), Relaxed);
        block
    }

    /// Frees what [`Gpu::alloc_for`] gave. Does not block: a free that may is left to the drop of the result.
    #[inline]
    pub fn free_for(&self, library: Library, address: u64) -> Result<Option<impl Send + Sync + use<>>> {
        self.pool.device().check_process()?;
        self.raw().blocks.take(address, library, |Entry { mut block, born, .. }| {
            let is_done = !graphs::may_use(born) && block.try_free();
            Ok((!is_done).then(|| SlowFree(Some(block), born)))
        })
    }
}

struct SlowFree(Option<Block>, u32);

impl Drop for SlowFree {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|block| graphs::free(block, self.1));
    }
}
