//! Gets addresses, pages, chunks and views from the driver.

use super::Engine;
use super::cell::Locked;
use crate::Result;
use crate::backend::memory::{Charge, Chunk, Mapping, Page, Reservation};
use crate::error::DriverErrorKind;
use crate::pool::books::{ArenaId, Class, HeapId, MAIN_ARENA, Mode, Pane, Request, Settings, ViewId, ViewPlan};
use ebbflow_base::fit::{NodeId, Span};

impl Engine {
    /// Fails as the driver would if `len` more bytes would eat into the headroom.
    fn check_headroom(&self, len: u64) -> Result<()> {
        let Settings { headroom, policy, .. } = self.settings;
        if (headroom > 0 || len >= policy.large_growth) && self.device.free_memory()? < len.saturating_add(headroom) {
            return Err(DriverErrorKind::Exhausted.error("growing the pool", 0, "too little memory is free"));
        }
        Ok(())
    }

    /// Likewise for host pages. The system would kill a process sooner than refuse it.
    fn check_host_headroom(&self, len: u64) -> Result<()> {
        if self.device.host_memory().is_some_and(|host| host.available < len + self.settings.host_headroom) {
            return Err(DriverErrorKind::Exhausted.error("making host pages", 0, "too little memory is available"));
        }
        Ok(())
    }

    /// What the device can still give.
    pub fn device_room(&self) -> Result<u64> {
        let room = self.device.free_memory()?.saturating_sub(self.settings.headroom);
        self.lock().set_device_room(room);
        Ok(room)
    }

    /// Takes the reserve up front, as idle memory for large blocks.
    pub fn take_reserve(&self) -> Result<()> {
        let Settings { reserve, mode, granule, alignment, total_memory, largest_block, .. } = self.settings;
        if reserve > total_memory {
            return Err(self.out_of_memory(reserve));
        }
        let whole = Request::new(MAIN_ARENA, reserve, reserve).in_class(Class::Large);
        let heap = whole.heap;
        let mut len = reserve - reserve % if mode == Mode::Pages { granule } else { alignment };
        let mut take = || -> Result<()> {
            (len > 0).then(|| self.check_headroom(len)).transpose()?;
            while len > 0 {
                let books = self.lock();
                if mode != Mode::Pages {
                    let part = len.min(largest_block);
                    drop(self.add_chunk(books, heap, part, &[])?);
                    len -= part;
                } else if let Some(vacant) = books.first_vacant(heap) {
                    let page = books.page_for(&whole, len).min(len).min(vacant.len());
                    self.add_pages(books, heap, vacant, &[page])?;
                    len -= page;
                } else {
                    drop(books);
                    self.add_region(heap, total_memory.next_multiple_of(granule), granule)?;
                }
            }
            Ok(())
        };
        take().map_err(|error| if error.is_exhausted() { self.out_of_memory(reserve) } else { error })
    }

    /// Backs the start of `vacant` with new pages, which become idle memory.
    pub(super) fn add_pages(&self, mut books: Locked<'_>, heap: HeapId, vacant: Span, sizes: &[u64]) -> Result<()> {
        let (is_on_host, kept) = (heap.class == Class::Overflow, books.kept_from(heap.class));
        let mut charge = if is_on_host { Charge::on_host } else { Charge::new }(&self.device, sizes.iter().sum());
        let (node, region) = books.claim_vacant(heap, vacant, charge.len());
        drop(books);

        let create = move || -> Result<Vec<Mapping>> {
            // An unmap that failed earlier may still occupy these addresses.
            self.device.retry_leftovers()?;
            let check = |len| if is_on_host { self.check_host_headroom(len) } else { self.check_headroom(len + kept) };
            check(charge.len())?;
            let pages = sizes.iter().map(|&len| Page::new(charge.split_off(len))).collect::<Result<Vec<_>>>()?;
            // Another thread may have grown at the same time.
            check(0)?;
            region.map_or(Ok(Vec::new()), |region| region.map(vacant.start, &pages, &self.peer_ordinals()))
        };
        let (pages, result) = create().map_or_else(|error| (Vec::new(), Err(error)), |pages| (pages, Ok(())));
        self.lock().add_pages(heap, node, pages);
        result
    }

    /// Adds vacant addresses to a heap, asking for fewer each time the driver refuses.
    pub(super) fn add_region(&self, heap: HeapId, mut wanted: u64, least: u64) -> Result<()> {
        let region = loop {
            match Reservation::new(&self.device, wanted) {
                Err(error)
                    if wanted > least && error.driver_kind().is_some_and(|kind| kind != DriverErrorKind::Other) =>
                {
                    wanted = (wanted / 2 - wanted / 2 % self.settings.granule).max(least);
                }
                result => break result?,
            }
        };
        self.lock().add_region(heap, region);
        Ok(())
    }

    /// Adds a chunk of `len` bytes, and returns a node and an address for each of `parts`. The rest becomes idle.
    pub fn add_chunk(
        &self,
        books: Locked<'_>,
        heap: HeapId,
        len: u64,
        parts: &[u64],
    ) -> Result<(Locked<'static>, Vec<(NodeId, u64)>)> {
        let charge = Charge::new(&self.device, len);
        drop(books);
        // What the driver refused to take back would otherwise pile up. It is no reason to refuse this chunk.
        let _ = self.device.retry_leftovers();
        self.check_headroom(len)?;
        let chunk = Chunk::new(charge)?;
        self.check_headroom(0)?;

        let mut books = self.lock();
        let nodes = books.add_chunk(heap, chunk, parts);
        Ok((books, nodes))
    }

    /// Maps pages a second time. Returns the view, and the address of the first piece in it.
    pub(super) fn add_view(&self, arena: ArenaId, plan: ViewPlan) -> Result<(Locked<'static>, ViewId, u64)> {
        let ViewPlan { homes, pages, offset } = plan;
        let reservation = Reservation::new(&self.device, pages.iter().map(|page| page.len()).sum())?;
        let mappings = reservation.map(reservation.start, &pages, &self.peer_ordinals())?;
        drop(pages);
        let pane = |(mapping, home): (Mapping, _)| Pane { address: mapping.address, home, mapping: Some(mapping) };
        let (address, panes) = (reservation.start + offset, mappings.into_iter().zip(homes).map(pane).collect());

        let mut books = self.lock();
        let view = books.add_view(arena, reservation, panes);
        Ok((books, view, address))
    }
}
