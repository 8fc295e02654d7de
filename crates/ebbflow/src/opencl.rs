//! OpenCL 1.2 devices, whose driver is loaded at run time.
//!
//! Open one with [`Device::opencl`](crate::Device::opencl), or in a context of your own with
//! [`Device::opencl_in`](crate::Device::opencl_in). Its addresses are made up: ebbflow's fills and copies take them,
//! but kernels take a [`ClMem`].

pub use crate::backend::opencl::ClMem;

use crate::{Block, Buffer, DeviceGuard, Result, Workspace};
use bytemuck::Pod;

impl Block {
    /// The block as a `cl_mem` of just its length, on an OpenCL device. Blocks only as [`ClMem`] says.
    pub fn cl_mem(&self) -> Result<ClMem<'_>> {
        ClMem::exactly(self.address(), self.len())
    }
}

impl<T: Pod> Buffer<T> {
    /// The values as a `cl_mem`, on an OpenCL device, for commands on [`Buffer::stream`]. Blocks only as [`ClMem`]
    /// says.
    pub fn cl_mem(&self) -> Result<ClMem<'_>> {
        ClMem::exactly(self.address(), bytes::<T>(self.len()))
    }
}

impl Workspace {
    /// The memory as a `cl_mem`, on an OpenCL device, for commands on [`Workspace::stream`]. Blocks only as
    /// [`ClMem`] says.
    pub fn cl_mem(&self) -> Result<ClMem<'_>> {
        ClMem::exactly(self.address(), self.len())
    }
}

impl<T: Pod> DeviceGuard<'_, T> {
    /// The values as a `cl_mem`, on an OpenCL device. It fails if the guard's range does not start at a multiple of
    /// the device's [alignment](crate::DeviceInfo::alignment). Blocks only as [`ClMem`] says.
    pub fn cl_mem(&self) -> Result<ClMem<'_>> {
        ClMem::exactly(self.address(), bytes::<T>(self.len()))
    }

    /// A `cl_mem` for any range, and the *byte* at which the values start in it. The bytes around them are not the
    /// guard's, and must be left alone. Does not block.
    pub fn cl_mem_with_offset(&self) -> Result<(ClMem<'_>, u64)> {
        self.stream().device().cl_mem_at(self.address(), bytes::<T>(self.len()))
    }
}

fn bytes<T>(len: usize) -> u64 {
    (len * size_of::<T>()) as u64
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/opencl.md")]
struct Manual;
