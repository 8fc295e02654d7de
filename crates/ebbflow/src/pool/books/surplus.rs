//! Takes idle memory and unused addresses off the books, for the engine to release.

use super::Books;
use super::arenas::{Pane, Slot, View};
use super::ids::{ArenaId, Class, HeapId};
use super::plan::Request;
use crate::backend::memory::Reservation;
use ebbflow_base::fit::{NodeId, Span};
use std::cmp::Reverse;
use std::sync::Arc;

/// Which heaps to take from.
#[derive(Clone, Copy)]
pub enum Heaps {
    All,
    Except(HeapId),
    Only(ArenaId),
    Closed,
}

/// What goes back to the driver when this is dropped.
#[derive(Default)]
pub struct Surplus {
    panes: Vec<Pane>,
    views: Vec<View>,
    pages: Vec<Slot>,
    regions: Vec<Arc<Reservation>>,
}

impl Surplus {
    pub fn held(&self) -> u64 {
        self.pages.iter().map(Slot::held).sum()
    }

    pub fn has_addresses(&self) -> bool {
        !self.views.is_empty() || !self.regions.is_empty()
    }
}

/// A release that is under way. It pins the arenas that it takes from.
#[derive(Default)]
#[must_use = "hand it to `end_release`"]
pub struct Release {
    /// The addresses of the pages, which stay in use until those are unmapped.
    nodes: Vec<(HeapId, Vec<NodeId>)>,
    chunks: Vec<(HeapId, u64, Slot)>,
}

impl Release {
    /// The next chunk, to be dropped. Those that are not taken go back on the books.
    pub fn next_chunk(&mut self) -> Option<Slot> {
        self.chunks.pop().map(|(.., chunk)| chunk)
    }
}

impl Books {
    /// Later arenas first, and the main one last.
    fn heaps(&self, which: Heaps) -> Vec<HeapId> {
        let is_chosen = |heap: &HeapId| match which {
            Heaps::All => true,
            Heaps::Except(other) => *heap != other,
            Heaps::Only(arena) => heap.arena == arena,
            Heaps::Closed => self.arenas[heap.arena].is_closed(),
        };
        let arenas = self.arenas().filter(|(_, arena)| !arena.is_frozen());
        let mut heaps: Vec<_> = arenas.flat_map(|(id, _)| HeapId::both(id)).filter(is_chosen).collect();
        heaps.reverse();
        heaps
    }

    /// Whether the request's own heap can have free memory that is neither enough nor gathered: chunks from a time when
    /// addresses ran out, or pages smaller than a small block.
    pub fn strands_memory(&self, request: &Request) -> bool {
        request.heap.class == Class::Small && request.len > self.settings.granule
            || self.arenas.heap(request.heap).has_chunks()
    }

    /// Bytes in whole pages and chunks that are free, idle or not. It overlooks those that span several lists.
    pub fn releasable(&self, which: Heaps) -> u64 {
        let in_heap = |heap: HeapId| {
            let holes = self.holes.all_in(heap, self.settings.granule);
            let whole = holes.filter_map(|hole| self.arenas.heap(heap).edges_within(hole.start..hole.end));
            whole.map(|range| range.end - range.start).sum::<u64>()
        };
        self.heaps(which).into_iter().map(in_heap).sum()
    }

