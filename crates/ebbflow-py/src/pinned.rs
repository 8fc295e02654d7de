//! The process's pool of pinned host memory, which all libraries and GPUs share.

use crate::runtime::{self, Gpu};
use crate::unforked::Unforked;
use ebbflow::{Config, Device, HostPool, Result};

static POOL: Unforked<HostPool> = Unforked::new();

/// The pool, if this process has used it. Does not start CUDA.
pub fn open_pool() -> Option<&'static HostPool> {
    POOL.own()
}

/// The pool. Its first use pins through a GPU that the program already uses, so that no stray context appears.
pub fn pool() -> Result<&'static HostPool> {
    pool_near(|| {
        // SAFETY: only the number is read, and the device is dropped at once.
        let current = || unsafe { Device::cuda_current() }.ok().map(|device| device.info().ordinal);
        runtime::open_gpus().next().map(|gpu| gpu.ordinal).or_else(current).unwrap_or(0)
    })
}

/// The pool, which on first use is made on the GPU that `ordinal` names.
pub fn pool_near(ordinal: impl FnOnce() -> u32) -> Result<&'static HostPool> {
    if let Some(pool) = POOL.get()? {
        return Ok(pool);
    }
    // The settings are for device memory.
    let pool = HostPool::pinned(Gpu::get(ordinal())?.pool.device(), &Config::default())?;
    Ok(POOL.set(pool))
}
