//! Free memory, by who may still be using it.
//!
//! Each heap has a list of *idle* holes, which no work can be using, and one of *vacant* addresses, which have no
//! memory behind them. Every other hole is in a lane.

mod lanes;
mod runs;

pub use lanes::{LaneKey, OrderedAfter};
pub use runs::{Piece, Run, Usable};

use super::ids::{ArenaId, Class, HeapId, LaneAndClass, LaneId, MAIN_ARENA};
use crate::backend::stream::StreamKey;
use ebbflow_base::fit::{Fit, ListId, Merge, NodeId, Span};
use slab::Slab;
use std::collections::BTreeMap;

pub struct Lane {
    /// The stream whose plain allocations this lane serves. `ALL` matches none.
    hit_key: StreamKey,
    lists: [ListId; 3],
    blocks: u64,
    last_free: u64,
    /// The stamps up to which its holes have been moved on already: to idle, and to its owner.
    promoted: [u64; 2],
    key: LaneKey,
}

impl Lane {
    pub fn key(&self) -> &LaneKey {
        &self.key
    }

    pub fn list(&self, class: Class) -> ListId {
        self.lists[class as usize]
    }

    /// Live blocks that were allocated here.
    pub fn blocks(&self) -> u64 {
        self.blocks
    }

    /// The latest stamp of any hole that it has had.
    pub fn last_free(&self) -> u64 {
        self.last_free
    }
}

#[derive(Clone, Copy)]
struct HeapLists {
    idle: ListId,
    vacant: ListId,
}

#[derive(Default)]
pub struct Holes {
    fit: Fit,
    lanes: Slab<Lane>,
    lane_ids: BTreeMap<LaneKey, LaneId>,
    /// By arena. The lists of one that is forgotten are empty, and wait for the next with its id.
    heaps: Vec<[HeapLists; 3]>,
    lanes_when_tidy: usize,
}

impl Holes {
    pub fn fit(&self) -> &Fit {
        &self.fit
    }

    pub fn add_arena(&mut self, id: ArenaId) {
        let mut list = || self.fit.add_list(Merge::Always);
        while self.heaps.len() <= id {
            self.heaps.push(Class::ALL.map(|_| HeapLists { idle: list(), vacant: list() }));
        }
    }

    #[inline(always)]
    pub fn idle(&self, heap: HeapId) -> ListId {
        self.heaps[heap.arena][heap.class as usize].idle
    }

    pub fn vacant(&self, heap: HeapId) -> ListId {
        self.heaps[heap.arena][heap.class as usize].vacant
    }

    /// Every hole of at least `min_len` bytes in one heap, idle or not.
    pub fn all_in(&self, heap: HeapId, min_len: u64) -> impl Iterator<Item = Span> {
        self.lists_of(heap).flat_map(move |list| self.fit.holes(list, min_len))
    }

    pub fn lists_of(&self, heap: HeapId) -> impl Iterator<Item = ListId> {
        self.lanes_of(heap.arena).map(move |lane| lane.list(heap.class)).chain([self.idle(heap)])
    }

    // Lanes

    pub fn lane(&self, id: LaneId) -> &Lane {
        &self.lanes[id]
    }

    pub fn lanes(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        self.lanes.iter()
    }

    pub fn lanes_of(&self, arena: ArenaId) -> impl Iterator<Item = &Lane> {
        let from = self.lane_ids.range(LaneKey::shared(arena, None, [])..);
        from.take_while(move |(key, _)| key.arena() == arena).map(|(_, &id)| &self.lanes[id])
    }

    pub fn has_holes(&self, lane: &Lane) -> bool {
        lane.lists.iter().any(|&list| !self.fit.is_empty(list))
    }

