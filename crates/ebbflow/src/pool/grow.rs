//! The steps of a miss that call the driver. Each claims what it needs under the lock, calls the driver with the
//! lock released, and then commits or undoes.

use super::heap::{Backing, Class, MAIN_ARENA, Slot};
use super::home::Locked;
use super::plan::Terms;
use super::runs::Piece;
use super::state::State;
use super::views::{Pane, ViewId};
use super::{Core, Mode, policy};
use crate::Result;
use crate::backend::memory::{Charge, Chunk, Mapping, Page, Reservation};
use crate::error::DriverErrorKind;
use ebbflow_base::fit::{NodeId, Span};
use std::ops::Range;
use std::sync::Arc;

/// The pages under some pieces, ready to be mapped in a row.
pub(super) struct Blueprint {
    homes: Vec<Range<u64>>,
    pages: Vec<Arc<Page>>,
    /// Where the first piece starts in the first page.
    offset: u64,
}

impl State {
    pub fn blueprint(&self, terms: &Terms, pieces: &[Piece]) -> Blueprint {
        let heap = self.arenas[terms.arena].heap(terms.class);
        let slots = pieces.iter().flat_map(|piece| heap.slots_over(piece.range.clone()));
        let (homes, pages): (Vec<_>, _) =
            slots.filter_map(|(start, slot)| Some((start..start + slot.len, slot.page()?.clone()))).unzip();
        Blueprint { offset: pieces[0].range.start - homes[0].start, homes, pages }
    }
}

impl Core {
    /// Fails as the driver would if `len` more bytes would eat into the headroom.
    fn check_headroom(&self, len: u64) -> Result<()> {
        if (self.headroom > 0 || len >= policy::LARGE_GROWTH)
            && self.device.free_memory()? < len.saturating_add(self.headroom)
        {
            return Err(DriverErrorKind::Exhausted.error("growing the pool", 0, "too little memory is free"));
        }
        Ok(())
    }

    /// What the device can still give.
    pub fn device_room(&self) -> Result<u64> {
        Ok(self.device.free_memory()?.saturating_sub(self.headroom))
    }

    /// Takes `bytes` up front, as idle memory for large blocks.
    pub fn take_reserve(&self, bytes: u64) -> Result<()> {
        let mut len = bytes - bytes % if self.mode == Mode::Pages { self.granule } else { self.alignment };
        if len == 0 {
            return Ok(());
        }
        let terms = Terms { class: Class::Large, ..self.terms(MAIN_ARENA, len, len) };
        let mut take = || -> Result<()> {
            self.check_headroom(len)?;
            while len > 0 {
                let state = self.home.lock();
                let heap = state.arenas[MAIN_ARENA].heap(Class::Large);
                let (idle, vacant) = (heap.idle, state.fit.holes(heap.vacant, 0).next());
                if !terms.paged {
                    let part = len.min(self.device.info().largest_block);
                    let (mut state, node) = self.add_chunk(state, &Terms { len: part, ..terms }, part)?;
                    state.fit.give(node, idle, 0);
                    len -= part;
                } else if let Some(vacant) = vacant {
                    let page = policy::base_page(bytes, self.granule).min(len).min(vacant.len());
                    self.grow(state, &terms, vacant, &[page])?;
                    len -= page;
                } else {
                    drop(state);
                    let wanted = self.device.info().total_memory.next_multiple_of(self.granule);
                    self.reserve_addresses(&terms, wanted, self.granule)?;
                }
            }
            Ok(())
        };
        take().map_err(|error| self.or_out_of_memory(error, bytes))
    }

