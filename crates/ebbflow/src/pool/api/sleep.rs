//! Tags, sleep and wake.
#![allow(unsafe_code)]

use super::{Arena, Pool};
use crate::Result;
use crate::pool::books::{Contents, TagStats, UNTAGGED};
use crate::pool::sleep::{Chosen, Which};

impl Pool {
    /// The tag of all memory that was given none. Its contents are kept.
    pub const UNTAGGED: &str = UNTAGGED;

    /// The arena with this name, which is made if need be. Allocate in it, or [route](Arena::route_thread) a thread
    /// or a stream to it. An empty arena that is [frozen](Arena::freeze) under such a route joins the tag, so a graph
    /// that is captured there sleeps with it. The tag lasts for as long as any of its arenas or blocks.
    ///
    /// Fails if the tag exists with other `contents`. Does not block.
    pub fn tag(&self, name: &str, contents: Contents) -> Result<Arena> {
        let mut books = self.engine()?.lock();
        if let Some(arena) = books.find_tag(name, contents)?.and_then(Arena::from_tag_handle) {
            return Ok(arena);
        }
        if name == UNTAGGED {
            return Ok(self.main_arena());
        }
        let arena = Arena::new(self.clone(), books.add_arena());
        books.label(arena.id(), name, contents, arena.downgrade());
        Ok(arena)
    }

    /// Every tag's figures by name, [`Pool::UNTAGGED`] included. In a forked child there are none. Does not block.
    pub fn tags(&self) -> Vec<TagStats> {
        self.engine().map(|engine| engine.lock().tag_stats()).unwrap_or_default()
    }

    /// Gives all of the pool's physical memory back to the driver. Blocks keep their addresses, and their contents
    /// go to pinned host memory unless their [tag](Pool::tag) discards them. They can be freed meanwhile, while
    /// allocating fails with [`Error::PagesDropped`](crate::Error::PagesDropped). What is asleep already stays as it
    /// is.
    ///
    /// Blocks the host until the work queued on the device is done and the contents are copied. If it fails, all
    /// that was awake still is. Exported pages, chunks in use and a capture under way each rule it out.
    ///
    /// # Safety
    /// From this call until they are woken, no work may be queued that uses the blocks, through a
    /// [`Buffer`](crate::Buffer), a [`Synced`](crate::Synced), a graph or otherwise.
    pub unsafe fn sleep(&self) -> Result<()> {
        Chosen::new(self.engine()?, Which::All)?.sleep(None)
    }

    /// Like [`Pool::sleep`], for these tags only. [`Pool::UNTAGGED`] names the memory that has no tag.
    ///
    /// # Safety
    /// As for [`Pool::sleep`], for the blocks of these tags.
    pub unsafe fn sleep_tags(&self, names: &[&str]) -> Result<()> {
        Chosen::new(self.engine()?, Which::Tags(names))?.sleep(None)
    }

    /// Puts memory behind the addresses of all that is asleep. Kept contents are as they were, and discarded ones
    /// are zeros. What is awake already stays as it is.
    ///
    /// Blocks the host until the blocks are ready for any stream, and to make room, for which it calls no handler. If
    /// it fails, all that was asleep still is, and it can be tried again. A capture under way rules it out.
    pub fn wake(&self) -> Result<()> {
        Chosen::new(self.engine()?, Which::All)?.wake()
    }

    /// Like [`Pool::wake`], for these tags only.
    pub fn wake_tags(&self, names: &[&str]) -> Result<()> {
        Chosen::new(self.engine()?, Which::Tags(names))?.wake()
    }
}

impl Arena {
    /// Like [`Pool::sleep`] for this arena alone, and discards its contents whatever its tag says.
    ///
    /// # Safety
    /// As for [`Pool::sleep`], for the blocks of this arena.
    pub unsafe fn drop_pages(&self) -> Result<()> {
        Chosen::new(self.engine()?, Which::Arena(self.id()))?.sleep(Some(Contents::Discard))
    }

    /// Like [`Pool::wake`] for this arena alone.
    pub fn restore_pages(&self) -> Result<()> {
        Chosen::new(self.engine()?, Which::Arena(self.id()))?.wake()
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../../../docs/sleep.md")]
struct Manual;