    /// Takes idle pages, and chunks too if `with_chunks`, until `wanted` bytes are met.
    pub fn begin_release(&mut self, which: Heaps, mut wanted: u64, with_chunks: bool) -> (Surplus, Release) {
        let (mut surplus, mut release) = (Surplus::default(), Release::default());
        for heap in self.heaps(which) {
            self.pin_arena(heap.arena);
            let mut holes: Vec<Span> = self.holes.fit().holes(self.holes.idle(heap), 0).collect();
            holes.sort_unstable_by_key(|hole| Reverse(hole.start));
            let mut nodes = Vec::new();
            for hole in holes {
                let Some((node, slots)) = self.take_slots(heap, hole, &mut wanted, with_chunks) else { continue };
                if slots[0].1.is_chunk() {
                    self.holes.remove_range(node);
                    release.chunks.extend(slots.into_iter().map(|(start, chunk)| (heap, start, chunk)));
                } else {
                    nodes.push(node);
                    surplus.pages.extend(slots.into_iter().map(|(_, page)| page));
                }
            }
            if heap.class == Class::Large && !nodes.is_empty() {
                let (panes, views) = self.arenas[heap.arena].forget_released_pages();
                surplus.panes.extend(panes);
                surplus.views.extend(views);
            }
            release.nodes.push((heap, nodes));
        }
        release.chunks.reverse();
        (surplus, release)
    }

    /// Takes whole slots from the top of an idle hole down. Returns their node, in use, and them with their starts.
    fn take_slots(
        &mut self,
        id: HeapId,
        hole: Span,
        wanted: &mut u64,
        with_chunks: bool,
    ) -> Option<(NodeId, Vec<(u64, Slot)>)> {
        let heap = self.arenas.heap_mut(id);
        let whole = heap.edges_within(hole.start..hole.end)?;
        let (mut slots, mut start) = (Vec::new(), whole.end);
        while *wanted > 0
            && start > whole.start
            && let Some((at, slot)) = heap.slot_at(start - 1).filter(|(_, slot)| with_chunks || !slot.is_chunk())
        {
            (start, *wanted) = (at, wanted.saturating_sub(slot.held()));
            slots.extend(heap.remove_slot(at).map(|slot| (at, slot)));
        }
        (start < whole.end).then(|| (self.holes.carve(hole.node, start, whole.end), slots))
    }

    /// Says that the surplus has been dropped.
    pub fn end_release(&mut self, release: Release) {
        for (heap, start, chunk) in release.chunks {
            let node = self.holes.add_range(start, chunk.len());
            self.holes.give_idle(node, heap);
            self.arenas.heap_mut(heap).add_slot(start, chunk);
        }
        for (heap, nodes) in release.nodes {
            self.unpin_arena(heap.arena);
            nodes.into_iter().for_each(|node| self.holes.give_vacant(node, heap));
        }
    }

    pub fn has_too_many_views(&self, id: ArenaId) -> bool {
        let views = self.arenas[id].views();
        !self.arenas[id].is_frozen()
            && self.settings.policy.too_many_views(views.count(), views.bytes(), self.account.held())
    }

    /// Takes an arena's unused views, least recently used first, for as long as it has too many.
    pub fn take_spare_views(&mut self, id: ArenaId) -> Surplus {
        Surplus { views: self.take_views(id, |books| books.has_too_many_views(id)), ..Surplus::default() }
    }

    fn take_views(&mut self, id: ArenaId, wants_more: impl Fn(&Self) -> bool) -> Vec<View> {
        let unused = self.arenas[id].views().unused(|stream| self.timelines.passed(stream));
        unused
            .into_iter()
            .map_while(|view| wants_more(self).then(|| self.arenas[id].views_mut().remove(view))?)
            .collect()
    }

    /// Takes every unused view and every empty region.
    pub fn take_addresses(&mut self, which: Heaps) -> Surplus {
        let mut surplus = Surplus::default();
        for heap in self.heaps(which) {
            surplus.views.extend(self.take_views(heap.arena, |_| true));
            let fit = self.holes.fit();
            let empty: Vec<Span> =
                fit.holes(self.holes.vacant(heap), 0).filter(|it| fit.is_whole_range(it.node)).collect();
            for region in empty {
                let node = self.holes.carve(region.node, region.start, region.end);
                self.holes.remove_range(node);
                surplus.regions.extend(self.arenas.heap_mut(heap).remove_region(region.start));
            }
        }
        surplus
    }
}
