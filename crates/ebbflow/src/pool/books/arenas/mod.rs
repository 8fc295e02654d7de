//! The arenas: their heaps, their views, and what may be done with them now.

mod heap;
mod view;
mod views;

pub use heap::{Backing, Heap, Saved, Slot};
pub use view::{Pane, View};
pub use views::{ViewId, Views};

use super::ids::{ArenaId, Class, HeapId, MAIN_ARENA};
use crate::backend::memory::{Mapping, Reservation};
use slab::Slab;
use std::any::Any;
use std::collections::BTreeSet;
use std::ops::{Index, IndexMut, Range};
use std::sync::{Arc, Weak};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Open,
    /// Graphs may use any of its addresses at any time, so nothing is unmapped and no stream takes another's.
    Frozen,
    /// No handle is left, and memory goes back as it is freed. `replayed` if it was frozen until then.
    Closed { replayed: bool },
}

/// An arena's tag. The arenas of graphs that were captured under it share it.
#[derive(Clone)]
pub struct Label {
    pub name: Arc<str>,
    pub keeps_contents: bool,
    /// The handle of the tag's own arena.
    pub handle: Weak<dyn Any + Send + Sync>,
}

/// An address that a page is, or is to be, mapped at.
pub struct MapSite {
    pub reservation: Arc<Reservation>,
    pub address: u64,
    pub home: Range<u64>,
}

impl MapSite {
    pub fn len(&self) -> u64 {
        self.home.end - self.home.start
    }
}

#[derive(Default)]
pub struct Arena {
    heaps: [Heap; 3],
    views: Views,
    phase: Phase,
    label: Option<Label>,
    is_asleep: bool,
    /// The sleeps that have not kept its contents.
    discards: u64,
    pins: usize,
    /// Not kept for the main arena, whose blocks come and go on the quick paths.
    live: u64,
    /// The part of its blocks that is on host pages.
    overflow: u64,
}

impl Arena {
    pub(super) fn heap(&self, class: Class) -> &Heap {
        &self.heaps[class as usize]
    }

    pub(super) fn views(&self) -> &Views {
        &self.views
    }

    pub(super) fn views_mut(&mut self) -> &mut Views {
        &mut self.views
    }

    pub(super) fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    pub(super) fn set_label(&mut self, label: Option<Label>) {
        self.label = label;
    }

    pub(super) fn pin(&mut self) {
        self.pins += 1;
    }

    pub(super) fn unpin(&mut self) {
        self.pins -= 1;
    }

    pub(super) fn freeze(&mut self) {
        self.phase = Phase::Frozen;
    }

    pub(super) fn close(&mut self) {
        self.phase = Phase::Closed { replayed: self.is_frozen() };
    }

    pub fn tag_name(&self) -> Option<Arc<str>> {
        self.label.as_ref().map(|label| label.name.clone())
    }

    /// Whether it is asleep, or on its way there. That changes only while the remap gate is shut.
    pub fn is_asleep(&self) -> bool {
        self.is_asleep
    }

    pub fn discards(&self) -> u64 {
        self.discards
    }

    pub(super) fn count_discard(&mut self) {
        self.discards += 1;
    }

