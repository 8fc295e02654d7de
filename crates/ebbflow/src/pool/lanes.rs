//! Who may still be using free memory.
//!
//! A freed block becomes a hole in the *lane* of the streams that used it, stamped with the pool's clock. Each
//! stream has a *timeline* of fences. A hole is idle once all its lane's timelines have passed its stamp.

use super::heap::{ArenaId, Class, MAIN_ARENA};
use super::policy;
use super::state::State;
use crate::backend::stream::StreamKey;
use crate::{Fence, Stream};
use ebbflow_base::fit::{ListId, Merge, Span};
use std::collections::VecDeque;

pub(super) type LaneId = usize;

/// A stream as the pool knows it.
#[derive(Clone)]
pub(super) struct Party {
    pub key: StreamKey,
    /// The stream itself, if it is kept alive. Otherwise, or if it is strict, a fence on all streams stands for it.
    pub stream: Option<Stream>,
}

impl Party {
    pub const ALL: Self = Self { key: StreamKey::ALL, stream: None };

    pub fn kept(stream: &Stream) -> Self {
        Self { key: stream.key(), stream: Some(stream.clone()) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LaneKey {
    pub arena: ArenaId,
    /// The stream that gets the holes once the others are done with them.
    pub owner: Option<StreamKey>,
    /// Sorted.
    pub others: Vec<StreamKey>,
}

impl LaneKey {
    /// The lane of one stream, or with no stream, the lane that waits for all.
    pub fn of(arena: ArenaId, owner: Option<StreamKey>) -> Self {
        Self { arena, owner, others: if owner.is_some() { Vec::new() } else { vec![StreamKey::ALL] } }
    }

    pub fn streams(&self) -> impl Iterator<Item = StreamKey> {
        self.owner.into_iter().chain(self.others.iter().copied())
    }
}

pub(super) struct Lane {
    /// The stream whose plain allocations this lane serves. `ALL` matches none.
    pub hit_key: StreamKey,
    pub lists: [ListId; 2],
    /// Live blocks that were allocated here.
    pub blocks: u64,
    /// The latest stamp of any hole that it has had.
    pub last_free: u64,
    pub key: LaneKey,
}

pub(super) struct Timeline {
    pub stream: Option<Stream>,
    /// Oldest first, each with the latest stamp that it covers.
    pub fences: VecDeque<(u64, Fence)>,
    /// The work on all frees up to this stamp is done.
    pub passed: u64,
}

impl Timeline {
    /// The latest stamp that is done or has a fence.
    pub fn fenced(&self) -> u64 {
        self.fences.back().map_or(self.passed, |(stamp, _)| *stamp)
    }

    pub fn fence_for(&self, stamp: u64) -> Option<&(u64, Fence)> {
        self.fences.iter().find(|(covered, _)| *covered >= stamp)
    }

    pub fn add_fence(&mut self, stamp: u64, fence: Fence) {
        // A racing thread may have got a later one in first, which covers as much.
        if stamp > self.fenced() {
            if self.fences.len() >= policy::MOST_FENCES {
                self.fences.pop_back();
            }
            self.fences.push_back((stamp, fence));
        }
    }

    pub fn pass(&mut self, stamp: u64) {
        self.passed = self.passed.max(stamp);
        self.fences.retain(|(covered, _)| *covered > stamp);
    }
}

impl State {
    /// Starts a timeline for `party` unless it has one.
    pub fn meet(&mut self, party: &Party) {
        self.is_strict |= party.key.is_strict();
        let passed = self.clock - 1;
        let start = || Timeline { stream: party.stream.clone(), fences: VecDeque::new(), passed };
        self.timelines.entry(party.key).or_insert_with(start);
    }

    /// The lane that `party` allocates in, or with none, the lane for blocks that have no stream.
    pub fn lane_of(&mut self, arena: ArenaId, party: Option<&Party>) -> LaneId {
        self.meet(party.unwrap_or(&Party::ALL));
        self.lane(LaneKey::of(arena, party.map(|party| party.key)))
    }

    /// Finds or makes a lane. Its streams have timelines already.
    pub fn lane(&mut self, key: LaneKey) -> LaneId {
        if let Some(&lane) = self.lane_ids.get(&key) {
            return lane;
        }
        let alone = key.others.is_empty();
        let lists = Class::BOTH.map(|_| self.fit.add_list(if alone { Merge::Always } else { Merge::SameStamp }));
        let hit_key = key.owner.filter(|_| alone && key.arena == MAIN_ARENA).unwrap_or(StreamKey::ALL);
        let lane = self.lanes.insert(Lane { hit_key, lists, blocks: 0, last_free: 0, key: key.clone() });
        self.lane_ids.insert(key, lane);
        lane
    }

    /// A stream with no timeline has nothing outstanding.
    pub fn passed(&self, stream: StreamKey) -> u64 {
        self.timelines.get(&stream).map_or(u64::MAX, |timeline| timeline.passed)
    }

    pub fn has_holes(&self, lane: &Lane) -> bool {
        lane.lists.iter().any(|&list| !self.fit.is_empty(list))
    }

    /// Moves each hole as far as its fences allow: to its owner's lane, or on to idle.
    pub fn promote(&mut self) {
        let waiting: Vec<LaneId> =
            self.lanes.iter().filter(|(_, lane)| self.has_holes(lane)).map(|(id, _)| id).collect();
        for id in waiting {
            let Lane { key, lists, .. } = &self.lanes[id];
            let (arena, owner, lists) = (key.arena, key.owner, *lists);
            let to_owner = key.others.iter().map(|&other| self.passed(other)).min();
            let owner_passed = |owner| if self.is_frozen(arena) { 0 } else { self.passed(owner) };
            let to_idle = owner.map_or(u64::MAX, owner_passed).min(to_owner.unwrap_or(u64::MAX));
            let last = to_owner.unwrap_or(to_idle);
            for class in Class::BOTH {
                let due: Vec<Span> =
                    self.fit.holes(lists[class as usize], 0).filter(|hole| hole.stamp <= last).collect();
                for hole in due {
                    if hole.stamp <= to_idle {
                        self.fit.claim(hole.node);
                        self.fit.give(hole.node, self.arenas[arena].heap(class).idle, 0);
                    } else {
                        let lane = self.lane(LaneKey::of(arena, owner));
                        self.move_hole(hole, class, lane, hole.stamp);
                    }
                }
            }
        }
    }

    fn move_hole(&mut self, hole: Span, class: Class, to: LaneId, stamp: u64) {
        let lane = &mut self.lanes[to];
        lane.last_free = lane.last_free.max(stamp);
        self.fit.claim(hole.node);
        self.fit.give(hole.node, lane.lists[class as usize], stamp);
    }

    /// Every list of free memory in one heap.
    pub fn free_lists(&self, arena: ArenaId, class: Class) -> impl Iterator<Item = ListId> {
        let lanes = self.lanes.iter().filter(move |(_, lane)| lane.key.arena == arena);
        lanes.map(move |(_, lane)| lane.lists[class as usize]).chain([self.arenas[arena].heap(class).idle])
    }

    /// Makes all of an arena's free memory, and its views, wait for all streams: graphs ran on any of them.
    pub fn await_replays(&mut self, arena: ArenaId) {
        let everyone = self.lane_of(arena, None);
        for class in Class::BOTH {
            // Holes merge as they arrive, so those already in the lane are all taken out first.
            let holes: Vec<Span> = self.free_lists(arena, class).flat_map(|list| self.fit.holes(list, 0)).collect();
            holes.iter().for_each(|hole| self.fit.claim(hole.node));
            for hole in holes {
                self.fit.give(hole.node, self.lanes[everyone].lists[class as usize], self.clock);
            }
        }
        self.lanes[everyone].last_free = self.clock;
        self.arenas[arena].views.note_use_of_all(StreamKey::ALL, self.clock);
    }

    /// Forgets lanes, timelines and closed arenas that have nothing left. The caller drops the timelines after
    /// unlocking, since that can destroy their streams.
    #[must_use]
    pub fn sweep(&mut self) -> Vec<Timeline> {
        let is_spent = |lane: &Lane| {
            // A closed arena with no memory has no views either, so nothing depends on its lanes' stamps.
            let arena = &self.arenas[lane.key.arena];
            let gone = arena.is_closed() && arena.slots().next().is_none();
            lane.blocks == 0
                && !self.has_holes(lane)
                && (gone || lane.key.streams().all(|stream| self.passed(stream) >= lane.last_free))
        };
        let spent: Vec<LaneId> = self.lanes.iter().filter(|(_, lane)| is_spent(lane)).map(|(id, _)| id).collect();
        for id in spent {
            let lane = self.lanes.remove(id);
            lane.lists.into_iter().for_each(|list| self.fit.remove_list(list));
            self.lane_ids.remove(&lane.key);
        }
        self.sweep_at = policy::FEW_LANES.max(2 * self.lanes.len());
        let (fit, lanes) = (&mut self.fit, &self.lanes);
        self.arenas.retain(|id, arena| {
            let keep = !arena.is_closed()
                || arena.visitors > 0
                || arena.heaps.iter().any(|heap| !heap.slots.is_empty() || !heap.regions.is_empty())
                || lanes.iter().any(|(_, lane)| lane.key.arena == id);
            for heap in arena.heaps.iter().filter(|_| !keep) {
                fit.remove_list(heap.idle);
                fit.remove_list(heap.vacant);
            }
            keep
        });
        let needed: std::collections::BTreeSet<StreamKey> =
            lanes.iter().flat_map(|(_, lane)| lane.key.streams()).collect();
        let unneeded: Vec<StreamKey> = self.timelines.keys().copied().filter(|key| !needed.contains(key)).collect();
        unneeded.iter().filter_map(|key| self.timelines.remove(key)).collect()
    }
}
