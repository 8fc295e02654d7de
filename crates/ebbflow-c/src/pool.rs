//! Making pools, and the calls on a whole pool.

use crate::arguments::{RawStream, Text, limit};
use crate::exported::{apply, exported};
use crate::handle::{Canonical, Handle};
use crate::status::{Out, Status, give, invalid, offer, run};
use ebbflow::runtime::{self, Gpu, RawPool, current_gpu};
use ebbflow::{Config, Device, Result, Stats, Stream};
use std::ffi::{CString, c_int};
use std::sync::Arc;

pub struct Pool {
    pub raw: Arc<RawPool>,
    /// If it is a default pool, whose limit and figures other fronts have a part in.
    gpu: Option<&'static Gpu>,
    name: CString,
}

impl Pool {
    pub fn new(device: &Device, settings: &str) -> Result<Self> {
        let environment = std::env::var_os("EBBFLOW_CONF").unwrap_or_default();
        let config: Config = format!("{},{settings}", environment.to_string_lossy()).parse()?;
        Ok(Self::of(Arc::new(RawPool::new(ebbflow::Pool::with_config(device, &config)?)), None))
    }

    fn of(raw: Arc<RawPool>, gpu: Option<&'static Gpu>) -> Self {
        Self { name: CString::new(raw.pool().device().info().name.clone()).unwrap_or_default(), raw, gpu }
    }

    pub fn core(&self) -> &ebbflow::Pool {
        self.raw.pool()
    }

    /// A registered stream cannot be unregistered while the result lives.
    pub fn stream(&self, stream: RawStream) -> Arc<Stream> {
        // SAFETY: see `RawStream`.
        unsafe { self.raw.stream(stream.0) }
    }

    pub fn stats(&self) -> Stats {
        self.gpu.map_or_else(|| self.core().stats(), Gpu::stats)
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

#[apply(exported)]
extern "C" fn ebbflow_pool_create(device: Text, settings: Text, pool: Out<Handle<Pool>>) -> Status {
    give(pool, || Pool::new(&device_named(&device.read())?, &settings.read()).map(Handle::new))
}

#[apply(exported)]
extern "C" fn ebbflow_default_pool(gpu: c_int, pool: Out<Handle<Pool>>) -> Status {
    static HANDLES: Canonical<u32, Pool> = Canonical::new();
    give(pool, || {
        let gpu = Gpu::get(match gpu {
            -1 => current_gpu()?,
            _ => u32::try_from(gpu).map_err(|_| invalid(format!("no GPU has the number {gpu}")))?,
        })?;
        Ok(HANDLES.handle(gpu.ordinal, || Pool::of(gpu.raw().clone(), Some(gpu))))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_pool_retain(pool: Handle<Pool>) {
    pool.retain();
}

#[apply(exported)]
extern "C" fn ebbflow_pool_release(pool: Handle<Pool>) {
    pool.release();
}

#[apply(exported)]
extern "C" fn ebbflow_pool_device(pool: Handle<Pool>, name: Out<Text>) -> Status {
    give(name, || Ok(Text(pool.get()?.name.as_ptr())))
}

#[apply(exported)]
extern "C" fn ebbflow_pool_reset_peaks(pool: Handle<Pool>) -> Status {
    run(|| pool.get().map(|pool| pool.gpu.map_or_else(|| pool.core().reset_peaks(), Gpu::reset_peaks)))
}

#[apply(exported)]
extern "C" fn ebbflow_pool_available(pool: Handle<Pool>, bytes: Out<u64>) -> Status {
    give(bytes, || pool.get()?.core().available_bytes())
}

#[apply(exported)]
extern "C" fn ebbflow_pool_set_limit(pool: Handle<Pool>, bytes: u64) -> Status {
    run(|| match pool.get()?.gpu {
        Some(gpu) => runtime::set_cap(None, limit(bytes), Some(gpu.ordinal)),
        None => pool.get()?.core().set_limit(limit(bytes)),
    })
}

#[apply(exported)]
extern "C" fn ebbflow_pool_trim(pool: Handle<Pool>, released: Out<u64>) -> Status {
    offer(released, || pool.get()?.raw.trim())
}

#[apply(exported)]
extern "C" fn ebbflow_pool_compact(pool: Handle<Pool>, budget: u64, released: Out<u64>) -> Status {
    offer(released, || Ok(pool.get()?.core().compact(limit(budget))?.freed_bytes))
}

#[apply(exported)]
extern "C" fn ebbflow_pool_synchronize(pool: Handle<Pool>) -> Status {
    run(|| pool.get()?.core().device().synchronize())
}
