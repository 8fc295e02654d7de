//! Gives idle memory and unused addresses back to the driver.

use super::fencing::Scope;
use super::heap::{ArenaId, Class, Slot};
use super::state::State;
use super::views::{Pane, View};
use super::{Core, policy};
use crate::Result;
use crate::backend::device::Tenant;
use ebbflow_base::fit::{NodeId, Span};
use std::cmp::Reverse;

/// Which heaps to take from.
#[derive(Clone, Copy)]
pub(super) enum Heaps {
    All,
    Except(ArenaId, Class),
    Only(ArenaId),
    Closed,
}

/// What has left the books and goes back to the driver when this is dropped.
#[derive(Default)]
struct Surplus {
    panes: Vec<Pane>,
    views: Vec<View>,
    pages: Vec<Slot>,
}

/// A chunk that has left the books, with its heap and its address.
type LooseChunk = ((ArenaId, Class), u64, Slot);

impl State {
    fn heaps(&self, which: Heaps) -> impl Iterator<Item = (ArenaId, Class)> {
        let arenas = self.arenas.iter().filter(|(_, arena)| arena.can_release());
        arenas.flat_map(|(id, _)| Class::BOTH.map(|class| (id, class))).filter(move |&heap| match which {
            Heaps::All => true,
            Heaps::Except(arena, class) => heap != (arena, class),
            Heaps::Only(arena) => heap.0 == arena,
            Heaps::Closed => self.arenas[heap.0].is_closed(),
        })
    }

    /// Bytes in whole pages and chunks that are free, idle or not. It overlooks those that span several lists.
    fn releasable(&self, which: Heaps, granule: u64) -> u64 {
        let in_heap = |(arena, class): (ArenaId, Class)| {
            let holes = self.free_lists(arena, class).flat_map(|list| self.fit.holes(list, granule));
            let whole = holes.filter_map(|hole| self.arenas[arena].heap(class).edges_within(hole.start..hole.end));
            whole.map(|range| range.end - range.start).sum::<u64>()
        };
        self.heaps(which).map(in_heap).sum()
    }

    /// Takes idle slots of one heap off the books, from the top down, until `wanted` is met: pages, and
    /// `chunks` if there is a list for them. Returns the nodes of the pages, which stay in use until they are unmapped.
    fn evict(
        &mut self,
        (id, class): (ArenaId, Class),
        wanted: &mut u64,
        mut chunks: Option<&mut Vec<LooseChunk>>,
        surplus: &mut Surplus,
    ) -> Vec<NodeId> {
        let (fit, arena) = (&mut self.fit, &mut self.arenas[id]);
        let heap = &mut arena.heaps[class as usize];
        let mut holes: Vec<Span> = fit.holes(heap.idle, 0).collect();
        holes.sort_unstable_by_key(|hole| Reverse(hole.start));
        let mut nodes = Vec::new();
        for hole in holes {
            let Some(whole) = heap.edges_within(hole.start..hole.end).filter(|_| *wanted > 0) else { continue };
            let mut start = whole.end;
            let mut is_chunk = false;
            while let Some((&at, slot)) = heap.slots.range(whole.start..start).next_back()
                && *wanted > 0
                && (chunks.is_some() || !slot.is_chunk())
            {
                (start, is_chunk) = (at, slot.is_chunk());
                *wanted = wanted.saturating_sub(slot.held());
                let slot = heap.slots.remove(&at);
                match chunks.as_mut().filter(|_| is_chunk) {
                    Some(chunks) => chunks.extend(slot.map(|slot| ((id, class), at, slot))),
                    None => surplus.pages.extend(slot),
                }
            }
            if start < whole.end {
                let node = fit.carve(hole.node, start, whole.end);
                if is_chunk { fit.remove_range(node) } else { nodes.push(node) }
            }
        }
        if class == Class::Large && !nodes.is_empty() {
            let (panes, views) = arena.views.remove_pages(|home| !heap.slots.contains_key(&home));
            surplus.panes.extend(panes);
            surplus.views.extend(views);
        }
        nodes
    }

