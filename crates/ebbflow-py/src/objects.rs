//! Blocks and arenas as Python objects, for CuPy, Numba and NumPy.

use crate::detached::Detached;
use crate::{library, to_python, without_gil};
use ebbflow_bridge::Object;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Owns a block, unless its address is 0.
pub struct Lease {
    address: AtomicU64,
    device: u32,
    library: u8,
}

impl Lease {
    /// # Safety
    /// `stream` is a stream of `device` during this call.
    #[inline]
    pub unsafe fn new(py: Python<'_>, library: u8, device: u32, size: u64, stream: Option<usize>) -> PyResult<Self> {
        // Letting go of the GIL would cost more than a hit does.
        let hit = (stream == Some(0)).then(|| crate::library().hit(library, device, size).ok()?.get()).flatten();
        // SAFETY: passed on to the caller.
        let alloc = || without_gil(py, |table| unsafe { table.alloc(library, device, size, stream.into()) });
        Ok(Self { address: hit.map_or_else(alloc, Ok)?.into(), device, library })
    }

    pub fn address(&self) -> u64 {
        self.address.load(Relaxed)
    }

    pub fn device(&self) -> u32 {
        self.device
    }

    /// Frees the block, or else returns what does that when it is dropped, since it may block.
    #[inline]
    fn begin_free(&mut self) -> Option<Object> {
        let address = Some(std::mem::take(self.address.get_mut())).filter(|&address| address != 0)?;
        // SAFETY: the block is ours. It fails only in a forked child, which must leave the block alone.
        unsafe { library().free(self.library, self.device, address) }.ok()?.get()
    }

    #[inline]
    pub fn free(mut self, py: Python<'_>) {
        self.begin_free().into_iter().for_each(|rest| py.detach(|| drop(rest)));
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        drop(self.begin_free().map(Detached::new));
    }
}

/// Device memory, freed when this is collected or by `free`.
#[pyclass(frozen, weakref, module = "ebbflow._native")]
pub struct Block {
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    size: u64,
    lease: Lease,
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
        let lease = unsafe { Lease::new(py, library, device, size, stream) }?;
        Ok(Self { address: lease.address(), size, lease })
    }

    /// Frees the memory now. Repeating it does nothing.
    fn free(&self, py: Python<'_>) {
        self.take().free(py);
    }
}

impl Block {
    /// Leaves this with no memory.
    pub fn take(&self) -> Lease {
        Lease { address: self.lease.address.swap(0, Relaxed).into(), ..self.lease }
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
