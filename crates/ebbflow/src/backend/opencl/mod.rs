//! OpenCL 1.2 devices, whose driver is loaded at run time.

mod api;
mod chunks;
mod discover;
mod handles;
mod pattern;
mod pinning;
mod queues;
mod sub_buffers;
#[cfg(test)]
mod tests;
mod work;

#[cfg(test)]
pub(super) use discover::private_device;
pub use handles::ClMem;

use super::{Backend, CaptureState, HostJob, Paging, RawEvent, RawStream, Work, lock};
use crate::error::DriverErrorKind;
use crate::{DeviceInfo, Error, Result};
use api::{Event, Object, Raw, failed};
use opencl3::context::context::{create_context, release_context, retain_context};
use opencl3::device::{CL_DEVICE_PLATFORM, get_device_info};
use slab::Slab;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};

const CL_CONTEXT_PLATFORM: isize = 0x1084;

pub(crate) struct OpenCl {
    info: DeviceInfo,
    /// The `cl_device_id`.
    id: usize,
    /// Whether the driver needs the care that [`sub_buffers`] describes.
    is_nvidia: bool,
    /// Bytes in chunks, in all the contexts that ebbflow has on this device.
    committed: Arc<AtomicU64>,
    refusal: Mutex<Option<chunks::Refusal>>,
    /// For each of the core's events, the markers that it was last recorded as.
    events: Mutex<Slab<Vec<Arc<Event>>>>,
    pinned: Mutex<BTreeMap<u64, pinning::Pinned>>,
    pattern: Mutex<Option<pattern::Kernel>>,
    queues: Arc<Mutex<queues::Queues>>,
    opening: Mutex<()>,
    /// Empty until first use, so that no context appears on a device that nobody uses.
    session: OnceLock<Session>,
}

struct Session {
    /// For taking and returning memory, which must not wait behind anyone's work.
    service: Object,
    context: Object,
}

impl Session {
    /// # Safety
    /// Both handles must be valid.
    unsafe fn join(context: Raw, device: Raw) -> Result<Self> {
        // SAFETY: passed on to the caller.
        unsafe {
            let context = Object::share(context, retain_context, release_context)?;
            Ok(Self { service: queues::create(context.raw(), device)?, context })
        }
    }
}

fn unknown(what: &str) -> Error {
    DriverErrorKind::Other.error("an OpenCL call", 0, format!("no such {what}"))
}

impl OpenCl {
    fn session(&self) -> Result<&Session> {
        api::check_running()?;
        let _alone = lock(&self.opening);
        if let Some(session) = self.session.get() {
            return Ok(session);
        }
        let device = api::raw(self.id);
        let platform = get_device_info(device, CL_DEVICE_PLATFORM).map_err(failed("clGetDeviceInfo"))?.to_ptr();
        let properties = [CL_CONTEXT_PLATFORM, platform, 0];
        let context = create_context(&[device], properties.as_ptr(), None, std::ptr::null_mut());
        // SAFETY: the new context is ours, and is for this device.
        let session = unsafe {
            let context = Object::own(context.map_err(failed("clCreateContext"))?, release_context);
            Session::join(context.raw(), device)?
        };
        Ok(self.session.get_or_init(|| session))
    }

    fn markers(&self, event: RawEvent) -> Result<Vec<Arc<Event>>> {
        api::check_running()?;
        lock(&self.events).get(event).cloned().ok_or_else(|| unknown("event"))
    }
}

impl Backend for OpenCl {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn opencl(&self) -> Option<&Self> {
        Some(self)
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(self.uncommitted())
    }

    fn alloc_chunk(&self, len: u64) -> Result<u64> {
        self.commit_chunk(len)
    }

    fn free_chunk(&self, address: u64) -> Result<()> {
        chunks::free(address)
    }

    fn share_chunks(&self, _peer: u32) -> Result<()> {
        Err(Error::Unsupported("OpenCL devices cannot use each other's memory".into()))
    }

    fn paging(&self) -> Option<&dyn Paging> {
        None
    }

    fn alloc_pinned(&self, len: u64) -> Result<Option<u64>> {
        self.map_host_buffer(len).map(Some)
    }

    unsafe fn pin(&self, _address: u64, _len: u64) -> Result<()> {
        Err(Error::Unsupported("OpenCL cannot pin memory that it did not allocate".into()))
    }

    fn unpin(&self, address: u64) -> Result<()> {
        self.unmap_host_buffer(address)
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.open_queue()
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.close_queue(stream)
    }

    fn stream_id(&self, stream: RawStream) -> Result<u64> {
        self.queue(stream).map(|queue| queue.identify())
    }

    fn capture_state(&self, _stream: RawStream) -> Result<CaptureState> {
        Ok(CaptureState::None)
    }

    fn create_event(&self) -> Result<RawEvent> {
        Ok(lock(&self.events).insert(Vec::new()))
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let markers = lock(&self.events).try_remove(event);
        markers.map(drop).ok_or_else(|| unknown("event"))
    }

    fn record(&self, event: RawEvent, stream: Option<RawStream>) -> Result<()> {
        let mut markers = match stream {
            Some(stream) => vec![self.queue(stream)?.mark()?],
            None => queues::Queues::mark_all(&self.queues)?,
        };
        std::mem::swap(lock(&self.events).get_mut(event).ok_or_else(|| unknown("event"))?, &mut markers);
        Ok(())
    }

    fn has_passed(&self, event: RawEvent) -> Result<bool> {
        Event::have_passed(&self.markers(event)?)
    }

    fn wait_on_host(&self, event: RawEvent) -> Result<()> {
        self.markers(event)?.iter().try_for_each(|marker| marker.wait())
    }

    fn wait_for_stream(&self, stream: RawStream) -> Result<()> {
        self.queue(stream)?.finish()
    }

    fn wait_on_stream(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let queue = self.queue(stream)?;
        self.markers(event)?.iter().try_for_each(|marker| queue.wait_for(marker))
    }

    fn run_on_host(&self, job: HostJob, stream: RawStream) -> Result<()> {
        self.queue_job(job, &*self.queue(stream)?)
    }

    unsafe fn enqueue(&self, work: Work, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.submit([work], false, stream) }
    }

    unsafe fn fill_many(&self, ranges: &[(u64, u64)], byte: u8, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.submit(ranges.iter().map(|&(address, len)| Work::Fill { address, len, byte }), false, stream) }
    }

    unsafe fn enqueue_many(&self, batch: &[Work], stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.submit(batch.iter().copied(), false, stream) }
    }

    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()> {
        let work = Work::Upload { to, from: from.as_ptr().expose_provenance() as u64, len: from.len() as u64 };
        // SAFETY: the slice stays borrowed until it has been read, and the caller vouches for `to`.
        unsafe { self.submit([work], true, stream) }?;
        // A blocking write may return before the device has the bytes.
        self.wait_for_stream(stream)
    }

    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()> {
        let work = Work::Download { to: to.as_mut_ptr().expose_provenance() as u64, from, len: to.len() as u64 };
        // SAFETY: the slice stays borrowed until it has been written, and the caller vouches for `from`.
        unsafe { self.submit([work], true, stream) }
    }
}
