//! The free memory that one request may use, as stretches that ignore which list each hole is in.

use super::heap::{ArenaId, Class};
use super::lanes::Lane;
use super::state::State;
use crate::Fence;
use crate::backend::stream::StreamKey;
use ebbflow_base::fit::{ListId, NodeId, Span};
use std::ops::Range;

/// What a request is ordered after.
#[derive(Clone, Default)]
pub(super) struct Standing {
    pub stream: Option<StreamKey>,
    /// Other streams that it already waits for, and up to which stamp.
    pub waited: Vec<(StreamKey, u64)>,
    /// It is willing to wait for the fences on frees up to this stamp.
    pub horizon: u64,
}

/// A fence to wait for, with its stream and the stamp that it covers.
pub(super) type Debt = (StreamKey, u64, Fence);

/// Adjacent usable holes.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub first: NodeId,
    pub start: u64,
    pub end: u64,
}

impl Run {
    pub fn len(&self) -> u64 {
        self.end - self.start
    }
}

/// Part of a run.
#[derive(Clone)]
pub(super) struct Piece {
    pub first: NodeId,
    pub range: Range<u64>,
}

impl Piece {
    pub fn of(run: &Run, range: Range<u64>) -> Self {
        Self { first: run.first, range }
    }
}

/// Lists, each with the latest stamp that is usable in it.
pub(super) struct Usable(Vec<(ListId, u64)>);

impl Usable {
    pub fn allows(&self, span: &Span) -> bool {
        self.0.iter().any(|&(list, latest)| span.list == Some(list) && span.stamp <= latest)
    }
}

impl State {
    /// The latest stamp of `stream` that `standing` is after without any new wait.
    fn covered(&self, standing: &Standing, stream: StreamKey) -> u64 {
        if standing.stream == Some(stream) {
            return u64::MAX;
        }
        let waited = standing.waited.iter().filter(|(other, _)| *other == stream).map(|(_, stamp)| *stamp);
        waited.fold(self.passed(stream), u64::max)
    }

    fn lanes_with_holes(&self, arena: ArenaId, class: Class) -> impl Iterator<Item = (&Lane, ListId)> {
        let lanes = self.lanes.iter().map(move |(_, lane)| (lane, lane.lists[class as usize]));
        lanes.filter(move |(lane, list)| lane.key.arena == arena && !self.fit.is_empty(*list))
    }

    /// `any_owner` lifts the rule that, in a frozen arena, a stream's holes stay its own, and with it the rule
    /// that a strict stream's holes cannot be had by waiting on the device.
    pub fn usable(&self, arena: ArenaId, class: Class, standing: &Standing, any_owner: bool) -> Usable {
        let reach = |stream: StreamKey| {
            let timeline = self.timelines.get(&stream).filter(|_| any_owner || !stream.is_strict());
            let fenced = timeline.map_or(0, |timeline| timeline.fenced());
            self.covered(standing, stream).max(fenced.min(standing.horizon))
        };
        let shares = any_owner || !self.is_frozen(arena);
        let lanes = self
            .lanes_with_holes(arena, class)
            .filter(|(lane, _)| shares || lane.key.owner.is_none_or(|owner| standing.stream == Some(owner)))
            .map(|(lane, list)| (list, lane.key.streams().map(reach).min().unwrap_or(u64::MAX)));
        Usable(lanes.chain([(self.arenas[arena].heap(class).idle, u64::MAX)]).collect())
    }

    /// By address, every run that has a hole of at least `min_len` bytes or is made of several holes.
    pub fn runs(&self, usable: &Usable, min_len: u64) -> Vec<Run> {
        // A run of several holes has one outside any list that merges, so the first such list, which may have
        // very many small holes, need not be searched for them.
        let merging = usable.0.iter().filter(|(list, _)| !self.fit.is_empty(*list) && self.fit.always_merges(*list));
        let skimmed = merging.max_by_key(|(_, latest)| *latest).map(|(list, _)| *list);
        let holes = usable.0.iter().flat_map(|&(list, latest)| {
            let least = if Some(list) == skimmed { min_len } else { 0 };
            self.fit.holes(list, least).filter(move |hole| hole.stamp <= latest)
        });
        let mut seeds: Vec<Span> = holes.collect();
        seeds.sort_unstable_by_key(|hole| hole.start);
        let mut runs: Vec<Run> = Vec::with_capacity(seeds.len());
        for seed in seeds {
            if runs.last().is_none_or(|run| run.end <= seed.start) {
                runs.push(self.run_around(seed, usable));
            }
        }
        runs
    }

