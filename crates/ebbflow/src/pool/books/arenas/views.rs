//! An arena's views, kept after their blocks are freed so that gathering dies down.

use super::view::{Pane, View};
use crate::backend::memory::{Mapping, Reservation};
use crate::backend::stream::StreamKey;
use crate::pool::books::holes::{Piece, Run};
use ebbflow_base::fit::NodeId;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Older views have lower numbers.
pub type ViewId = u64;

/// A view, an address in it, and the pieces at home that lie in a row from there on.
type Window = (ViewId, u64, Vec<Piece>);

struct Entry {
    view: View,
    /// Live blocks that are addressed through it.
    blocks: usize,
    /// When a block was last placed in it, by the pool's count of allocations.
    last_taken: u64,
    /// The streams that may still use it for freed blocks, and up to which stamp.
    uses: BTreeMap<StreamKey, u64>,
}

#[derive(Default)]
pub struct Views {
    entries: BTreeMap<ViewId, Entry>,
    last_id: ViewId,
    bytes: u64,
    /// Each view under the home address of each of its pages.
    by_page: BTreeSet<(u64, ViewId)>,
    /// Each seam under its first address, with its view and its second. Every gathered block crosses one.
    by_seam: BTreeSet<(u64, ViewId, u64)>,
    /// Those with no block, by when they were last taken.
    empty: BTreeSet<(u64, ViewId)>,
}

fn run_with(runs: &[Run], address: u64) -> bool {
    runs.get(runs.partition_point(|run| run.end <= address)).is_some_and(|run| run.start <= address)
}

impl Views {
    pub fn add(&mut self, reservation: Arc<Reservation>, panes: Vec<Pane>) -> ViewId {
        self.last_id += 1;
        self.insert(
            self.last_id,
            Entry { view: View::new(reservation, panes), blocks: 0, last_taken: 0, uses: BTreeMap::new() },
        );
        self.last_id
    }

    fn insert(&mut self, id: ViewId, entry: Entry) {
        self.bytes += entry.view.reservation().len;
        self.by_page.extend(entry.view.panes().iter().map(|pane| (pane.home.start, id)));
        self.by_seam.extend(entry.view.seams().map(|(end, next)| (end, id, next)));
        self.empty.extend((entry.blocks == 0).then_some((entry.last_taken, id)));
        self.entries.insert(id, entry);
    }

