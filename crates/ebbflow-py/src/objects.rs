//! Blocks and arenas as Python objects, for CuPy and Numba.

use crate::detached::Detached;
use crate::runtime::{Counted, Gpu, Library, lock};
use crate::{to_python, without_gil};
use ebbflow::Capture;
use pyo3::prelude::*;
use std::sync::Mutex;

struct Held {
    _block: ebbflow::Block,
    _counted: Counted,
}

/// Device memory, freed when this is collected or by `free`.
#[pyclass(frozen, weakref, module = "ebbflow._native")]
pub struct Block {
    #[pyo3(get)]
    address: u64,
    #[pyo3(get)]
    size: u64,
    held: Mutex<Option<Held>>,
}

#[pymethods]
impl Block {
    #[new]
    #[pyo3(signature = (library, device, size, stream = None))]
    fn new(py: Python<'_>, library: &str, device: u32, size: u64, stream: Option<usize>) -> PyResult<Self> {
        let library = Library::named(library).map_err(to_python)?;
        let (block, counted) = without_gil(py, || {
            let gpu = Gpu::for_allocating(device)?;
            // SAFETY: the caller says that the handle is valid now, and it is not used again.
            let stream = stream.map(|handle| unsafe { gpu.strict_stream(library, handle, false) });
            let block =
                stream.as_ref().map_or_else(|| gpu.pool.alloc_idle(size), |stream| gpu.pool.alloc(size, stream))?;
            let counted = gpu.count(library, &block);
            Ok((block, counted))
        })?;
        let address = block.address();
        Ok(Self { address, size, held: Mutex::new(Some(Held { _block: block, _counted: counted })) })
    }

    /// Frees the memory now. Repeating it does nothing.
    fn free(&self, py: Python<'_>) {
        let held = lock(&self.held).take();
        py.detach(|| drop(held));
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // If Python is gone, the fields' own drops free the block.
        Python::try_attach(|py| self.free(py));
    }
}

/// The memory of one or more graphs.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct Arena {
    gpu: &'static Gpu,
    /// Dropped first, so that it is never the last to refer to the arena.
    capture: Mutex<Option<Capture>>,
    arena: Detached<ebbflow::Arena>,
}

#[pymethods]
impl Arena {
    #[new]
    fn new(py: Python<'_>, device: u32) -> PyResult<Self> {
        without_gil(py, || {
            let gpu = Gpu::for_allocating(device)?;
            Ok(Self { gpu, capture: Mutex::new(None), arena: Detached::new(gpu.pool.arena()?) })
        })
    }

    /// Announces a capture that is about to begin on `stream`.
    fn begin_capture(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        // SAFETY: the caller captures on the stream, and so keeps it valid, until `end_capture`.
        let stream = unsafe { self.gpu.stream(stream, false) };
        let capture = without_gil(py, || self.arena.begin_capture(Some(&stream)))?;
        *lock(&self.capture) = Some(capture);
        Ok(())
    }

    /// Says that the capture has ended or been abandoned.
    fn end_capture(&self) {
        lock(&self.capture).take();
    }
}
