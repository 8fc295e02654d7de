//! Device memory in the form that cudarc takes.

use super::errors;
use super::order::Loan;
use crate::buffer::resolve;
use crate::{DeviceGuard, Result, Stream};
use bytemuck::Pod;
use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, LaunchArgs, PushKernelArg, SyncOnDrop};
use std::ops::Range;
use std::sync::Arc;

/// Values on a device, lent to one cudarc stream to read.
///
/// That stream first waits for the memory's own stream. When the slice is dropped, the memory's own stream waits
/// for that one, so later work and the free come after every use. Both waits are on the device, and if the two
/// streams are the same there are none. A slice that is leaked leaves the second wait out.
///
/// **Launch kernels on the stream that the slice is lent to**, since cudarc does not tell an argument where it is
/// going. Copies and library calls on any other stream are ordered, by blocking the host before and after.
///
/// cudarc cannot write through it:
/// ```compile_fail,E0277
/// # fn f(buffer: &ebbflow::Buffer<u8>, stream: &std::sync::Arc<cudarc::driver::CudaStream>) {
/// stream.memset_zeros(&mut buffer.lend(stream).unwrap());
/// # }
/// ```
#[derive(Debug)]
pub struct Slice<'a, T: Pod> {
    address: CUdeviceptr,
    len: usize,
    loan: Loan<'a>,
    /// After the loan, so that it ends after it.
    guard: Ending<'a, T>,
}

/// Like [`Slice`], to read and write.
#[derive(Debug)]
pub struct SliceMut<'a, T: Pod>(pub(super) Slice<'a, T>);

/// Ends a guard on its own stream, which is known to be alive.
#[derive(Debug)]
struct Ending<'a, T: Pod>(Option<DeviceGuard<'a, T>>);

impl<T: Pod> Drop for Ending<'_, T> {
    fn drop(&mut self) {
        if let Some(guard) = self.0.take() {
            let stream = guard.stream().clone();
            // This fails only for another stream.
            let _ = guard.end_on(&stream);
        }
    }
}

impl<'a, T: Pod> Slice<'a, T> {
    pub(super) fn new(address: u64, len: usize, home: &Stream, user: &'a Arc<CudaStream>) -> Result<Self> {
        Ok(Self { address, len, loan: Loan::new(home, user)?, guard: Ending(None) })
    }

    /// A slice that ends `guard`, which was taken on `user`.
    pub(super) fn owning(guard: DeviceGuard<'a, T>, user: &'a Arc<CudaStream>) -> Result<Self> {
        let mut slice = Self::new(guard.address(), guard.len(), guard.stream(), user)?;
        slice.guard = Ending(Some(guard));
        Ok(slice)
    }

    /// Only the values in `range`, which must be within the slice. Does not block.
    pub fn narrow(mut self, range: Range<usize>) -> Result<Self> {
        let range = resolve(range, self.len)?;
        self.address += (range.start * size_of::<T>()) as u64;
        self.len = range.len();
        Ok(self)
    }
}

impl<T: Pod> SliceMut<'_, T> {
    /// Only the values in `range`, which must be within the slice. Does not block.
    pub fn narrow(self, range: Range<usize>) -> Result<Self> {
        self.0.narrow(range).map(Self)
    }
}

impl<T: Pod> DeviceSlice<T> for Slice<'_, T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.loan.user
    }
}

impl<T: Pod> DeviceSlice<T> for SliceMut<'_, T> {
    fn len(&self) -> usize {
        self.0.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        self.0.loan.user
    }
}

impl<T: Pod> DevicePtr<T> for Slice<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        if *stream == **self.loan.user {
            return (self.address, SyncOnDrop::Sync(None));
        }
        // This stream may be gone by the end of the loan, so its work is waited for at once.
        if let Err(error) = self.loan.settle() {
            errors::record(stream, &error);
        }
        (self.address, SyncOnDrop::sync_stream(stream))
    }
}

impl<T: Pod> DevicePtr<T> for SliceMut<'_, T> {
    fn device_ptr<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

impl<T: Pod> DevicePtrMut<T> for SliceMut<'_, T> {
    fn device_ptr_mut<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
        self.0.device_ptr(stream)
    }
}

// SAFETY: the argument is the address, which stays borrowed for as long as the launch can read it.
unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b Slice<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b Slice<'_, T>) -> &mut Self {
        self.arg(&slice.address)
    }
}

// SAFETY: as for `Slice`.
unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b SliceMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b SliceMut<'_, T>) -> &mut Self {
        self.arg(&slice.0)
    }
}

// SAFETY: as for `Slice`.
unsafe impl<'a, 'b: 'a, T: Pod> PushKernelArg<&'b mut SliceMut<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, slice: &'b mut SliceMut<'_, T>) -> &mut Self {
        self.arg(&slice.0)
    }
}