    fn readmit(&mut self, ((arena, class), address, slot): LooseChunk) {
        let (node, heap) = (self.fit.add_range(address, slot.len), self.arenas[arena].heap_mut(class));
        self.fit.give(node, heap.idle, 0);
        heap.slots.insert(address, slot);
    }

    /// Takes unused views of an arena off the books, least recently used first, for as long as `more` says.
    fn evict_views(&mut self, id: ArenaId, more: impl Fn(usize, u64) -> bool) -> Vec<View> {
        let arena = &self.arenas[id];
        let unused = if arena.can_release() { arena.views.unused(|stream| self.passed(stream)) } else { Vec::new() };
        let views = &mut self.arenas[id].views;
        unused.into_iter().map_while(|view| more(views.count(), views.bytes()).then(|| views.remove(view))?).collect()
    }
}

impl Core {
    /// Releases idle pages and chunks until `wanted` bytes are gone or none is left. Returns how many went.
    /// Only the release of a chunk can block the host.
    pub fn release(&self, which: Heaps, wanted: u64) -> u64 {
        self.release_slots(which, wanted, true)
    }

    /// Whether chunks may go although nobody needs that. Freeing one waits for the device, and so for collectives.
    fn may_spare_chunks(&self) -> bool {
        let state = self.home.lock();
        let has_chunks = || state.arenas.iter().flat_map(|(_, arena)| arena.slots()).any(|(_, slot)| slot.is_chunk());
        let must_ask = state.is_strict && self.reuses() && has_chunks();
        drop(state);
        !must_ask || self.is_quiet()
    }

    fn release_slots(&self, which: Heaps, wanted: u64, with_chunks: bool) -> u64 {
        let _shared = self.remapping();
        let (mut surplus, mut missing) = (Surplus::default(), wanted);
        let mut chunks = (with_chunks && self.device.can_free_chunks()).then(Vec::new);
        let mut state = self.home.lock();
        let heaps: Vec<_> = state.heaps(which).collect();
        let evict = |heap: (ArenaId, Class)| {
            state.arenas[heap.0].visitors += 1;
            (heap, state.evict(heap, &mut missing, chunks.as_mut(), &mut surplus))
        };
        // Later arenas first, and the main one last.
        let claimed: Vec<_> = heaps.into_iter().rev().map(evict).collect();
        drop(state);

        let mut released = surplus.pages.iter().map(Slot::held).sum();
        drop(surplus);
        // Chunks go slowly. If a capture begins meanwhile the rest come back, where they would else be held and unused.
        let mut chunks = chunks.into_iter().flatten();
        while self.device.can_free_chunks()
            && let Some((.., chunk)) = chunks.next()
        {
            released += chunk.len;
        }

        let state = &mut *self.home.lock();
        chunks.for_each(|chunk| state.readmit(chunk));
        for ((arena, class), nodes) in claimed {
            state.arenas[arena].visitors -= 1;
            for node in nodes {
                state.fit.give(node, state.arenas[arena].heap(class).vacant, 0);
            }
        }
        state.refresh(self);
        released
    }

    /// Before growing past the budget, releases what `which` holds to no purpose, if that is much. Returns false
    /// if chunks had to stay because the device is busy.
    pub fn shed(&self, which: Heaps, wanted: u64, peak_live: u64) -> Result<bool> {
        let state = self.home.lock();
        let spare = self.tally.held().saturating_sub(state.reserve);
        let worthwhile = !self.reuses() || state.releasable(which, self.granule) >= policy::worth_shedding(peak_live);
        drop(state);
        if !worthwhile || spare == 0 {
            return Ok(true);
        }
        self.poll(Scope::Everything)?;
        let with_chunks = self.may_spare_chunks();
        self.release_slots(which, wanted.min(spare), with_chunks);
        Ok(with_chunks)
    }

