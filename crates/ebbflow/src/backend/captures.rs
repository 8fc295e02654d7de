//! The graph captures that a device knows of, and what they rule out.

use super::stream::WeakStream;
use super::{CaptureState, lock};
use crate::{Device, Error, Result, Stream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, Weak};

/// Alive for as long as a graph may be launched.
pub(crate) type GraphLife = Weak<dyn Send + Sync>;

/// While one of these is in force, no call that would ruin a capture is made on the device.
pub(crate) struct CaptureNotice(Arc<Notice>);

pub(super) struct Notice {
    device: Device,
    is_over: AtomicBool,
    witness: OnceLock<Stream>,
}

impl CaptureNotice {
    /// Has it end by itself with the capture that `witness` is in, for a maker that will not say when that is.
    pub fn end_with(&self, witness: &Stream) {
        self.0.witness.get_or_init(|| witness.clone());
        let mut witnessed = lock(&self.0.device.shared.witnessed);
        witnessed.retain(|notice| notice.strong_count() > 0);
        witnessed.push(Arc::downgrade(&self.0));
    }
}

impl Drop for CaptureNotice {
    fn drop(&mut self) {
        self.0.end();
    }
}

impl Notice {
    fn ask_witness(&self) {
        let witness = self.witness.get().filter(|_| !self.is_over.load(SeqCst));
        // If the driver does not answer, the next call asks again.
        if witness.is_some_and(|witness| matches!(witness.is_capturing(), Ok(false))) {
            self.end();
        }
    }

    fn end(&self) {
        if self.device.check_process().is_ok() && !self.is_over.swap(true, SeqCst) {
            self.device.shared.captures.fetch_sub(1, SeqCst);
        }
    }
}

impl Device {
    /// Has `stream` asked, before each fence on all streams, whether it is capturing.
    pub(super) fn watch_for_captures(&self, stream: WeakStream) {
        if self.check_process().is_ok() {
            let mut watched = lock(&self.shared.watched_streams);
            watched.retain(WeakStream::is_alive);
            watched.push(stream);
        }
    }

    pub(super) fn sees_a_capture(&self) -> Result<bool> {
        let watched: Vec<_> = lock(&self.shared.watched_streams).iter().filter_map(WeakStream::upgrade).collect();
        watched
            .iter()
            .try_fold(self.is_capturing(), |sees, stream| Ok(sees || stream.capture_state(self)? != CaptureState::None))
    }

    pub(crate) fn captures_begun(&self) -> u64 {
        self.shared.captures_begun.load(Relaxed)
    }

    /// The graphs of the captures after the first `begun`.
    pub(crate) fn graphs_since(&self, begun: u64) -> Vec<GraphLife> {
        if self.captures_begun() == begun || self.check_process().is_err() {
            return Vec::new();
        }
        lock(&self.shared.graphs).iter().filter(|(number, _)| *number >= begun).map(|(_, life)| life.clone()).collect()
    }

    pub(crate) fn announce_capture(&self, life: GraphLife) -> CaptureNotice {
        let mut graphs = lock(&self.shared.graphs);
        graphs.retain(|(_, other)| other.strong_count() > 0 && !other.ptr_eq(&life));
        graphs.push((self.shared.captures_begun.fetch_add(1, Relaxed), life));
        drop(graphs);
        let announcing = lock(&self.shared.announcing);
        self.shared.captures.fetch_add(1, SeqCst);
        drop(announcing);
        drop(self.shared.freeing_chunks.write());
        self.tenants().iter().for_each(|tenant| tenant.notice_capture());
        CaptureNotice(Arc::new(Notice { device: self.clone(), is_over: false.into(), witness: OnceLock::new() }))
    }

    /// Freeing a chunk waits for a device, which would ruin a capture there.
    pub(crate) fn can_free_chunks(&self) -> bool {
        !self.is_capturing() && !self.shared.backend.pinner().is_some_and(Self::is_capturing)
    }

    /// Frees a chunk, unless a capture is under way. None begins meanwhile.
    pub(super) fn free_chunk(&self, address: u64) -> Result<()> {
        self.check_process()?;
        let waited_for = &self.shared.backend.pinner().unwrap_or(self).shared;
        // Asking first too keeps this from queueing behind an announcement.
        let freeing = self.can_free_chunks().then(|| waited_for.freeing_chunks.read());
        if freeing.is_none() || !self.can_free_chunks() {
            return Err(Error::Capturing("freeing a chunk waits for the device"));
        }
        self.call(|backend| backend.free_chunk(address))
    }

    /// Whether an announced capture is under way. It may ask the driver, but only while one is.
    pub(crate) fn is_capturing(&self) -> bool {
        self.may_be_capturing() && {
            let witnessed: Vec<_> = lock(&self.shared.witnessed).iter().filter_map(Weak::upgrade).collect();
            witnessed.iter().for_each(|notice| notice.ask_witness());
            self.may_be_capturing()
        }
    }

    /// The same with no driver call, so it may count one that has ended.
    pub(crate) fn may_be_capturing(&self) -> bool {
        self.check_process().is_ok() && self.shared.captures.load(SeqCst) > 0
    }
}
