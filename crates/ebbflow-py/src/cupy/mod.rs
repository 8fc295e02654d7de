//! CuPy's allocator. To keep up with CuPy's own pool, it goes through the C interface that CuPy gives Cython modules.

mod memory;

use crate::objects::{Block, Lease};
use crate::{library, out_of_memory_error, to_python};
use memory::MemoryClass;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Cython's argument that says to ignore overrides.
const DIRECT: c_int = 1;

type Function<R> = extern "C" fn(c_int) -> R;

/// A function that a Cython module exports. Its capsule is named after its signature, which this checks.
///
/// # Safety
/// `R` is the result in `signature`, which has one `int` for an argument.
unsafe fn function<R>(py: Python<'_>, module: &str, name: &str, signature: &CStr) -> PyResult<Function<R>> {
    let capsule = py.import(module)?.getattr("__pyx_capi__")?.get_item(name)?.cast_into::<PyCapsule>()?;
    // SAFETY: passed on to the caller. Modules are never unloaded.
    Ok(unsafe { std::mem::transmute::<*mut c_void, Function<R>>(capsule.pointer_checked(Some(signature))?.as_ptr()) })
}

/// The usual path of an allocation. `ebbflow._cupy.pool` has the others.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct CupyAllocator {
    get_device: Function<c_int>,
    get_stream: Function<usize>,
    may_have_hooks: Function<c_int>,
    get_hooks: Py<PyAny>,
    memory: MemoryClass,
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
    /// Fails if this CuPy's C interface is not as expected.
    #[new]
    fn new(py: Python<'_>, pool: &Bound<'_, PyAny>, null_stream: usize) -> PyResult<Self> {
        let (cuda, takes_nothing) = (py.import("cupy.cuda")?, c"int (int __pyx_skip_dispatch)");
        // SAFETY: the fields' types say the same.
        let (get_device, get_stream, may_have_hooks) = unsafe {
            (
                function(py, "cupy_backends.cuda.api.runtime", "getDevice", takes_nothing)?,
                function(py, "cupy_backends.cuda.stream", "get_stream_ptr", c"intptr_t (int)")?,
                function(py, "cupy.cuda.memory_hook", "_has_memory_hooks", takes_nothing)?,
            )
        };
        Ok(Self {
            get_device,
            get_stream,
            may_have_hooks,
            get_hooks: cuda.getattr("memory_hook")?.getattr("get_memory_hooks")?.unbind(),
            memory: MemoryClass::new(&cuda.getattr("BaseMemory")?)?,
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
        // Each of CuPy's functions leaves an exception set if it fails.
        let raised = || if PyErr::occurred(py) { Err(PyErr::fetch(py)) } else { Ok(()) };
        let may_have_hooks = (self.may_have_hooks)(DIRECT) != 0;
        raised()?;
        if bytes == 0 || may_have_hooks && self.get_hooks.bind(py).call0()?.is_truthy()? {
            return self.malloc_slowly.bind(py).call1((size,));
        }
        let device = (self.get_device)(DIRECT);
        raised()?;
        let bit = 1u64.checked_shl(device as u32).unwrap_or(0);
        if self.known_devices.load(Relaxed) & bit == 0 {
            let pointer = self.malloc_slowly.bind(py).call1((size,))?;
            self.known_devices.fetch_or(bit, Relaxed);
            return Ok(pointer);
        }
        let stream = Some((self.get_stream)(device)).filter(|&stream| stream != 0).unwrap_or(self.null_stream);
        raised()?;
        // SAFETY: CuPy keeps its current stream alive.
        let lease = match unsafe { Lease::new(py, self.library, device as u32, bytes, Some(stream)) } {
            Err(error) if error.is_instance(py, out_of_memory_error(py)?) => {
                self.retry.bind(py).call1((device, size))?.cast::<Block>()?.get().take()
            }
            lease => lease?,
        };
        self.pointer.bind(py).call1((self.memory.wrap(py, lease, bytes)?, 0))
    }
}
