//! Debug mode: guard bytes around blocks, poison in freed ones, and a list of leaks at exit.
//!
//! A freed block waits in quarantine. Its guards are checked once its work is done, and its poison when newer blocks
//! push it out. None of that makes the host or any of the caller's streams wait for another stream.
#![allow(unsafe_code)]

mod fault;
mod probe;
mod quarantine;

pub use fault::{Finding, Misuse};

use super::lanes::LaneKey;
use super::miss::Miss;
use super::origin::Origin;
use super::{Block, Core, Pool};
use crate::backend::fence::Blocking;
use crate::backend::stream::StreamKey;
use crate::backend::{exit, lock};
use crate::sync::{Arc, Mutex, OnceLock, Weak};
use crate::{Device, Error, Fence, Result, Stream};
use probe::Extent;
use quarantine::{Held, Quarantine};
use slab::Slab;

/// Findings kept for [`Pool::check`]. All are printed.
const MOST_FINDINGS: usize = 1024;

/// A block on the books.
#[derive(Clone)]
struct Entry {
    extent: Extent,
    origin: Origin,
    /// The stream that it was allocated on.
    stream: Option<Stream>,
    /// After this, its guards are in place.
    ready: Option<Fence>,
    /// The pool's count of sleeps when they were written. Sleep may discard them.
    sleeps: u64,
}

#[derive(Default)]
struct Books {
    live: Slab<Entry>,
    /// Blocks that have not reached the quarantine yet, because another thread is in there.
    freed: Vec<Held>,
    findings: Vec<Finding>,
}

pub(super) struct Debug {
    /// What goes through this handle is not charged to the pool.
    device: Device,
    books: Mutex<Books>,
    quarantine: Mutex<Quarantine>,
    /// For blocks whose own stream is not at hand.
    spare_stream: OnceLock<Stream>,
}

impl Debug {
    pub fn new(device: &Device) -> Self {
        let (books, quarantine, spare_stream) = Default::default();
        Self { device: device.clone(), books, quarantine, spare_stream }
    }

    /// Returns the length of each guard. A graph's blocks have none: they are used long after their free.
    pub fn make_room_for_guards(&self, core: &Core, miss: &mut Miss<'_>) -> u64 {
        let is_frozen = core.home.lock().is_frozen(miss.arena());
        if !is_frozen && miss.pad(2 * core.alignment) { core.alignment } else { 0 }
    }

    /// Writes a new block's guards, and returns its entry.
    pub fn admit(
        &self,
        core: &Core,
        block: &Block,
        guard: u64,
        stream: Option<&Stream>,
        origin: &Origin,
    ) -> Result<usize> {
        // A sleep may have come since the block was placed. Any later one waits for the guards.
        let awake = core.remapping();
        let guard = if block.is_asleep() { 0 } else { guard };
        let extent = Extent { address: block.address(), bytes: block.len(), guard };
        let (sleeps, mut ready) = (core.home.lock().counts.sleeps, None);
        if guard > 0 {
            let own = stream.map_or_else(|| self.device.create_stream(), |stream| Ok(stream.clone()))?;
            // SAFETY: the block is new, and either is ordered on this stream or is idle and is freed after all.
            unsafe { extent.write_guards(&own) }?;
            ready = Some(own.fence()?);
            ready.iter().filter(|_| stream.is_none()).try_for_each(Fence::wait)?;
        }
        drop(awake);
        // Looking is tried again at the next request.
        let _ = self.inspect(core, false);
        Ok(lock(&self.books).live.insert(Entry {
            extent,
            origin: origin.clone(),
            stream: stream.cloned(),
            ready,
            sleeps,
        }))
    }

    /// Takes a freed block into quarantine, and leaves an empty one in its place. `last_user` is valid now.
    pub fn hold(&self, core: &Core, block: &mut Block, entry: usize, last_user: Option<&Stream>) {
        let Some(entry) = lock(&self.books).live.try_remove(entry) else { return };
        if entry.extent.guard == 0 || !block.can_move() {
            return;
        }
        let poisoned = self.poison(core, block, &entry, last_user).ok();
        let held = Held::new(block.take_as_freed(), entry, poisoned);
        lock(&self.books).freed.push(held);
        let is_closed = core.home.lock().closed;
        if is_closed { self.close(core) } else { drop(self.inspect(core, false)) }
    }

