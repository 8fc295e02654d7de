//! Changes to all of an arena's mappings at once: dropping pages, restoring them, and opening them to peers.

use super::fencing::Scope;
use super::heap::{ArenaState, Backing};
use super::release::Heaps;
use super::views::Pane;
use super::{Arena, Mode, Pool};
use crate::backend::memory::{Charge, Mapping, Page, Reservation};
use crate::{Device, Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// An address that a page is, or is to be, mapped at.
struct Site {
    reservation: Arc<Reservation>,
    address: u64,
    home: Range<u64>,
}

impl ArenaState {
    /// The home addresses of its pages, and then their addresses in views.
    fn sites(&self) -> Vec<Site> {
        let homes = self.heaps.iter().flat_map(|heap| {
            heap.slots.iter().filter(|(_, slot)| !slot.is_chunk()).filter_map(|(&address, slot)| {
                Some(Site { reservation: heap.region_at(address)?.clone(), address, home: address..address + slot.len })
            })
        });
        let panes = self.views.iter().flat_map(|view| {
            let site = |pane: &Pane| Site {
                reservation: view.reservation.clone(),
                address: pane.address,
                home: pane.home.clone(),
            };
            view.panes.iter().map(site)
        });
        homes.chain(panes).collect()
    }

    /// Puts `mappings` in their places by address, leaves the other places empty, and returns what was there.
    fn swap_mappings(&mut self, mut mappings: BTreeMap<u64, Mapping>) -> (Vec<Backing>, Vec<Mapping>) {
        let slots = self.heaps.iter_mut().flat_map(|heap| &mut heap.slots).map(|(address, slot)| {
            std::mem::replace(&mut slot.backing, mappings.remove(address).map_or(Backing::Dropped, Backing::Page))
        });
        let slots = slots.collect();
        let panes = self.views.iter_mut().flat_map(|view| &mut view.panes);
        (slots, panes.filter_map(|pane| std::mem::replace(&mut pane.mapping, mappings.remove(&pane.address))).collect())
    }
}

impl Arena {
    /// Gives the arena's physical memory back to the driver, and keeps its blocks and their addresses. Their
    /// contents are lost. Allocating fails until [`Arena::restore_pages`]. Repeating it does nothing.
    ///
    /// Blocks the host until the work queued on the device is done.
    ///
    /// # Safety
    /// No block of the arena may be used until its pages are restored, nor read until it is written again.
    #[allow(unsafe_code)]
    pub unsafe fn drop_pages(&self) -> Result<()> {
        let core = self.core()?;
        core.device.synchronize()?;
        core.poll(Scope::Everything)?;
        core.tidy(Heaps::Only(self.id()));
        let _alone = core.alone();
        let mut state = core.home.lock();
        let arena = &mut state.arenas[self.id()];
        if core.mode != Mode::Pages || arena.slots().any(|(_, slot)| slot.is_chunk()) {
            return Err(Error::Unsupported("chunks cannot be dropped and keep their addresses".into()));
        }
        if arena.slots().filter_map(|(_, slot)| slot.page()).any(|page| page.exports.load(Relaxed) > 0) {
            return Err(Error::Exported);
        }
        arena.pages_dropped = true;
        let mappings = arena.swap_mappings(BTreeMap::new());
        state.refresh(core);
        drop(state);
        drop(mappings);
        core.device.retry_leftovers()
    }

    /// Puts new pages behind the same addresses. On failure nothing has changed, and it can be tried again. If the
    /// pages were not dropped it does nothing. Blocks the host only to make room, as [`Pool::trim`] does.
    pub fn restore_pages(&self) -> Result<()> {
        let core = self.core()?;
        match self.try_restore_pages() {
            Err(Error::OutOfMemory(report)) => {
                core.wait_for_frees()?;
                core.tidy(Heaps::All);
                core.ask_neighbours(report.requested, true);
                self.try_restore_pages()
            }
            result => result,
        }
    }

    fn try_restore_pages(&self) -> Result<()> {
        let core = self.core()?;
        let _alone = core.alone();
        let state = core.home.lock();
        let arena = &state.arenas[self.id()];
        if !arena.pages_dropped {
            return Ok(());
        }
        let (sites, peers) = (arena.sites(), state.peers.clone());
        let needed: u64 = arena.slots().map(|(_, slot)| slot.len).sum();
        let fits = state.limit.is_none_or(|limit| core.tally.held() + needed <= limit);
        drop(state);

        core.device.retry_leftovers()?;
        if !fits || core.device_room()? < needed {
            return Err(core.out_of_memory(needed));
        }
        let mappings = map_anew(&core.device, &sites, &peers).map_err(|error| core.or_out_of_memory(error, needed))?;

        let mut state = core.home.lock();
        state.arenas[self.id()].swap_mappings(mappings);
        state.arenas[self.id()].pages_dropped = false;
        state.refresh(core);
        Ok(())
    }
}

fn map_anew(device: &Device, sites: &[Site], peers: &[u32]) -> Result<BTreeMap<u64, Mapping>> {
    let (mut pages, mut mappings) = (BTreeMap::<u64, Arc<Page>>::new(), BTreeMap::new());
    for Site { reservation, address, home } in sites {
        let page = match pages.get(&home.start) {
            Some(page) => page.clone(),
            None => Page::new(Charge::new(device, home.end - home.start))?,
        };
        pages.insert(home.start, page.clone());
        mappings.extend(reservation.map(*address, &[page], peers)?.into_iter().map(|mapping| (*address, mapping)));
    }
    Ok(mappings)
}

impl Pool {
    /// Lets kernels on `peer` use all of this pool's memory, present and future. If it fails, some of the memory
    /// may be open to the peer already, and it can be tried again. Waits for other threads' calls to the driver.
    pub fn grant_peer_access(&self, peer: &Device) -> Result<()> {
        let core = self.core()?;
        let (ours, theirs) = (core.device.info(), peer.info());
        if ours.kind != theirs.kind {
            return Err(Error::Unsupported(format!("{} cannot be a peer of {}", theirs.name, ours.name)));
        }
        let _alone = core.alone();
        let state = core.home.lock();
        if theirs.ordinal == ours.ordinal || state.peers.contains(&theirs.ordinal) {
            return Ok(());
        }
        let peers = [&state.peers[..], &[theirs.ordinal]].concat();
        let mapped = state.arenas.iter().filter(|(_, arena)| !arena.pages_dropped);
        let sites: Vec<Site> = mapped.flat_map(|(_, arena)| arena.sites()).collect();
        drop(state);

        core.device.call(|backend| backend.share_chunks(theirs.ordinal))?;
        for Site { address, home, .. } in &sites {
            core.device.call(|backend| backend.pages()?.grant_access(*address, home.end - home.start, &peers))?;
        }
        core.home.lock().peers = peers;
        Ok(())
    }
}
