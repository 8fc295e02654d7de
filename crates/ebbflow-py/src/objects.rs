//! Blocks and arenas as Python objects, for CuPy and Numba.

use crate::detached::Detached;
use crate::graphs::{self, Announcement};
use crate::runtime::{Counted, Gpu, Library, lock};
use crate::{to_python, without_gil};
use ebbflow::{Error, Result, Stream};
use pyo3::prelude::*;
use std::sync::Mutex;

struct Held {
    block: ebbflow::Block,
    born: u64,
    _counted: Counted,
}

/// # Safety
/// `handle` is a stream of `gpu` during this call.
unsafe fn alloc_on(gpu: &Gpu, library: Library, size: u64, handle: usize) -> Result<ebbflow::Block> {
    let stream = match handle {
        // SAFETY: the default stream always exists.
        0 => unsafe { gpu.strict_stream(library, handle, true) },
        // Even one of PyTorch's is borrowed, since only then does the pool notice a capture that it was not told of.
        // SAFETY: passed on to the caller.
        _ => unsafe { Stream::borrow(gpu.pool.device(), handle) }.strict(library.number()),
    };
    match gpu.pool.alloc(size, &stream) {
        Err(Error::Capturing(_)) if stream.is_capturing()? => {
            graphs::follow_late(gpu, library, &stream).and_then(|()| gpu.pool.alloc(size, &stream))
        }
        result => result,
    }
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
        let library = Library::named(library).map_err(to_python)?;
        let held = without_gil(py, || {
            let gpu = Gpu::for_allocating(device)?;
            let block = match stream {
                // SAFETY: the caller says that the handle is valid now.
                Some(handle) => unsafe { alloc_on(gpu, library, size, handle) },
                None => gpu.pool.alloc_idle(size),
            }?;
            Ok(Held { _counted: gpu.count(library, &block), block, born: graphs::now() })
        })?;
        Ok(Self { address: held.block.address(), size, held: Mutex::new(Some(held)) })
    }

    /// Frees the memory now. Repeating it does nothing.
    fn free(&self, py: Python<'_>) {
        let Some(Held { block, born, _counted }) = lock(&self.held).take() else { return };
        py.detach(|| graphs::free(block, born));
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // If Python is gone, the fields' own drops free the block.
        Python::try_attach(|py| self.free(py));
    }
}

/// The memory of a graph.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct Arena {
    gpu: &'static Gpu,
    /// With the stream that the capture begins on.
    announcement: Detached<Mutex<Option<(Announcement, Stream)>>>,
    arena: Detached<ebbflow::Arena>,
}

#[pymethods]
impl Arena {
    #[new]
    fn new(py: Python<'_>, device: u32) -> PyResult<Self> {
        without_gil(py, || {
            let gpu = Gpu::for_allocating(device)?;
            let arena = Detached::new(gpu.pool.arena()?);
            Ok(Self { gpu, announcement: Detached::new(Mutex::new(None)), arena })
        })
    }

    /// Announces a capture that is about to begin on `stream`.
    fn begin_capture(&self, py: Python<'_>, stream: usize) -> PyResult<()> {
        without_gil(py, || {
            // SAFETY: the caller keeps the stream valid until `follow_capture`, which is its only use.
            let stream = unsafe { self.gpu.stream(stream, false) };
            let announcement = Announcement::new(self.gpu, self.arena.clone())?;
            let _earlier = lock(&self.announcement).replace((announcement, stream));
            Ok(())
        })
    }

    /// Says that the capture has begun. The pool then sees it end, and keeps the arena for as long as the graph.
    fn follow_capture(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, || {
            let taken = lock(&self.announcement).take();
            let (announcement, stream) = taken.ok_or(Error::InvalidArgument("no capture was announced".into()))?;
            announcement.follow(&stream)
        })
    }

    /// Takes back an announcement, unless its capture is followed.
    fn end_capture(&self, py: Python<'_>) {
        let taken = lock(&self.announcement).take();
        py.detach(|| drop(taken));
    }
}

#[pyfunction]
pub fn notice_ended_captures(py: Python<'_>) {
    py.detach(graphs::catch_up);
}
