//! Blocks and arenas as Python objects, for CuPy, Numba and NumPy.

use crate::detached::Detached;
use crate::{library, to_python, without_gil};
use ebbflow_bridge::Object;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Device memory, freed when this is collected or by `free`.
#[pyclass(frozen, weakref, module = "ebbflow._native")]
pub struct Block {
    #[pyo3(get)]
    pub address: u64,
    #[pyo3(get)]
    size: u64,
    library: u8,
    device: u32,
    is_live: AtomicBool,
}

#[pymethods]
impl Block {
    #[new]
    #[pyo3(signature = (library, device, size, stream = None, owner = None))]
    fn new(
        py: Python<'_>,
        library: &str,
        device: u32,
        size: u64,
        stream: Option<usize>,
        owner: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        // The stream is not used after this call, so nothing has to keep it.
        drop(owner);
        let library = crate::library().library(library.into()).map_err(to_python)?;
        // SAFETY: the caller says that the handle is valid now.
        unsafe { Self::allocate(py, library, device, size, stream) }
    }

    /// Frees the memory now. Repeating it does nothing.
    fn free(&self, py: Python<'_>) {
        py.detach(|| self.give_back());
    }
}

impl Block {
    /// # Safety
    /// `stream` is a stream of `device` during this call.
    #[inline]
    pub unsafe fn allocate(
        py: Python<'_>,
        library: u8,
        device: u32,
        size: u64,
        stream: Option<usize>,
    ) -> PyResult<Self> {
        // SAFETY: passed on to the caller.
        let address = without_gil(py, |table| unsafe { table.alloc(library, device, size, stream.into()) })?;
        Ok(Self { address, size, library, device, is_live: AtomicBool::new(size > 0) })
    }

    fn give_back(&self) {
        if self.is_live.swap(false, Relaxed) {
            // SAFETY: the block is ours. It fails only in a forked child, which must leave the block alone.
            let _ = unsafe { library().free(self.library, self.device, self.address) };
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        Python::try_attach(|py| self.free(py)).unwrap_or_else(|| self.give_back());
    }
}

/// Pinned memory, freed when this is collected.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct PinnedBlock {
    #[pyo3(get)]
    ptr: u64,
    #[pyo3(get)]
    size: u64,
    _block: Detached<Object>,
}

#[pymethods]
impl PinnedBlock {
    #[new]
    #[pyo3(signature = (size, tracked = false))]
    fn new(py: Python<'_>, size: u64, tracked: bool) -> PyResult<Self> {
        let block = without_gil(py, |library| library.pin(size, tracked))?;
        Ok(Self { ptr: block.address, size, _block: Detached::new(block.owner) })
    }
}

/// The memory of a graph.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct Arena(Detached<Object>);

#[pymethods]
impl Arena {
    #[new]
    fn new(py: Python<'_>, device: u32) -> PyResult<Self> {
        without_gil(py, |library| library.new_graph(device)).map(|graph| Self(Detached::new(graph)))
    }

    fn begin_capture(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: the caller keeps the stream valid until `follow_capture`.
        without_gil(py, |library| unsafe { library.announce_capture(&self.0, stream) })
    }

    fn follow_capture(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, |library| library.follow_capture(&self.0))
    }

    fn end_capture(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, |library| library.withdraw_capture(&self.0))
    }
}

#[pyfunction]
pub fn notice_ended_captures(py: Python<'_>) -> PyResult<()> {
    without_gil(py, |library| library.notice_ended_captures())
}
