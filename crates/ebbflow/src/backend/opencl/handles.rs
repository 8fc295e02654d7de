//! The driver's handles, for the caller's own kernels.

use super::OpenCl;
use super::api::{self, Object, failed};
use super::chunks::sub_buffer;
use crate::{Device, Error, Result, Stream};
use opencl3::command_queue::{release_command_queue, retain_command_queue};
use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::Arc;

/// A `cl_mem` for some of a pool's memory. Make no sub-buffers of it.
///
/// Keep it until the commands that use it are *queued*: `clSetKernelArg` does not retain it. They may run later.
///
/// Taking one *with an offset* never blocks. Nor does taking an exact one, except on NVIDIA's driver, which crashes on
/// sub-buffers that overlap. There it blocks the host for queued commands that use an exact `cl_mem` of an
/// overlapping but different range, and fails if such a one is still held.
///
/// ```compile_fail,E0505
/// # fn f(block: ebbflow::Block) -> ebbflow::Result<()> {
/// let mem = block.cl_mem()?;
/// drop(block);
/// mem.raw();
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct ClMem<'a> {
    buffer: Option<Arc<Object>>,
    memory: PhantomData<&'a ()>,
}

impl ClMem<'_> {
    /// The `cl_mem`, which the caller must not release. It is null for no bytes, which a kernel accepts.
    pub fn raw(&self) -> *mut c_void {
        self.buffer.as_ref().map_or(null_mut(), |buffer| buffer.raw())
    }

    /// The `cl_mem` with a reference of the caller's own, to give to a wrapper that releases it. That reference does
    /// not keep the memory from being reused. Release it before the memory is freed.
    pub fn into_raw(self) -> Result<*mut c_void> {
        let Some(buffer) = &self.buffer else { return Ok(null_mut()) };
        api::check_running()?;
        // SAFETY: the buffer is alive.
        unsafe { opencl3::memory::retain_mem_object(buffer.raw()) }.map_err(failed("clRetainMemObject"))?;
        Ok(buffer.raw())
    }

    fn new(buffer: Option<Arc<Object>>) -> Self {
        Self { buffer, memory: PhantomData }
    }

    pub(crate) fn exactly(address: u64, len: u64) -> Result<Self> {
        (len > 0).then(|| api::check_running().and_then(|()| sub_buffer(address, len))).transpose().map(Self::new)
    }
}

/// The handles of an OpenCL device. On any other device these fail.
impl Device {
    fn as_opencl(&self) -> Result<&OpenCl> {
        self.check_process()?;
        let other = || Error::Unsupported(format!("{} is not an OpenCL device", self.info().name));
        self.shared.backend.opencl().ok_or_else(other)
    }

    /// The `cl_context`, which lasts as long as the device. Blocks only to make it.
    pub fn cl_context(&self) -> Result<*mut c_void> {
        Ok(self.as_opencl()?.session()?.context.raw())
    }

    /// The `cl_device_id`. Does not block.
    pub fn cl_device_id(&self) -> Result<*mut c_void> {
        Ok(api::raw(self.as_opencl()?.id))
    }

    /// Like [`cl_mem_with_offset`](crate::DeviceGuard::cl_mem_with_offset), for `len` bytes at an address in one of this device's blocks. The
    /// result must be used only while that block is allocated. Does not block.
    pub fn cl_mem_at(&self, address: u64, len: u64) -> Result<(ClMem<'static>, u64)> {
        let device = self.as_opencl()?;
        if len == 0 {
            return Ok((ClMem::new(None), 0));
        }
        api::check_running()?;
        device.reach(address, len).map(|window| (ClMem::new(Some(window.buffer)), window.offset as u64))
    }
}

impl Stream {
    /// Like [`Stream::adopt`], for a `cl_command_queue`, which it retains. It refuses a queue that is out of order, or
    /// of another context or device. Does not block.
    ///
    /// # Safety
    /// `queue` must be valid or null.
    pub unsafe fn from_cl_queue(device: &Device, queue: *mut c_void) -> Result<Self> {
        if queue.is_null() {
            return Err(Error::InvalidArgument("the OpenCL queue is null".into()));
        }
        device.as_opencl()?.queue(queue.expose_provenance())?;
        // SAFETY: the queue has just been found to be this device's, and the new reference keeps it alive.
        unsafe {
            let owner = Object::share(queue, retain_command_queue, release_command_queue)?;
            Ok(Self::adopt(device, owner.handle(), owner))
        }
    }

    /// The `cl_command_queue`, which lasts as long as the stream. Unlike [`Stream::raw`], it is a real handle for the
    /// default stream too. Blocks only to make the context.
    pub fn cl_queue(&self) -> Result<*mut c_void> {
        Ok(self.device().as_opencl()?.queue(self.raw())?.raw())
    }
}
