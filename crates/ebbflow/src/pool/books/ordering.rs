//! Applies the lanes' rule: what a request may use, what it would wait for, and what has become idle.

use super::Books;
use super::holes::{Lane, LaneKey, OrderedAfter, Piece, Usable};
use super::ids::{ArenaId, HeapId, LaneId};
use super::timelines::{PendingWait, StreamRef, Timeline};
use crate::backend::stream::StreamKey;
use std::collections::{BTreeMap, BTreeSet};

/// Which frees to catch up on.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Those that keep holes of one arena from a stream.
    Arena(ArenaId, Option<StreamKey>),
    Everything,
}

/// A request that is about to block the host.
#[derive(Clone, Copy)]
pub struct Waiter {
    pub arena: ArenaId,
    pub stream: Option<StreamKey>,
    /// Whether the alternative is to run out. Only then may it wait for all streams on behalf of a strict one.
    pub is_desperate: bool,
}

/// How far a request goes for holes that other streams hold back.
#[derive(Clone, Copy)]
pub(super) enum Reach {
    /// It waits on the device for the fences on frees up to this stamp, unless the freeing stream is strict.
    UpTo(u64),
    /// It restores what a graph has written, so it takes any stream's holes, even in a frozen arena.
    Anything,
}

impl Books {
    /// The lane that `stream` allocates in, or with none, the lane for blocks that have no stream.
    pub(super) fn lane_of(&mut self, arena: ArenaId, stream: Option<&StreamRef>) -> LaneId {
        self.timelines.meet(stream.unwrap_or(&StreamRef::ALL));
        self.holes.lane_for(LaneKey::of(arena, stream.map(|stream| stream.key)))
    }

    pub fn arena_of(&self, lane: LaneId) -> ArenaId {
        self.holes.lane(lane).key().arena()
    }

    pub fn owner_of(&self, lane: LaneId) -> Option<StreamKey> {
        self.holes.lane(lane).key().owner()
    }

    fn blockers(&self, lane: &Lane, taker: Option<StreamKey>) -> Option<impl Iterator<Item = StreamKey>> {
        lane.key().blockers(taker, self.arenas[lane.key().arena()].is_frozen())
    }

    fn lanes_with_holes(&self, heap: HeapId) -> impl Iterator<Item = &Lane> {
        self.holes.lanes_of(heap.arena).filter(move |lane| !self.holes.fit().is_empty(lane.list(heap.class)))
    }

    /// Whether any of the arena's free memory may still be in use.
    pub fn has_unfinished_frees(&self, arena: ArenaId) -> bool {
        self.holes.lanes_of(arena).any(|lane| self.holes.has_holes(lane))
    }

    /// Gives `stream` the turn, and returns whether it should poll first.
    pub fn begin_turn(&mut self, stream: Option<StreamKey>) -> bool {
        self.turns.begin(stream, self.account.counts().allocations)
    }

    pub(super) fn usable(&self, heap: HeapId, order: &OrderedAfter, reach: Reach) -> Usable {
        let latest = |stream: StreamKey| {
            let horizon = match reach {
                Reach::UpTo(_) if stream.is_strict() => 0,
                Reach::UpTo(horizon) => horizon,
                Reach::Anything => u64::MAX,
            };
            order.covers(stream, &self.timelines).max(self.timelines.fenced(stream).min(horizon))
        };
        let is_frozen = self.arenas[heap.arena].is_frozen() && !matches!(reach, Reach::Anything);
        let lanes = self.lanes_with_holes(heap).filter_map(|lane| {
            let blockers = lane.key().blockers(order.stream(), is_frozen)?;
            Some((lane.list(heap.class), blockers.map(latest).min().unwrap_or(u64::MAX)))
        });
        lanes.chain([(self.holes.idle(heap), u64::MAX)]).collect()
    }

    /// The stamps and lengths of the largest holes that other streams hold back from `taker`.
    pub fn held_back(&self, heap: HeapId, taker: Option<StreamKey>, min_len: u64) -> impl Iterator<Item = (u64, u64)> {
        let is_held_back = move |lane: &&Lane| self.blockers(lane, taker).is_some_and(|mut all| all.next().is_some());
        let lanes = self.lanes_with_holes(heap).filter(is_held_back);
        let holes = lanes.flat_map(move |lane| {
            self.holes.fit().largest_holes(lane.list(heap.class), min_len).take(self.settings.policy.spare_looks)
        });
        holes.map(|hole| (hole.stamp, hole.len()))
    }

    /// The fences that a request must still wait for before it takes `pieces`: the earliest that will do.
    pub(super) fn waits_for(&self, heap: HeapId, order: &OrderedAfter, pieces: &[Piece]) -> Vec<PendingWait> {
        let mut latest = BTreeMap::<StreamKey, u64>::new();
        for hole in pieces.iter().flat_map(|piece| self.holes.under(piece)) {
            let class = self.arenas[heap.arena].class_at(hole.start, heap.class);
            let lane = self.holes.lanes_of(heap.arena).find(|lane| hole.list == Some(lane.list(class)));
            for stream in lane.and_then(|lane| lane.key().blockers(order.stream(), false)).into_iter().flatten() {
                let stamp = latest.entry(stream).or_default();
                *stamp = hole.stamp.max(*stamp);
            }
        }
        latest.retain(|&stream, stamp| order.covers(stream, &self.timelines) < *stamp);
        let fence = |(stream, stamp)| self.timelines.fences(stream).find(|wait| wait.stamp >= stamp).cloned();
        latest.into_iter().filter_map(fence).collect()
    }

