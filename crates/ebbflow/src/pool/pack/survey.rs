//! Decides which blocks of a heap are worth moving, and in which order.

use super::{Move, Site};
use crate::pool::block::Seat;
use crate::pool::state::State;
use crate::pool::{Block, policy};
use ebbflow_base::fit::{Fit, NodeId, Span};
use std::collections::BTreeMap;
use std::ops::Range;

/// A block that may move.
pub(super) struct Item {
    pub index: usize,
    pub seat: Seat,
    /// The bytes that it takes up.
    pub len: u64,
}

impl Item {
    pub fn of(index: usize, block: &Block) -> Self {
        Self { index, seat: block.seat(), len: 0 }
    }

    /// Returns whether the block is plain. One that is padded has an alignment or guard bytes to keep.
    pub fn measure(&mut self, fit: &Fit, alignment: u64) -> bool {
        self.len = self.seat.nodes().iter().map(|&node| fit.span(node).len()).sum();
        self.len == self.seat.bytes.next_multiple_of(alignment)
    }

    pub fn going_to(&self, to: u64) -> Move {
        Move { index: self.index, from: self.seat.address, to }
    }
}

/// A page or chunk, and how its bytes were used when packing began.
struct Tract {
    range: Range<u64>,
    is_chunk: bool,
    free: u64,
    movable: u64,
}

impl Tract {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether something in it stays, so that it cannot be released.
    fn is_pinned(&self) -> bool {
        self.free + self.movable < self.len()
    }
}

/// By address.
struct Tracts(Vec<Tract>);

impl Tracts {
    fn first_after(&self, address: u64) -> usize {
        self.0.partition_point(|tract| tract.range.end <= address)
    }

    fn under(&self, item: &Item, fit: &Fit) -> impl Iterator<Item = &Tract> {
        item.seat.nodes().iter().map(|&node| fit.span(node)).flat_map(|span| {
            self.0[self.first_after(span.start)..].iter().take_while(move |tract| tract.range.start < span.end)
        })
    }

    fn count(&mut self, span: Span, total: fn(&mut Tract) -> &mut u64) {
        let first = self.first_after(span.start);
        for tract in self.0[first..].iter_mut().take_while(|tract| tract.range.start < span.end) {
            *total(tract) += tract.range.end.min(span.end) - tract.range.start.max(span.start);
        }
    }
}

pub(super) struct Survey {
    /// In the order of their visits.
    pub items: Vec<Item>,
    /// Holes that no visit will come upon.
    pub far_holes: Vec<Span>,
    /// The items' first nodes when packing began, sorted.
    nodes: Vec<NodeId>,
    tracts: Tracts,
}

impl Survey {
    pub fn new(state: &State, site: &Site<'_>, mut items: Vec<Item>) -> Self {
        let (fit, slots) = (&state.fit, &state.arenas[site.arena].heap(site.class).slots);
        let mut tracts = Tracts(Vec::with_capacity(slots.len()));
        for (&start, slot) in slots {
            tracts.0.push(Tract { range: start..start + slot.len, is_chunk: slot.is_chunk(), free: 0, movable: 0 });
        }
        let mut holes: Vec<Span> = site.free.iter().flat_map(|&list| fit.holes(list, 0)).collect();
        holes.iter().for_each(|&hole| tracts.count(hole, |tract| &mut tract.free));

        items.retain(|item| {
            let sums = |(free, len), tract: &Tract| (free + tract.free, len + tract.len());
            let (free, len) = tracts.under(item, fit).fold((0, 0), sums);
            policy::is_loose(free, len)
        });
        for &node in items.iter().flat_map(|item| item.seat.nodes()) {
            tracts.count(fit.span(node), |tract| &mut tract.movable);
        }
        // Within a chunk that stays, merging holes still helps. Between pages, gathering does that.
        items.retain(|item| tracts.under(item, fit).any(|tract| tract.is_chunk || !tract.is_pinned()));
        // The last chunks are the ones that end up empty, so those are the largest that can be released.
        items.sort_by_cached_key(|item| {
            let start = fit.span(item.seat.node).start;
            let chunk = tracts.0.get(tracts.first_after(start)).filter(|tract| tract.is_chunk);
            (chunk.map(|chunk| (!chunk.is_pinned(), chunk.len())), start)
        });

        let mut nodes: Vec<NodeId> = items.iter().flat_map(|item| item.seat.nodes()).copied().collect();
        nodes.sort_unstable();
        let mut survey = Self { items, far_holes: Vec::new(), nodes, tracts };
        holes.retain(|hole| {
            let neighbours = [fit.left(hole.node), fit.right(hole.node)];
            !fit.is_whole_range(hole.node) && !neighbours.iter().flatten().any(|near| survey.has(near.node))
        });
        survey.far_holes = holes;
        survey
    }

    /// Whether `node` belonged to an item when packing began.
    pub fn has(&self, node: NodeId) -> bool {
        self.nodes.binary_search(&node).is_ok()
    }

    /// The length of each chunk that holds nothing but items, and those items.
    pub fn unpinned_chunks(&self) -> Vec<(u64, Vec<usize>)> {
        let mut chunks = BTreeMap::<usize, Vec<usize>>::new();
        for (at, item) in self.items.iter().enumerate().filter(|_| self.tracts.0.iter().take(1).any(|t| t.is_chunk)) {
            chunks.entry(self.tracts.first_after(item.seat.address)).or_default().push(at);
        }
        let unpinned = |(tract, items): (usize, _)| {
            let chunk = self.tracts.0.get(tract).filter(|tract| tract.is_chunk && !tract.is_pinned())?;
            Some((chunk.len(), items))
        };
        chunks.into_iter().filter_map(unpinned).collect()
    }
}
