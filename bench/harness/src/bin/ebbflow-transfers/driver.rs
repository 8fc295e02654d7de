//! The raw driver, as the peer.

use crate::Outcome;
use libloading::Library;
use std::ffi::{c_int, c_uint};

type Call<A, B, C, D> = unsafe extern "system" fn(A, B, C, D) -> c_int;

pub struct Driver {
    host_alloc: unsafe extern "system" fn(*mut *mut u8, usize, c_uint) -> c_int,
    host_free: unsafe extern "system" fn(*mut u8) -> c_int,
    memset: Call<u64, u8, usize, usize>,
    upload: Call<u64, *const u8, usize, usize>,
    download: Call<*mut u8, u64, usize, usize>,
    copy: Call<u64, u64, usize, usize>,
    _library: Library,
}

/// Memory from `cuMemHostAlloc`.
pub struct Pinned<'a> {
    driver: &'a Driver,
    pub start: *mut u8,
}

fn check(code: c_int) -> Outcome<()> {
    if code == 0 { Ok(()) } else { Err(format!("CUDA error {code}").into()) }
}

impl Driver {
    /// Makes the first GPU's primary context current on this thread. The driver is initialised already.
    pub fn open() -> Outcome<Self> {
        // SAFETY: each signature is the one that `cuda.h` gives, and the first call writes one handle.
        unsafe {
            let (library, mut context) = (Library::new("libcuda.so.1")?, 0);
            let retain =
                library.get::<unsafe extern "system" fn(*mut usize, c_int) -> c_int>("cuDevicePrimaryCtxRetain")?;
            check(retain(&mut context, 0))?;
            check(library.get::<unsafe extern "system" fn(usize) -> c_int>("cuCtxSetCurrent")?(context))?;
            Ok(Self {
                host_alloc: *library.get("cuMemHostAlloc")?,
                host_free: *library.get("cuMemFreeHost")?,
                memset: *library.get("cuMemsetD8Async")?,
                upload: *library.get("cuMemcpyHtoDAsync_v2")?,
                download: *library.get("cuMemcpyDtoHAsync_v2")?,
                copy: *library.get("cuMemcpyDtoDAsync_v2")?,
                _library: library,
            })
        }
    }

    pub fn pin(&self, len: usize) -> Outcome<Pinned<'_>> {
        let mut start = std::ptr::null_mut();
        // SAFETY: writes one pointer.
        check(unsafe { (self.host_alloc)(&mut start, len, 0) })?;
        Ok(Pinned { driver: self, start })
    }

    pub fn fill(&self, buffer: &mut ebbflow::Buffer<u8>, byte: u8) -> Outcome<()> {
        // SAFETY: the buffer's own range, on its stream.
        check(unsafe { (self.memset)(buffer.address(), byte, buffer.len(), buffer.stream().raw()) })
    }

    /// # Safety
    /// `from` is as long as the buffer, and stays unchanged until the buffer's stream is done.
    pub unsafe fn upload(&self, buffer: &mut ebbflow::Buffer<u8>, from: *const u8) -> Outcome<()> {
        // SAFETY: passed on to the caller.
        check(unsafe { (self.upload)(buffer.address(), from, buffer.len(), buffer.stream().raw()) })
    }

    /// # Safety
    /// Both ranges are allocated, and in use on `stream` alone.
    pub unsafe fn copy(&self, (to, from, len): (u64, u64, u64), stream: &ebbflow::Stream) -> Outcome<()> {
        // SAFETY: passed on to the caller.
        check(unsafe { (self.copy)(to, from, len as usize, stream.raw()) })
    }

    /// # Safety
    /// `to` is as long as the buffer, and stays unused until the buffer's stream is done.
    pub unsafe fn download(&self, buffer: &ebbflow::Buffer<u8>, to: *mut u8) -> Outcome<()> {
        // SAFETY: passed on to the caller.
        check(unsafe { (self.download)(to, buffer.address(), buffer.len(), buffer.stream().raw()) })
    }
}

impl Drop for Pinned<'_> {
    fn drop(&mut self) {
        // SAFETY: freed once, and the driver waits for work that uses it.
        unsafe { (self.driver.host_free)(self.start) };
    }
}
