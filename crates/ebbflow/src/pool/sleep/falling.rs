//! Going to sleep: stop allocations, save what is kept, and only then unmap.

use super::saved::{self, SavedPages};
use super::{Chosen, finish_on};
use crate::backend::fence::Blocking;
use crate::pool::books::{ArenaId, Backing, Books, Contents, Heaps, Mode, Part};
use crate::{Error, Result};
use std::sync::atomic::Ordering::Relaxed;

impl Chosen<'_> {
    /// `contents` overrides what the tags say.
    pub fn sleep(&self, contents: Option<Contents>) -> Result<()> {
        let engine = self.engine;
        let awake = {
            let _gate = engine.remapping();
            self.that_are(false)
        };
        if awake.is_empty() {
            return Ok(());
        }
        // The long wait comes before the gate is shut on other threads.
        self.wait_for_all_work()?;
        engine.wait_for_all_frees()?;
        for id in awake {
            engine.release_all(Heaps::Only(id));
        }

        // Blocks that are being moved or spilled get there first.
        let (_moving, _alone) = (engine.hooks().lock_moves(), engine.alone());
        let ids = self.that_are(false);
        let mut books = engine.lock();
        self.check_can_sleep(&books, &ids)?;
        books.set_asleep(&ids, true);
        let (kept, discarded): (Vec<_>, Vec<_>) =
            ids.iter().partition(|&&id| contents.unwrap_or(books.contents(id)) == Contents::Keep);
        let parts: Vec<Part> = kept.into_iter().flat_map(|id| books.parts_to_save(id)).collect();
        drop(books);
        let slept = self.save(&parts).and_then(|saved| self.unmap(&ids, saved));
        slept.inspect_err(|_| engine.lock().set_asleep(&ids, false))?;
        engine.lock().count_discards(&discarded);
        Ok(())
    }

    fn check_can_sleep(&self, books: &Books, ids: &[ArenaId]) -> Result<()> {
        if ids.iter().any(|&id| books.arena(id).has_chunks()) {
            let info = self.engine.device().info();
            let reason = match (info.page_size, self.engine.settings().mode) {
                (None, _) => format!("{} cannot map pages", info.name),
                (_, Mode::Pages) => "the pool ran out of addresses for pages".into(),
                (_, mode) => format!("the pool's mode is {mode}, not pages"),
            };
            return Err(Error::Unsupported(format!(
                "memory in use can sleep only in pages, which keep their addresses, and {reason}; free it first"
            )));
        }
        if ids.iter().any(|&id| books.arena(id).has_host_pages()) {
            return Err(Error::Unsupported(
                "memory that has overflowed to the host cannot sleep; free it first".into(),
            ));
        }
        let mut pages = ids.iter().flat_map(|&id| books.arena(id).slots()).filter_map(|slot| slot.page());
        if pages.any(|page| page.exports.load(Relaxed) > 0) { Err(Error::Exported) } else { Ok(()) }
    }

    fn wait_for_all_work(&self) -> Result<()> {
        self.engine.fence_everywhere(Blocking::Allowed)?.ok_or(Error::Capturing("going to sleep"))?.wait()
    }

    fn save(&self, parts: &[Part]) -> Result<SavedPages> {
        // Other threads may have queued work since the first wait.
        self.wait_for_all_work()?;
        if parts.is_empty() {
            return Ok(SavedPages::new());
        }
        let stream = self.engine.device().create_stream()?;
        #[allow(unsafe_code)]
        // SAFETY: earlier work is done, the caller of the sleep queues no more, and the gate keeps the pages mapped.
        finish_on(&stream, SavedPages::new(), |saved| unsafe { saved::download(&stream, parts, saved) })
    }

    fn unmap(&self, ids: &[ArenaId], mut saved: SavedPages) -> Result<()> {
        let mut books = self.engine.lock();
        // A page may have been exported during the downloads.
        self.check_can_sleep(&books, ids)?;
        let mappings = books.swap_mappings(ids, |page| Backing::Asleep(saved.remove(&page)), |_| None);
        drop(books);
        drop(mappings);
        // The sleep has happened. What the driver still refuses to take stays counted as held, and is tried again.
        let _ = self.engine.device().retry_leftovers();
        Ok(())
    }
}
