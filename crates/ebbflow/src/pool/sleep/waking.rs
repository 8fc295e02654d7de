//! Waking: map and fill new pages on the side, and enter them in the books only once all are ready.

use super::{Chosen, Saved, finish_on};
use crate::backend::memory::{Charge, Mapping, Page};
use crate::pool::heap::{ArenaId, Backing, Class};
use crate::pool::reclaim::Effort;
use crate::pool::release::Heaps;
use crate::pool::remap::Site;
use crate::pool::state::State;
use crate::{Error, Result, Stream};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// What the work of a wake uses.
struct Restored {
    /// The home address of each page, and what was saved of it.
    homes: Vec<(Site, Option<Saved>)>,
    /// By address.
    mappings: BTreeMap<u64, Mapping>,
}

impl State {
    /// No work uses a sleeping arena, so what was freed meanwhile is idle without any wait.
    fn idle_all_holes(&mut self, id: ArenaId) {
        for class in Class::BOTH {
            let idle = self.arenas[id].heap(class).idle;
            let lanes = self.free_lists(id, class).filter(|&list| list != idle);
            let holes: Vec<_> = lanes.flat_map(|list| self.fit.holes(list, 0)).collect();
            for hole in holes {
                self.fit.claim(hole.node);
                self.fit.give(hole.node, idle, 0);
            }
        }
        self.arenas[id].views.forget_uses(|_| true);
    }
}

impl Chosen<'_> {
    pub fn wake(&self) -> Result<()> {
        let core = self.core;
        if !self.thin()? {
            return Ok(());
        }
        let (mut effort, mut is_first) = (Effort::default(), true);
        loop {
            let turns = core.reclaiming.turns_ended();
            let report = match self.try_wake() {
                Err(Error::OutOfMemory(report)) => report,
                result => return result,
            };
            if !std::mem::take(&mut is_first)
                && !core.make_room(&mut effort, &report, (report.requested, None), turns)?
            {
                return Err(Error::OutOfMemory(report));
            }
            core.empty_quarantine()?;
            core.wait_for_frees()?;
            core.tidy(Heaps::All);
            if report.limit.is_none_or(|limit| core.tally.held() + report.requested <= limit) {
                // The driver may refuse the last of what it says is free, so this asks for more than is missing.
                core.ask_neighbours(report.requested, true);
            }
        }
    }

    /// Forgets the sleeping pages and views that nothing needs any more. Returns whether anything is asleep.
    fn thin(&self) -> Result<bool> {
        let core = self.core;
        // This keeps blocks from moving, and other sleeps from being under way.
        let _turn = core.reclaiming.take_turn();
        let asleep = self.that_are(true);
        if !asleep.is_empty() && core.device.is_capturing() {
            return Err(Error::Capturing("waking"));
        }
        for &id in &asleep {
            let mut state = core.home.lock();
            // Another thread may have woken it since.
            if state.is_frozen(id) || !state.arenas[id].pages_dropped {
                continue;
            }
            state.idle_all_holes(id);
            drop(state);
            core.tidy(Heaps::Only(id));
        }
        Ok(!asleep.is_empty())
    }

    fn try_wake(&self) -> Result<()> {
        let core = self.core;
        // An unmap that failed earlier may still occupy an address.
        core.device.retry_leftovers()?;
        let _alone = core.alone();
        let ids = self.that_are(true);
        let state = core.home.lock();
        let arenas = || ids.iter().map(|&id| &state.arenas[id]);
        let mut homes: Vec<_> =
            arenas().flat_map(|arena| arena.homes()).map(|(site, slot)| (site, slot.saved().cloned())).collect();
        let panes: Vec<Site> = arenas().flat_map(|arena| arena.panes()).collect();
        let (limit, peers) = (state.limit.unwrap_or(u64::MAX), state.peers.clone());
        drop(state);

        let (needed, mut mappings) = (homes.iter().map(|(site, _)| site.len()).sum(), BTreeMap::new());
        if needed > 0 {
            if core.tally.held() + needed > limit || core.device_room()? < needed {
                return Err(core.out_of_memory(needed));
            }
            // A page takes as long to make whatever its size. Long uploads go first, and hide that time for the rest.
            homes.sort_by_key(|(_, saved)| Reverse(saved.as_ref().map(Saved::len)));
            let restored = core.device.create_stream().and_then(|stream| {
                let restored = Restored { homes, mappings: BTreeMap::new() };
                finish_on(&stream, restored, |restored| restored.queue(&stream, &panes, &peers))
            });
            mappings = restored.map_err(|error| core.or_out_of_memory(error, needed))?.mappings;
        }

        let mut state = core.home.lock();
        let mut in_views: BTreeMap<_, _> =
            panes.iter().filter_map(|pane| mappings.remove_entry(&pane.address)).collect();
        let mut at_home = |page| mappings.remove(&page).map_or(Backing::Dropped(None), Backing::Page);
        let mut swap = |&id: &ArenaId| state.arenas[id].swap_mappings(&mut at_home, |pane| in_views.remove(&pane));
        let saved: Vec<_> = ids.iter().map(&mut swap).collect();
        state.set_asleep(core, &ids, false);
        drop(state);
        drop(saved);
        Ok(())
    }
}

impl Restored {
    fn queue(&mut self, stream: &Stream, panes: &[Site], peers: &[u32]) -> Result<()> {
        for (site, saved) in &self.homes {
            let page = Page::new(Charge::new(stream.device(), site.len()))?;
            self.mappings.extend(site.map(page, peers)?);
            #[allow(unsafe_code)]
            // SAFETY: nothing else has the new page yet, and `self` is kept until the stream has finished.
            unsafe {
                saved.as_ref().map_or_else(|| stream.fill(site.address, site.len(), 0u8), |saved| saved.upload(stream))
            }?;
        }
        for pane in panes {
            let page = self.mappings.get(&pane.home.start).map(|mapping| mapping.page.clone());
            self.mappings.extend(page.map(|page| pane.map(page, peers)).transpose()?.flatten());
        }
        Ok(())
    }
}
