//! All of an arena's mappings at once: where they are, replacing them, and opening them to peers.

use super::Pool;
use super::heap::{ArenaState, Backing, Slot};
use super::views::Pane;
use crate::backend::memory::{Mapping, Page, Reservation};
use crate::{Device, Error, Result};
use std::ops::Range;
use std::sync::Arc;

/// An address that a page is, or is to be, mapped at.
pub(super) struct Site {
    reservation: Arc<Reservation>,
    pub address: u64,
    pub home: Range<u64>,
}

impl Site {
    pub fn len(&self) -> u64 {
        self.home.end - self.home.start
    }

    pub fn map(&self, page: Arc<Page>, peers: &[u32]) -> Result<Option<(u64, Mapping)>> {
        Ok(self.reservation.map(self.address, &[page], peers)?.pop().map(|mapping| (self.address, mapping)))
    }
}

impl ArenaState {
    /// The home addresses of its pages.
    pub fn homes(&self) -> impl Iterator<Item = (Site, &Slot)> {
        self.heaps.iter().flat_map(|heap| {
            heap.slots.iter().filter(|(_, slot)| !slot.is_chunk()).filter_map(|(&address, slot)| {
                let reservation = heap.region_at(address)?.clone();
                Some((Site { reservation, address, home: address..address + slot.len }, slot))
            })
        })
    }

    /// The addresses of its pages in views.
    pub fn panes(&self) -> impl Iterator<Item = Site> {
        self.views.iter().flat_map(|view| {
            let site = |pane: &Pane| Site {
                reservation: view.reservation.clone(),
                address: pane.address,
                home: pane.home.clone(),
            };
            view.panes.iter().map(site)
        })
    }

    /// Replaces what is at each address, and returns what was there, to be dropped after unlocking.
    #[must_use]
    pub fn swap_mappings(
        &mut self,
        mut at_home: impl FnMut(u64) -> Backing,
        mut in_view: impl FnMut(u64) -> Option<Mapping>,
    ) -> (Vec<Backing>, Vec<Mapping>) {
        let slots = self.heaps.iter_mut().flat_map(|heap| &mut heap.slots);
        let slots = slots.map(|(&address, slot)| std::mem::replace(&mut slot.backing, at_home(address))).collect();
        let panes = self.views.iter_mut().flat_map(|view| &mut view.panes);
        (slots, panes.filter_map(|pane| std::mem::replace(&mut pane.mapping, in_view(pane.address))).collect())
    }
}

impl Pool {
    /// Has each fence on all streams cover `device` too.
    pub(crate) fn add_user(&self, device: &Device) -> Result<()> {
        let users = &mut self.core()?.home.lock().users;
        if !users.contains(device) {
            users.push(device.clone());
        }
        Ok(())
    }

    /// Lets kernels on `peer` use all of this pool's memory, present and future. If it fails, some of the memory
    /// may be open to the peer already, and it can be tried again. Waits for other threads' calls to the driver.
    pub fn grant_peer_access(&self, peer: &Device) -> Result<()> {
        self.open_pages_to(peer)?;
        let (device, peer) = (&self.core()?.device, peer.info().ordinal);
        if peer == device.info().ordinal { Ok(()) } else { device.call(|backend| backend.share_chunks(peer)) }
    }

    /// Like [`Pool::grant_peer_access`], but leaves it to the program to enable peer access between the contexts. That
    /// opens chunks, and no pages.
    pub fn open_pages_to(&self, peer: &Device) -> Result<()> {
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
        let sites: Vec<Site> =
            mapped.flat_map(|(_, arena)| arena.homes().map(|(site, _)| site).chain(arena.panes())).collect();
        drop(state);

        self.add_user(peer)?;
        for site in &sites {
            core.device.call(|backend| backend.pages()?.grant_access(site.address, site.len(), &peers))?;
        }
        core.home.lock().peers = peers;
        Ok(())
    }
}
