//! Second mappings of gathered pages, kept after their block is freed so that gathering dies down.

use crate::backend::memory::{Mapping, Reservation};
use crate::backend::stream::StreamKey;
use crate::pool::books::holes::{Piece, Run};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub type ViewId = u64;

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

pub struct View {
    panes: Vec<Pane>,
    reservation: Arc<Reservation>,
    stretches: Vec<Stretch>,
    /// Live blocks that are addressed through it.
    blocks: usize,
    /// When a block was last placed in it, by the pool's count of allocations.
    last_taken: u64,
    /// The streams that may still use it for freed blocks, and up to which stamp.
    uses: BTreeMap<StreamKey, u64>,
}

impl View {
    pub fn panes(&self) -> &[Pane] {
        &self.panes
    }

    pub fn reservation(&self) -> &Arc<Reservation> {
        &self.reservation
    }

    fn index(&mut self) {
        self.stretches.clear();
        for pane in &self.panes {
            match self.stretches.last_mut() {
                Some(last) if last.home.end == pane.home.start && last.end() == pane.address => {
                    last.home.end = pane.home.end;
                }
                _ => self.stretches.push(Stretch { address: pane.address, home: pane.home.clone() }),
            }
        }
    }

    /// The first stretch of `len` free bytes within `within`: its address, and its pieces at home.
    fn window(&self, runs: &[Run], len: u64, within: Range<u64>) -> Option<(u64, Vec<Piece>)> {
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

/// A view can begin and end with the same page, and a block must not have the same bytes twice.
fn are_disjoint(pieces: &[Piece]) -> bool {
    let mut ranges: Vec<&Range<u64>> = pieces.iter().map(|piece| &piece.range).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.windows(2).all(|pair| pair[0].end <= pair[1].start)
}

#[derive(Default)]
pub struct Views {
    /// Oldest first. Searching in that order makes a repeated program repeat its choices.
    views: BTreeMap<ViewId, View>,
    next_id: ViewId,
}

impl Views {
    pub fn add(&mut self, reservation: Arc<Reservation>, panes: Vec<Pane>) -> ViewId {
        let mut view =
            View { panes, reservation, stretches: Vec::new(), blocks: 0, last_taken: 0, uses: BTreeMap::new() };
        view.index();
        self.next_id += 1;
        self.views.insert(self.next_id, view);
        self.next_id
    }

    pub fn count(&self) -> usize {
        self.views.len()
    }

    pub fn bytes(&self) -> u64 {
        self.views.values().map(|view| view.reservation.len).sum()
    }

    pub fn get(&self, id: ViewId) -> Option<&View> {
        self.views.get(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = &View> {
        self.views.values()
    }

    /// Replaces what is at each pane's address, and returns what was there.
    pub fn swap_mappings(&mut self, mut new: impl FnMut(u64) -> Option<Mapping>) -> Vec<Mapping> {
        let panes = self.views.values_mut().flat_map(|view| &mut view.panes);
        panes.filter_map(|pane| std::mem::replace(&mut pane.mapping, new(pane.address))).collect()
    }

    /// A view that shows `len` free bytes in a row, at `address` if that is given.
    pub fn find(&self, runs: &[Run], len: u64, address: Option<u64>) -> Option<(ViewId, u64, Vec<Piece>)> {
        let within = address.map_or(0..u64::MAX, |address| address..address.saturating_add(len));
        self.views.iter().filter(|(_, view)| view.reservation.len >= len).find_map(|(&id, view)| {
            view.window(runs, len, within.clone()).map(|(address, pieces)| (id, address, pieces))
        })
    }

    pub fn enter(&mut self, id: ViewId, now: u64) {
        if let Some(view) = self.views.get_mut(&id) {
            view.blocks += 1;
            view.last_taken = now;
        }
    }

    pub fn leave(&mut self, id: ViewId, streams: impl Iterator<Item = StreamKey>, stamp: u64) {
        if let Some(view) = self.views.get_mut(&id) {
            view.blocks -= 1;
            view.uses.extend(streams.map(|stream| (stream, stamp)));
        }
    }

    pub fn note_use_of_all(&mut self, stream: StreamKey, stamp: u64) {
        for view in self.views.values_mut() {
            view.uses.insert(stream, stamp);
        }
    }

    /// The views that nothing can be using, least recently taken first.
    pub fn unused(&self, passed: impl Fn(StreamKey) -> u64) -> Vec<ViewId> {
        let is_unused = |view: &View| view.blocks == 0 && view.uses.iter().all(|(&key, &stamp)| passed(key) >= stamp);
        let mut unused: Vec<_> = self.views.iter().filter(|(_, view)| is_unused(view)).collect();
        unused.sort_by_key(|(_, view)| view.last_taken);
        unused.into_iter().map(|(&id, _)| id).collect()
    }

    /// Drops the record of uses that are over, so that short-lived streams do not pile up in it.
    pub fn forget_uses(&mut self, is_over: impl Fn(StreamKey) -> bool) {
        self.views.values_mut().for_each(|view| view.uses.retain(|&stream, _| !is_over(stream)));
    }

    pub fn remove(&mut self, id: ViewId) -> Option<View> {
        self.views.remove(&id)
    }

    /// Takes out every pane whose page `is_gone`, and the views that this empties, to be dropped after unlocking.
    pub fn remove_pages(&mut self, is_gone: impl Fn(u64) -> bool) -> (Vec<Pane>, Vec<View>) {
        let mut panes = Vec::new();
        for view in self.views.values_mut() {
            panes.extend(view.panes.extract_if(.., |pane| is_gone(pane.home.start)));
            view.index();
        }
        let emptied: Vec<ViewId> =
            self.views.iter().filter(|(_, view)| view.panes.is_empty()).map(|(&id, _)| id).collect();
        (panes, emptied.into_iter().filter_map(|id| self.remove(id)).collect())
    }
}
