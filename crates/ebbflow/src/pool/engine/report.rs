//! The account that the pool gives when it runs out.

use super::Engine;
use crate::pool::books::{MAIN_ARENA, OrderedAfter, Request, Settings};
use crate::{Cause, Error, OutOfMemory};

impl Engine {
    /// The error for `bytes` that were wanted for something other than a block.
    pub fn out_of_memory(&self, bytes: u64) -> Error {
        Error::OutOfMemory(Box::new(self.explain(&Request::new(MAIN_ARENA, bytes, bytes), &OrderedAfter::default())))
    }

    pub fn explain(&self, request: &Request, order: &OrderedAfter) -> OutOfMemory {
        let (device, device_free) = (self.device.info().name.clone(), self.device.free_memory().ok());
        let Settings { headroom, total_memory, .. } = self.settings;
        let books = self.lock();
        let (free, held) = (books.free_bytes(request.heap.arena, order), self.tally.held());
        let in_use = held.saturating_sub(free.cached + free.pending + free.withheld);
        let live = books.resident_live().min(in_use);
        let report = OutOfMemory {
            device,
            cause: Cause::DeviceFull,
            requested: request.bytes,
            held,
            live,
            padding: in_use - live,
            cached: free.cached,
            pending: free.pending,
            withheld: free.withheld,
            largest_hole: free.largest_hole,
            limit: books.account().limit(),
            headroom,
            device_free,
            device_total: total_memory,
            overflow_limit: self.settings.overflow,
            overflow_live: books.account().overflow(),
            overflow_held: self.tally.held_on_host(),
        };
        OutOfMemory { cause: cause_of(&report, request.len), ..report }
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
