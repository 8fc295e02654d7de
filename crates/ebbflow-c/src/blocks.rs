//! Allocating and freeing by pointer.

use crate::arguments::{Pointer, RawStream};
use crate::handle::Handle;
use crate::pool::Pool;
use crate::status::{Out, Status, give, run};
use ebbflow::{Block, Result, Stream};
use rustc_hash::FxHashMap;
use spin::mutex::{SpinMutex, SpinMutexGuard};
use std::sync::Arc;
use std::time::Duration;

/// Matches no stream.
const UNREGISTERED: RawStream = RawStream(usize::MAX);

struct Entry {
    block: Block,
    /// The stream that it was allocated on, if that is registered.
    stream: RawStream,
    /// Keeps the registered streams that it is marked on from being unregistered.
    marks: Box<[Arc<Stream>]>,
}

type Table = FxHashMap<Pointer, Entry>;

/// The live blocks. A spin lock costs one atomic operation, where a mutex costs two. Nothing waits under it.
#[derive(Default)]
pub struct Blocks(SpinMutex<Table>);

impl Blocks {
    #[inline(always)]
    fn lock(&self) -> SpinMutexGuard<'_, Table> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> SpinMutexGuard<'_, Table> {
        let mut spins = 4;
        loop {
            if spins < 2048 {
                (0..spins).for_each(|_| std::hint::spin_loop());
                spins *= 2;
            } else {
                // The holder may have been preempted.
                std::thread::sleep(Duration::from_micros(20));
            }
            if let Some(table) = self.0.try_lock() {
                return table;
            }
        }
    }

    #[inline(always)]
    fn add(&self, block: Block, stream: RawStream) -> Pointer {
        let pointer = Pointer::at(block.address());
        if !block.is_empty() {
            self.lock().insert(pointer, Entry { block, stream, marks: Box::default() });
        }
        pointer
    }

    #[inline(always)]
    fn take(&self, pointer: Pointer) -> Result<Entry> {
        let entry = self.lock().remove(&pointer);
        entry.ok_or_else(|| pointer.unknown())
    }

    pub fn any_on(&self, stream: RawStream) -> bool {
        self.lock().values().any(|entry| entry.stream == stream)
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
        let mut table = pool.blocks.lock();
        let entry = table.get_mut(&pointer).ok_or_else(|| pointer.unknown())?;
        entry.block.mark_used_on(&stream)?;
        if Arc::strong_count(&stream) > 1 && !entry.marks.iter().any(|mark| Arc::ptr_eq(mark, &stream)) {
            entry.marks = std::mem::take(&mut entry.marks).into_iter().chain([stream]).collect();
        }
        Ok(())
    })
}
