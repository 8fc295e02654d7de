//! The default host pools: a pinned one, which all fronts and GPUs share, and a plain one.

use super::gpus::{Gpu, current_gpu, has_gpu, open_gpus};
use super::library::Library;
use super::raw_host_pool::RawHostPool;
use super::retired;
use super::unforked::{PerProcess, Unforked};
use crate::sync::{Arc, process_wide};
use crate::{Config, Error, HostPool, Result};

struct Pinned {
    raw: Arc<RawHostPool>,
    /// The handles that keep the rule of each library's own allocator.
    strict: [HostPool; Library::COUNT],
}

process_wide!(PINNED: Unforked<Pinned> = Unforked::new());
process_wide!(PLAIN: PerProcess<Arc<RawHostPool>> = PerProcess::new());

/// The plain pool. A forked child gets one of its own. Does not block.
pub fn plain_pool() -> Result<&'static Arc<RawHostPool>> {
    PLAIN.get_or_make(|| Ok(Arc::new(RawHostPool::new(HostPool::plain(&Config::default())?))))
}

/// The pinned pool, if this process has used it. Does not start CUDA.
pub fn open_pinned_pool() -> Option<&'static HostPool> {
    PINNED.own().map(|pinned| pinned.raw.pool())
}

/// The pinned pool. Its first use blocks, and pins through a GPU that the program already uses, so that no stray
/// context appears.
pub fn pinned_pool() -> Result<&'static Arc<RawHostPool>> {
    Ok(&open(None)?.raw)
}

/// The same as `library` allocates from it. On first use it is made on the GPU numbered `near`, if that is given.
pub fn pinned_pool_for(library: Library, near: Option<u32>) -> Result<&'static HostPool> {
    Ok(&open(near)?.strict[library as usize])
}

/// The pinned pool where there is a GPU, and else the plain one. Loads the driver, which can block.
pub fn pool_for_synced() -> Result<&'static HostPool> {
    Ok(if has_gpu() { pinned_pool() } else { plain_pool() }?.pool())
}

/// Whether a block of [`pinned_pool`]'s table starts at `address`. Never loads the driver.
pub fn is_pinned(address: u64) -> bool {
    // When a forked child is in doubt, this is the answer that keeps the pointer from `free`.
    let may_wait = !matches!(PINNED.get(), Err(Error::Forked));
    PINNED.whoever_set_it().is_some_and(|pinned| pinned.raw.has(address, may_wait).unwrap_or(true))
}

/// Gives the free memory of both pools back, and returns how many bytes. Blocks the host for work that may use it.
pub fn trim_host() -> Result<u64> {
    let unpinned = open_pinned_pool().map_or(Ok(0), |pool| retired::free().and_then(|()| pool.trim()))?;
    Ok(unpinned + PLAIN.own().map_or(Ok(0), |plain| plain.pool().trim())?)
}

/// Tells the pinned pool, if it is open, that work on every open GPU may use it.
pub(super) fn follow_gpus() -> Result<()> {
    open_pinned_pool().map_or(Ok(()), |pool| open_gpus().try_for_each(|gpu| pool.used_by(gpu.pool.device())))
}

fn open(near: Option<u32>) -> Result<&'static Pinned> {
    if let Some(pinned) = PINNED.get()? {
        return Ok(pinned);
    }
    let ordinal = near.or_else(|| open_gpus().next().map(|gpu| gpu.ordinal)).map_or_else(current_gpu, Ok)?;
    // The settings are for device memory.
    let pool = HostPool::pinned(Gpu::get(ordinal)?.pool.device(), &Config::default())?;
    let strict = Library::ALL.map(|(library, _)| pool.strict(library.number()));
    let pinned = PINNED.set(Pinned { raw: Arc::new(RawHostPool::new(pool)), strict });
    follow_gpus().map(|()| pinned)
}
