//! Host memory in the form that cudarc takes.
//!
//! A copy of pinned memory outlasts the call that queues it, and cudarc has no way to tell us when it ends. So the
//! host waits for each one.

use super::errors::{self, read_only};
use crate::{HostBuffer, HostGuard, HostRead, HostWrite, Result};
use bytemuck::Pod;
use cudarc::driver::{CudaStream, HostSlice, SyncOnDrop};

/// After an error cudarc gets no values, and so copies nothing.
fn until_done<S: Default>(values: Result<S>, stream: &CudaStream) -> (S, SyncOnDrop<'_>) {
    match values {
        Ok(values) => (values, SyncOnDrop::sync_stream(stream)),
        Err(error) => {
            errors::record(stream, &error);
            (S::default(), SyncOnDrop::Sync(None))
        }
    }
}

macro_rules! host_slices {
    ($($type:ty: |$this:ident| $len:expr, $read:expr, $write:expr;)*) => {$(
        /// A copy blocks the host until it is done, and cannot be captured.
        impl<T: Pod> HostSlice<T> for $type {
            fn len(&$this) -> usize {
                $len
            }

            unsafe fn stream_synced_slice<'a>(&'a $this, stream: &'a CudaStream) -> (&'a [T], SyncOnDrop<'a>) {
                until_done($read, stream)
            }

            unsafe fn stream_synced_mut_slice<'a>(
                &'a mut $this,
                stream: &'a CudaStream,
            ) -> (&'a mut [T], SyncOnDrop<'a>) {
                until_done($write, stream)
            }
        }
    )*};
}

host_slices! {
    HostBuffer<T>: |self| HostBuffer::len(self), self.as_slice(), self.as_mut_slice();
    HostRead<'_, T>: |self| self[..].len(), Ok(&self[..]), Err(read_only());
    HostWrite<'_, T>: |self| self[..].len(), Ok(&self[..]), Ok(&mut self[..]);
    HostGuard<T>: |self| self[..].len(), Ok(&self[..]), self.as_mut_slice().ok_or_else(read_only);
}
