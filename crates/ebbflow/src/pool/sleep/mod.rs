//! Hands memory back to the driver while its blocks keep their addresses, and takes it again.

mod falling;
mod saved;
mod tags;
mod waking;

pub(super) use saved::Saved;
pub(super) use tags::Label;
pub use tags::{Contents, TagStats};

use super::heap::ArenaId;
use super::{Arena, Core, Pool};
use crate::{Error, Result, Stream};

/// The arenas that a call is about. It visits them, so that their ids stay theirs.
struct Chosen<'a> {
    core: &'a Core,
    ids: Vec<ArenaId>,
}

enum Which<'a> {
    All,
    Tags(&'a [&'a str]),
    Arena(ArenaId),
}

impl<'a> Chosen<'a> {
    fn new(core: &'a Core, which: Which<'_>) -> Result<Self> {
        let mut state = core.home.lock();
        if let Which::Tags(names) = which
            && let Some(name) = names.iter().find(|&&name| state.tagged(name).next().is_none())
        {
            return Err(Error::InvalidArgument(format!("the pool has no tag {name:?}")));
        }
        let mut ids = Vec::new();
        for (id, arena) in &mut state.arenas {
            let is_chosen = match which {
                Which::All => true,
                Which::Tags(names) => names.contains(&arena.tag()),
                Which::Arena(only) => id == only,
            };
            if is_chosen {
                arena.visitors += 1;
                ids.push(id);
            }
        }
        Ok(Self { core, ids })
    }

    /// Those that are asleep, or those that are not. The answer holds while the remap gate is held.
    fn that_are(&self, asleep: bool) -> Vec<ArenaId> {
        let state = self.core.home.lock();
        self.ids.iter().copied().filter(|&id| state.arenas[id].pages_dropped == asleep).collect()
    }
}

impl Drop for Chosen<'_> {
    fn drop(&mut self) {
        let mut state = self.core.home.lock();
        self.ids.iter().for_each(|&id| state.arenas[id].visitors -= 1);
    }
}

/// Runs `queue`, which puts work on `stream` and what that work uses into `memory`, and waits for the work. On
/// failure the memory is dropped, but not before the work is over.
fn finish_on<T: Send + 'static>(stream: &Stream, mut memory: T, queue: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let queued = queue(&mut memory);
    if let Err(error) = stream.synchronize() {
        stream.device().retire_when_idle(memory);
        return queued.and(Err(error));
    }
    queued.map(|()| memory)
}

#[allow(unsafe_code)]
impl Pool {
    /// Gives all of the pool's physical memory back to the driver. Blocks keep their addresses, and their contents
    /// go to pinned host memory unless their [tag](Pool::tag) discards them. They can be freed meanwhile, while
    /// allocating fails with [`Error::PagesDropped`]. What is asleep already stays as it is.
    ///
    /// Blocks the host until the work queued on the device is done and the contents are copied. If it fails, all
    /// that was awake still is. Exported pages, chunks in use and a capture under way each rule it out.
    ///
    /// # Safety
    /// From this call until they are woken, no work may be queued that uses the blocks, through a
    /// [`Buffer`](crate::Buffer), a [`Synced`](crate::Synced), a graph or otherwise.
    pub unsafe fn sleep(&self) -> Result<()> {
        Chosen::new(self.core()?, Which::All)?.sleep(None)
    }

    /// Like [`Pool::sleep`], for these tags only. [`Pool::UNTAGGED`] names the memory that has no tag.
    ///
    /// # Safety
    /// As for [`Pool::sleep`], for the blocks of these tags.
    pub unsafe fn sleep_tags(&self, names: &[&str]) -> Result<()> {
        Chosen::new(self.core()?, Which::Tags(names))?.sleep(None)
    }

    /// Puts memory behind the addresses of all that is asleep. Kept contents are as they were, and discarded ones
    /// are zeros. What is awake already stays as it is.
    ///
    /// Blocks the host until the blocks are ready for any stream, and to make room, for which it calls no handler. If
    /// it fails, all that was asleep still is, and it can be tried again. A capture under way rules it out.
    pub fn wake(&self) -> Result<()> {
        Chosen::new(self.core()?, Which::All)?.wake()
    }

    /// Like [`Pool::wake`], for these tags only.
    pub fn wake_tags(&self, names: &[&str]) -> Result<()> {
        Chosen::new(self.core()?, Which::Tags(names))?.wake()
    }
}

#[allow(unsafe_code)]
impl Arena {
    /// Like [`Pool::sleep`] for this arena alone, and discards its contents whatever its tag says.
    ///
    /// # Safety
    /// As for [`Pool::sleep`], for the blocks of this arena.
    pub unsafe fn drop_pages(&self) -> Result<()> {
        Chosen::new(self.core()?, Which::Arena(self.id()))?.sleep(Some(Contents::Discard))
    }

    /// Like [`Pool::wake`] for this arena alone.
    pub fn restore_pages(&self) -> Result<()> {
        Chosen::new(self.core()?, Which::Arena(self.id()))?.wake()
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../../../docs/sleep.md")]
struct Manual;
