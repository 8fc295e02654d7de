//! The free memory that one request may use, as stretches that ignore which list each hole is in.

use super::Holes;
use ebbflow_base::fit::{ListId, NodeId, Span};
use std::ops::Range;

/// Adjacent usable holes.
#[derive(Clone, Copy)]
pub struct Run {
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
pub struct Piece {
    pub first: NodeId,
    pub range: Range<u64>,
}

impl Piece {
    pub fn of(run: &Run, range: Range<u64>) -> Self {
        Self { first: run.first, range }
    }
}

/// Lists, each with the latest stamp that is usable in it.
pub struct Usable(Vec<(ListId, u64)>);

impl FromIterator<(ListId, u64)> for Usable {
    fn from_iter<I: IntoIterator<Item = (ListId, u64)>>(lists: I) -> Self {
        Self(lists.into_iter().collect())
    }
}

impl Usable {
    pub fn lists(&self) -> impl Iterator<Item = (ListId, u64)> {
        self.0.iter().copied()
    }

    pub fn leave_out(&mut self, list: ListId) {
        self.0.retain(|(other, _)| *other != list);
    }

    pub fn allows(&self, span: &Span) -> bool {
        self.0.iter().any(|&(list, latest)| span.list == Some(list) && span.stamp <= latest)
    }
}

impl Holes {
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
        self.runs_around(holes.collect(), usable)
    }

    /// By address, the runs that `seeds` are in.
    pub fn runs_around(&self, mut seeds: Vec<Span>, usable: &Usable) -> Vec<Run> {
        seeds.sort_unstable_by_key(|hole| hole.start);
        let mut runs: Vec<Run> = Vec::with_capacity(seeds.len());
        for seed in seeds {
            if runs.last().is_none_or(|run| run.end <= seed.start) {
                runs.push(self.run_around(seed, usable));
            }
        }
        runs
    }

    /// The run of a node that may not be a hole any more.
    pub fn run_at(&self, hint: NodeId, usable: &Usable) -> Option<Run> {
        self.fit.hole(hint).filter(|hole| usable.allows(hole)).map(|hole| self.run_around(hole, usable))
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

    /// The holes that `piece` lies in.
    pub fn under(&self, piece: &Piece) -> impl Iterator<Item = Span> {
        let holes = std::iter::successors(Some(self.fit.span(piece.first)), |hole| self.fit.right(hole.node));
        holes.take_while(|hole| hole.start < piece.range.end).filter(|hole| hole.end > piece.range.start)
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
