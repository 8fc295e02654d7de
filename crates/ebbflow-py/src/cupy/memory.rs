//! A subclass of CuPy's `BaseMemory` that owns a block, so that an allocation makes one object and not two.

use crate::objects::Lease;
use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use std::ffi::{c_int, c_uint, c_void};

/// As `cupy/cuda/memory.pxd` declares it.
#[repr(C)]
struct Base {
    head: ffi::PyObject,
    ptr: u64,
    size: u64,
    device_id: c_int,
}

#[repr(C)]
struct Memory {
    base: Base,
    lease: Lease,
}

pub struct MemoryClass(Py<PyAny>);

impl MemoryClass {
    /// Fails unless `base` has the layout of [`Base`].
    pub fn new(base: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, probe) = (base.py(), base.call0()?);
        for (name, value) in [("ptr", 1), ("size", 2), ("device_id", 3)] {
            probe.setattr(name, value)?;
        }
        let is_plain = base.getattr("__flags__")?.extract::<u64>()? & ffi::Py_TPFLAGS_HAVE_GC == 0;
        // SAFETY: it is read only if it is that long.
        let fields = || unsafe { probe.as_ptr().cast::<Base>().as_ref() }.map(|it| (it.ptr, it.size, it.device_id));
        if !is_plain || base.getattr("__basicsize__")?.ne(size_of::<Base>())? || fields() != Some((1, 2, 3)) {
            return Err(PyTypeError::new_err("CuPy's BaseMemory has another layout"));
        }
        let mut slots =
            [ffi::PyType_Slot { slot: ffi::Py_tp_dealloc, pfunc: dealloc as *mut c_void }, Default::default()];
        let mut spec = ffi::PyType_Spec {
            name: c"ebbflow._native.CupyMemory".as_ptr(),
            basicsize: size_of::<Memory>() as c_int,
            itemsize: 0,
            flags: (ffi::Py_TPFLAGS_DEFAULT | ffi::Py_TPFLAGS_DISALLOW_INSTANTIATION) as c_uint,
            slots: slots.as_mut_ptr(),
        };
        // SAFETY: the slots end in an empty one, the name is static, and the result is a new reference or null.
        unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpecWithBases(&mut spec, base.as_ptr())) }
            .map(|class| Self(class.unbind()))
    }

    #[inline]
    pub fn wrap<'py>(&self, py: Python<'py>, lease: Lease, size: u64) -> PyResult<Bound<'py, PyAny>> {
        // SAFETY: the result is a new reference to a `Memory` of zeros, which nothing else has yet, or null.
        unsafe {
            let made = Bound::from_owned_ptr_or_err(py, ffi::PyType_GenericAlloc(self.0.as_ptr().cast(), 0))?;
            let memory = made.as_ptr().cast::<Memory>();
            let base = &mut (*memory).base;
            (base.ptr, base.size, base.device_id) = (lease.address(), size, lease.device() as c_int);
            (&raw mut (*memory).lease).write(lease);
            Ok(made)
        }
    }
}

/// The base has only numbers, and so nothing of its own to undo.
unsafe extern "C" fn dealloc(object: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, attached, on what `wrap` made. That holds a reference to its class.
    unsafe {
        let (class, lease) = (ffi::Py_TYPE(object), (&raw const (*object.cast::<Memory>()).lease).read());
        ffi::PyObject_Free(object.cast());
        ffi::Py_DECREF(class.cast());
        lease.free(Python::assume_attached());
    }
}