    /// Finds or makes a lane. Its streams have timelines already.
    pub fn lane_for(&mut self, key: LaneKey) -> LaneId {
        if let Some(&lane) = self.lane_ids.get(&key) {
            return lane;
        }
        let alone = key.others().is_empty();
        let lists = Class::ALL.map(|_| self.fit.add_list(if alone { Merge::Always } else { Merge::SameStamp }));
        let hit_key = key.owner().filter(|_| alone && key.arena() == MAIN_ARENA).unwrap_or(StreamKey::ALL);
        let lane =
            self.lanes.insert(Lane { hit_key, lists, blocks: 0, last_free: 0, promoted: [0; 2], key: key.clone() });
        self.lane_ids.insert(key, lane);
        lane
    }

    /// Counts a block as the lane's, which keeps the lane from being forgotten.
    pub fn enter(&mut self, lane: LaneId) {
        self.lanes[lane].blocks += 1;
    }

    pub fn leave(&mut self, lane: LaneId) {
        self.lanes[lane].blocks -= 1;
    }

    /// Says that the lane's holes up to these stamps are about to be moved on. Returns whether that is news.
    pub fn note_promotion(&mut self, lane: LaneId, stamps: [u64; 2]) -> bool {
        std::mem::replace(&mut self.lanes[lane].promoted, stamps) != stamps
    }

    /// Whether there are more than a `few` lanes, and twice as many as were last left.
    pub fn has_many_lanes(&self, few: usize) -> bool {
        self.lanes.len() >= few.max(2 * self.lanes_when_tidy)
    }

    /// Forgets the lanes that have neither blocks nor holes, and whose work `is_over`.
    pub fn forget_lanes(&mut self, is_over: impl Fn(&Lane) -> bool) {
        let is_spent = |lane: &Lane| lane.blocks == 0 && !self.has_holes(lane) && is_over(lane);
        let spent: Vec<LaneId> = self.lanes().filter(|(_, lane)| is_spent(lane)).map(|(id, _)| id).collect();
        for id in spent {
            let lane = self.lanes.remove(id);
            lane.lists.into_iter().for_each(|list| self.fit.remove_list(list));
            self.lane_ids.remove(&lane.key);
        }
        self.lanes_when_tidy = self.lanes.len();
    }

    // Taking and giving

    /// Takes one hole, if `at` is `stream`'s own lane: one of its own, or else an idle one if it `may_take_idle`.
    #[inline(always)]
    pub fn hit(
        &mut self,
        at: LaneAndClass,
        stream: StreamKey,
        len: u64,
        most_waste: u64,
        may_take_idle: impl FnOnce() -> bool,
    ) -> Option<(NodeId, u64)> {
        let lane = self.lanes.get_mut(at.lane()).filter(|lane| lane.hit_key == stream)?;
        let own = lane.list(at.class());
        let found = match is_close(&self.fit, own, len, most_waste).then(|| self.fit.take(own, len))? {
            Some(found) => found,
            None if may_take_idle() => {
                let idle = self.heaps[MAIN_ARENA][at.class() as usize].idle;
                is_close(&self.fit, idle, len, most_waste).then(|| self.fit.take_beside(idle, Some(own), len))??
            }
            None => return None,
        };
        lane.blocks += 1;
        Some(found)
    }

    #[inline(always)]
    pub fn put_back(&mut self, at: LaneAndClass, node: NodeId, now: u64) -> NodeId {
        let lane = &mut self.lanes[at.lane()];
        lane.blocks -= 1;
        lane.last_free = now;
        self.fit.give_latest(node, lane.list(at.class()), now)
    }

    /// Takes one hole of the lane `own`, or else an idle one.
    pub fn take(&mut self, heap: HeapId, own: Option<LaneId>, len: u64, most_waste: u64) -> Option<(NodeId, u64)> {
        let (own, idle) = (own.map(|own| self.lanes[own].list(heap.class)), self.idle(heap));
        if !own.into_iter().chain([idle]).all(|list| is_close(&self.fit, list, len, most_waste)) {
            return None;
        }
        own.and_then(|own| self.fit.take(own, len)).or_else(|| self.fit.take_beside(idle, own, len))
    }