    fn remove(&mut self, id: ViewId) -> Option<Entry> {
        let entry = self.entries.remove(&id)?;
        self.bytes -= entry.view.reservation().len;
        entry.view.panes().iter().for_each(|pane| _ = self.by_page.remove(&(pane.home.start, id)));
        entry.view.seams().for_each(|(end, next)| _ = self.by_seam.remove(&(end, id, next)));
        self.empty.remove(&(entry.last_taken, id));
        Some(entry)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn get(&self, id: ViewId) -> Option<&View> {
        self.entries.get(&id).map(|entry| &entry.view)
    }

    pub fn iter(&self) -> impl Iterator<Item = &View> {
        self.entries.values().map(|entry| &entry.view)
    }

    /// Replaces what is at each pane's address, and returns what was there.
    pub fn swap_mappings(&mut self, mut new: impl FnMut(u64) -> Option<Mapping>) -> Vec<Mapping> {
        let panes = self.entries.values_mut().flat_map(|entry| entry.view.panes_mut());
        panes.filter_map(|pane| std::mem::replace(&mut pane.mapping, new(pane.address))).collect()
    }

    /// The views that show `len` free bytes in a row, from one of `runs` on. The oldest comes first, which makes a repeated
    /// program repeat its choices. `run_at` gives the free run that a node is in, and is tried for `looks` seams that
    /// lead out of `runs`.
    pub fn windows(
        &self,
        runs: &[Run],
        len: u64,
        looks: usize,
        run_at: impl Fn(NodeId) -> Option<Run>,
    ) -> impl Iterator<Item = Window> {
        let seams = runs.iter().flat_map(|run| self.by_seam.range((run.start + 1, 0, 0)..(run.end + 1, 0, 0)));
        let (within, beyond): (Vec<_>, Vec<_>) = seams.partition(|(.., next)| run_with(runs, *next));
        let leads_to_a_run = |&&(_, id, next): &&(u64, ViewId, u64)| {
            run_with(self.get(id).and_then(|view| run_at(view.hint(next)?)).as_slice(), next)
        };
        let open = within.into_iter().chain(beyond.into_iter().take(looks).filter(leads_to_a_run));
        open.map(|(_, id, _)| *id).collect::<BTreeSet<_>>().into_iter().filter_map(move |id| {
            let view = self.get(id).filter(|view| view.reservation().len >= len)?;
            let mut more: Vec<Run> = view.hints().filter_map(&run_at).collect();
            if !more.is_empty() {
                more.extend(runs);
                more.sort_unstable_by_key(|run| run.start);
                more.dedup_by_key(|run| run.start);
            }
            let (address, pieces) = view.window(if more.is_empty() { runs } else { &more }, len, 0..u64::MAX)?;
            Some((id, address, pieces))
        })
    }

    /// The view that shows `len` free bytes at `address`.
    pub fn find_at(&self, runs: &[Run], len: u64, address: u64) -> Option<Window> {
        let has_address = |view: &&View| address.wrapping_sub(view.reservation().start) < view.reservation().len;
        let (id, view) = self.entries.keys().copied().zip(self.iter()).find(|(_, view)| has_address(view))?;
        view.window(runs, len, address..address.saturating_add(len)).map(|(address, pieces)| (id, address, pieces))
    }

    pub fn enter(&mut self, id: ViewId, now: u64) {
        if let Some(entry) = self.entries.get_mut(&id) {
            self.empty.remove(&(entry.last_taken, id));
            (entry.blocks, entry.last_taken) = (entry.blocks + 1, now);
        }
    }

    pub fn leave(&mut self, id: ViewId, streams: impl Iterator<Item = StreamKey>, stamp: u64) {
        if let Some(entry) = self.entries.get_mut(&id) {
            entry.blocks -= 1;
            entry.uses.extend(streams.map(|stream| (stream, stamp)));
            self.empty.extend((entry.blocks == 0).then_some((entry.last_taken, id)));
        }
    }

    /// Says which hole the piece of a freed block at `home` is part of now.
    pub fn note_hole(&mut self, id: ViewId, home: u64, hole: NodeId) {
        self.entries.get_mut(&id).into_iter().for_each(|entry| entry.view.note_hole(home, hole));
    }

    pub fn note_use_of_all(&mut self, stream: StreamKey, stamp: u64) {
        self.entries.values_mut().for_each(|entry| _ = entry.uses.insert(stream, stamp));
    }

    /// Drops the record of uses that are over, so that short-lived streams do not pile up in it.
    pub fn forget_uses(&mut self, is_over: impl Fn(StreamKey) -> bool) {
        self.entries.values_mut().for_each(|entry| entry.uses.retain(|&stream, _| !is_over(stream)));
    }

    /// Among the `looks` views with no block that were least recently taken, those that nothing can be using.
    pub fn unused(&self, looks: usize, passed: impl Fn(StreamKey) -> u64) -> Vec<ViewId> {
        let is_unused = |id: &ViewId| self.entries[id].uses.iter().all(|(&stream, &stamp)| passed(stream) >= stamp);
        self.empty.iter().take(looks).map(|(_, id)| *id).filter(is_unused).collect()
    }

    pub fn take(&mut self, id: ViewId) -> Option<View> {
        self.remove(id).map(|entry| entry.view)
    }

    /// Takes out the panes of the pages at `homes`, and the views that this empties.
    pub fn take_pages(&mut self, homes: &BTreeSet<u64>) -> (Vec<Pane>, Vec<View>) {
        let showing = homes.iter().flat_map(|&home| self.by_page.range((home, 0)..(home + 1, 0)));
        let (mut panes, mut emptied) = (Vec::new(), Vec::new());
        for id in showing.map(|(_, id)| *id).collect::<BTreeSet<_>>() {
            let Some(mut entry) = self.remove(id) else { continue };
            panes.extend(entry.view.take_panes(|home| homes.contains(&home)));
            if entry.view.panes().is_empty() { emptied.push(entry.view) } else { self.insert(id, entry) }
        }
        (panes, emptied)
    }
}
