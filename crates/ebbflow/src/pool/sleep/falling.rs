//! Going to sleep: stop allocations, save what is kept, and only then unmap.

use super::saved::{Part, SavedPages};
use super::{Chosen, Contents, Saved, finish_on};
use crate::backend::fence::Blocking;
use crate::pool::heap::{ArenaId, Backing, Class};
use crate::pool::release::Heaps;
use crate::pool::state::State;
use crate::pool::{Core, Mode};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

impl State {
    fn check_can_sleep(&self, core: &Core, ids: &[ArenaId]) -> Result<()> {
        for (_, slot) in ids.iter().flat_map(|&id| self.arenas[id].slots()) {
            if slot.is_chunk() {
                let info = core.device.info();
                let reason = match (info.page_size, core.mode) {
                    (None, _) => format!("{} cannot map pages", info.name),
                    (_, Mode::Pages) => "the pool ran out of addresses for pages".into(),
                    (_, mode) => format!("the pool's mode is {mode}, not pages"),
                };
                return Err(Error::Unsupported(format!(
                    "memory in use can sleep only in pages, which keep their addresses, and {reason}; free it first"
                )));
            }
            if slot.page().is_some_and(|page| page.exports.load(Relaxed) > 0) {
                return Err(Error::Exported);
            }
        }
        Ok(())
    }

    /// Stretches of free memory by their start, whichever lists they are in.
    fn free_stretches(&self, id: ArenaId, class: Class) -> BTreeMap<u64, u64> {
        let holes = self.free_lists(id, class).flat_map(|list| self.fit.holes(list, 0));
        let mut stretches = BTreeMap::new();
        for (start, end) in holes.map(|hole| (hole.start, hole.end)).collect::<BTreeMap<_, _>>() {
            match stretches.last_entry() {
                Some(mut last) if *last.get() == start => *last.get_mut() = end,
                _ => drop(stretches.insert(start, end)),
            }
        }
        stretches
    }

    /// Each page from its first live byte to its last. A frozen arena's pages count whole, since what a replay has
    /// left in free memory may be claimed later with `alloc_at`, or read by the next graph.
    fn parts_to_save(&self, id: ArenaId) -> Vec<Part> {
        let mut parts = Vec::new();
        for class in Class::BOTH {
            let free = if self.is_frozen(id) { BTreeMap::new() } else { self.free_stretches(id, class) };
            let around = |at: u64| -> Option<Range<u64>> {
                free.range(..=at).next_back().map(|(&start, &end)| start..end).filter(|free| free.contains(&at))
            };
            for (&page, slot) in &self.arenas[id].heap(class).slots {
                let start = around(page).map_or(page, |free| free.end);
                let end = around(page + slot.len - 1).map_or(page + slot.len, |free| free.start);
                parts.extend((start < end).then_some((page, start..end)));
            }
        }
        parts
    }

    pub(super) fn set_asleep(&mut self, core: &Core, ids: &[ArenaId], asleep: bool) {
        ids.iter().for_each(|&id| self.arenas[id].pages_dropped = asleep);
        self.counts.sleeps += u64::from(asleep);
        self.refresh(core);
    }
}

impl Chosen<'_> {
    /// `contents` overrides what the tags say.
    pub fn sleep(&self, contents: Option<Contents>) -> Result<()> {
        let core = self.core;
        let awake = {
            let _settled = core.remapping();
            self.that_are(false)
        };
        if awake.is_empty() {
            return Ok(());
        }
        // The long wait comes before the gate is shut on other threads.
        self.wait_for_all_work()?;
        core.empty_quarantine()?;
        core.wait_for_frees()?;
        for id in awake {
            core.tidy(Heaps::Only(id));
        }

        // Blocks that are being moved or spilled get there first.
        let (_turn, _alone) = (core.reclaiming.take_turn(), core.alone());
        let ids = self.that_are(false);
        let mut state = core.home.lock();
        state.check_can_sleep(core, &ids)?;
        state.set_asleep(core, &ids, true);
        let kept = ids.iter().filter(|&&id| contents.unwrap_or(state.arenas[id].contents()) == Contents::Keep);
        let parts: Vec<Part> = kept.flat_map(|&id| state.parts_to_save(id)).collect();
        drop(state);
        let slept = self.save(&parts).and_then(|saved| self.unmap(&ids, saved));
        slept.inspect_err(|_| core.home.lock().set_asleep(core, &ids, false))
    }

    fn wait_for_all_work(&self) -> Result<()> {
        self.core.fence_everywhere(Blocking::Allowed)?.ok_or(Error::Capturing("going to sleep"))?.wait()
    }

    fn save(&self, parts: &[Part]) -> Result<SavedPages> {
        // Other threads may have queued work since the first wait.
        self.wait_for_all_work()?;
        if parts.is_empty() {
            return Ok(SavedPages::new());
        }
        let stream = self.core.device.create_stream()?;
        #[allow(unsafe_code)]
        // SAFETY: earlier work is done, the caller of the sleep queues no more, and the gate keeps the pages mapped.
        finish_on(&stream, SavedPages::new(), |saved| unsafe { Saved::download(&stream, parts, saved) })
    }

    fn unmap(&self, ids: &[ArenaId], mut saved: SavedPages) -> Result<()> {
        let mut state = self.core.home.lock();
        // A page may have been exported during the downloads.
        state.check_can_sleep(self.core, ids)?;
        let mut dropped = |page| Backing::Dropped(saved.remove(&page));
        let mappings: Vec<_> = ids.iter().map(|&id| state.arenas[id].swap_mappings(&mut dropped, |_| None)).collect();
        drop(state);
        drop(mappings);
        // The sleep has happened. What the driver still refuses to take stays counted as held, and is tried again.
        let _ = self.core.device.retry_leftovers();
        self.core.home.lock().refresh(self.core);
        Ok(())
    }
}
