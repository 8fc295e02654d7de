//! DLPack capsules over device memory.

use ebbflow_bridge::Object;
use pyo3::ffi;
use pyo3::prelude::*;
use std::ffi::{CStr, c_void};
use std::ptr;

const CUDA: i32 = 2;
const READ_ONLY: u64 = 1;

/// A C-ordered array.
pub struct Array {
    pub address: u64,
    pub device: u32,
    pub shape: Vec<i64>,
    /// DLPack's type code, and the bits in one value.
    pub dtype: (u8, u8),
    pub read_only: bool,
    pub memory: Object,
}

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Legacy {
    tensor: Tensor,
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

trait Header {
    /// The name of a capsule that no consumer has taken.
    const NAME: &CStr;
}

impl Header for Legacy {
    const NAME: &CStr = c"dltensor";
}

impl Header for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
}

/// It holds no Python object, so any thread can drop it, even once Python is gone.
#[repr(C)]
struct Export<H> {
    /// First, so that its address is that of the whole.
    header: H,
    _extents: [Vec<i64>; 2],
    _memory: Object,
}

unsafe extern "C" fn delete<H>(header: *mut H) {
    if !header.is_null() {
        // SAFETY: `wrap` boxed it, and its one owner calls this once.
        let export = unsafe { Box::from_raw(header.cast::<Export<H>>()) };
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(export)));
    }
}

unsafe extern "C" fn delete_if_unused<H: Header>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes a live capsule, which owns the export until a consumer renames it.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, H::NAME.as_ptr()) == 1 {
            delete::<H>(ffi::PyCapsule_GetPointer(capsule, H::NAME.as_ptr()).cast());
        }
    }
}

fn wrap<H: Header>(py: Python<'_>, export: Export<H>) -> PyResult<Bound<'_, PyAny>> {
    let header = Box::into_raw(Box::new(export)).cast::<H>();
    // SAFETY: the name is static, and the result is a new reference or null.
    let capsule = unsafe {
        let capsule = ffi::PyCapsule_New(header.cast(), H::NAME.as_ptr(), Some(delete_if_unused::<H>));
        Bound::from_owned_ptr_or_err(py, capsule)
    };
    // SAFETY: without a capsule, nothing else owns it.
    capsule.inspect_err(|_| unsafe { delete(header) })
}

pub fn capsule(py: Python<'_>, array: Array, versioned: bool) -> PyResult<Bound<'_, PyAny>> {
    let Array { address, device, shape, dtype: (code, bits), read_only, memory } = array;
    let mut strides = vec![1i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    let tensor = Tensor {
        data: ptr::without_provenance_mut(address as usize),
        device: [CUDA, device as i32],
        ndim: shape.len() as i32,
        code,
        bits,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let (context, _extents) = (ptr::null_mut(), [shape, strides]);
    if versioned {
        let flags = if read_only { READ_ONLY } else { 0 };
        let header = Versioned { version: [1, 0], context, deleter: delete, flags, tensor };
        wrap(py, Export { header, _extents, _memory: memory })
    } else {
        wrap(py, Export { header: Legacy { tensor, context, deleter: delete }, _extents, _memory: memory })
    }
}
