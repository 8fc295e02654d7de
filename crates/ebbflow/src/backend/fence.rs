//! Points in a stream, and recording them without ruining a graph capture.

use super::stream::StreamKey;
use super::{CaptureState, RawEvent, RawStream, lock};
use crate::{Device, DeviceKind, Error, Result};
use std::fmt;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

/// Whether the host may be blocked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Blocking {
    Never,
    Allowed,
}

struct Event {
    device: Device,
    raw: RawEvent,
    /// The device's count when it was made.
    resets: u32,
    /// Its stream, if that is known, and two ticks of a clock between which it was recorded.
    place: OnceLock<(StreamKey, Range<u64>)>,
    /// Fences of other devices that have to pass too.
    others: OnceLock<Vec<Fence>>,
}

impl Event {
    /// A reset destroys the event, and ends the work before it.
    fn exists(&self) -> bool {
        self.resets == self.device.resets()
    }

    fn wait(&self) -> Result<()> {
        self.device.call(|backend| backend.wait_on_host(self.raw))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // No driver call here, so a fence may be dropped under a pool's lock.
        if self.device.check_process().is_ok() {
            let mut spare_events = lock(&self.device.shared.spare_events);
            spare_events.extend(self.exists().then_some(self.raw));
        }
    }
}

/// A point in a stream that the host can poll and other streams can wait for. Clones are cheap.
#[derive(Clone)]
pub struct Fence(Arc<Event>);

impl Fence {
    /// Whether all work before the fence is done. Does not block.
    pub fn has_passed(&self) -> Result<bool> {
        self.all_events(|event| event.device.call(|backend| backend.has_passed(event.raw)))
    }

    /// Blocks the host until all work before the fence is done.
    pub fn wait(&self) -> Result<()> {
        self.all_events(|event| event.wait().map(|()| true)).map(drop)
    }

    /// Whether `test` holds for each of its events that still exists.
    fn all_events(&self, test: impl Fn(&Event) -> Result<bool>) -> Result<bool> {
        let test = |Self(event): &Self| if event.exists() { test(event) } else { Ok(true) };
        let mut others = self.0.others.get().into_iter().flatten();
        others.try_fold(test(self)?, |holds, other| Ok(holds && other.device().as_peer(|| test(other))?))
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(super) fn set_place(&self, stream: StreamKey, ticks: Range<u64>) {
        self.0.place.get_or_init(|| (stream, ticks));
    }

    /// Whether this fence is known not to pass before `other`.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        let places = self.0.place.get().zip(other.0.place.get());
        Arc::ptr_eq(&self.0, &other.0)
            || places.is_some_and(|(ours, theirs)| ours.0 == theirs.0 && ours.1.start > theirs.1.end)
    }

    /// Makes later work on `stream` wait for this fence.
    pub(crate) fn hold_back(&self, stream: RawStream) -> Result<()> {
        let device = self.device();
        let is_cuda = |device: &Device| device.info().kind == DeviceKind::Cuda;
        let hold_back = |event: &Event| match event.device == *device || is_cuda(device) && is_cuda(&event.device) {
            true => device.call(|backend| backend.wait_on_stream(event.raw, stream)),
            false => event.wait(),
        };
        self.all_events(|event| hold_back(event).map(|()| true)).map(drop)
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fence(on {:?})", self.device())
    }
}

impl Device {
    fn record(&self, stream: Option<RawStream>) -> Result<Fence> {
        let fence_of = |raw, resets| {
            let (place, others) = Default::default();
            Fence(Arc::new(Event { device: self.clone(), raw, resets, place, others }))
        };
        self.check_process()?;
        // With no context there is no work, and an event would make one. This passes for an earlier context's.
        if self.shared.backend.lacks_context() {
            return Ok(fence_of(0, self.resets().wrapping_sub(1)));
        }
        let spare = lock(&self.shared.spare_events).pop();
        let raw = spare.map_or_else(|| self.call(|backend| backend.create_event()), Ok)?;
        let fence = fence_of(raw, self.resets());
        self.call(|backend| backend.record(raw, stream)).map(|()| fence)
    }

    /// A fence on `stream`, or `None` if a capture rules that out.
    pub(crate) fn fence_stream(&self, stream: RawStream) -> Result<Option<Fence>> {
        let runs = || Ok::<_, Error>(self.call(|backend| backend.capture_state(stream))? == CaptureState::None);
        if !runs()? {
            return Ok(None);
        }
        let fence = match self.record(Some(stream)) {
            Err(Error::Unsupported(_)) => return self.fence_all_streams(),
            fence => fence?,
        };
        // Another thread may have begun capturing in between, and polling a captured event ruins the capture.
        Ok(runs()?.then_some(fence))
    }

    /// A fence after all streams, or `None` during a capture. Blocks the host on a driver that has no such fence.
    pub(crate) fn fence_all_streams(&self) -> Result<Option<Fence>> {
        self.fence_device(Blocking::Allowed)
    }

    /// A fence after all streams of this device and of `peers`, or `None` if a capture or `blocking` rules that out.
    pub(crate) fn fence_with(&self, peers: &[Device], blocking: Blocking) -> Result<Option<Fence>> {
        let Some(fence) = self.fence_device(blocking)? else { return Ok(None) };
        let mut others = Vec::with_capacity(peers.len());
        for peer in peers {
            match peer.as_peer(|| peer.fence_device(blocking)) {
                Ok(None) => return Ok(None),
                // Its context is gone, and so is its work.
                Err(Error::ShutDown) => {}
                other => others.extend(other?),
            }
        }
        fence.0.others.get_or_init(|| others);
        Ok(Some(fence))
    }

    fn fence_device(&self, blocking: Blocking) -> Result<Option<Fence>> {
        self.check_process()?;
        if !self.can_mark_all_streams() && blocking == Blocking::Never || self.sees_a_capture()? {
            return Ok(None);
        }
        let _no_announcement = lock(&self.shared.announcing);
        if self.is_capturing() {
            return Ok(None);
        }
        if self.can_mark_all_streams() || self.shared.backend.lacks_context() {
            match self.record(None) {
                Err(Error::Unsupported(_)) => self.shared.cannot_mark_all.store(true, Relaxed),
                fence => return fence.map(Some),
            }
        }
        if blocking == Blocking::Never {
            return Ok(None);
        }
        self.call(|backend| backend.wait_for_all_streams())?;
        // No other work is on this stream, so the fence has passed whatever is queued elsewhere from now on.
        self.record(Some(self.create_stream()?.raw())).map(Some)
    }

    /// Whether a fence on all streams can be had without blocking, as far as is known.
    pub(crate) fn can_mark_all_streams(&self) -> bool {
        !self.shared.cannot_mark_all.load(Relaxed)
    }
}
