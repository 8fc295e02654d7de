//! The process's pool of pinned host memory, which all libraries and GPUs share.

use crate::runtime::{self, Gpu, Library};
use crate::unforked::Unforked;
use ebbflow::{Config, Device, HostPool, Result};

struct Pinned {
    pool: HostPool,
    /// The handles that keep the rule of each library's own allocator.
    strict: [HostPool; Library::ALL.len()],
}

static POOL: Unforked<Pinned> = Unforked::new();

/// The pool, if this process has used it. Does not start CUDA.
pub fn open_pool() -> Option<&'static HostPool> {
    POOL.own().map(|pinned| &pinned.pool)
}

/// The pool. Its first use pins through a GPU that the program already uses, so that no stray context appears.
pub fn pool() -> Result<&'static HostPool> {
    Ok(&open(gpu_in_use)?.pool)
}

/// The pool as `library` allocates from it. On first use it is made on the GPU numbered `near`, if that is given.
pub fn pool_for(library: Library, near: Option<u32>) -> Result<&'static HostPool> {
    Ok(&open(|| near.unwrap_or_else(gpu_in_use))?.strict[library as usize])
}

/// Tells the pool, if it is open, that work on every open GPU may use it.
pub fn follow_gpus() -> Result<()> {
    open_pool().map_or(Ok(()), |pool| runtime::open_gpus().try_for_each(|gpu| pool.used_by(gpu.pool.device())))
}

fn gpu_in_use() -> u32 {
    // SAFETY: only the number is read, and the device is dropped at once.
    let current = || unsafe { Device::cuda_current() }.ok().map(|device| device.info().ordinal);
    runtime::open_gpus().next().map(|gpu| gpu.ordinal).or_else(current).unwrap_or(0)
}

fn open(ordinal: impl FnOnce() -> u32) -> Result<&'static Pinned> {
    if let Some(pinned) = POOL.get()? {
        return Ok(pinned);
    }
    // The settings are for device memory.
    let pool = HostPool::pinned(Gpu::get(ordinal())?.pool.device(), &Config::default())?;
    let pinned = POOL.set(Pinned { strict: Library::ALL.map(|(library, _)| pool.strict(library.number())), pool });
    follow_gpus().map(|()| pinned)
}
