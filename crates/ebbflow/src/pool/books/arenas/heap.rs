//! Which pages and chunks a heap has, at which addresses.

use crate::backend::memory::{Chunk, Mapping, Page, Reservation};
use std::any::Any;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::sync::Arc;

/// The host's copy of some bytes of a sleeping page. Never drop it under the lock, or while a copy may be using it.
#[derive(Clone)]
pub struct Saved {
    pub home: Range<u64>,
    pub host_address: u64,
    pub _memory: Arc<dyn Any + Send + Sync>,
}

impl Saved {
    pub fn len(&self) -> u64 {
        self.home.end - self.home.start
    }
}

pub enum Backing {
    Page(Mapping),
    Chunk(#[expect(dead_code, reason = "only held")] Chunk),
    /// The page is gone and its address is kept. It comes back with what was saved of it, or else as zeros.
    Asleep(Option<Saved>),
}

/// One page or chunk, which is the unit of release. Dropping it calls the driver.
pub struct Slot {
    len: u64,
    backing: Backing,
}

impl Slot {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn page(&self) -> Option<&Arc<Page>> {
        match &self.backing {
            Backing::Page(mapping) => Some(&mapping.page),
            _ => None,
        }
    }

    pub fn saved(&self) -> Option<&Saved> {
        match &self.backing {
            Backing::Asleep(saved) => saved.as_ref(),
            _ => None,
        }
    }

    pub fn held(&self) -> u64 {
        if matches!(self.backing, Backing::Asleep(_)) { 0 } else { self.len }
    }

    pub fn is_chunk(&self) -> bool {
        matches!(self.backing, Backing::Chunk(_))
    }
}

impl From<Mapping> for Slot {
    fn from(mapping: Mapping) -> Self {
        Self { len: mapping.page.len(), backing: Backing::Page(mapping) }
    }
}

impl From<Chunk> for Slot {
    fn from(chunk: Chunk) -> Self {
        Self { len: chunk.len(), backing: Backing::Chunk(chunk) }
    }
}

/// Every page has one *home* address for life. All bookkeeping is by home address, even for a block that
/// is used through a view.
#[derive(Default)]
pub struct Heap {
    slots: BTreeMap<u64, Slot>,
    regions: BTreeMap<u64, Arc<Reservation>>,
    len: u64,
    held: u64,
    chunks: usize,
    /// How many slots there are of each length.
    lens: BTreeMap<u64, usize>,
}

impl Heap {
    /// The bytes in its slots, asleep or not.
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn held(&self) -> u64 {
        self.held
    }

    pub fn has_chunks(&self) -> bool {
        self.chunks > 0
    }

    /// The length of its shortest slot that is longer than `above`.
    pub fn shortest_above(&self, above: u64) -> Option<u64> {
        self.lens.range(above + 1..).next().map(|(len, _)| *len)
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty() && self.regions.is_empty()
    }

    /// By address.
    pub fn slots(&self) -> impl Iterator<Item = (u64, &Slot)> {
        self.slots.iter().map(|(&start, slot)| (start, slot))
    }

    /// The slot that holds `address`, and its start.
    pub fn slot_at(&self, address: u64) -> Option<(u64, &Slot)> {
        let (&start, slot) = self.slots.range(..=address).next_back()?;
        (address < start + slot.len).then_some((start, slot))
    }

    /// The slots that overlap `range`, with their starts.
    pub fn slots_over(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = (u64, &Slot)> + use<'_> {
        let first = self.slot_at(range.start).map_or(range.start, |(start, _)| start);
        self.slots.range(first..range.end).map(|(&start, slot)| (start, slot))
    }

    /// The first and last edges of slots within a backed `range`, its own ends included.
    pub fn edges_within(&self, range: Range<u64>) -> Option<Range<u64>> {
        let (start, slot) = self.slot_at(range.start)?;
        let first = if start == range.start { start } else { start + slot.len };
        if first > range.end {
            return None;
        }
        let (start, slot) = self.slot_at(range.end - 1)?;
        Some(first..if start + slot.len == range.end { range.end } else { start })
    }

    pub fn add_slot(&mut self, start: u64, slot: Slot) {
        (self.len, self.held) = (self.len + slot.len, self.held + slot.held());
        self.chunks += usize::from(slot.is_chunk());
        *self.lens.entry(slot.len).or_default() += 1;
        self.slots.insert(start, slot);
    }

    pub fn remove_slot(&mut self, start: u64) -> Option<Slot> {
        let slot = self.slots.remove(&start)?;
        (self.len, self.held) = (self.len - slot.len, self.held - slot.held());
        self.chunks -= usize::from(slot.is_chunk());
        if let Entry::Occupied(count) = self.lens.entry(slot.len).and_modify(|count| *count -= 1)
            && *count.get() == 0
        {
            count.remove();
        }
        Some(slot)
    }

    /// Replaces what is behind each page's address, and returns what was there.
    pub(super) fn swap_pages(&mut self, mut new: impl FnMut(u64) -> Backing) -> Vec<Backing> {
        let old =
            self.slots.iter_mut().map(|(&start, slot)| std::mem::replace(&mut slot.backing, new(start))).collect();
        self.held = self.slots.values().map(Slot::held).sum();
        old
    }

    pub fn region_at(&self, address: u64) -> Option<&Arc<Reservation>> {
        self.regions.range(..=address).next_back().map(|(_, region)| region)
    }

    pub fn reserved(&self) -> u64 {
        self.regions.values().map(|region| region.len).sum()
    }

    pub fn add_region(&mut self, region: Arc<Reservation>) {
        self.regions.insert(region.start, region);
    }

    pub fn remove_region(&mut self, start: u64) -> Option<Arc<Reservation>> {
        self.regions.remove(&start)
    }
}
