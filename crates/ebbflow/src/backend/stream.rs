//! Queues of device work, ebbflow's own or the caller's.

use super::device::unique_id;
use super::{CaptureState, RawStream};
use crate::{Device, DeviceKind, Error, Fence, Result};
use std::any::Any;
use std::fmt;
use std::num::NonZeroU8;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};

const CUDA_LEGACY: RawStream = 1;
const CUDA_PER_THREAD: RawStream = 2;

/// What tells one stream from every other, since handles are reused. The low two bits say who numbered it, and
/// the top byte is the library of a strict stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamKey(u64);

impl StreamKey {
    /// Stands for all the streams of a device together.
    pub const ALL: Self = Self(0);
    /// A borrowed stream, until the driver is asked.
    const UNKNOWN: Self = Self(4);

    fn kept(id: u64) -> Self {
        Self(id << 2 | 1)
    }

    fn from_driver(id: u64) -> Self {
        Self(id << 2 | 2)
    }

    fn from_handle(raw: RawStream) -> Self {
        Self((raw as u64) << 2 | 3)
    }

    /// Zero unless the stream is strict.
    fn library(self) -> u8 {
        (self.0 >> 56) as u8
    }

    fn with_library(self, library: u8) -> Self {
        Self(self.0 << 8 >> 8 | u64::from(library) << 56)
    }

    /// The key of the same stream once it is [strict](Stream::strict).
    pub fn of_library(self, library: NonZeroU8) -> Self {
        self.with_library(library.get())
    }

    /// The key of the stream itself, whichever library uses it.
    pub fn plain(self) -> Self {
        self.with_library(0)
    }

    /// Whether what is freed on the stream leaves it only after all streams. See [`Stream::strict`].
    pub fn is_strict(self) -> bool {
        self.library() != 0
    }
}

