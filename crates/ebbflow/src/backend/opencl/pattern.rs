//! The kernel for the test pattern and for far fills, which the driver compiles on first use.

use super::OpenCl;
use super::api::{self, Event, Object, Raw, failed};
use crate::Result;
use crate::backend::lock;
use opencl3::command_queue::enqueue_nd_range_kernel;
use opencl3::kernel::{self as cl, set_kernel_arg};
use opencl3::program::{build_program, create_program_with_source, release_program};
use std::ptr::{from_ref, null, null_mut};

const THREADS: usize = 256;

pub(super) struct Kernel {
    object: Object,
    group: usize,
}

impl OpenCl {
    fn build_pattern(&self) -> Result<Kernel> {
        let (context, device) = (self.session()?.context.raw(), api::raw(self.id));
        let program = create_program_with_source(context, &[include_str!("pattern.cl")]);
        // SAFETY: the new reference is ours.
        let program = unsafe { Object::own(program.map_err(failed("clCreateProgramWithSource"))?, release_program) };
        build_program(program.raw(), &[device], c"", None, null_mut()).map_err(failed("clBuildProgram"))?;
        let kernel = cl::create_kernel(program.raw(), c"pattern").map_err(failed("clCreateKernel"))?;
        // SAFETY: the new reference is ours.
        let object = unsafe { Object::own(kernel, cl::release_kernel) };
        let most = cl::get_kernel_work_group_info(kernel, device, cl::CL_KERNEL_WORK_GROUP_SIZE);
        Ok(Kernel { object, group: most.map_err(failed("clGetKernelWorkGroupInfo"))?.to_size().clamp(1, THREADS) })
    }

    /// Writes `(seed + i * step) * multiplier` as word `i`, or checks that if there is a `verdict`.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`](crate::backend::Backend::enqueue), and `queue` must be alive.
    pub(super) unsafe fn pattern(
        &self,
        [address, len, seed, step, multiplier]: [u64; 5],
        verdict: Option<u64>,
        queue: Raw,
    ) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        let data = self.reach(address, len)?;
        let verdict = verdict.map(|verdict| self.reach(verdict, 8)).transpose()?;
        let (verdict_buffer, verdict_offset) =
            verdict.as_ref().map_or((null_mut(), 0), |at| (at.buffer.raw(), at.offset));
        let buffers = [data.buffer.raw(), verdict_buffer];
        let values = [data.offset as u64, verdict_offset as u64, len, seed, step, multiplier];
        let arguments = (buffers.iter().map(|buffer| (size_of::<Raw>(), from_ref(buffer).cast())))
            .chain(values.iter().map(|value| (size_of::<u64>(), from_ref(value).cast())));

        // Arguments belong to the kernel, so it is locked until it is queued.
        let mut slot = lock(&self.pattern);
        let built = slot.take().map_or_else(|| self.build_pattern(), Ok)?;
        let Kernel { object: kernel, group } = slot.insert(built);
        let items = (len.div_ceil(8) as usize).next_multiple_of(*group);
        // SAFETY: the arguments match the kernel's eight parameters, and the caller vouches for the memory.
        unsafe {
            for (index, (size, value)) in (0..).zip(arguments) {
                set_kernel_arg(kernel.raw(), index, size, value).map_err(failed("clSetKernelArg"))?;
            }
            let queued = enqueue_nd_range_kernel(queue, kernel.raw(), 1, null(), &items, group, 0, null());
            Event::new("clEnqueueNDRangeKernel", queued).map(drop)
        }
    }
}
