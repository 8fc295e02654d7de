//! Allocating for callers of the CUDA driver, under the driver's own rule of stream order.

use super::gpus::Gpu;
use super::graphs;
use super::library::Library;
use super::raw_pool::Entry;
use crate::sync::Weak;
use crate::{Device, Result};

impl Gpu {
    /// Allocates in the order of `stream`, or with none, memory that any stream may use at once. `bytes` is not zero.
    /// Blocks as [`crate::Pool::alloc`] does.
    ///
    /// # Safety
    /// `stream` is a stream of this GPU during this call.
    pub unsafe fn alloc_as_driver(&self, bytes: u64, stream: Option<usize>) -> Result<u64> {
        graphs::catch_up();
        // SAFETY: passed on to the caller.
        let stream = stream.map(|handle| unsafe { self.stream(handle, false) });
        // A library makes its lasting state at first use, and knows nothing of the tag that is open then.
        Ok(self.keep(self.pool.alloc_unrouted(bytes, stream.as_ref())?, Library::Driver))
    }

    /// Frees what [`Gpu::alloc_as_driver`] gave, after the work now on `stream` alone, or with none, on all streams.
    /// Blocks as the drop of a block does.
    ///
    /// # Safety
    /// `stream` is a stream of this GPU during this call.
    pub unsafe fn free_as_driver(&self, address: u64, stream: Option<usize>) -> Result<()> {
        self.raw().blocks.take(address, Library::Driver, |Entry { mut block, .. }| match stream {
            // SAFETY: passed on to the caller.
            Some(handle) => block.free_after(&unsafe { self.stream(handle, false) }),
            None => {
                block.mark_used_everywhere();
                Ok(())
            }
        })
    }
}

/// Keeps the pools of a GPU from ruining a capture, for as long as the result lives. The graph gets no arena, since the
/// driver allocates for it. Opens no pool.
pub fn notice_capture(ordinal: u32) -> Result<impl Send + Sync + use<>> {
    let device = Device::cuda(ordinal)?;
    device.check_process().map(|()| device.announce_capture(Weak::<()>::new()))
}
