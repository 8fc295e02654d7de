//! The numbers that trade memory against driver calls.

use crate::backend::stream::StreamKey;
use crate::size::{GIB, MIB};

#[derive(Clone, Copy)]
pub struct Policy {
    /// The everyday page is the live peak divided by this, up to `largest_base_page`.
    pages_in_peak: u64,
    largest_base_page: u64,
    /// The page inside a block is its length divided by this, up to `largest_inner_page`.
    pages_in_block: u64,
    largest_inner_page: u64,
    most_views: usize,
    /// The first range of addresses of any heap but the main one, which gets a device's worth.
    pub first_region: u64,
    /// Growth of this size asks the driver what is free first, since finding out by failing takes long.
    pub large_growth: u64,
    /// Fences kept for one stream. Beyond that, a later one stands in for an earlier one.
    pub most_fences: usize,
    /// Lanes that may exist before unused ones are looked for.
    pub few_lanes: usize,
}

impl Policy {
    pub const USUAL: Self = Self {
        pages_in_peak: 256,
        largest_base_page: 16 * MIB,
        pages_in_block: 64,
        largest_inner_page: 64 * MIB,
        most_views: 512,
        first_region: GIB,
        large_growth: GIB,
        most_fences: 32,
        few_lanes: 24,
    };

    /// Makes a test of a hundred megabytes meet what a program of many gigabytes does.
    pub const SCALED_DOWN: Self = Self {
        pages_in_peak: 8,
        largest_base_page: 8 * MIB,
        pages_in_block: 2,
        largest_inner_page: 16 * MIB,
        most_views: 3,
        first_region: 16 * MIB,
        large_growth: 24 * MIB,
        most_fences: 2,
        few_lanes: 6,
    };

    /// Up to this many held bytes the pool grows rather than gathers, which is quicker and often ends the misses.
    pub fn gather_above(&self, peak_live: u64) -> u64 {
        peak_live.saturating_add((peak_live / 128).max(4 * MIB))
    }

    /// Up to this many held bytes the pool grows rather than makes one stream wait for another.
    pub fn wait_above(&self, peak_live: u64) -> u64 {
        peak_live.saturating_add(peak_live / 2).saturating_add(32 * MIB)
    }

    /// Whether other streams hold back enough to matter, both to a request for `len` bytes and to the pool.
    pub fn streams_overlap(&self, held_back: u64, len: u64, peak_live: u64) -> bool {
        held_back >= (len / 4).max(peak_live / 16)
    }

    /// Whether waits between streams are close enough that frees should be fenced at once. A fence recorded later
    /// also covers work queued since, and waiting for that could deadlock a collective.
    pub fn is_crowded(&self, held: u64, peak_live: u64, limit: u64) -> bool {
        held > self.wait_above(peak_live) / 4 * 3 || held > limit / 4 * 3
    }

    /// Free memory in other heaps is worth releasing before growth once there is this much of it.
    pub fn worth_releasing(&self, peak_live: u64) -> u64 {
        (peak_live / 128).max(16 * MIB)
    }

    /// The everyday page of a large heap. The driver charges per page, while each hole strands up to two part
    /// pages, so pages grow with the pool.
    pub fn base_page(&self, peak_live: u64, granule: u64) -> u64 {
        power_of_two(peak_live / self.pages_in_peak).min(self.largest_base_page).next_multiple_of(granule)
    }

    /// The page for the inside of a block of `len` bytes. Large blocks tend to be followed by large ones.
    pub fn inner_page(&self, len: u64, granule: u64) -> u64 {
        power_of_two(len / self.pages_in_block).min(self.largest_inner_page).next_multiple_of(granule)
    }

    /// Whether an arena keeps more views than is reasonable for `held` bytes.
    pub fn too_many_views(&self, views: usize, view_bytes: u64, held: u64) -> bool {
        views > self.most_views || view_bytes / 128 > held
    }

    /// Whether `free` bytes among `len` are enough to move blocks for.
    pub fn is_loose(&self, free: u64, len: u64) -> bool {
        free >= len / 32
    }

    /// Whether a chunk of `len` bytes is worth exchanging for one of `enough`.
    pub fn is_oversized(&self, len: u64, enough: u64) -> bool {
        enough <= len - len / 8
    }
}

fn power_of_two(at_most: u64) -> u64 {
    1 << at_most.max(1).ilog2()
}

/// Which stream is allocating. A *turn* lasts until another stream misses.
#[derive(Default)]
pub struct Turns {
    stream: Option<StreamKey>,
    /// The count of allocations by which the polls so far are paid for.
    paid_at: u64,
    /// Turns since the pool last started afresh.
    count: usize,
}

impl Turns {
    const ALLOCATIONS_PER_POLL: u64 = 64;
    const BURST: u64 = 8;
    /// Turns for each stream that show that streams pass memory around, and do not each keep their own.
    const MANY: usize = 4;

    #[inline(always)]
    pub fn is_of(&self, stream: StreamKey) -> bool {
        self.stream == Some(stream)
    }

    /// Gives `stream` the turn, and returns whether it should poll. That lets it build on all that the streams before
    /// it have left. Polls are rationed, so that busy streams cannot keep taking each other's memory away.
    pub fn begin(&mut self, stream: Option<StreamKey>, allocations: u64) -> bool {
        let is_paid_for = self.paid_at <= allocations + Self::BURST * Self::ALLOCATIONS_PER_POLL;
        let polls = std::mem::replace(&mut self.stream, stream) != stream && is_paid_for;
        if polls {
            self.paid_at = self.paid_at.max(allocations) + Self::ALLOCATIONS_PER_POLL;
            self.count += 1;
        }
        polls
    }

    /// Whether `streams` have taken many turns. If so, the count starts again.
    pub fn start_afresh(&mut self, streams: usize) -> bool {
        let starts = self.count > Self::MANY * streams;
        if starts {
            self.count = 0;
        }
        starts
    }
}