enum Life {
    Created,
    /// Alive for as long as this is.
    Kept(#[expect(dead_code, reason = "only held")] Box<dyn Any + Send + Sync>),
    /// Valid only during the calls that it is passed to. One that was adopted and that the device refused is too, so
    /// that each use asks again and says why.
    Borrowed(#[expect(dead_code, reason = "only held")] Option<Box<dyn Any + Send + Sync>>),
}

struct Inner {
    key: StreamKey,
    lane_hint: AtomicU32,
    raw: RawStream,
    device: Device,
    life: Life,
}

/// A queue of work on a device. Clones are cheap and refer to the same stream.
///
/// Every graph capture on the device must be announced with [`Arena::begin_capture`](crate::Arena::begin_capture).
/// Otherwise the pool may ruin it, or hand the graph memory that is reused. Only on a [borrowed](Stream::borrow)
/// stream does the pool notice an unannounced capture, and refuse to allocate.
#[derive(Clone)]
pub struct Stream(Arc<Inner>);

pub(super) struct WeakStream(Weak<Inner>);

impl WeakStream {
    pub fn upgrade(&self) -> Option<Stream> {
        self.0.upgrade().map(Stream)
    }

    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl Device {
    /// A new stream that does not synchronise with the default one. Does not block.
    pub fn create_stream(&self) -> Result<Stream> {
        let raw = self.call(|backend| backend.create_stream())?;
        Ok(Stream::new(self, raw, StreamKey::kept(unique_id()), Life::Created))
    }

    /// The stream that always exists: on CUDA, the legacy default stream. Does not block.
    pub fn default_stream(&self) -> Stream {
        Stream::new(self, 0, StreamKey::kept(self.shared.id), Life::Kept(Box::new(())))
    }

    /// The key that a borrowed handle stands for right now, unless a capture or a failure needs a closer look.
    pub(crate) fn peek_at_stream(&self, raw: RawStream) -> Option<StreamKey> {
        let id = (!self.may_be_capturing()).then(|| self.call(|backend| backend.running_stream_id(raw)))?;
        id.ok().flatten().map(StreamKey::from_driver)
    }
}

impl Stream {
    fn new(device: &Device, raw: RawStream, key: StreamKey, life: Life) -> Self {
        let inner = Inner { key, lane_hint: AtomicU32::new(0), raw, device: device.clone(), life };
        if inner.is_counted() {
            device.shared.kept_streams.fetch_add(1, Relaxed);
        }
        Self(Arc::new(inner))
    }

    /// Wraps the caller's stream, which `owner` keeps alive. It is as fast as one that ebbflow made. Adopt a
    /// stream once and clone the result: two adoptions count as two streams. Does not block.
    ///
    /// CUDA's per-thread handle names a different stream on each thread, so it is [borrowed](Stream::borrow).
    /// Every use of an out-of-order OpenCL queue fails.
    ///
    /// # Safety
    /// `raw` must be a stream of `device`'s context, and stay valid until `owner` is dropped.
    pub unsafe fn adopt(device: &Device, raw: usize, owner: impl Any + Send + Sync) -> Self {
        if let Some(stream) = Self::special(device, raw) {
            return stream;
        }
        // OpenCL can fence only the queues that it has been shown.
        if device.info().kind == DeviceKind::OpenCl && device.call(|backend| backend.stream_id(raw)).is_err() {
            return Self::new(device, raw, StreamKey::UNKNOWN, Life::Borrowed(Some(Box::new(owner))));
        }
        Self::new(device, raw, StreamKey::kept(unique_id()), Life::Kept(Box::new(owner)))
    }

    /// Wraps a handle that may be destroyed or reused between calls. The pool asks the driver about it at
    /// every call and never touches it afterwards, which is slower. Does not block.
    ///
    /// # Safety
    /// `raw` must be a stream of `device`'s context whenever the result is passed to ebbflow, or a method of
    /// a [`Buffer`](crate::Buffer) or [`Workspace`](crate::Workspace) on it is called.
    /// It need not be when a block or buffer is dropped.
    pub unsafe fn borrow(device: &Device, raw: usize) -> Self {
        Self::special(device, raw).unwrap_or_else(|| Self::new(device, raw, StreamKey::UNKNOWN, Life::Borrowed(None)))
    }

    /// This stream under the rule of PyTorch's and CuPy's own allocators, which their programs rely on without marking
    /// anything. A freed block serves the same stream of the same `library` at once. It goes anywhere else, the driver
    /// included, only after all work queued before the free has ended, on every stream of the device and of its peers.
    ///
    /// A request on the result never makes the stream wait. It blocks the host only when the alternative is to run out,
    /// so busy streams each hold their own memory. Mark blocks with the plain stream. Does not block.
    #[must_use]
    pub fn strict(&self, library: NonZeroU8) -> Self {
        let (key, owner) = (self.key().with_library(library.get()), Box::new(self.clone()));
        if self.is_borrowed() {
            return Self::new(self.device(), self.raw(), key, Life::Borrowed(Some(owner)));
        }
        let strict = Self::new(self.device(), self.raw(), key, Life::Kept(owner));
        self.device().watch_for_captures(WeakStream(Arc::downgrade(&strict.0)));
        strict
    }

    fn special(device: &Device, raw: RawStream) -> Option<Self> {
        match (device.info().kind, raw) {
            (_, 0) | (DeviceKind::Cuda | DeviceKind::Sim, CUDA_LEGACY) => Some(device.default_stream()),
            (DeviceKind::Cuda | DeviceKind::Sim, CUDA_PER_THREAD) => {
                Some(Self::new(device, raw, StreamKey::UNKNOWN, Life::Borrowed(None)))
            }
            _ => None,
        }
    }

    /// The driver's handle, such as a `CUstream` or `cl_command_queue`. It is 0 for the default stream.
    pub fn raw(&self) -> usize {
        self.0.raw
    }

    /// The device that runs this stream.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// A fence after the work queued so far. Does not block.
    pub fn fence(&self) -> Result<Fence> {
        let before = unique_id();
        let fence = self.device().fence_stream(self.raw())?.ok_or(Error::Capturing("fencing a capturing stream"))?;
        if !self.is_borrowed() {
            fence.set_place(self.key(), before..unique_id());
        }
        Ok(fence)
    }

    /// Makes work queued from now on wait for `fence`. Fails if the stream is capturing, since a graph cannot wait
    /// for work outside it. Does not block the host.
    pub fn wait_for(&self, fence: &Fence) -> Result<()> {
        self.device().check_same(fence.device())?;
        self.refuse_capture("making a capturing stream wait for a fence")?;
        fence.hold_back(self.raw())
    }

    /// Blocks the host until the work queued so far is done.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_capture("waiting for a capturing stream")?;
        self.device().call(|backend| backend.wait_for_stream(self.raw()))
    }

    /// Queues `job` to run on the host in stream order; on the host device this is how kernels run. The job
    /// must not call into the device. A panic in it is printed and goes no further. Does not block.
    pub fn run_on_host(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        self.refuse_capture("a host job runs once, and a graph many times")?;
        let job = Box::new(move || drop(catch_unwind(AssertUnwindSafe(job))));
        self.device().call(|backend| backend.run_on_host(job, self.raw()))
    }

    /// Runs `job` once the graph that this stream is capturing, its copies and their launches are all gone. The job
    /// runs on any thread, and must not call into the device or drop anything of ebbflow's. If this fails, it runs at
    /// once or never. CUDA only. Does not block.
    pub fn run_after_graph(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let job = Box::new(move || drop(catch_unwind(AssertUnwindSafe(job))));
        self.device().call(|backend| backend.run_after_graph(job, self.raw()))
    }

    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.0.life, Life::Borrowed(_))
    }

