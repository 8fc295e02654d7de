//! Outliving a context. Pages and addresses belong to none; events, streams, chunks, kernels and pinning do.

use super::lock;
use super::turnstile::Pause;
use crate::{Device, Result};
use std::sync::atomic::Ordering::Relaxed;

impl Device {
    /// How often its context has been destroyed.
    pub(crate) fn resets(&self) -> u32 {
        self.shared.resets.load(Relaxed)
    }

    /// Whether a stream other than the default one is kept, which a reset would leave dangling.
    pub(crate) fn keeps_streams(&self) -> bool {
        self.shared.kept_streams.load(Relaxed) > 0
    }

    /// See [`Backend::hold_context`](super::Backend::hold_context).
    pub(crate) fn hold_context(&self, holds: bool) -> Result<bool> {
        self.call(|backend| backend.hold_context(holds))
    }

    /// Keeps other devices' pools from its events for as long as the result lives. Blocks the host until none uses one.
    pub(crate) fn pause_peers(&self) -> Pause {
        self.shared.peers.pause()
    }

    /// Runs `work` for another device's pool, at a time when this context is not ending. The program cannot see to that.
    pub(super) fn as_peer<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_process().and_then(|()| self.shared.peers.pass(work))
    }

    /// Says that the context has been destroyed, with all its work. Every fence so far has passed. Calls no driver.
    pub(crate) fn notice_reset(&self) {
        let mut spare_events = lock(&self.shared.spare_events);
        spare_events.clear();
        self.shared.resets.fetch_add(1, Relaxed);
        drop(spare_events);
        self.shared.backend.forget_context();
        self.shared.staging.forget();
        // A call that met the destroyed context took it for the end of the driver.
        self.shared.shut_down.store(false, Relaxed);
    }
}
