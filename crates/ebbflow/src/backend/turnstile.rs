//! Keeps other threads out of the driver for a moment, as while a context ends.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// A thread that is inside is waited for this long, since its own wait may depend on the caller.
const PATIENCE: Duration = Duration::from_secs(2);
const NAP: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Turnstile {
    inside: AtomicU32,
    pauses: AtomicU32,
}

/// Lets nobody in for as long as it lives.
pub(crate) struct Pause(Arc<Turnstile>);

impl Turnstile {
    /// Runs `work` once there is no pause.
    pub fn pass<T>(&self, work: impl FnOnce() -> T) -> T {
        self.inside.fetch_add(1, SeqCst);
        while self.pauses.load(SeqCst) > 0 {
            self.inside.fetch_sub(1, SeqCst);
            std::thread::sleep(NAP);
            self.inside.fetch_add(1, SeqCst);
        }
        let outcome = work();
        self.inside.fetch_sub(1, SeqCst);
        outcome
    }

    /// Blocks the host until those inside have left.
    pub fn pause(self: &Arc<Self>) -> Pause {
        self.pauses.fetch_add(1, SeqCst);
        self.wait_until_empty();
        Pause(self.clone())
    }

    pub fn wait_until_empty(&self) {
        let deadline = Instant::now() + PATIENCE;
        while self.inside.load(SeqCst) > 0 && Instant::now() < deadline {
            std::thread::sleep(NAP);
        }
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        self.0.pauses.fetch_sub(1, SeqCst);
    }
}
