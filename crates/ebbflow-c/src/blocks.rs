//! Allocating and freeing by pointer.

use crate::arguments::{Pointer, RawStream};
use crate::handle::Handle;
use crate::pool::Pool;
use crate::status::{Out, Status, give, run};
use ebbflow::{Block, Result, Stream};
use ebbflow_base::spin_lock::SpinLock;
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// Matches no stream.
const UNREGISTERED: RawStream = RawStream(usize::MAX);

struct Entry {
    block: Block,
    /// The stream that it was allocated on, if that is registered.
    stream: RawStream,
    /// Keeps the registered streams that it is marked on from being unregistered.
    marks: Box<[Arc<Stream>]>,
}

/// The live blocks.
pub struct Blocks(SpinLock<FxHashMap<Pointer, Entry>>);

impl Blocks {
    pub fn new() -> Self {
        Self(SpinLock::new(FxHashMap::default()))
    }

    pub fn free_all(&self) {
        let entries = std::mem::take(&mut *self.0.lock());
        drop(entries);
    }

    #[inline(always)]
    fn add(&self, block: Block, stream: RawStream) -> Pointer {
        let pointer = Pointer::at(block.address());
        if !block.is_empty() {
            self.0.lock().insert(pointer, Entry { block, stream, marks: Box::default() });
        }
        pointer
    }

    #[inline(always)]
    fn take(&self, pointer: Pointer) -> Result<Entry> {
        let entry = self.0.lock().remove(&pointer);
        entry.ok_or_else(|| pointer.unknown())
    }

    pub fn any_on(&self, stream: RawStream) -> bool {
        self.0.lock().values().any(|entry| entry.stream == stream)
    }
}

impl Pool {
    #[inline(never)]
    fn alloc_aligned(&self, bytes: usize, alignment: usize, raw: RawStream) -> Result<Pointer> {
        let block = self.core.alloc_aligned(bytes as u64, alignment as u64, &self.streams.get(raw))?;
        Ok(self.blocks.add(block, self.streams.find(raw).map_or(UNREGISTERED, |_| raw)))
    }

    #[inline(never)]
    fn free_on(&self, entry: Entry, raw: RawStream) -> Result<()> {
        entry.block.free_on(&self.streams.get(raw))
    }
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_alloc(pool: Handle<Pool>, bytes: usize, stream: RawStream, pointer: Out<Pointer>) -> Status {
    give(pointer, || {
        let pool = pool.get()?;
        match pool.streams.find(stream) {
            Some(registered) => Ok(pool.blocks.add(pool.core.alloc(bytes as u64, registered)?, stream)),
            None => pool.alloc_aligned(bytes, 1, stream),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_alloc_aligned(
    pool: Handle<Pool>,
    bytes: usize,
    alignment: usize,
    stream: RawStream,
    pointer: Out<Pointer>,
) -> Status {
    give(pointer, || pool.get()?.alloc_aligned(bytes, alignment, stream))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_free(pool: Handle<Pool>, pointer: Pointer, stream: RawStream) -> Status {
    run(|| {
        let pool = pool.get()?;
        let entry = pool.blocks.take(pointer)?;
        if entry.stream == stream { Ok(()) } else { pool.free_on(entry, stream) }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_mark_used_on(pool: Handle<Pool>, pointer: Pointer, stream: RawStream) -> Status {
    run(|| {
        let pool = pool.get()?;
        let stream = pool.streams.get(stream);
        let mut table = pool.blocks.0.lock();
        let entry = table.get_mut(&pointer).ok_or_else(|| pointer.unknown())?;
        entry.block.mark_used_on(&stream)?;
        if Arc::strong_count(&stream) > 1 && !entry.marks.iter().any(|mark| Arc::ptr_eq(mark, &stream)) {
            entry.marks = std::mem::take(&mut entry.marks).into_iter().chain([stream]).collect();
        }
        Ok(())
    })
}
