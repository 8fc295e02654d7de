//! NVIDIA GPUs, through the driver alone.
//!
//! Stream and event handles are valid by construction: ebbflow made them, or the caller vouched for them
//! in an `unsafe` constructor.

mod api;
mod callbacks;
mod context;
mod discover;
mod events;
mod kernels;
mod paging;
mod pinning;
mod ranges;
pub(crate) mod registry;

pub(super) use discover::{count, current_ordinal};

use super::host::{limits, memory::pointer};
use super::{Backend, CaptureState, HostJob, PageFeatures, Paging, RawEvent, RawStream, Work};
use crate::{DeviceInfo, Error, Result};
use api::{CAPTURE_IMPLICIT, NOT_READY, PEER_ACCESS_ALREADY_ENABLED, driver};
use context::Context;
use std::ffi::{c_int, c_uint};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const NON_BLOCKING_STREAM: c_uint = 1;
const UNTIMED_EVENT: c_uint = 2;
const CAPTURE_ACTIVE: c_int = 1;
const ALIGNMENT: u64 = 512;

struct Cuda {
    info: DeviceInfo,
    features: PageFeatures,
    tried_features: OnceLock<Option<PageFeatures>>,
    /// The NUMA node to make host pages on, if the driver has those.
    host_page_node: Option<c_int>,
    /// Whether its memory is the host's.
    is_integrated: bool,
    /// Whether the driver locks memory that it did not allocate, as far as is known.
    registers: AtomicBool,
    /// Whether kernels can use pinned memory at its host address.
    reads_pinned: bool,
    context: Context,
    kernels: kernels::Kernels,
}

