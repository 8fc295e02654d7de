//! CuPy's allocator, with no Python code on the way to a block.

use crate::objects::Block;
use crate::{library, out_of_memory_error, to_python};
use pyo3::intern;
use pyo3::prelude::*;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Takes what it needs from `ebbflow._cupy.pool`, which has the slow paths.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct CupyAllocator {
    get_device: Py<PyAny>,
    get_stream: Py<PyAny>,
    get_hooks: Py<PyAny>,
    memory: Py<PyAny>,
    pointer: Py<PyAny>,
    malloc_slowly: Py<PyAny>,
    retry: Py<PyAny>,
    null_stream: usize,
    library: u8,
    /// A bit for each device on which the slow path has allocated, and so has opened the pools to their peers.
    known_devices: AtomicU64,
}

#[pymethods]
impl CupyAllocator {
    #[new]
    fn new(pool: &Bound<'_, PyAny>, cuda: &Bound<'_, PyAny>, null_stream: usize) -> PyResult<Self> {
        Ok(Self {
            get_device: cuda.getattr("runtime")?.getattr("getDevice")?.unbind(),
            get_stream: cuda.getattr("get_current_stream")?.unbind(),
            get_hooks: cuda.getattr("memory_hook")?.getattr("get_memory_hooks")?.unbind(),
            memory: cuda.getattr("UnownedMemory")?.unbind(),
            pointer: cuda.getattr("MemoryPointer")?.unbind(),
            malloc_slowly: pool.getattr("_malloc_slowly")?.unbind(),
            retry: pool.getattr("_retry")?.unbind(),
            null_stream,
            library: library().library("cupy".into()).map_err(to_python)?,
            known_devices: AtomicU64::new(0),
        })
    }

    /// Allocates on the current stream. May block when memory is short.
    fn malloc<'py>(&self, size: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, bytes) = (size.py(), size.extract::<u64>()?);
        if bytes == 0 || self.get_hooks.bind(py).call0()?.is_truthy()? {
            return self.malloc_slowly.bind(py).call1((size,));
        }
        let device = self.get_device.bind(py).call0()?;
        let ordinal: u32 = device.extract()?;
        let bit = 1u64.checked_shl(ordinal).unwrap_or(0);
        if self.known_devices.load(Relaxed) & bit == 0 {
            return self
                .malloc_slowly
                .bind(py)
                .call1((size,))
                .inspect(|_| _ = self.known_devices.fetch_or(bit, Relaxed));
        }
        let stream = match self.get_stream.bind(py).call1((&device,))?.getattr(intern!(py, "ptr"))?.extract()? {
            0 => self.null_stream,
            stream => stream,
        };
        // SAFETY: CuPy keeps its current stream alive.
        let block = match unsafe { Block::allocate(py, self.library, ordinal, bytes, Some(stream)) } {
            Ok(block) => Bound::new(py, block)?,
            Err(error) if error.is_instance(py, out_of_memory_error(py)?) => {
                self.retry.bind(py).call1((&device, size))?.cast_into()?
            }
            Err(error) => return Err(error),
        };
        let memory = self.memory.bind(py).call1((block.get().address, size, block, device))?;
        self.pointer.bind(py).call1((memory, 0))
    }
}
