//! Enters new addresses, pages, chunks and views in the books.

use super::Books;
use super::arenas::{Pane, ViewId};
use super::holes::Piece;
use super::ids::{ArenaId, HeapId};
use crate::backend::memory::{Chunk, Mapping, Page, Reservation};
use ebbflow_base::fit::{NodeId, Span};
use std::ops::Range;
use std::sync::Arc;

/// The pages under some pieces, ready to be mapped in a row.
pub struct ViewPlan {
    pub homes: Vec<Range<u64>>,
    pub pages: Vec<Arc<Page>>,
    /// Where the first piece starts in the first page.
    pub offset: u64,
}

impl Books {
    pub fn add_region(&mut self, heap: HeapId, region: Arc<Reservation>) {
        let node = self.holes.add_range(region.start, region.len);
        self.holes.give_vacant(node, heap);
        self.arenas.heap_mut(heap).add_region(region);
    }

    pub fn first_vacant(&self, heap: HeapId) -> Option<Span> {
        self.holes.fit().holes(self.holes.vacant(heap), 0).next()
    }

    /// Keeps the first `len` addresses of `vacant` for pages that are on their way. Returns their region too.
    pub fn claim_vacant(&mut self, heap: HeapId, vacant: Span, len: u64) -> (NodeId, Option<Arc<Reservation>>) {
        let node = self.holes.carve(vacant.node, vacant.start, vacant.start + len);
        (node, self.arenas.heap(heap).region_at(vacant.start).cloned())
    }

    /// Makes claimed addresses idle memory, or with no `pages` vacant again.
    pub fn add_pages(&mut self, heap: HeapId, node: NodeId, pages: Vec<Mapping>) {
        if pages.is_empty() {
            self.holes.give_vacant(node, heap)
        } else {
            self.holes.give_idle(node, heap)
        }
        pages.into_iter().for_each(|page| self.arenas.heap_mut(heap).add_slot(page.address, page.into()));
    }

    /// Adds a chunk, and returns a node in use for each of `lens`, from its start on. The rest becomes idle.
    pub fn add_chunk(&mut self, heap: HeapId, chunk: Chunk, lens: &[u64]) -> Vec<(NodeId, u64)> {
        let mut rest = Some(self.holes.add_range(chunk.address(), chunk.len()));
        self.arenas.heap_mut(heap).add_slot(chunk.address(), chunk.into());
        let cut = |&len| {
            let node = rest?;
            rest = self.holes.split(node, len);
            Some((node, self.holes.fit().span(node).start))
        };
        let nodes = lens.iter().map_while(cut).collect();
        rest.into_iter().for_each(|rest| self.holes.give_idle(rest, heap));
        nodes
    }

    pub fn plan_view(&self, heap: HeapId, pieces: &[Piece]) -> ViewPlan {
        let slots = pieces.iter().flat_map(|piece| {
            self.arenas[heap.arena].heap_at(piece.range.start, heap.class).slots_over(piece.range.clone())
        });
        let (homes, pages): (Vec<_>, _) =
            slots.filter_map(|(start, slot)| Some((start..start + slot.len(), slot.page()?.clone()))).unzip();
        ViewPlan { offset: pieces[0].range.start - homes[0].start, homes, pages }
    }

    pub fn add_view(&mut self, arena: ArenaId, reservation: Arc<Reservation>, panes: Vec<Pane>) -> ViewId {
        self.account.count_remaps(panes.len());
        let allocations = self.account.counts().allocations;
        self.slack.note_view(
            panes.len() as u64,
            reservation.len,
            allocations,
            self.account.peak_with(0),
            &self.settings.policy,
        );
        self.arenas[arena].views_mut().add(reservation, panes)
    }
}
