//! The books of one heap while its blocks are moved together.

use super::Books;
use super::blocks::Location;
use super::holes::Aside;
use super::ids::{HeapId, LaneId};
use super::survey::{Item, Survey};
use super::timelines::StreamRef;
use crate::backend::stream::StreamKey;
use ebbflow_base::fit::{Fit, ListId, NodeId, Span};
use std::collections::BTreeMap;

#[must_use = "hand it to `end_packing`"]
pub struct Packing {
    heap: HeapId,
    /// The lane and the key of the stream that copies.
    lane: LaneId,
    stream: StreamKey,
    /// The lists whose holes the stream may use.
    free: [ListId; 2],
    /// The holes that blocks may move to. Those that copies have touched have a stamp.
    behind: Aside,
}

impl Books {
    /// The blocks that may move, by heap. One that is padded has an alignment or guard bytes to keep.
    pub fn movable(&self, blocks: Vec<Option<Location>>) -> BTreeMap<HeapId, Vec<Item>> {
        let mut heaps = BTreeMap::<HeapId, Vec<Item>>::new();
        for (index, location) in blocks.into_iter().enumerate().filter_map(|(index, block)| Some((index, block?))) {
            let heap = self.heap_of(location.at);
            let len = location.nodes().iter().map(|&node| self.holes.fit().span(node).len()).sum();
            if self.arenas[heap.arena].can_move()
                && self.overflow_of(&location) == 0
                && len == location.bytes.next_multiple_of(self.settings.alignment)
            {
                heaps.entry(heap).or_default().push(Item { index, location, len });
            }
        }
        heaps
    }

    pub fn begin_packing(&mut self, heap: HeapId, stream: &StreamRef, items: Vec<Item>) -> (Packing, Survey) {
        let lane = self.lane_of(heap.arena, Some(stream));
        // This keeps the lane, and with it the stream's timeline, from being forgotten.
        self.holes.enter(lane);
        let free = [self.holes.idle(heap), self.holes.lane(lane).list(heap.class)];
        let packing = Packing { heap, lane, stream: stream.key, free, behind: self.holes.start_aside() };
        let (survey, far_holes) =
            Survey::new(self.holes.fit(), self.arenas.heap(heap), free, items, &self.settings.policy);
        far_holes.into_iter().for_each(|hole| packing.adopt(self, hole));
        (packing, survey)
    }

    pub fn end_packing(&mut self, packing: &Packing) {
        self.holes.end_aside(&packing.behind, packing.heap, packing.lane);
        self.holes.leave(packing.lane);
    }
}

impl Packing {
    pub fn heap(&self) -> HeapId {
        self.heap
    }

    fn adopt(&self, books: &mut Books, hole: Span) {
        let node = books.holes.carve(hole.node, hole.start, hole.end);
        books.holes.give_aside(node, &self.behind, hole.stamp);
    }

    /// Adopts the holes that lie next to a node in use, on the side that `next` looks at.
    fn adopt_beside(&self, books: &mut Books, node: NodeId, next: fn(&Fit, NodeId) -> Option<Span>) {
        while let Some(hole) = next(books.holes.fit(), node)
            .and_then(|near| if self.behind.has(&near) { next(books.holes.fit(), near.node) } else { Some(near) })
            .filter(|hole| self.free.iter().any(|&list| hole.list == Some(list)))
        {
            self.adopt(books, hole);
        }
    }

    pub fn adopt_left_of(&self, books: &mut Books, item: &Item) {
        self.adopt_beside(books, item.location.node, Fit::left);
    }

    pub fn adopt_right_of(&self, books: &mut Books, item: &Item) {
        self.adopt_beside(books, item.location.node, Fit::right);
    }

    /// A node and address for an item to move to.
    pub fn take(&self, books: &mut Books, item: &Item) -> Option<(NodeId, u64)> {
        books.holes.take_aside(&self.behind, item.len)
    }

    /// Takes back a node that work queued on the stream may still use.
    pub fn vacate(&self, books: &mut Books, node: NodeId) {
        self.adopt_beside(books, node, Fit::left);
        self.vacate_rightwards(books, node);
    }

    /// Like `vacate`, but a hole on the left keeps its start and its node.
    fn vacate_rightwards(&self, books: &mut Books, node: NodeId) {
        self.adopt_beside(books, node, Fit::right);
        books.holes.give_aside(node, &self.behind, books.timelines.now());
    }

    /// Takes back all that an item has moved out of.
    pub fn move_out(&self, books: &mut Books, item: &Item) {
        item.location.nodes().iter().for_each(|&node| self.vacate(books, node));
        if let Some((view, _)) = item.location.view {
            let now = books.timelines.now();
            books.holes.note_free(self.lane, now);
            books.arenas[self.heap.arena].views_mut().leave(view, [self.stream].into_iter(), now);
        }
    }

    /// The hole before an item, if sliding down into it would make it meet the next one.
    pub fn gap_before(&self, books: &Books, item: &Item, survey: &Survey) -> Option<Span> {
        let (fit, node) = (books.holes.fit(), item.location.node);
        let leads_on = fit.right(node).is_some_and(|next| next.list.is_some() || survey.has(next.node));
        let is_worthwhile =
            |gap: &Span| item.location.view.is_none() && books.settings.policy.is_loose(gap.len(), item.len);
        fit.left(node).filter(|gap| self.behind.has(gap) && leads_on && is_worthwhile(gap))
    }

    /// Returns the item's new node, at the start of the gap.
    pub fn slide(&self, books: &mut Books, item: &Item, gap: Span) -> NodeId {
        self.vacate_rightwards(books, item.location.node);
        books.holes.carve(gap.node, gap.start, gap.start + item.len)
    }
}
