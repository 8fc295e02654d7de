//! Waking: map and fill new pages on the side, and enter them in the books only once all are ready.

use super::{Chosen, finish_on, saved};
use crate::backend::memory::{Charge, Mapping, Page};
use crate::pool::books::{Backing, Heaps, MAIN_ARENA, MapSite, OrderedAfter, Request, Saved, Waiter};
use crate::pool::engine::{Need, Round, Shortage};
use crate::{Error, OutOfMemory, Result, Stream};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// What the work of a wake uses.
struct Restored {
    /// The home address of each page, and what was saved of it.
    homes: Vec<(MapSite, Option<Saved>)>,
    /// By address.
    mappings: BTreeMap<u64, Mapping>,
}

struct Wake<'a> {
    chosen: &'a Chosen<'a>,
    /// The bytes that the last attempt needed.
    needed: u64,
}

impl Chosen<'_> {
    pub fn wake(&self) -> Result<()> {
        if self.forget_unneeded()? { self.engine.meet(&mut Wake { chosen: self, needed: 0 }) } else { Ok(()) }
    }

    /// Forgets the sleeping pages and views that nothing needs any more. Returns whether anything is asleep.
    fn forget_unneeded(&self) -> Result<bool> {
        let engine = self.engine;
        // This keeps blocks from moving, and other sleeps from being under way.
        let _moving = engine.hooks().lock_moves();
        let asleep = self.that_are(true);
        if !asleep.is_empty() && engine.device().is_capturing() {
            return Err(Error::Capturing("waking"));
        }
        for &id in &asleep {
            let mut books = engine.lock();
            // Another thread may have woken it since.
            if books.arena(id).is_frozen() || !books.arena(id).is_asleep() {
                continue;
            }
            books.idle_all(id);
            drop(books);
            engine.release_all(Heaps::Only(id));
        }
        Ok(!asleep.is_empty())
    }
}

impl Need for Wake<'_> {
    type Met = ();

    fn attempt(&mut self, round: &mut Round) -> Result<Result<(), Shortage>> {
        let engine = self.chosen.engine;
        // An unmap that failed earlier may still occupy an address.
        engine.device().retry_leftovers()?;
        let _alone = engine.alone();
        let (ids, books) = (self.chosen.that_are(true), engine.lock());
        let arenas = || ids.iter().map(|&id| books.arena(id));
        let mut homes: Vec<_> =
            arenas().flat_map(|arena| arena.homes()).map(|(site, slot)| (site, slot.saved().cloned())).collect();
        let (panes, most) = (arenas().flat_map(|arena| arena.panes()).collect::<Vec<_>>(), books.account().most());
        self.needed = homes.iter().map(|(site, _)| site.len()).sum();
        let is_hopeless = books.resident_live() + self.needed > most;
        drop(books);

        let mut mappings = BTreeMap::new();
        if self.needed > 0 {
            let waiter = Waiter { arena: MAIN_ARENA, stream: None, is_desperate: true };
            let short = |bytes| Ok(Err(Shortage { bytes, heaps: Heaps::All, waiter, is_hopeless }));
            let held = engine.tally().held();
            let device_cap = held.saturating_add(engine.device_room()?);
            round.device_cap = Some(device_cap);
            if held + self.needed > most.min(device_cap) {
                return short(held + self.needed - most.min(device_cap));
            }
            // A page takes as long to make whatever its size. Long uploads go first, and hide that time for the rest.
            homes.sort_by_key(|(_, saved)| Reverse(saved.as_ref().map(Saved::len)));
            let restored = engine.device().create_stream().and_then(|stream| {
                let restored = Restored { homes, mappings: BTreeMap::new() };
                finish_on(&stream, restored, |restored| restored.queue(&stream, &panes, &engine.peer_ordinals()))
            });
            mappings = match restored {
                // The driver may refuse the last of what it says is free, and each attempt takes long.
                Err(error) if error.is_exhausted() => {
                    round.device_cap = Some(held);
                    return short(self.needed);
                }
                restored => restored?.mappings,
            };
        }

        let mut in_views: BTreeMap<_, _> =
            panes.iter().filter_map(|pane| mappings.remove_entry(&pane.address)).collect();
        let at_home = |page| mappings.remove(&page).map_or(Backing::Asleep(None), Backing::Page);
        let mut books = engine.lock();
        let saved = books.swap_mappings(&ids, at_home, |pane| in_views.remove(&pane));
        books.set_asleep(&ids, false);
        drop(books);
        drop(saved);
        Ok(Ok(()))
    }

    fn explain(&self) -> (OutOfMemory, u64) {
        let request = Request::new(MAIN_ARENA, self.needed, self.needed);
        (self.chosen.engine.explain(&request, &OrderedAfter::default()), self.needed)
    }
}

impl Restored {
    fn queue(&mut self, stream: &Stream, panes: &[MapSite], peers: &[u32]) -> Result<()> {
        let mut map = |site: &MapSite, page| -> Result<()> {
            self.mappings
                .extend(site.reservation.map(site.address, &[page], peers)?.pop().map(|it| (site.address, it)));
            Ok(())
        };
        let mut pages = BTreeMap::new();
        for (site, saved) in &self.homes {
            let page = Page::new(Charge::new(stream.device(), site.len()))?;
            pages.insert(site.address, page.clone());
            map(site, page)?;
            #[allow(unsafe_code)]
            // SAFETY: nothing else has the new page yet, and `self` is kept until the stream has finished.
            unsafe {
                saved
                    .as_ref()
                    .map_or_else(|| stream.fill(site.address, site.len(), 0u8), |saved| saved::upload(saved, stream))
            }?;
        }
        panes.iter().try_for_each(|pane| pages.get(&pane.home.start).map_or(Ok(()), |page| map(pane, page.clone())))
    }
}
