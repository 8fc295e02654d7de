//! Synced bytes and their guards as Python objects. `ebbflow.Synced` adds shapes and types.

use crate::detached::Detached;
use crate::{dlpack, library, to_python, without_gil};
use ebbflow_bridge::{Maybe, Object};
use pyo3::prelude::*;

/// Bytes with a copy on the host and on any number of GPUs.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct Synced(Detached<Object>);

#[pymethods]
impl Synced {
    #[new]
    fn new(py: Python<'_>, size: usize) -> PyResult<Self> {
        without_gil(py, |library| library.new_synced(size)).map(|bytes| Self(Detached::new(bytes)))
    }

    fn guard(
        &self,
        py: Python<'_>,
        access: &str,
        span: (usize, usize),
        device: Option<u32>,
        stream: usize,
    ) -> PyResult<Guard> {
        // SAFETY: the caller keeps the handle valid until `end`.
        let lent = without_gil(py, |library| unsafe {
            library.guard(&self.0, access.into(), span.0, span.1, device.into(), stream)
        })?;
        let (device, read_only) = (device.unwrap_or(0), access == "read");
        Ok(Guard { address: lent.address, device, read_only, guard: Detached::new(lent.owner) })
    }

    fn prefetch(
        &self,
        py: Python<'_>,
        span: (usize, usize),
        to_host: bool,
        device: u32,
        stream: usize,
    ) -> PyResult<()> {
        // SAFETY: the caller says that the handle is valid now.
        without_gil(py, |library| unsafe { library.prefetch(&self.0, span.0, span.1, to_host, device, stream) })
    }

    fn hint_needed_soon(&self, py: Python<'_>, device: u32) -> PyResult<()> {
        without_gil(py, |library| library.hint(&self.0, Maybe::Some(device)))
    }

    fn hint_not_needed(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, |library| library.hint(&self.0, Maybe::None))
    }

    fn current(&self, py: Python<'_>, span: (usize, usize)) -> PyResult<(bool, Vec<u32>)> {
        let sides = without_gil(py, |library| library.current(&self.0, span.0, span.1))?;
        Ok((sides.iter().any(|side| side.get().is_none()), sides.iter().filter_map(|side| side.get()).collect()))
    }

    fn moved(&self, py: Python<'_>) -> PyResult<(u64, u64)> {
        without_gil(py, |library| library.moved(&self.0)).map(Into::into)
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
    guard: Detached<Object>,
}

#[pymethods]
impl Guard {
    fn share(&self, py: Python<'_>, consumer: Option<usize>) -> PyResult<bool> {
        // SAFETY: a consumer's handle is valid during its call.
        without_gil(py, |library| unsafe { library.share_guard(&self.guard, consumer.into()) })
    }

    fn capsule<'py>(
        &self,
        py: Python<'py>,
        shape: Vec<i64>,
        dtype: (u8, u8),
        versioned: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        let memory = library().guarded_memory(&self.guard).map_err(to_python)?;
        let Self { address, device, read_only, .. } = *self;
        dlpack::capsule(py, dlpack::Array { address, device, shape, dtype, read_only, memory }, versioned)
    }

    fn end(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, |library| library.end_guard(&self.guard))
    }
}
