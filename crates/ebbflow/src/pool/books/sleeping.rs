//! The books of an arena as it goes to sleep and wakes.

use super::Books;
use super::arenas::Backing;
use super::ids::{ArenaId, HeapId};
use crate::backend::memory::Mapping;
use std::collections::BTreeMap;
use std::ops::Range;

/// A page's home address, and the part of the page to save.
pub type Part = (u64, Range<u64>);

impl Books {
    pub fn set_asleep(&mut self, ids: &[ArenaId], is_asleep: bool) {
        ids.iter().for_each(|&id| self.arenas.set_asleep(id, is_asleep));
        if is_asleep {
            self.account.count_sleep();
        }
    }

    pub fn count_discards(&mut self, ids: &[ArenaId]) {
        ids.iter().for_each(|&id| self.arenas[id].count_discard());
    }

    /// Stretches of free memory by their start, whichever lists they are in.
    fn free_stretches(&self, heap: HeapId) -> BTreeMap<u64, u64> {
        let mut stretches = BTreeMap::new();
        for (start, end) in self.holes.all_in(heap, 0).map(|hole| (hole.start, hole.end)).collect::<BTreeMap<_, _>>() {
            match stretches.last_entry() {
                Some(mut last) if *last.get() == start => *last.get_mut() = end,
                _ => drop(stretches.insert(start, end)),
            }
        }
        stretches
    }

    /// Each page from its first live byte to its last. A frozen arena's pages count whole, since what a replay has
    /// left in free memory may be claimed later with `alloc_at`, or read by the next graph.
    pub fn parts_to_save(&self, id: ArenaId) -> Vec<Part> {
        let mut parts = Vec::new();
        for heap in HeapId::on_device(id) {
            let free = if self.arenas[id].is_frozen() { BTreeMap::new() } else { self.free_stretches(heap) };
            let around = |at: u64| -> Option<Range<u64>> {
                free.range(..=at).next_back().map(|(&start, &end)| start..end).filter(|free| free.contains(&at))
            };
            for (page, slot) in self.arenas.heap(heap).slots() {
                let start = around(page).map_or(page, |free| free.end);
                let end = around(page + slot.len() - 1).map_or(page + slot.len(), |free| free.start);
                parts.extend((start < end).then_some((page, start..end)));
            }
        }
        parts
    }

    /// No work uses a sleeping arena, so what was freed meanwhile is idle without any wait.
    pub fn idle_all(&mut self, id: ArenaId) {
        self.holes.move_all(id, None);
        self.arenas[id].views_mut().forget_uses(|_| true);
    }

    /// Replaces what is at each address of the arenas, at home and in views, and returns what was there.
    #[must_use = "drop it after unlocking"]
    pub fn swap_mappings(
        &mut self,
        ids: &[ArenaId],
        mut at_home: impl FnMut(u64) -> Backing,
        mut in_view: impl FnMut(u64) -> Option<Mapping>,
    ) -> Vec<(Vec<Backing>, Vec<Mapping>)> {
        ids.iter().map(|&id| self.arenas[id].swap_mappings(&mut at_home, &mut in_view)).collect()
    }
}
