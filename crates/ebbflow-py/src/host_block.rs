//! Pinned memory as a Python object, for NumPy and CuPy.

use crate::detached::Detached;
use crate::runtime::{self, Library, lock};
use crate::{pinned, synced, without_gil};
use ebbflow::{Error, HostBlock, Result};
use pyo3::prelude::*;
use std::sync::Mutex;

/// Dropped blocks that a transfer on any stream may still be using. They are fenced later, because the collector
/// may drop one during a capture that ebbflow was not told of, which a fence on all streams would ruin.
/// Only the process that opened the pinned pool takes this lock.
static RETIRED: Mutex<Vec<HostBlock>> = Mutex::new(Vec::new());

/// Frees the retired blocks, for reuse once the work now queued on the open GPUs is done.
fn free_retired() -> Result<()> {
    let mut blocks = std::mem::take(&mut *lock(&RETIRED));
    if blocks.is_empty() {
        return Ok(());
    }
    let fenced = runtime::open_gpus().try_for_each(|gpu| {
        let fence = gpu.pool.device().fence()?;
        blocks.iter_mut().for_each(|block| block.hold_until(fence.clone()));
        Ok(())
    });
    if fenced.is_err() {
        lock(&RETIRED).extend(blocks);
    }
    // After a capture there will be another chance.
    fenced.or_else(|error| if matches!(error, Error::Capturing(_)) { Ok(()) } else { Err(error) })
}

/// Gives the free memory of the host's pools back. Blocks the host for work that may be using it.
fn trim() -> Result<u64> {
    let unpinned = pinned::open_pool().map_or(Ok(0), |pool| free_retired().and_then(|()| pool.trim()))?;
    Ok(unpinned + synced::plain_pool().map_or(Ok(0), |pool| pool.trim())?)
}

#[pyfunction]
pub fn trim_host(py: Python<'_>) -> PyResult<u64> {
    without_gil(py, trim)
}

#[pyfunction]
pub fn pinned_stats(py: Python<'_>) -> (u64, u64, u64, u64) {
    let Some(pool) = pinned::open_pool() else { return Default::default() };
    py.detach(|| {
        let stats = pool.stats();
        let retired: u64 = lock(&RETIRED).iter().map(HostBlock::len).sum();
        (stats.live_bytes.saturating_sub(retired), stats.held_bytes, stats.peak_held_bytes, stats.allocations)
    })
}

struct Held {
    block: Option<HostBlock>,
    tracked: bool,
}

impl Drop for Held {
    fn drop(&mut self) {
        if !self.tracked && pinned::open_pool().is_some() {
            lock(&RETIRED).extend(self.block.take().filter(|block| !block.is_empty()));
        }
    }
}

/// Pinned memory, freed when this is collected.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct PinnedBlock {
    #[pyo3(get)]
    ptr: usize,
    #[pyo3(get)]
    size: u64,
    _held: Detached<Held>,
}

#[pymethods]
impl PinnedBlock {
    #[new]
    #[pyo3(signature = (size, tracked = false))]
    fn new(py: Python<'_>, size: u64, tracked: bool) -> PyResult<Self> {
        let block = without_gil(py, || {
            // Only CuPy tracks the transfers on its blocks.
            let pool = if tracked { pinned::pool_for(Library::Cupy, None)? } else { pinned::pool()? };
            if !tracked {
                free_retired()?;
            }
            match pool.alloc(size) {
                Err(Error::OutOfMemory(_)) => free_retired().and_then(|()| pool.alloc(size)),
                result => result,
            }
        })?;
        let ptr = block.as_ptr().expose_provenance();
        Ok(Self { ptr, size, _held: Detached::new(Held { block: Some(block), tracked }) })
    }
}
