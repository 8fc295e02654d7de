//! An arena's memory: which pages it has, at which addresses.

use super::policy::SMALL_BLOCK;
use super::sleep::{Label, Saved};
use super::views::Views;
use crate::backend::memory::{Chunk, Mapping, Page, Reservation};
use ebbflow_base::fit::{Fit, ListId, Merge};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

pub(super) type ArenaId = usize;
pub(super) const MAIN_ARENA: ArenaId = 0;

/// Which of an arena's two heaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    Small = 0,
    Large = 1,
}

impl Class {
    pub const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline(always)]
    pub fn of(len: u64) -> Self {
        if len > SMALL_BLOCK { Self::Large } else { Self::Small }
    }

    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}

pub(super) enum Backing {
    Page(Mapping),
    Chunk(#[expect(dead_code, reason = "only held")] Chunk),
    /// The page is gone and its address is kept. It comes back with what was saved of it, or else as zeros.
    Dropped(Option<Saved>),
}

/// One page or chunk, which is the unit of release.
pub(super) struct Slot {
    pub len: u64,
    pub backing: Backing,
}

impl Slot {
    pub fn page(&self) -> Option<&Arc<Page>> {
        match &self.backing {
            Backing::Page(mapping) => Some(&mapping.page),
            _ => None,
        }
    }

    pub fn saved(&self) -> Option<&Saved> {
        match &self.backing {
            Backing::Dropped(saved) => saved.as_ref(),
            _ => None,
        }
    }

    pub fn held(&self) -> u64 {
        if matches!(self.backing, Backing::Dropped(_)) { 0 } else { self.len }
    }

    pub fn is_chunk(&self) -> bool {
        matches!(self.backing, Backing::Chunk(_))
    }
}

/// Every page has one *home* address for life. All bookkeeping is by home address, even for a block that
/// is used through a view.
pub(super) struct Heap {
    /// Holes that no work can still be using.
    pub idle: ListId,
    /// Reserved addresses with no page behind them.
    pub vacant: ListId,
    pub slots: BTreeMap<u64, Slot>,
    pub regions: BTreeMap<u64, Arc<Reservation>>,
}

impl Heap {
    fn new(fit: &mut Fit) -> Self {
        let (idle, vacant) = (fit.add_list(Merge::Always), fit.add_list(Merge::Always));
        Self { idle, vacant, slots: BTreeMap::new(), regions: BTreeMap::new() }
    }

    /// The slot that holds `address`, and its start.
    pub fn slot_at(&self, address: u64) -> Option<(u64, &Slot)> {
        let (&start, slot) = self.slots.range(..=address).next_back()?;
        (address < start + slot.len).then_some((start, slot))
    }

    /// The slots that overlap `range`, with their starts.
    pub fn slots_over(&self, range: Range<u64>) -> impl Iterator<Item = (u64, &Slot)> {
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

    pub fn region_at(&self, address: u64) -> Option<&Arc<Reservation>> {
        self.regions.range(..=address).next_back().map(|(_, region)| region)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Open,
    /// Graphs may use any of its addresses at any time, so nothing is unmapped and no stream takes another's.
    Frozen,
    /// No handle is left, and memory goes back as it is freed. `replayed` if it was frozen until then.
    Closed {
        replayed: bool,
    },
}

pub(super) struct ArenaState {
    pub heaps: [Heap; 2],
    pub views: Views,
    pub phase: Phase,
    pub label: Option<Label>,
    /// Whether it is asleep, or on its way there. It changes only while the remap gate is shut.
    pub pages_dropped: bool,
    /// Calls under way in it, which keep it from being forgotten.
    pub visitors: usize,
}

impl ArenaState {
    pub fn new(fit: &mut Fit) -> Self {
        let heaps = [Heap::new(fit), Heap::new(fit)];
        Self { heaps, views: Views::default(), phase: Phase::Open, label: None, pages_dropped: false, visitors: 0 }
    }

    pub fn heap(&self, class: Class) -> &Heap {
        &self.heaps[class as usize]
    }

    pub fn heap_mut(&mut self, class: Class) -> &mut Heap {
        &mut self.heaps[class as usize]
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed { .. })
    }

    /// Whether it is closed, and the last replays of its graphs may still be running on any stream.
    pub fn was_replayed(&self) -> bool {
        self.phase == Phase::Closed { replayed: true }
    }

    /// Whether its free pages may go back to the driver.
    pub fn can_release(&self) -> bool {
        self.phase != Phase::Frozen
    }

    /// Whether its blocks may be compacted or spilled.
    pub fn can_move(&self) -> bool {
        self.can_release() && !self.pages_dropped
    }

    pub fn slots(&self) -> impl Iterator<Item = (&u64, &Slot)> {
        self.heaps.iter().flat_map(|heap| &heap.slots)
    }

    pub fn held(&self) -> u64 {
        self.slots().map(|(_, slot)| slot.held()).sum()
    }
}
