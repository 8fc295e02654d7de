//! OpenCL cannot pin memory that exists. It gives out its own: a buffer in host memory that stays mapped.

use super::api::{self, Event, Object, failed};
use super::{OpenCl, unknown};
use crate::Result;
use crate::backend::lock;
use opencl3::command_queue::{enqueue_map_buffer, enqueue_unmap_mem_object};
use opencl3::memory::{CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR};
use opencl3::types::CL_BLOCKING;
use std::ptr::{null, null_mut};

/// What a host pool needs, which is more than some drivers give.
const ALIGNMENT: u64 = 512;

pub(super) struct Pinned {
    buffer: Object,
    mapped_at: usize,
}

impl OpenCl {
    /// Blocks the host while the driver pins it.
    pub(super) fn map_host_buffer(&self, len: u64) -> Result<u64> {
        let len = len.saturating_add(ALIGNMENT);
        let (buffer, queue) = (self.create_buffer(CL_MEM_ALLOC_HOST_PTR, len)?, self.session()?.service.raw());
        let (mut start, access) = (null_mut(), CL_MAP_READ | CL_MAP_WRITE);
        // SAFETY: maps all of a buffer that nothing else knows of, and writes one pointer.
        unsafe {
            let queued =
                enqueue_map_buffer(queue, buffer.raw(), CL_BLOCKING, access, 0, len as usize, &mut start, 0, null());
            Event::new("clEnqueueMapBuffer", queued).map_err(api::as_exhaustion)?;
        }
        let mapped_at = start.expose_provenance();
        let address = (mapped_at as u64).next_multiple_of(ALIGNMENT);
        lock(&self.pinned).insert(address, Pinned { buffer, mapped_at });
        Ok(address)
    }

    /// Blocks the host while the driver unpins it.
    pub(super) fn unmap_host_buffer(&self, address: u64) -> Result<()> {
        let queue = self.session()?.service.raw();
        let pinned = lock(&self.pinned).remove(&address).ok_or_else(|| unknown("pinned memory"))?;
        // SAFETY: this is the buffer's one mapping, and its owner has done with it.
        match unsafe { enqueue_unmap_mem_object(queue, pinned.buffer.raw(), api::raw(pinned.mapped_at), 0, null()) } {
            Ok(event) => {
                // SAFETY: the call made the event. The mapping is gone however the wait ends.
                let _ = unsafe { Event::new("clEnqueueUnmapMemObject", Ok(event)) }.and_then(|event| event.wait());
                Ok(())
            }
            Err(code) => {
                lock(&self.pinned).insert(address, pinned);
                Err(failed("clEnqueueUnmapMemObject")(code))
            }
        }
    }
}