    /// The calling thread, if the handle names another stream on every other.
    pub(crate) fn only_thread(&self) -> Option<ThreadId> {
        (self.is_borrowed() && self.raw() == CUDA_PER_THREAD).then(|| thread::current().id())
    }

    /// The key of a stream that is kept alive. A borrowed stream's matches nothing.
    #[inline(always)]
    pub(crate) fn key(&self) -> StreamKey {
        self.0.key
    }

    /// Where a pool last found this stream's free lists. It is only a guess, since pools share it.
    #[inline(always)]
    pub(crate) fn lane_hint(&self) -> &AtomicU32 {
        &self.0.lane_hint
    }

    /// Fails, naming `action`, if work on the stream would go into a graph or ruin a capture.
    pub(crate) fn refuse_capture(&self, action: &'static str) -> Result<()> {
        match self.capture_state(self.device())? {
            CaptureState::None => Ok(()),
            _ => Err(Error::Capturing(action)),
        }
    }

    pub(crate) fn capture_state(&self, via: &Device) -> Result<CaptureState> {
        via.call(|backend| backend.capture_state(self.raw()))
    }

    /// The key that a borrowed handle stands for right now.
    pub(crate) fn ask_key(&self, via: &Device, state: CaptureState) -> Result<StreamKey> {
        let key = match state {
            // Asking for the id would ruin the capture, and the handle cannot die during it.
            CaptureState::Active(_) => StreamKey::from_handle(self.raw()),
            _ => StreamKey::from_driver(via.call(|backend| backend.stream_id(self.raw()))?),
        };
        Ok(key.with_library(self.key().library()))
    }
}

impl Inner {
    /// For [`Device::keeps_streams`].
    fn is_counted(&self) -> bool {
        self.raw != 0 && !matches!(self.life, Life::Borrowed(_))
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.is_counted() {
            self.device.shared.kept_streams.fetch_sub(1, Relaxed);
        }
        if matches!(self.life, Life::Created) {
            let raw = self.raw;
            self.device.retire(move |device| device.call(|backend| backend.destroy_stream(raw)));
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({:#x} on {:?})", self.raw(), self.device())
    }
}