    pub fn is_frozen(&self) -> bool {
        self.phase == Phase::Frozen
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed { .. })
    }

    /// Whether it is closed, and the last replays of its graphs may still be running on any stream.
    pub fn was_replayed(&self) -> bool {
        self.phase == Phase::Closed { replayed: true }
    }

    /// Whether its blocks may be compacted or spilled.
    pub fn can_move(&self) -> bool {
        !self.is_frozen() && !self.is_asleep
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.heaps.iter().flat_map(Heap::slots).map(|(_, slot)| slot)
    }

    /// The bytes in its pages and chunks, asleep or not.
    pub fn len(&self) -> u64 {
        self.heaps.iter().map(Heap::len).sum()
    }

    /// On the device.
    pub fn held(&self) -> u64 {
        self.heap(Class::Small).held() + self.heap(Class::Large).held()
    }

    pub fn overflow(&self) -> u64 {
        self.overflow
    }

    pub(super) fn add_overflow(&mut self, bytes: u64) {
        self.overflow += bytes;
    }

    pub(super) fn remove_overflow(&mut self, bytes: u64) {
        self.overflow -= bytes;
    }

    pub fn has_host_pages(&self) -> bool {
        self.heap(Class::Overflow).slots().next().is_some()
    }

    /// The class of the heap that the byte at `home` is in, if it belongs to a block of class `usual`.
    pub(super) fn class_at(&self, home: u64, usual: Class) -> Class {
        if self.heap(Class::Overflow).slot_at(home).is_some() { Class::Overflow } else { usual }
    }

    pub(super) fn heap_at(&self, home: u64, usual: Class) -> &Heap {
        self.heap(self.class_at(home, usual))
    }

    pub fn has_chunks(&self) -> bool {
        self.heaps.iter().any(Heap::has_chunks)
    }

    /// The home addresses of its pages.
    pub fn homes(&self) -> impl Iterator<Item = (MapSite, &Slot)> {
        self.heaps.iter().flat_map(|heap| {
            heap.slots().filter(|(_, slot)| !slot.is_chunk()).filter_map(|(address, slot)| {
                let reservation = heap.region_at(address)?.clone();
                Some((MapSite { reservation, address, home: address..address + slot.len() }, slot))
            })
        })
    }

    /// The addresses of its pages in views.
    pub fn panes(&self) -> impl Iterator<Item = MapSite> {
        self.views.iter().flat_map(|view| {
            view.panes().iter().map(|pane| MapSite {
                reservation: view.reservation().clone(),
                address: pane.address,
                home: pane.home.clone(),
            })
        })
    }

    /// Replaces what is at each address, and returns what was there.
    pub(super) fn swap_mappings(
        &mut self,
        mut at_home: impl FnMut(u64) -> Backing,
        in_view: impl FnMut(u64) -> Option<Mapping>,
    ) -> (Vec<Backing>, Vec<Mapping>) {
        let homes = self.heaps.iter_mut().flat_map(|heap| heap.swap_pages(&mut at_home)).collect();
        (homes, self.views.swap_mappings(in_view))
    }
}

#[derive(Default)]
pub struct Arenas {
    all: Slab<Arena>,
    asleep: BTreeSet<ArenaId>,
    live_outside_main: u64,
}

impl Arenas {
    pub fn add(&mut self) -> ArenaId {
        self.all.insert(Arena::default())
    }

    pub fn iter(&self) -> impl Iterator<Item = (ArenaId, &Arena)> {
        self.all.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Arena> {
        self.all.iter_mut().map(|(_, arena)| arena)
    }

    pub fn heap(&self, heap: HeapId) -> &Heap {
        self.all[heap.arena].heap(heap.class)
    }

    pub fn heap_mut(&mut self, heap: HeapId) -> &mut Heap {
        &mut self.all[heap.arena].heaps[heap.class as usize]
    }

    pub fn set_asleep(&mut self, id: ArenaId, is_asleep: bool) {
        self.all[id].is_asleep = is_asleep;
        _ = if is_asleep { self.asleep.insert(id) } else { self.asleep.remove(&id) };
    }

    pub fn add_live(&mut self, id: ArenaId, bytes: u64) {
        if id != MAIN_ARENA {
            self.all[id].live += bytes;
            self.live_outside_main += bytes;
        }
    }

    pub fn remove_live(&mut self, id: ArenaId, bytes: u64) {
        if id != MAIN_ARENA {
            self.all[id].live -= bytes;
            self.live_outside_main -= bytes;
        }
    }

    /// How many of all the `live` bytes are in one arena.
    pub fn live_in(&self, id: ArenaId, live: u64) -> u64 {
        if id == MAIN_ARENA { live - self.live_outside_main } else { self.all[id].live }
    }

    /// How many of all the `live` bytes are asleep.
    pub fn asleep_among(&self, live: u64) -> u64 {
        self.asleep.iter().map(|&id| self.live_in(id, live)).sum()
    }

    /// Forgets the closed arenas that have nothing left, unless they are pinned or `has_lanes`.
    pub fn forget_closed(&mut self, has_lanes: impl Fn(ArenaId) -> bool) {
        self.all.retain(|id, arena| {
            !arena.is_closed() || arena.pins > 0 || !arena.heaps.iter().all(Heap::is_empty) || has_lanes(id)
        });
        self.asleep.retain(|&id| self.all.contains(id));
    }
}

impl Index<ArenaId> for Arenas {
    type Output = Arena;

    fn index(&self, id: ArenaId) -> &Arena {
        &self.all[id]
    }
}

impl IndexMut<ArenaId> for Arenas {
    fn index_mut(&mut self, id: ArenaId) -> &mut Arena {
        &mut self.all[id]
    }
}
