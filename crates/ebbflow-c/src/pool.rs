//! Making pools, and the calls on a whole pool.

use crate::arguments::{Text, limit};
use crate::blocks::Blocks;
use crate::handle::Handle;
use crate::status::{Out, Status, give, invalid, offer, run};
use crate::streams::Streams;
use ebbflow::{Config, Device, Error, Result};
use std::ffi::CString;

pub struct Pool {
    pub blocks: Blocks,
    pub core: ebbflow::Pool,
    pub streams: Streams,
    name: CString,
}

impl Pool {
    pub fn new(device: &Device, settings: &str) -> Result<Self> {
        let environment = std::env::var_os("EBBFLOW_CONF").unwrap_or_default();
        let config: Config = format!("{},{settings}", environment.to_string_lossy()).parse()?;
        Ok(Self {
            blocks: Blocks::new(),
            core: ebbflow::Pool::with_config(device, &config)?,
            streams: Streams::new(device),
            name: CString::new(device.info().name.clone()).unwrap_or_default(),
        })
    }
}

impl Drop for Pool {
    /// A synced buffer may keep `core` alive, and by the time that ends the registered streams may be gone.
    fn drop(&mut self) {
        self.blocks.free_all();
        // There is nobody to report to.
        let _ = self.core.trim();
    }
}

/// The GPU that the CUDA runtime would use on this thread.
pub fn current_gpu() -> Result<u32> {
    if Device::cuda_count()? < 2 {
        return Ok(0);
    }
    // SAFETY: the device is dropped at once.
    match unsafe { Device::cuda_current() } {
        Ok(device) => Ok(device.info().ordinal),
        // The thread has not chosen one.
        Err(Error::InvalidArgument(_)) => Ok(0),
        Err(error) => Err(error),
    }
}

fn device_named(name: &str) -> Result<Device> {
    match name {
        "" | "auto" => Ok(Device::auto()),
        "host" => Ok(Device::host()),
        "cuda" => Device::cuda(current_gpu()?),
        _ => match name.split_once(':').map(|(family, ordinal)| (family, ordinal.parse())) {
            Some(("cuda", Ok(ordinal))) => Device::cuda(ordinal),
            Some(("opencl", Ok(ordinal))) => Device::opencl(ordinal),
            _ => Err(invalid(format!("the device {name:?} is not one of auto, host, cuda, cuda:N and opencl:N"))),
        },
    }
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_create(device: Text, settings: Text, pool: Out<Handle<Pool>>) -> Status {
    give(pool, || Pool::new(&device_named(&device.read())?, &settings.read()).map(Handle::new))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_retain(pool: Handle<Pool>) {
    pool.retain();
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_release(pool: Handle<Pool>) {
    pool.release();
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_device(pool: Handle<Pool>, name: Out<Text>) -> Status {
    give(name, || Ok(Text(pool.get()?.name.as_ptr())))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_reset_peaks(pool: Handle<Pool>) -> Status {
    run(|| pool.get().map(|pool| pool.core.reset_peaks()))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_available(pool: Handle<Pool>, bytes: Out<u64>) -> Status {
    give(bytes, || pool.get()?.core.available_bytes())
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_set_limit(pool: Handle<Pool>, bytes: u64) -> Status {
    run(|| pool.get()?.core.set_limit(limit(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_trim(pool: Handle<Pool>, released: Out<u64>) -> Status {
    offer(released, || pool.get()?.core.trim())
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_compact(pool: Handle<Pool>, budget: u64, released: Out<u64>) -> Status {
    offer(released, || Ok(pool.get()?.core.compact(limit(budget))?.freed_bytes))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_synchronize(pool: Handle<Pool>) -> Status {
    run(|| pool.get()?.core.device().synchronize())
}