    pub fn run_around(&self, hole: Span, usable: &Usable) -> Run {
        let (mut first, mut last) = (hole, hole);
        while let Some(left) = self.fit.left(first.node).filter(|span| usable.allows(span)) {
            first = left;
        }
        while let Some(right) = self.fit.right(last.node).filter(|span| usable.allows(span)) {
            last = right;
        }
        Run { first: first.node, start: first.start, end: last.end }
    }

    /// Bytes in holes of at least `min_len` that wait for other streams. In a frozen arena nothing does.
    pub fn held_back(&self, arena: ArenaId, class: Class, standing: &Standing, min_len: u64) -> u64 {
        let lanes = self.lanes_of_others(arena, class, standing).filter(|_| !self.is_frozen(arena));
        lanes.flat_map(|list| self.fit.holes(list, min_len)).map(|hole| hole.len()).sum()
    }

    fn lanes_of_others(&self, arena: ArenaId, class: Class, standing: &Standing) -> impl Iterator<Item = ListId> {
        let is_another = |stream| standing.stream != Some(stream);
        self.lanes_with_holes(arena, class)
            .filter(move |(lane, _)| lane.key.streams().any(is_another))
            .map(|(_, list)| list)
    }

    /// The stamps of the holes that other streams hold back, oldest first.
    pub fn waiting_stamps(&self, arena: ArenaId, class: Class, standing: &Standing) -> Vec<u64> {
        let holes = self.lanes_of_others(arena, class, standing).flat_map(|list| self.fit.holes(list, 0));
        let mut stamps: Vec<u64> = holes.map(|hole| hole.stamp).collect();
        stamps.sort_unstable();
        stamps.dedup();
        stamps
    }

    /// The fences that `standing` must still wait for before it takes `pieces`: the earliest that will do.
    pub fn debts(&self, arena: ArenaId, class: Class, standing: &Standing, pieces: &[Piece]) -> Vec<Debt> {
        let mut latest = std::collections::BTreeMap::<StreamKey, u64>::new();
        for piece in pieces.iter().filter(|_| standing.horizon > 0) {
            let holes = std::iter::successors(Some(self.fit.span(piece.first)), |hole| self.fit.right(hole.node));
            for hole in holes.take_while(|hole| hole.start < piece.range.end).filter(|h| h.end > piece.range.start) {
                let lanes = self.lanes_with_holes(arena, class).filter(|(_, list)| hole.list == Some(*list));
                for stream in lanes.flat_map(|(lane, _)| lane.key.streams()) {
                    let stamp = latest.entry(stream).or_default();
                    *stamp = hole.stamp.max(*stamp);
                }
            }
        }
        let owed = latest.into_iter().filter(|&(stream, stamp)| self.covered(standing, stream) < stamp);
        owed.filter_map(|(stream, stamp)| {
            self.timelines.get(&stream)?.fence_for(stamp).map(|(covered, fence)| (stream, *covered, fence.clone()))
        })
        .collect()
    }

    /// Puts `pieces` in use, and returns their nodes in the same order.
    pub fn claim(&mut self, pieces: &[Piece]) -> Vec<NodeId> {
        // From the top down, so that the first node of a run keeps its id until its last piece is cut.
        let mut order: Vec<usize> = (0..pieces.len()).collect();
        order.sort_unstable_by_key(|&index| std::cmp::Reverse(pieces[index].range.start));
        let mut nodes = vec![NodeId::NONE; pieces.len()];
        for index in order {
            let Piece { first, range } = &pieces[index];
            nodes[index] = self.fit.carve(*first, range.start, range.end);
        }
        nodes
    }
}