    /// The streams in `scope` that are not known to be done, each with the stamp that it has to reach.
    pub fn outstanding(&self, scope: Scope) -> BTreeMap<StreamKey, u64> {
        let mut wanted = BTreeMap::new();
        let mut want = |lane: &Lane, stream| {
            if self.timelines.passed(stream) < lane.last_free() {
                let stamp = wanted.entry(stream).or_default();
                *stamp = lane.last_free().max(*stamp);
            }
        };
        match scope {
            // A lane with no holes left may still have work in a view.
            Scope::Everything => {
                self.holes.lanes().for_each(|(_, lane)| lane.key().streams().for_each(|stream| want(lane, stream)));
            }
            Scope::Arena(arena, taker) => {
                for lane in self.holes.lanes_of(arena).filter(|lane| self.holes.has_holes(lane)) {
                    self.blockers(lane, taker).into_iter().flatten().for_each(|stream| want(lane, stream));
                }
            }
        }
        wanted
    }

    /// The next fence, up to `stamp`, of the stream most worth waiting for: the oldest among those that hold back
    /// `wanted` bytes, or else that of the stream that holds back most. A stalled bystander so comes last.
    pub fn best_fence(&self, stamp: u64, wanted: u64, waiter: Waiter) -> Option<PendingWait> {
        let mut held_back = BTreeMap::<StreamKey, u64>::new();
        for (_, lane) in self.holes.lanes() {
            // Any hole serves once it is idle, by way of the driver if need be. A frozen arena's serve only there.
            let arena = lane.key().arena();
            let taker = match self.arenas[arena].is_frozen() {
                true if arena != waiter.arena => continue,
                true => waiter.stream.filter(|_| lane.key().owner().is_some()),
                false => None,
            };
            for stream in self.blockers(lane, taker).into_iter().flatten() {
                let holes =
                    HeapId::all(arena).into_iter().flat_map(|heap| self.holes.fit().holes(lane.list(heap.class), 0));
                for hole in holes.filter(|hole| self.timelines.passed(stream) < hole.stamp) {
                    *held_back.entry(stream).or_default() += hole.len();
                }
            }
        }
        held_back.retain(|stream, _| waiter.is_desperate || !stream.is_strict());
        let next =
            |(stream, bytes)| Some((bytes, self.timelines.fences(stream).next().filter(|next| next.stamp <= stamp)?));
        let best = held_back
            .into_iter()
            .filter_map(next)
            .min_by_key(|(bytes, next)| (wanted.saturating_sub(*bytes), next.stamp));
        best.map(|(_, next)| next.clone())
    }

    /// Moves each hole as far as its fences allow: on to idle, or else to its owner's lane.
    pub fn promote(&mut self) {
        let lanes = self.holes.lanes().filter(|(_, lane)| self.holes.has_holes(lane));
        for id in lanes.map(|(id, _)| id).collect::<Vec<_>>() {
            let lane = self.holes.lane(id);
            let (arena, owner, is_shared) = (lane.key().arena(), lane.key().owner(), !lane.key().others().is_empty());
            let passed =
                |taker| self.blockers(lane, taker).and_then(|all| all.map(|it| self.timelines.passed(it)).min());
            let to_idle = passed(None).unwrap_or(0);
            let to_owner = passed(owner).filter(|_| is_shared).unwrap_or(0).max(to_idle);
            if !self.holes.note_promotion(id, [to_idle, to_owner]) {
                continue;
            }
            for heap in HeapId::all(arena) {
                let holes = self.holes.fit().holes(self.holes.lane(id).list(heap.class), 0);
                let due: Vec<_> = holes.filter(|hole| hole.stamp <= to_owner).collect();
                let mut own_lane = || self.holes.lane_for(LaneKey::of(arena, owner));
                let moves =
                    due.into_iter().map(|hole| (hole, (hole.stamp > to_idle).then(|| (own_lane(), hole.stamp))));
                let moves = moves.collect();
                self.holes.relocate(heap, moves);
            }
        }
    }

    pub fn has_many_lanes(&self) -> bool {
        self.holes.has_many_lanes(self.settings.policy.few_lanes)
    }

    /// Forgets the lanes, timelines and closed arenas that have nothing left.
    #[must_use = "drop them after unlocking"]
    pub fn forget_unused(&mut self) -> Vec<Timeline> {
        let Self { holes, timelines, arenas, .. } = self;
        holes.forget_lanes(|lane| {
            // A closed arena with no memory has no views either, so nothing depends on its lanes' stamps.
            let arena = &arenas[lane.key().arena()];
            arena.is_closed() && arena.len() == 0
                || lane.key().streams().all(|stream| timelines.passed(stream) >= lane.last_free())
        });
        arenas.forget_closed(|id| holes.lanes_of(id).next().is_some());
        let needed: BTreeSet<StreamKey> = holes.lanes().flat_map(|(_, lane)| lane.key().streams()).collect();
        let forgotten = timelines.forget_unless(|stream| needed.contains(&stream));
        arenas.iter_mut().for_each(|arena| arena.views_mut().forget_uses(|stream| !timelines.has(stream)));
        forgotten
    }
}
