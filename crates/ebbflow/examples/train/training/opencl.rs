//! Builds and launches OpenCL C, as a program with kernels of its own would.

use super::Outcome;
use ebbflow::opencl::ClMem;
use ebbflow::{Device, Stream};
use opencl3::command_queue::enqueue_nd_range_kernel;
use opencl3::context::Context;
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use std::mem::ManuallyDrop;
use std::ptr::null;

pub struct Program(opencl3::program::Program);

impl Program {
    pub fn build(device: &Device, source: &str) -> Outcome<Self> {
        // The context is ebbflow's to release.
        let context = ManuallyDrop::new(Context::new(device.cl_context()?, &[device.cl_device_id()?]));
        Ok(Self(opencl3::program::Program::create_and_build_from_source(&context, source, "")?))
    }

    /// # Safety
    /// The kernel must take each buffer and its offset, and then exactly these 64-bit values. It may use only memory
    /// that is lent to `stream`.
    pub unsafe fn launch(
        &self,
        name: &str,
        items: usize,
        buffers: &[(ClMem, u64)],
        values: &[u64],
        stream: &Stream,
    ) -> Outcome<()> {
        let kernel = Kernel::create(&self.0, name)?;
        // SAFETY: the caller vouches for the arguments, and the buffers are kept until the kernel is queued.
        unsafe {
            for (index, (buffer, offset)) in (0..).step_by(2).zip(buffers) {
                kernel.set_arg(index, &buffer.raw())?;
                kernel.set_arg(index + 1, offset)?;
            }
            for (index, value) in (2 * buffers.len() as u32..).zip(values) {
                kernel.set_arg(index, value)?;
            }
            // Some drivers compile a kernel anew for each size of work group.
            let queued = enqueue_nd_range_kernel(stream.cl_queue()?, kernel.get(), 1, null(), &items, &1, 0, null());
            Event::new(queued.map_err(ClError)?);
        }
        Ok(())
    }
}