    /// Backs the start of `vacant` with new pages, which become idle memory.
    pub fn grow(&self, mut state: Locked<'_>, terms: &Terms, vacant: Span, sizes: &[u64]) -> Result<()> {
        let mut charge = Charge::new(&self.device, sizes.iter().sum());
        let node = state.fit.carve(vacant.node, vacant.start, vacant.start + charge.len());
        let region = state.arenas[terms.arena].heap(terms.class).region_at(vacant.start).cloned();
        let peers = state.peers.clone();
        drop(state);

        let create = move || -> Result<Vec<Mapping>> {
            // An unmap that failed earlier may still occupy these addresses.
            self.device.retry_leftovers()?;
            self.check_headroom(charge.len())?;
            let pages = sizes.iter().map(|&len| Page::new(charge.split_off(len))).collect::<Result<Vec<_>>>()?;
            // Another thread may have grown at the same time.
            self.check_headroom(0)?;
            region.map_or(Ok(Vec::new()), |region| region.map(vacant.start, &pages, &peers))
        };
        let mappings = create();

        let state = &mut *self.home.lock();
        let heap = state.arenas[terms.arena].heap_mut(terms.class);
        state.fit.give(node, if mappings.is_ok() { heap.idle } else { heap.vacant }, 0);
        for mapping in mappings? {
            heap.slots.insert(mapping.address, Slot { len: mapping.page.len(), backing: Backing::Page(mapping) });
        }
        Ok(())
    }

    /// Adds vacant addresses to a heap, asking for fewer each time the driver refuses.
    pub fn reserve_addresses(&self, terms: &Terms, mut wanted: u64, least: u64) -> Result<()> {
        let region = loop {
            match Reservation::new(&self.device, wanted) {
                Err(error)
                    if wanted > least && error.driver_kind().is_some_and(|kind| kind != DriverErrorKind::Other) =>
                {
                    wanted = (wanted / 2 - wanted / 2 % self.granule).max(least);
                }
                result => break result?,
            }
        };
        let state = &mut *self.home.lock();
        let heap = state.arenas[terms.arena].heap_mut(terms.class);
        let node = state.fit.add_range(region.start, region.len);
        state.fit.give(node, heap.vacant, 0);
        heap.regions.insert(region.start, region);
        Ok(())
    }

    /// Adds a chunk of `len` bytes and returns its first `terms.len` bytes in use. The rest becomes idle.
    pub fn add_chunk(&self, state: Locked<'_>, terms: &Terms, len: u64) -> Result<(Locked<'_>, NodeId)> {
        let charge = Charge::new(&self.device, len);
        drop(state);
        // What the driver refused to take back would otherwise pile up. It is no reason to refuse this chunk.
        let _ = self.device.retry_leftovers();
        self.check_headroom(len)?;
        let chunk = Chunk::new(charge)?;
        self.check_headroom(0)?;

        let mut state = self.home.lock();
        let node = state.fit.add_range(chunk.address(), len);
        let heap = state.arenas[terms.arena].heap_mut(terms.class);
        let idle = heap.idle;
        heap.slots.insert(chunk.address(), Slot { len, backing: Backing::Chunk(chunk) });
        if len > terms.len {
            let rest = state.fit.split(node, terms.len);
            state.fit.give(rest, idle, 0);
        }
        Ok((state, node))
    }

    /// Maps a blueprint's pages a second time. Returns the view, and the address of the first piece in it.
    pub fn add_view(&self, terms: &Terms, blueprint: Blueprint, peers: &[u32]) -> Result<(Locked<'_>, ViewId, u64)> {
        debug_assert_eq!(terms.class, Class::Large);
        let Blueprint { homes, pages, offset } = blueprint;
        let reservation = Reservation::new(&self.device, pages.iter().map(|page| page.len()).sum())?;
        let mappings = reservation.map(reservation.start, &pages, peers)?;
        drop(pages);
        let pane = |(mapping, home): (Mapping, _)| Pane { address: mapping.address, home, mapping: Some(mapping) };
        let panes: Vec<Pane> = mappings.into_iter().zip(homes).map(pane).collect();
        let address = reservation.start + offset;

        let mut state = self.home.lock();
        state.counts.pages_remapped += panes.len() as u64;
        let view = state.arenas[terms.arena].views.add(reservation, panes);
        Ok((state, view, address))
    }
}
