//! Says that a pool has overflowed: at the first time, and at its end. A program would else be slow for no clear reason.

use crate::Device;
use crate::backend::exit::{ExitHook, at_exit};
use crate::backend::notice::warn;
use crate::backend::process::generation;
use crate::size::Bytes;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

pub(super) struct Notice {
    device: String,
    /// A forked child has nothing to say.
    born: u32,
    /// The most that has been on the host. Unlike the pool's peak, it is never reset.
    peak: AtomicU64,
}

impl Notice {
    pub fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self { device: device.info().name.clone(), born: generation(), peak: AtomicU64::new(0) })
    }

    /// `total` bytes, which are not none, are on the host now.
    pub fn note(self: &Arc<Self>, total: u64) {
        if self.peak.fetch_max(total, Relaxed) == 0 {
            warn(format_args!("{} is full, so the pool overflows to host memory, which is slower", self.device));
            at_exit(Arc::downgrade(self));
        }
    }

    fn sum_up(&self) {
        let peak = self.peak.swap(0, Relaxed);
        if peak > 0 && self.born == generation() {
            warn(format_args!("peak overflow {} from {} (process {})", Bytes(peak), self.device, std::process::id()));
        }
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        self.sum_up();
    }
}

impl ExitHook for Weak<Notice> {
    fn is_moot(&self) -> bool {
        self.strong_count() == 0
    }

    fn run(&self) {
        self.upgrade().inspect(|notice| notice.sum_up());
    }
}