    /// Keeps an arena's views within bounds. Those still in use are fenced now, and go at a later call.
    pub fn prune_views(&self, arena: ArenaId) {
        let too_many = |count, bytes| policy::too_many_views(count, bytes, self.tally.held());
        let state = self.home.lock();
        let (views, can_release) = (&state.arenas[arena].views, state.arenas[arena].can_release());
        let due = can_release && too_many(views.count(), views.bytes());
        drop(state);
        // A failure here costs only addresses, and the next call that needs the driver reports it.
        if due && self.poll(Scope::Everything).is_ok() {
            let _shared = self.remapping();
            let surplus = self.home.lock().evict_views(arena, too_many);
            drop(surplus);
        }
    }

    /// Unmaps every unused view and frees every empty region. Returns whether there were any.
    pub fn drop_unused_addresses(&self) -> bool {
        self.drop_addresses(Heaps::All)
    }

    fn drop_addresses(&self, which: Heaps) -> bool {
        let _shared = self.remapping();
        let mut guard = self.home.lock();
        let state = &mut *guard;
        let (mut views, mut regions) = (Vec::new(), Vec::new());
        for (arena, class) in state.heaps(which).collect::<Vec<_>>() {
            views.extend(state.evict_views(arena, |_, _| true));
            let heap = state.arenas[arena].heap_mut(class);
            let empty: Vec<Span> =
                state.fit.holes(heap.vacant, 0).filter(|hole| state.fit.is_whole_range(hole.node)).collect();
            for region in empty {
                state.fit.claim(region.node);
                state.fit.remove_range(region.node);
                regions.extend(heap.regions.remove(&region.start));
            }
        }
        drop(guard);
        !views.is_empty() || !regions.is_empty()
    }

    /// Releases all that is idle in `which`, and forgets what is then unused. Returns the bytes released.
    pub fn tidy(&self, which: Heaps) -> u64 {
        // Nobody has asked for the memory of closed arenas.
        let released = self.release_slots(which, u64::MAX, !matches!(which, Heaps::Closed) || self.may_spare_chunks());
        self.drop_addresses(which);
        self.sweep();
        released
    }

    fn sweep(&self) {
        let mut guard = self.home.lock();
        let state = &mut *guard;
        let timelines = state.sweep();
        for (_, arena) in &mut state.arenas {
            arena.views.forget_uses(|stream| !state.timelines.contains_key(&stream));
        }
        state.refresh(self);
        drop(guard);
        drop(timelines);
    }

    /// Lets go of streams that are no longer used, once there are many.
    pub fn sweep_if_due(&self) -> Result<()> {
        let state = self.home.lock();
        let due = state.lanes.len() >= state.sweep_at;
        drop(state);
        if due {
            self.poll(Scope::Everything)?;
            self.sweep();
        }
        Ok(())
    }

    /// Asks the device's other pools for `wanted` bytes, and returns how many they gave.
    pub fn ask_neighbours(&self, wanted: u64, wait: bool) -> u64 {
        let mut given = 0;
        for tenant in self.device.tenants() {
            if given < wanted && !std::ptr::addr_eq(&*tenant, self) {
                given += tenant.give_back(wanted - given, wait);
            }
        }
        given
    }
}

impl Tenant for Core {
    fn live(&self) -> (u64, u64) {
        let counts = &self.home.lock().counts;
        (counts.live, counts.reported_peak())
    }

    fn notice_capture(&self) {
        self.home.lock().refresh(self);
    }

    fn give_back(&self, wanted: u64, wait: bool) -> u64 {
        let held = self.tally.held();
        // If this fails, what was idle before can still go, and the asker meets the failure itself.
        let _ = if wait {
            self.empty_quarantine().and_then(|_| self.wait_for_frees())
        } else {
            self.poll(Scope::Everything)
        };
        // Under an idle ceiling, those frees have released memory already.
        let gone = held.saturating_sub(self.tally.held());
        gone + self.release(Heaps::All, wanted.saturating_sub(gone))
    }
}
