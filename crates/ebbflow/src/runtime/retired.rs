//! Pinned blocks whose owners do not track the transfers on them.

use super::gpus::open_gpus;
use super::host_pools::{open_pinned_pool, pinned_pool, pinned_pool_for};
use super::library::Library;
use crate::sync::{SpinLock, process_wide};
use crate::{Error, HostBlock, HostPool, Result, Stats};

/// Dropped blocks that a transfer on any stream may still be using. They are fenced later, because a collector may
/// drop one during a capture that ebbflow was not told of, which a fence on all streams would ruin.
#[derive(Default)]
struct Retired {
    blocks: Vec<HostBlock>,
    bytes: u64,
}

// Only the process that opened the pinned pool takes this lock.
process_wide!(RETIRED: SpinLock<Retired> = SpinLock::new(Retired { blocks: Vec::new(), bytes: 0 }));

fn retire(block: HostBlock) {
    let mut retired = RETIRED.lock();
    retired.bytes += block.len();
    retired.blocks.push(block);
}

/// Frees the retired blocks, for reuse once the work now queued on the open GPUs is done.
pub(super) fn free() -> Result<()> {
    let mut blocks = std::mem::take(&mut *RETIRED.lock()).blocks;
    if blocks.is_empty() {
        return Ok(());
    }
    let fenced = open_gpus().try_for_each(|gpu| {
        let fence = gpu.pool.device().fence()?;
        blocks.iter_mut().for_each(|block| block.hold_until(fence.clone()));
        Ok(())
    });
    if fenced.is_err() {
        blocks.into_iter().for_each(retire);
    }
    // After a capture there will be another chance.
    fenced.or_else(|error| if matches!(error, Error::Capturing(_)) { Ok(()) } else { Err(error) })
}

/// The pinned pool's figures, if it is open. Does not block.
pub fn pinned_stats() -> Option<Stats> {
    let mut stats = open_pinned_pool()?.stats();
    stats.live_bytes = stats.live_bytes.saturating_sub(RETIRED.lock().bytes);
    Some(stats)
}

/// Pinned memory for a library that keeps it alive during its transfers. Blocks as [`HostPool::alloc`] does.
pub fn alloc_pinned(library: Library, bytes: u64) -> Result<HostBlock> {
    alloc_in(pinned_pool_for(library, None)?, bytes)
}

fn alloc_in(pool: &HostPool, bytes: u64) -> Result<HostBlock> {
    match pool.alloc(bytes) {
        Err(Error::OutOfMemory(_)) => free().and_then(|()| pool.alloc(bytes)),
        result => result,
    }
}

/// Pinned memory that is reused only after the work queued, by the time it is dropped, on all the open GPUs.
pub struct UntrackedBlock(Option<HostBlock>);

impl UntrackedBlock {
    /// Blocks as [`HostPool::alloc`] does.
    pub fn new(bytes: u64) -> Result<Self> {
        let pool = pinned_pool()?.pool();
        free().and_then(|()| alloc_in(pool, bytes)).map(|block| Self(Some(block)))
    }

    /// The first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ref().map_or(std::ptr::null_mut(), HostBlock::as_ptr)
    }
}

impl Drop for UntrackedBlock {
    fn drop(&mut self) {
        self.0.take().filter(|block| !block.is_empty() && open_pinned_pool().is_some()).into_iter().for_each(retire);
    }
}
