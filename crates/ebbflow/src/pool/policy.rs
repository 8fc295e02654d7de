//! The numbers that trade memory against driver calls.

use crate::size::{GIB, MIB};

/// Blocks up to this size live apart from larger ones, so that they do not split large holes.
pub(super) const SMALL_BLOCK: u64 = MIB;
/// The step that chunks grow by, and the smallest page on CUDA.
pub(super) const GRANULE: u64 = 2 * MIB;
/// The first range of addresses of any heap but the main one, which gets a device's worth.
pub(super) const FIRST_REGION: u64 = GIB;
/// Growth of this size asks the driver what is free first, since finding out by failing takes long.
pub(super) const LARGE_GROWTH: u64 = GIB;

/// Fences kept for one stream. Beyond that, a later one stands in for an earlier one.
pub(super) const MOST_FENCES: usize = 32;
/// Lanes that may exist before unused ones are looked for.
pub(super) const FEW_LANES: usize = 24;
/// Turns for each stream that show that streams pass memory around, and do not each keep their own.
pub(super) const MANY_TURNS: usize = 4;
/// Times that handlers may ask to retry one request, and that other pools may give memory for it.
pub(super) const MOST_RETRIES: usize = 16;

/// Bounds how often a failing request starts over because the pool changed meanwhile.
#[derive(Default)]
pub(super) struct SecondLooks(usize);

impl SecondLooks {
    const MOST: usize = 3;

    /// Spends one if `is_worthwhile` and any is left.
    pub fn take(&mut self, is_worthwhile: bool) -> bool {
        self.0 += usize::from(is_worthwhile);
        is_worthwhile && self.0 <= Self::MOST
    }
}

/// Rations polls that only tidy up, so that busy streams cannot keep taking each other's memory away.
#[derive(Default)]
pub(super) struct Ration {
    /// The count of allocations by which the polls so far are paid for.
    paid_at: u64,
}

impl Ration {
    const ALLOCATIONS_PER_POLL: u64 = 64;
    const BURST: u64 = 8;

    pub fn take(&mut self, allocations: u64) -> bool {
        let allowed = self.paid_at <= allocations + Self::BURST * Self::ALLOCATIONS_PER_POLL;
        if allowed {
            self.paid_at = self.paid_at.max(allocations) + Self::ALLOCATIONS_PER_POLL;
        }
        allowed
    }
}

/// Up to this many held bytes the pool grows rather than gathers, which is quicker and often ends the misses.
pub(super) fn budget(peak_live: u64) -> u64 {
    peak_live.saturating_add((peak_live / 128).max(4 * MIB))
}

/// Up to this many held bytes the pool grows rather than makes one stream wait for another.
pub(super) fn room(peak_live: u64) -> u64 {
    peak_live.saturating_add(peak_live / 2).saturating_add(32 * MIB)
}

/// Whether other streams hold back enough to matter, both to a request for `len` bytes and to the pool.
pub(super) fn streams_overlap(held_back: u64, len: u64, peak_live: u64) -> bool {
    held_back >= (len / 4).max(peak_live / 16)
}

/// Whether waits between streams are close enough that frees should be fenced at once. A fence recorded later
/// also covers work queued since, and waiting for that could deadlock a collective.
pub(super) fn is_crowded(held: u64, peak_live: u64, limit: u64) -> bool {
    held > room(peak_live) / 4 * 3 || held > limit / 4 * 3
}

/// Free memory in other heaps is worth releasing before growth once there is this much of it.
pub(super) fn worth_shedding(peak_live: u64) -> u64 {
    (peak_live / 128).max(16 * MIB)
}

/// The everyday page of a large heap. The driver charges per page, while each hole strands up to two part
/// pages, so pages grow with the pool.
pub(super) fn base_page(peak_live: u64, granule: u64) -> u64 {
    power_of_two(peak_live / 256).min(16 * MIB).next_multiple_of(granule)
}

/// The page for the inside of a block of `len` bytes. Large blocks tend to be followed by large ones.
pub(super) fn inner_page(len: u64, granule: u64) -> u64 {
    power_of_two(len / 64).min(64 * MIB).next_multiple_of(granule)
}

/// Whether an arena keeps more views than is reasonable for `held` bytes.
pub(super) fn too_many_views(views: usize, view_bytes: u64, held: u64) -> bool {
    views > 512 || view_bytes / 128 > held
}

/// Whether `free` bytes among `len` are enough to move blocks for.
pub(super) fn is_loose(free: u64, len: u64) -> bool {
    free >= len / 32
}

/// Whether a chunk of `len` bytes is worth exchanging for one of `enough`.
pub(super) fn is_oversized(len: u64, enough: u64) -> bool {
    enough <= len - len / 8
}

fn power_of_two(at_most: u64) -> u64 {
    1 << at_most.max(1).ilog2()
}
