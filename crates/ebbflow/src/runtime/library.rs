//! Who allocates, and how much each has.

use crate::{Error, Result};
use std::num::NonZeroU8;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A front, or a framework behind one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[repr(u32)]
pub enum Library {
    /// PyTorch.
    Torch,
    /// CuPy.
    Cupy,
    /// Numba.
    Numba,
    /// Callers of `ebbflow.h`.
    C,
    /// Callers of `cnmem.h`.
    Cnmem,
    /// Callers of the CUDA driver, by way of the preload library.
    Driver,
}

impl Library {
    /// Each with its name.
    pub const ALL: [(Self, &str); 6] = [
        (Self::Torch, "torch"),
        (Self::Cupy, "cupy"),
        (Self::Numba, "numba"),
        (Self::C, "c"),
        (Self::Cnmem, "cnmem"),
        (Self::Driver, "driver"),
    ];
    pub(super) const COUNT: usize = Self::ALL.len();

    /// What tells its strict streams and pinned blocks from those of the others.
    pub(super) fn number(self) -> NonZeroU8 {
        NonZeroU8::MIN.saturating_add(self as u8)
    }

    /// The one with this name.
    pub fn named(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|(_, known)| *known == name);
        found.map(|(library, _)| library).ok_or_else(|| Error::InvalidArgument(format!("no library {name:?}")))
    }
}

/// One library's share of a pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes in its blocks.
    pub live_bytes: u64,
    /// The most that those have been.
    pub peak_live_bytes: u64,
    /// Blocks allocated, not counting empty ones.
    pub allocations: u64,
}

impl Usage {
    #[inline(always)]
    pub(super) fn add(&mut self, bytes: u64) {
        self.live_bytes += bytes;
        self.peak_live_bytes = self.peak_live_bytes.max(self.live_bytes);
        self.allocations += 1;
    }
}

/// The same for a library that keeps its blocks itself, and so holds none of our locks while it counts.
#[derive(Default)]
pub(super) struct Counter {
    live: AtomicU64,
    peak_live: AtomicU64,
    allocations: AtomicU64,
}

impl Counter {
    #[inline]
    pub fn count(&'static self, bytes: u64) -> Counted {
        let live = self.live.fetch_add(bytes, Relaxed) + bytes;
        if live > self.peak_live.load(Relaxed) {
            self.peak_live.fetch_max(live, Relaxed);
        }
        self.allocations.fetch_add(u64::from(bytes > 0), Relaxed);
        Counted { counter: self, bytes }
    }

    pub fn usage(&self) -> Usage {
        let [live_bytes, peak_live_bytes, allocations] =
            [&self.live, &self.peak_live, &self.allocations].map(|figure| figure.load(Relaxed));
        Usage { live_bytes, peak_live_bytes, allocations }
    }
}

/// Counts some bytes as a library's until it is dropped.
pub struct Counted {
    counter: &'static Counter,
    bytes: u64,
}

impl Drop for Counted {
    #[inline]
    fn drop(&mut self) {
        self.counter.live.fetch_sub(self.bytes, Relaxed);
    }
}
