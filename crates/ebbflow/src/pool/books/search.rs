//! Finds the holes that a miss chooses among, without looking at them all.

use super::Books;
use super::holes::{Run, Usable};
use super::ids::HeapId;
use ebbflow_base::fit::{NodeId, Span};
use std::ops::Range;

/// Holes that had whole pages in them when all were last looked at, those with most last. Where pages differ in size,
/// the longest holes may have none.
#[derive(Default)]
pub(super) struct Leads(Vec<NodeId>);

impl Books {
    /// The bytes of a hole or run that are in whole pages or chunks.
    pub(super) fn whole_bytes(&self, heap: HeapId, range: Range<u64>) -> u64 {
        self.arenas.heap(heap).edges_within(range).map_or(0, |whole| whole.end - whole.start)
    }

    /// Looks at all of a heap's holes once, so that the next misses need not.
    pub fn find_leads(&mut self, heap: HeapId) {
        let holes = self
            .holes
            .all_in(heap, self.settings.granule)
            .map(|it| (self.whole_bytes(heap, it.start..it.end), it.node));
        let mut found: Vec<_> = holes.filter(|(bytes, _)| *bytes > 0).collect();
        found.sort_unstable();
        self.leads.0 = found.into_iter().map(|(_, node)| node).collect();
    }

    /// Drops the best leads for as long as they have been used up.
    pub(super) fn drop_spent_leads(&mut self, heap: HeapId) {
        while let Some(&node) = self.leads.0.last()
            && self.holes.fit().hole(node).is_none_or(|hole| self.whole_bytes(heap, hole.start..hole.end) == 0)
        {
            self.leads.0.pop();
        }
    }

    /// The runs around the largest usable holes, by address, and whether no others could serve `len` bytes. It stops
    /// looking at a list once it has passed `looks` holes that were of no use or not needed.
    pub(super) fn largest_runs(&self, heap: HeapId, len: u64, usable: &Usable, looks: usize) -> (Vec<Run>, bool) {
        let min_len = len.min(self.settings.granule) / 2;
        if looks == usize::MAX {
            return (self.holes.runs(usable, min_len), true);
        }
        let (mut seeds, mut are_all) = (Vec::new(), true);
        let mut look_through = |holes: &mut dyn Iterator<Item = Span>| {
            let (mut found, mut spare) = (0, looks);
            for hole in holes {
                let whole = if usable.allows(&hole) { self.whole_bytes(heap, hole.start..hole.end) } else { 0 };
                if whole == 0 || found >= len {
                    are_all &= spare > 0;
                    let Some(fewer) = spare.checked_sub(1) else { break };
                    spare = fewer;
                }
                found += whole;
                seeds.extend(usable.allows(&hole).then_some(hole));
            }
            found
        };
        let fit = self.holes.fit();
        if usable.lists().map(|(list, _)| look_through(&mut fit.largest_holes(list, min_len))).sum::<u64>() < len {
            look_through(&mut self.leads.0.iter().rev().filter_map(|&node| fit.hole(node)));
        }
        (self.holes.runs_around(seeds, usable), are_all)
    }

    /// The runs around the smallest holes that are long enough, if larger ones may have to be left whole.
    pub(super) fn close_fits(&self, len: u64, usable: &Usable) -> impl Iterator<Item = Run> {
        let looks = if self.most_waste() == u64::MAX { 0 } else { self.settings.policy.spare_looks };
        let least = len.saturating_sub(self.settings.granule).max(len / 2);
        let holes = usable.lists().flat_map(move |(list, _)| self.holes.fit().holes(list, least).take(looks));
        holes.filter(|hole| usable.allows(hole)).map(|hole| self.holes.run_around(hole, usable))
    }
}
