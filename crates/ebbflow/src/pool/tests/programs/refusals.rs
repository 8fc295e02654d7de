//! Judges a refusal from what the program and the simulator know, with no look at the pool's books.

use super::Program;
use crate::Mode;
use crate::size::MIB;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Main,
    /// The program's own arena, after it has been replaced this many times.
    Arena(usize),
    /// The program keeps no handle to a tag, so each request has a new arena.
    Tag(usize),
}

#[derive(Clone, Copy)]
pub struct Request {
    pub bytes: u64,
    pub alignment: u64,
    pub source: Source,
}

impl Program {
    fn footprint(&self, request: Request) -> u64 {
        let step = if self.pool.mode() == Mode::Off { 1 } else { 512 };
        request.bytes.next_multiple_of(step) + request.alignment.saturating_sub(512)
    }

    pub(super) fn judge_refusal(&self, request: Request) {
        let Some(report) = &self.refusal else { return };
        let awake = || self.live.iter().filter(|live| !live.block.is_asleep());

        // The padding before an aligned block is in use too.
        let spans = awake().map(|live| {
            let (start, slack) = (live.block.address(), self.footprint(live.request) - live.block.len());
            let slack = if live.request.alignment > 1 && self.pool.mode() == Mode::Pages { slack } else { 0 };
            start.saturating_sub(slack)..start + live.block.len() + slack
        });
        let kept = self.sim.memory_under(spans) + self.graph.as_ref().map_or(0, |(_, arena)| arena.held_bytes());
        let needed =
            self.footprint(request).next_multiple_of(if self.pool.mode() == Mode::Pages { 2 * MIB } else { 1 });
        let most = (report.device_total - report.headroom).min(report.limit.unwrap_or(u64::MAX));
        if let Some(on_host) = report.overflow_limit.filter(|&bytes| bytes > 0) {
            // The two memories round to pages separately, and small blocks have a place kept for them.
            let (kept, slack) = (kept + self.graph.as_ref().map_or(0, |_| report.overflow_held), 8 * MIB);
            let is_needed = self.lacks_addresses || kept + needed + slack > most + on_host;
            return assert!(is_needed, "{needed} bytes would fit beside {kept}: {report}");
        }
        assert!(kept + needed > most, "{needed} bytes would fit beside the {kept} that cannot go back: {report}");

        let taken = |source: Option<Source>| -> u64 {
            let blocks = awake().filter(|live| source.is_none_or(|source| live.request.source == source));
            blocks.map(|live| self.footprint(live.request)).sum()
        };
        let own_held = match request.source {
            Source::Main => self.pool.main_arena().held_bytes(),
            Source::Arena(_) => self.arena.held_bytes(),
            Source::Tag(tag) => self.tag(tag).held_bytes(),
        };
        let (held, live) = (self.sim.usage().memory, awake().map(|live| live.block.len()).sum::<u64>());
        let own_free =
            own_held - if matches!(request.source, Source::Tag(_)) { 0 } else { taken(Some(request.source)) };
        // After a failure, what the driver refused to take back counts as padding.
        let stuck = if self.has_failed { report.padding - (taken(None) - live) } else { 0 };
        assert_eq!(
            (report.held, report.live, report.padding - stuck, report.cached + report.pending, report.withheld + stuck),
            (held, live, taken(None) - live, own_free, held - taken(None) - own_free),
            "held, live, padding, free here and free elsewhere"
        );
    }
}