impl Backend for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        let (context, mut free, mut total) = (self.context.enter()?, 0, 0);
        // SAFETY: writes two sizes.
        unsafe { driver!(context.api, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        // The driver counts the page cache as used, though the system gives that up on demand.
        let reclaimable = self.is_integrated.then(limits::available).flatten().unwrap_or(0);
        Ok(reclaimable.min(total as u64).max(free as u64))
    }

    fn hold_context(&self, holds: bool) -> Result<bool> {
        self.context.api.check_running().and_then(|()| self.context.hold(holds))
    }

    fn lacks_context(&self) -> bool {
        self.context.is_absent()
    }

    fn forget_context(&self) {
        self.context.forget();
        self.kernels.forget();
        pinning::forget(self.context.device);
    }

    fn alloc_chunk(&self, len: u64) -> Result<u64> {
        let (context, mut address) = (self.context.enter()?, 0);
        // SAFETY: writes one address.
        unsafe { driver!(context.api, cuMemAlloc_v2(&mut address, len as usize)) }?;
        Ok(address)
    }

    fn free_chunk(&self, address: u64) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the chunk's owner frees it once, when no work uses it.
        unsafe { driver!(context.api, cuMemFree_v2(address)) }.map(drop)
    }

    fn share_chunks(&self, peer: u32) -> Result<()> {
        let ours = self.context.enter()?.handle;
        let theirs = Context::new(self.context.api, peer as c_int, None).enter()?;
        // SAFETY: both contexts are alive.
        unsafe { driver!(theirs.api, cuCtxEnablePeerAccess(ours, 0) or PEER_ACCESS_ALREADY_ENABLED) }.map(drop)
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.info.page_size.map(|_| self as _)
    }

    fn alloc_pinned(&self, len: u64) -> Result<Option<u64>> {
        if self.registers.load(Relaxed) { Ok(None) } else { pinning::alloc(&self.context.enter()?, len).map(Some) }
    }

    unsafe fn pin(&self, address: u64, len: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        let result = unsafe { pinning::pin(&self.context.enter()?, address, len) };
        self.registers.fetch_and(!matches!(result, Err(Error::Unsupported(_))), Relaxed);
        result
    }

    fn unpin(&self, address: u64) -> Result<()> {
        pinning::unpin(&self.context.enter()?, address)
    }

    fn host_node(&self) -> Option<u32> {
        discover::host_node(self.context.api, self.context.device)
    }

    fn create_stream(&self) -> Result<RawStream> {
        let (context, mut stream) = (self.context.enter()?, 0);
        // SAFETY: writes one handle.
        unsafe { driver!(context.api, cuStreamCreate(&mut stream, NON_BLOCKING_STREAM)) }?;
        Ok(stream)
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the stream's owner destroys it once.
        unsafe { driver!(context.api, cuStreamDestroy_v2(stream)) }.map(drop)
    }

    fn stream_id(&self, stream: RawStream) -> Result<u64> {
        let (context, mut id) = (self.context.enter()?, 0);
        // SAFETY: the stream is valid, and the call writes one integer.
        unsafe { driver!(context.api, cuStreamGetId(stream, &mut id)) }?;
        Ok(id)
    }

    /// Neither call needs the context entered, which would cost three more.
    fn running_stream_id(&self, stream: RawStream) -> Result<Option<u64>> {
        let (api, mut status, mut id) = (self.context.api, 0, 0);
        api.check_running()?;
        // SAFETY: the stream is valid, and each call writes one integer.
        unsafe {
            if driver!(api, cuStreamIsCapturing(stream, &mut status) or CAPTURE_IMPLICIT)? != 0 || status != 0 {
                return Ok(None);
            }
            driver!(api, cuStreamGetId(stream, &mut id)).map(|_| Some(id))
        }
    }

    fn capture_state(&self, stream: RawStream) -> Result<CaptureState> {
        if self.context.is_absent() {
            return Ok(CaptureState::None);
        }
        let (context, mut status, mut id) = (self.context.enter()?, 0, 0);
        // SAFETY: the stream is valid, and the call writes one integer.
        if unsafe { driver!(context.api, cuStreamIsCapturing(stream, &mut status) or CAPTURE_IMPLICIT) }? != 0 {
            return Ok(CaptureState::Blocked);
        }
        if status == CAPTURE_ACTIVE {
            let (api, none) = (context.api, null_mut());
            // SAFETY: the stream is valid, the call writes two integers, and the other outputs are optional.
            unsafe { driver!(api, cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, none, none, none)) }?;
        }
        // A ruined capture has no id, but lasts until it is ended.
        Ok(if status == 0 { CaptureState::None } else { CaptureState::Active(id) })
    }

    fn create_event(&self) -> Result<RawEvent> {
        let (context, mut event) = (self.context.enter()?, 0);
        // SAFETY: writes one handle.
        unsafe { driver!(context.api, cuEventCreate(&mut event, UNTIMED_EVENT)) }?;
        Ok(event)
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the event's owner destroys it once.
        unsafe { driver!(context.api, cuEventDestroy_v2(event)) }.map(drop)
    }

    fn record(&self, event: RawEvent, stream: Option<RawStream>) -> Result<()> {
        events::record(&self.context, event, stream)
    }

    fn wait_for_all_streams(&self) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: takes no pointer.
        unsafe { driver!(context.api, cuCtxSynchronize()) }.map(drop)
    }

    fn has_passed(&self, event: RawEvent) -> Result<bool> {
        let context = self.context.enter()?;
        // SAFETY: the event is valid.
        Ok(unsafe { driver!(context.api, cuEventQuery(event) or NOT_READY) }? == 0)
    }

    fn wait_on_host(&self, event: RawEvent) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the event is valid.
        unsafe { driver!(context.api, cuEventSynchronize(event)) }.map(drop)
    }

    fn wait_for_stream(&self, stream: RawStream) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the stream is valid.
        unsafe { driver!(context.api, cuStreamSynchronize(stream)) }.map(drop)
    }

    fn wait_on_stream(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: both handles are valid.
        unsafe { driver!(context.api, cuStreamWaitEvent(stream, event, 0)) }.map(drop)
    }

    fn run_on_host(&self, job: HostJob, stream: RawStream) -> Result<()> {
        callbacks::in_stream_order(&self.context.enter()?, job, stream)
    }

    fn run_after_graph(&self, job: HostJob, stream: RawStream) -> Result<()> {
        callbacks::after_graph(&self.context.enter()?, job, stream)
    }

    unsafe fn enqueue(&self, work: Work, stream: RawStream) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the stream is valid, and the caller vouches for the memory.
        unsafe {
            match work {
                Work::Fill { address, len, byte } => {
                    driver!(context.api, cuMemsetD8Async(address, byte, len as usize, stream)).map(drop)
                }
                Work::Repeat { address, len, word } => self.repeat(&context, address, len, word, stream),
                Work::Upload { to, from, len } => {
                    driver!(context.api, cuMemcpyHtoDAsync_v2(to, pointer(from), len as usize, stream)).map(drop)
                }
                Work::Download { to, from, len } => {
                    driver!(context.api, cuMemcpyDtoHAsync_v2(pointer(to), from, len as usize, stream)).map(drop)
                }
                Work::Copy { to, from, len } => {
                    driver!(context.api, cuMemcpyDtoDAsync_v2(to, from, len as usize, stream)).map(drop)
                }
                Work::WritePattern { address, len, seed } => {
                    self.kernels.pattern(&context, [address, len, seed, 0], stream)
                }
                Work::CheckPattern { address, len, seed, verdict } => {
                    self.kernels.pattern(&context, [address, len, seed, verdict], stream)
                }
            }
        }
    }

    unsafe fn fill_many(&self, ranges: &[(u64, u64)], byte: u8, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.fill_ranges(&self.context.enter()?, ranges, u64::from_le_bytes([byte; 8]), stream) }
    }

    unsafe fn enqueue_many(&self, batch: &[Work], stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.copy_ranges(&self.context.enter()?, batch, stream) }
    }

    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the slice stays borrowed until the stream is done, and the caller vouches for `to`.
        unsafe {
            driver!(context.api, cuMemcpyHtoDAsync_v2(to, from.as_ptr(), from.len(), stream))?;
            driver!(context.api, cuStreamSynchronize(stream)).map(drop)
        }
    }

    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the slice stays borrowed until the stream is done, and the caller vouches for `from`.
        unsafe {
            driver!(context.api, cuMemcpyDtoHAsync_v2(to.as_mut_ptr(), from, to.len(), stream))?;
            driver!(context.api, cuStreamSynchronize(stream)).map(drop)
        }
    }
}
