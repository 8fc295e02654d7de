//! Synced bytes and their guards as Python objects. `ebbflow.Synced` adds shapes and types.

use crate::detached::Detached;
use crate::runtime::{self, Gpu, lock};
use crate::unforked::Unforked;
use crate::{dlpack, pinned, without_gil};
use ebbflow::{Access, Config, DeviceGuard, Error, HostGuard, HostPool, KeepAlive, Result, Stream};
use pyo3::prelude::*;
use std::sync::Mutex;

/// CUDA's handle for a different stream on each thread.
const PER_THREAD: usize = 2;

static PLAIN: Unforked<HostPool> = Unforked::new();

/// The pool that host sides come from where there is no GPU, if this process has used it.
pub fn plain_pool() -> Option<&'static HostPool> {
    PLAIN.own()
}

fn host_pool() -> Result<HostPool> {
    match PLAIN.get() {
        Ok(Some(pool)) => Ok(pool.clone()),
        Ok(None) if runtime::has_gpu() => pinned::pool().cloned(),
        Ok(None) => Ok(PLAIN.set(HostPool::plain(&Config::default())?).clone()),
        // In a forked child, each array has a pool of its own.
        Err(_) => HostPool::plain(&Config::default()),
    }
}

/// Bytes with a copy on the host and on any number of GPUs.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct Synced(Detached<ebbflow::Synced<u8>>);

#[pymethods]
impl Synced {
    #[new]
    fn new(py: Python<'_>, size: usize) -> PyResult<Self> {
        without_gil(py, || ebbflow::Synced::new(&host_pool()?, size)).map(|bytes| Self(Detached::new(bytes)))
    }

    fn guard(
        &self,
        py: Python<'_>,
        access: &str,
        span: (usize, usize),
        device: Option<u32>,
        stream: usize,
    ) -> PyResult<Guard> {
        without_gil(py, || {
            let access = match access {
                "read" => Access::Read,
                "write" => Access::Write,
                "overwrite" => Access::Overwrite,
                _ => return Err(Error::InvalidArgument(format!("no access {access:?}"))),
            };
            let (address, memory, open) = if let Some(device) = device {
                let gpu = Gpu::for_allocating(device)?;
                // Borrowed even if the pool knows it as one of PyTorch's, because `Lent::end` relies on that.
                // SAFETY: the caller keeps the handle valid until `end`, and a guard's drop does not use it.
                let stream = unsafe { Stream::borrow(gpu.pool.device(), stream) };
                let guard = self.0.device_guard(access, span.0..span.1, &gpu.pool, &stream)?;
                let (address, memory) = (guard.address(), guard.keep_alive());
                (address, memory, Open::Device(Lent { guard, to_default: false, to_unknown: false }))
            } else {
                let guard = self.0.host_guard(access, span.0..span.1)?;
                (guard.address(), guard.keep_alive(), Open::Host { _guard: guard })
            };
            let parts = Detached::new((Mutex::new(Some(open)), memory));
            Ok(Guard { address, device: device.unwrap_or(0), read_only: access == Access::Read, parts })
        })
    }

    fn prefetch(
        &self,
        py: Python<'_>,
        span: (usize, usize),
        to_host: bool,
        device: u32,
        stream: usize,
    ) -> PyResult<()> {
        without_gil(py, || {
            let gpu = Gpu::for_allocating(device)?;
            // SAFETY: the caller says that the handle is valid now, and it is not used afterwards.
            let stream = unsafe { gpu.stream(stream, false) };
            match to_host {
                true => self.0.prefetch_to_host(span.0..span.1, &stream),
                false => self.0.prefetch_to_device(span.0..span.1, &gpu.pool, &stream),
            }
        })
    }

    fn hint_needed_soon(&self, py: Python<'_>, device: u32) -> PyResult<()> {
        without_gil(py, || self.0.hint_needed_soon(&Gpu::for_allocating(device)?.pool))
    }

    fn hint_not_needed(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || self.0.hint_not_needed())
    }

    fn current(&self, py: Python<'_>, span: (usize, usize)) -> PyResult<(bool, Vec<u32>)> {
        let current = without_gil(py, || self.0.current(span.0..span.1))?;
        Ok((current.host, current.devices.iter().map(|device| device.info().ordinal).collect()))
    }

    fn moved(&self, py: Python<'_>) -> (u64, u64) {
        let stats = py.detach(|| self.0.stats());
        (stats.uploaded_bytes, stats.downloaded_bytes)
    }
}

enum Open {
    Host { _guard: HostGuard<u8> },
    Device(Lent),
}

/// A device guard, and the other streams that its address has gone to.
struct Lent {
    guard: DeviceGuard<'static, u8>,
    to_default: bool,
    /// To a stream that may be dead by the end, or that is not the one where its owner works.
    to_unknown: bool,
}

impl Lent {
    fn share(&mut self, consumer: Option<usize>) -> Result<()> {
        let own = self.guard.stream();
        let Some(handle) = consumer else {
            self.to_unknown = true;
            return Ok(());
        };
        if own.raw() == PER_THREAD {
            // This may not be the thread that took the guard.
            return own.device().synchronize();
        }
        // SAFETY: a consumer's handle is valid during its call, and it is not kept.
        let consumer = unsafe { Stream::borrow(own.device(), handle) };
        if consumer.raw() != own.raw() {
            consumer.wait_for(&own.fence()?)?;
            *(if consumer.raw() == 0 { &mut self.to_default } else { &mut self.to_unknown }) = true;
        }
        Ok(())
    }

    fn end(self) -> Result<()> {
        let own = self.guard.stream().clone();
        if self.to_unknown {
            // Dropping a guard puts later accesses after all streams, but only if its own is borrowed.
            return if own.raw() == 0 { own.device().synchronize() } else { Ok(()) };
        }
        if self.to_default {
            own.wait_for(&own.device().default_stream().fence()?)?;
        }
        self.guard.end_on(&own)
    }
}

/// A claim on some bytes until `end`. Their memory stays allocated for as long as this object lives.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct Guard {
    #[pyo3(get)]
    address: u64,
    device: u32,
    #[pyo3(get)]
    read_only: bool,
    parts: Detached<(Mutex<Option<Open>>, KeepAlive)>,
}

#[pymethods]
impl Guard {
    fn share(&self, py: Python<'_>, consumer: Option<usize>) -> PyResult<bool> {
        without_gil(py, || match &mut *lock(&self.parts.0) {
            Some(Open::Device(lent)) => lent.share(consumer).map(|()| true),
            _ => Ok(false),
        })
    }

    fn capsule<'py>(
        &self,
        py: Python<'py>,
        shape: Vec<i64>,
        dtype: (u8, u8),
        versioned: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (Self { address, device, read_only, .. }, memory) = (self, self.parts.1.clone());
        let array = dlpack::Array { address: *address, device: *device, shape, dtype, read_only: *read_only, memory };
        dlpack::capsule(py, array, versioned)
    }

    fn end(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || match lock(&self.parts.0).take() {
            Some(Open::Device(lent)) => lent.end(),
            _ => Ok(()),
        })
    }
}