    /// Makes a node in use a hole of a lane, and returns the hole that it is part of then.
    pub fn give(&mut self, node: NodeId, lane: LaneId, class: Class, stamp: u64) -> NodeId {
        self.note_free(lane, stamp);
        let lane = &mut self.lanes[lane];
        lane.promoted = lane.promoted.map(|promoted| promoted.min(stamp.saturating_sub(1)));
        self.fit.give(node, lane.list(class), stamp)
    }

    /// Says that the lane's streams may use something until they pass `stamp`.
    pub fn note_free(&mut self, lane: LaneId, stamp: u64) {
        self.lanes[lane].last_free = self.lanes[lane].last_free.max(stamp);
    }

    pub fn give_idle(&mut self, node: NodeId, heap: HeapId) {
        self.fit.give(node, self.idle(heap), 0);
    }

    pub fn give_vacant(&mut self, node: NodeId, heap: HeapId) {
        self.fit.give(node, self.vacant(heap), 0);
    }

    /// Moves whole holes of one heap, each to a lane with a stamp, or else to idle.
    pub fn relocate(&mut self, heap: HeapId, moves: Vec<(Span, Option<(LaneId, u64)>)>) {
        // Holes merge as they arrive, so all are taken out first.
        moves.iter().for_each(|(hole, _)| self.fit.claim(hole.node));
        for (hole, to) in moves {
            match to {
                Some((lane, stamp)) => _ = self.give(hole.node, lane, heap.class, stamp),
                None => self.give_idle(hole.node, heap),
            }
        }
    }

    /// Moves all of an arena's holes to a lane with a stamp, or else to idle.
    pub fn move_all(&mut self, arena: ArenaId, to: Option<(LaneId, u64)>) {
        for heap in HeapId::all(arena) {
            self.relocate(heap, self.all_in(heap, 0).map(|hole| (hole, to)).collect());
        }
        to.into_iter().for_each(|(lane, stamp)| self.note_free(lane, stamp));
    }

    // Nodes in use, which are in no list

    /// Puts part of one hole in use.
    pub fn carve(&mut self, hole: NodeId, start: u64, end: u64) -> NodeId {
        self.fit.carve(hole, start, end)
    }

    /// Shortens a node to `len` bytes and returns the rest, if there is any.
    pub fn split(&mut self, node: NodeId, len: u64) -> Option<NodeId> {
        (self.fit.span(node).len() > len).then(|| self.fit.split(node, len))
    }

    pub fn add_range(&mut self, start: u64, len: u64) -> NodeId {
        self.fit.add_range(start, len)
    }

    pub fn remove_range(&mut self, node: NodeId) {
        self.fit.remove_range(node);
    }

    // Holes set aside, which no request sees

    pub fn start_aside(&mut self) -> Aside {
        Aside(self.fit.add_list(Merge::Always))
    }

    pub fn give_aside(&mut self, node: NodeId, aside: &Aside, stamp: u64) {
        self.fit.give(node, aside.0, stamp);
    }

    pub fn take_aside(&mut self, aside: &Aside, len: u64) -> Option<(NodeId, u64)> {
        self.fit.take(aside.0, len)
    }

    /// Gives the holes with a stamp to `lane`, and makes the rest idle.
    pub fn end_aside(&mut self, aside: &Aside, heap: HeapId, lane: LaneId) {
        let holes = self.fit.holes(aside.0, 0);
        self.relocate(heap, holes.map(|hole| (hole, (hole.stamp > 0).then_some((lane, hole.stamp)))).collect());
        self.fit.remove_list(aside.0);
    }
}

/// Whether taking `len` bytes from `list` leaves no more than `most_waste` of a free chunk unused.
#[inline(always)]
fn is_close(fit: &Fit, list: ListId, len: u64, most_waste: u64) -> bool {
    most_waste == u64::MAX || fit.unused_range_for(list, len).is_none_or(|chunk| chunk - len <= most_waste)
}

pub struct Aside(ListId);

impl Aside {
    pub fn has(&self, span: &Span) -> bool {
        span.list == Some(self.0)
    }
}
