//! The ways to lend device memory to cudarc.

use super::{Slice, SliceMut};
use crate::{Buffer, DeviceGuard, Pool, Result, Synced, Workspace};
use bytemuck::Pod;
use cudarc::driver::CudaStream;
use std::ops::RangeBounds;
use std::sync::Arc;

/// With cudarc. A [borrowed](crate::Stream::borrow) stream of the buffer must stay valid while it is lent.
impl<T: Pod> Buffer<T> {
    /// The values, for work on `stream` to read. It fails if `stream` is of another context, or if a capture has
    /// only one of the two streams. Does not block.
    pub fn lend<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<Slice<'a, T>> {
        Slice::new(self.address(), self.len(), self.stream(), stream)
    }

    /// Like [`Buffer::lend`], to read and write.
    pub fn lend_mut<'a>(&'a mut self, stream: &'a Arc<CudaStream>) -> Result<SliceMut<'a, T>> {
        self.lend(stream).map(SliceMut)
    }
}

/// With cudarc.
impl Workspace {
    /// All the bytes that are reserved, as [`Buffer::lend_mut`] gives them. Does not block.
    pub fn lend_mut<'a>(&'a mut self, stream: &'a Arc<CudaStream>) -> Result<SliceMut<'a, u8>> {
        Slice::new(self.address(), self.len() as usize, self.stream(), stream).map(SliceMut)
    }
}

/// With cudarc.
impl<T: Pod> DeviceGuard<'_, T> {
    /// The values, as [`Buffer::lend`] gives them. To write, use [`Synced::lend_mut`]. Does not block.
    pub fn lend<'a>(&'a self, stream: &'a Arc<CudaStream>) -> Result<Slice<'a, T>> {
        Slice::new(self.address(), self.len(), self.stream(), stream)
    }
}

/// Guards that cudarc takes as device slices. These block the host only for work on another device.
impl<T: Pod> Synced<T> {
    /// [`Synced::read_on`] for cudarc.
    pub fn lend<'a>(
        &'a self,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &'a Arc<CudaStream>,
    ) -> Result<Slice<'a, T>> {
        Slice::owning(self.read_on(range, pool, &super::stream(stream)?)?, stream)
    }

    /// [`Synced::write_on`] for cudarc.
    pub fn lend_mut<'a>(
        &'a mut self,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &'a Arc<CudaStream>,
    ) -> Result<SliceMut<'a, T>> {
        Slice::owning(self.write_on(range, pool, &super::stream(stream)?)?, stream).map(SliceMut)
    }

    /// [`Synced::overwrite_on`] for cudarc.
    pub fn lend_to_overwrite<'a>(
        &'a mut self,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &'a Arc<CudaStream>,
    ) -> Result<SliceMut<'a, T>> {
        Slice::owning(self.overwrite_on(range, pool, &super::stream(stream)?)?, stream).map(SliceMut)
    }
}
