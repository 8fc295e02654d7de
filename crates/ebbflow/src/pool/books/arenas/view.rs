//! A second mapping of some pages, one after another.

use crate::backend::memory::{Mapping, Reservation};
use crate::pool::books::holes::{Piece, Run};
use ebbflow_base::fit::NodeId;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

/// One page of a view.
pub struct Pane {
    pub address: u64,
    /// The page's home addresses.
    pub home: Range<u64>,
    /// `None` while the arena is asleep.
    pub mapping: Option<Mapping>,
}

/// Panes that are adjacent both in the view and at home.
struct Stretch {
    address: u64,
    home: Range<u64>,
}

impl Stretch {
    fn end(&self) -> u64 {
        self.address_of(self.home.end)
    }

    fn address_of(&self, home: u64) -> u64 {
        self.address + (home - self.home.start)
    }

    fn home_of(&self, address: u64) -> u64 {
        self.home.start + (address - self.address)
    }
}

pub struct View {
    panes: Vec<Pane>,
    reservation: Arc<Reservation>,
    stretches: Vec<Stretch>,
    /// By the home address of each stretch, the hole that a block there last became part of.
    hints: BTreeMap<u64, NodeId>,
}

impl View {
    pub(super) fn new(reservation: Arc<Reservation>, panes: Vec<Pane>) -> Self {
        let mut view = Self { panes, reservation, stretches: Vec::new(), hints: BTreeMap::new() };
        view.find_stretches();
        view
    }

    pub fn panes(&self) -> &[Pane] {
        &self.panes
    }

    pub fn reservation(&self) -> &Arc<Reservation> {
        &self.reservation
    }

    fn find_stretches(&mut self) {
        self.stretches.clear();
        for pane in &self.panes {
            match self.stretches.last_mut() {
                Some(last) if last.home.end == pane.home.start && last.end() == pane.address => {
                    last.home.end = pane.home.end
                }
                _ => self.stretches.push(Stretch { address: pane.address, home: pane.home.clone() }),
            }
        }
        self.hints = self.stretches.iter().map(|stretch| (stretch.home.start, NodeId::NONE)).collect();
    }

    /// Its *seams*: each home address where one stretch ends, and the home address that the next goes on at.
    pub(super) fn seams(&self) -> impl Iterator<Item = (u64, u64)> {
        let joined = self.stretches.windows(2).filter(|pair| pair[0].end() == pair[1].address);
        joined.map(|pair| (pair[0].home.end, pair[1].home.start))
    }

    pub(super) fn hint(&self, home: u64) -> Option<NodeId> {
        self.hints.range(..=home).next_back().map(|(_, hole)| *hole)
    }

    pub(super) fn hints(&self) -> impl Iterator<Item = NodeId> {
        self.hints.values().copied()
    }

    pub(super) fn note_hole(&mut self, home: u64, hole: NodeId) {
        self.hints.range_mut(..=home).next_back().into_iter().for_each(|(_, hint)| *hint = hole);
    }

    pub(super) fn take_panes(&mut self, is_gone: impl Fn(u64) -> bool) -> Vec<Pane> {
        let gone = self.panes.extract_if(.., |pane| is_gone(pane.home.start)).collect();
        self.find_stretches();
        gone
    }

    pub(super) fn panes_mut(&mut self) -> &mut [Pane] {
        &mut self.panes
    }

    /// The first `len` free bytes in a row within `within`: its address, and its pieces at home.
    pub(super) fn window(&self, runs: &[Run], len: u64, within: Range<u64>) -> Option<(u64, Vec<Piece>)> {
        let (mut pieces, mut start, mut end) = (Vec::new(), 0, 0);
        for stretch in &self.stretches {
            let overlapping = runs[runs.partition_point(|run| run.end <= stretch.home.start)..].iter();
            for run in overlapping.take_while(|run| run.start < stretch.home.end) {
                let from = stretch.address_of(run.start.max(stretch.home.start)).max(within.start);
                let to = stretch.address_of(run.end.min(stretch.home.end)).min(within.end);
                if from >= to {
                    continue;
                }
                if from != end {
                    pieces.clear();
                    start = from;
                }
                end = to.min(start + len);
                pieces.push(Piece::of(run, stretch.home_of(from)..stretch.home_of(end)));
                if end == start + len {
                    return are_disjoint(&pieces).then_some((start, pieces));
                }
            }
        }
        None
    }
}

/// A view can begin and end with the same page, and a block must not have the same bytes twice.
fn are_disjoint(pieces: &[Piece]) -> bool {
    let mut ranges: Vec<&Range<u64>> = pieces.iter().map(|piece| &piece.range).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.windows(2).all(|pair| pair[0].end <= pair[1].start)
}
