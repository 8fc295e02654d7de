//! A pool's figures, and the account that it gives when it runs out.

use super::heap::{Class, MAIN_ARENA};
use super::plan::Terms;
use super::runs::Standing;
use super::{Core, Pool};
use crate::{Cause, Error, OutOfMemory};

/// A pool's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes requested and not yet freed, before rounding.
    pub live_bytes: u64,
    /// The most that `live_bytes` has been.
    pub peak_live_bytes: u64,
    /// Physical bytes taken from the driver, each page counted once.
    pub held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: u64,
    /// The cap on `held_bytes`.
    pub limit: Option<u64>,
    /// Address space reserved for pages.
    pub address_bytes: u64,
    /// Blocks allocated, not counting empty ones.
    pub allocations: u64,
    /// Blocks freed.
    pub frees: u64,
    /// Calls made to the driver.
    pub driver_calls: u64,
    /// Pages mapped a second time to gather them.
    pub pages_remapped: u64,
    /// Times that a stream was made to wait for another in order to reuse its memory.
    pub stream_waits: u64,
    /// Requests that failed for lack of memory.
    pub out_of_memory: u64,
}

impl Pool {
    /// The pool's figures. In a forked child they are all zero. Does not block.
    pub fn stats(&self) -> Stats {
        let Ok(core) = self.core() else { return Stats::default() };
        let state = core.home.lock();
        let (counts, tally) = (&state.counts, &core.tally);
        let held_bytes = tally.held();
        Stats {
            live_bytes: counts.live,
            peak_live_bytes: counts.reported_peak(),
            held_bytes,
            peak_held_bytes: tally.peak_held().max(held_bytes),
            limit: state.limit,
            address_bytes: tally.addresses(),
            allocations: counts.allocations,
            frees: counts.frees,
            driver_calls: tally.calls(),
            pages_remapped: counts.pages_remapped,
            stream_waits: counts.stream_waits,
            out_of_memory: counts.out_of_memory,
        }
    }

    /// Starts both peaks again from the present values. Does not block.
    pub fn reset_peaks(&self) {
        let Ok(core) = self.core() else { return };
        core.home.lock().counts.reset_reported_peak();
        core.tally.reset_peak();
    }

    /// Bytes that the pool could still serve: its own free memory, plus what the device and the limit allow it
    /// to add. Does not block.
    pub fn available_bytes(&self) -> crate::Result<u64> {
        let core = self.core()?;
        let (device_room, stats) = (core.device_room()?, self.stats());
        let most = stats.held_bytes.saturating_add(device_room).min(stats.limit.unwrap_or(u64::MAX));
        Ok(most.saturating_sub(core.home.lock().resident_live()))
    }
}

impl Core {
    /// The error for `bytes` that were wanted for something other than a block.
    pub fn out_of_memory(&self, bytes: u64) -> Error {
        Error::OutOfMemory(Box::new(self.explain(&self.terms(MAIN_ARENA, bytes, bytes), &Standing::default())))
    }

    /// Explains the driver's bare refusal of `bytes`, and passes any other error on.
    pub fn or_out_of_memory(&self, error: Error, bytes: u64) -> Error {
        if error.is_exhausted() { self.out_of_memory(bytes) } else { error }
    }

    pub fn explain(&self, terms: &Terms, standing: &Standing) -> OutOfMemory {
        let device_free = self.device.free_memory().ok();
        let standing = Standing { horizon: 0, ..standing.clone() };
        let state = self.home.lock();
        let (mut cached, mut pending, mut withheld, mut largest_hole) = (0, 0, 0, 0);
        for (arena, _) in state.arenas.iter().filter(|(_, arena)| !arena.pages_dropped) {
            for class in Class::BOTH {
                let free: u64 =
                    state.free_lists(arena, class).flat_map(|list| state.fit.holes(list, 0)).map(|h| h.len()).sum();
                if arena != terms.arena {
                    withheld += free;
                    continue;
                }
                let runs = state.runs(&state.usable(arena, class, &standing, false), 0);
                let usable: u64 = runs.iter().map(|run| run.len()).sum();
                largest_hole = runs.iter().map(|run| run.len()).fold(largest_hole, u64::max);
                cached += usable;
                pending += free - usable;
            }
        }
        let (held, limit, total) = (self.tally.held(), state.limit, self.device.info().total_memory);
        let live = state.resident_live().min(held.saturating_sub(cached + pending + withheld));
        let padding = held.saturating_sub(live + cached + pending + withheld);
        let report = OutOfMemory {
            device: self.device.info().name.clone(),
            cause: Cause::DeviceFull,
            requested: terms.bytes,
            held,
            live,
            padding,
            cached,
            pending,
            withheld,
            largest_hole,
            limit,
            headroom: self.headroom,
            device_free,
            device_total: total,
        };
        OutOfMemory { cause: cause_of(&report, terms.len), ..report }
    }
}

/// Why `len` more bytes did not fit.
fn cause_of(report: &OutOfMemory, len: u64) -> Cause {
    let (needed, most) = ((report.live + report.padding).saturating_add(len), report.ceiling());
    let at_ceiling = if report.limit == Some(most) { Cause::Limit } else { Cause::DeviceFull };
    match () {
        () if needed > most => at_ceiling,
        () if needed + report.pending + report.withheld > most => Cause::Withheld,
        () if report.cached > 0 => Cause::Fragmented,
        // Less than a page is left, or the driver refuses what it says is free.
        () => at_ceiling,
    }
}