    /// Queues the poison after all use of the block, and returns a fence after that.
    fn poison(&self, core: &Core, block: &Block, entry: &Entry, last_user: Option<&Stream>) -> Result<Fence> {
        let _awake = core.remapping();
        if self.device.is_capturing() || !block.can_move() {
            return Err(Error::Capturing("poisoning"));
        }
        // On the block's only stream, the poison comes before any later write from there, and so cannot hide it.
        let state = core.home.lock();
        let LaneKey { arena, owner, .. } = state.lanes[block.lane()].key;
        let was_replayed = state.arenas[arena].was_replayed();
        drop(state);
        let own = match last_user {
            _ if block.is_marked() || was_replayed || owner.is_some_and(StreamKey::is_strict) => None,
            Some(last) => (Some(core.identify(last)?.key) == owner).then_some(last),
            None => entry.stream.as_ref().filter(|own| !own.is_borrowed()),
        };
        let stream = match (own, self.spare_stream.get()) {
            (Some(stream), _) | (None, Some(stream)) => stream,
            (None, None) => self.device.create_stream().map(|stream| self.spare_stream.get_or_init(|| stream))?,
        };
        stream.refuse_capture("poisoning")?;
        match own {
            Some(_) => entry.ready.iter().try_for_each(|ready| stream.wait_for(ready))?,
            None => {
                stream.wait_for(&core.fence_everywhere(Blocking::Allowed)?.ok_or(Error::Capturing("poisoning"))?)?
            }
        }
        // SAFETY: the stream follows all use of the block, and the quarantine waits for it.
        unsafe { entry.extent.poison(stream) }?;
        stream.fence()
    }

    fn report(&self, entry: &Entry, faults: impl IntoIterator<Item = (Misuse, i64)>) {
        for (misuse, offset) in faults {
            let finding = Finding::new(misuse, (entry.extent.address, entry.extent.bytes), offset, &entry.origin);
            fault::warn(format_args!("on {:?}, {finding}", self.device));
            let findings = &mut lock(&self.books).findings;
            findings.extend((findings.len() < MOST_FINDINGS).then_some(finding));
        }
    }

    fn leaks(&self) -> Vec<Finding> {
        let leak = |Entry { extent, origin, .. }: &Entry| {
            Finding::new(Misuse::Leak, (extent.address, extent.bytes), 0, origin)
        };
        lock(&self.books).live.iter().map(|(_, entry)| leak(entry)).collect()
    }
}

impl Core {
    /// Has the pool's faults and leaks printed when the process exits.
    pub fn report_at_exit(self: &Arc<Self>) {
        struct Farewell(Weak<Core>);
        impl exit::Farewell for Farewell {
            fn is_moot(&self) -> bool {
                self.0.strong_count() == 0
            }

            fn say(&self) {
                let Some(core) = self.0.upgrade() else { return };
                if let Some(debug) = &core.debug {
                    // The driver may be gone already, and the leaks are known without it.
                    let _ = debug.inspect_at_exit(&core);
                    fault::list_leaks(&core.device.info().name, debug.leaks());
                }
            }
        }
        exit::at_exit(Farewell(Arc::downgrade(self)));
    }

    /// Checks and frees the blocks in quarantine, blocking the host. Returns whether there were any.
    pub fn empty_quarantine(&self) -> Result<bool> {
        self.debug.as_ref().map_or(Ok(false), |debug| debug.inspect(self, true))
    }
}

impl Pool {
    fn debug(&self) -> Result<(&Core, &Debug)> {
        let core = self.core()?;
        let debug = core.debug.as_ref().ok_or_else(|| Error::Unsupported("checking a pool without debug=true".into()));
        Ok((core, debug?))
    }

    /// In debug mode, checks every block's guards and every freed block's poison, and returns all that has been
    /// found since the last call. Blocks the host until the device's queued work is done. Fails during a capture.
    pub fn check(&self) -> Result<Vec<Finding>> {
        let (core, debug) = self.debug()?;
        debug.device.synchronize()?;
        debug.inspect(core, true)?;
        debug.inspect_live(core, &mut lock(&debug.quarantine))?;
        Ok(std::mem::take(&mut lock(&debug.books).findings))
    }

    /// In debug mode, the blocks that would be listed as leaks if the process exited now. Does not block.
    pub fn leaks(&self) -> Result<Vec<Finding>> {
        Ok(self.debug()?.1.leaks())
    }
}
