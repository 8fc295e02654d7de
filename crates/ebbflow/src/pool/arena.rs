//! Parts of a pool that share no page with each other.

use super::fencing::Scope;
use super::heap::{ArenaId, MAIN_ARENA, Phase};
use super::miss::Miss;
use super::release::Heaps;
use super::routing::Source;
use super::watch::Request;
use super::{Block, Core, Pool};
use crate::backend::fence::CaptureNotice;
use crate::backend::stream::StreamKey;
use crate::sync::{Arc, Weak, thread};
use crate::{Error, Result, Stream};
use std::fmt;

struct Handle {
    pool: Pool,
    id: ArenaId,
}

/// A part of a pool with pages of its own, for graphs and for memory that must be kept apart.
///
/// Clones refer to the same arena. Once the last is dropped, its memory goes back to the driver as soon as it is
/// free and idle, or failing that when the pool next trims or runs short. Dropping does not wait for that.
#[derive(Clone)]
pub struct Arena(Arc<Handle>);

/// Refers to an arena without keeping it open.
#[derive(Clone)]
pub(super) struct WeakArena(Weak<Handle>);

impl WeakArena {
    /// Never drop the result under the pool's lock.
    pub fn upgrade(&self) -> Option<Arena> {
        self.0.upgrade().map(Arena)
    }
}

/// Sends allocations to an arena until it is dropped. Dropping does not block.
#[must_use = "the route ends when this is dropped"]
pub struct Route {
    arena: Arena,
    id: u64,
}

/// An announced graph capture. Drop it once the capture has ended or been abandoned. Dropping does not block.
#[must_use = "the announcement ends when this is dropped"]
pub struct Capture {
    _route: Route,
    _notice: CaptureNotice,
}

impl Arena {
    pub(super) fn new(pool: Pool, id: ArenaId) -> Self {
        Self(Arc::new(Handle { pool, id }))
    }

    pub(super) fn downgrade(&self) -> WeakArena {
        WeakArena(Arc::downgrade(&self.0))
    }

    pub(super) fn core(&self) -> Result<&Core> {
        self.0.pool.core()
    }

    pub(super) fn id(&self) -> ArenaId {
        self.0.id
    }

    /// Like [`Pool::alloc`], in this arena whatever the routes say.
    #[track_caller]
    pub fn alloc(&self, bytes: u64, stream: &Stream) -> Result<Block> {
        self.core()?.alloc(bytes, 1, Some(stream), Some(self.id()))
    }

    /// Allocates exactly the bytes at `address`, which an earlier block of this frozen arena covered. This is how
    /// the blocks that a graph writes come back to life after a replay. It blocks the host only on a capturing
    /// stream, and only if another stream's work on those bytes is unfinished.
    #[track_caller]
    pub fn alloc_at(&self, address: u64, bytes: u64, stream: &Stream) -> Result<Block> {
        let core = self.core()?;
        if !core.home.lock().is_frozen(self.id()) {
            return Err(Error::InvalidArgument("addresses can be chosen only in a frozen arena".into()));
        }
        if !address.is_multiple_of(core.alignment) || bytes == 0 {
            return Err(Error::InvalidArgument(format!("no block of {bytes} bytes can start at {address:#x}")));
        }
        if core.is_watched() {
            let request =
                Request { bytes, alignment: 1, stream: Some(stream), arena: Some(self.id()), address: Some(address) };
            return core.alloc_watched(request, std::panic::Location::caller());
        }
        Miss::new(core, bytes, core.footprint(bytes, 1)?, Some(stream), Some(self.id()))?.serve_at(address)
    }

    /// Sends `stream`'s allocations from the pool here. The latest route that applies wins. Does not block.
    pub fn route_stream(&self, stream: &Stream) -> Result<Route> {
        self.route(Source::Stream(self.core()?.identify(stream)?.key))
    }

    /// Sends the calling thread's allocations from the pool here. Does not block.
    pub fn route_thread(&self) -> Result<Route> {
        self.route(Source::Thread(thread::current().id()))
    }

    fn route(&self, source: Source) -> Result<Route> {
        let core = self.core()?;
        let mut state = core.home.lock();
        let id = state.routes.add(source, self.id());
        state.refresh(core);
        Ok(Route { arena: self.clone(), id })
    }

    /// Keeps every address of the arena mapped, and each stream's freed blocks for that stream alone, until the
    /// arena is dropped. Blocks the host if the arena has freed blocks whose work is unfinished.
    ///
    /// If it has no memory yet, it joins the [tag](Pool::tag) that the calling thread is routed to.
    pub fn freeze(&self) -> Result<()> {
        self.freeze_for(None)
    }

    fn freeze_for(&self, stream: Option<StreamKey>) -> Result<()> {
        let core = self.core()?;
        if self.id() == MAIN_ARENA {
            return Err(Error::InvalidArgument("the main arena cannot be frozen; make one with Pool::arena".into()));
        }
        let mut state = core.home.lock();
        state.inherit_tag(self.id(), stream)?;
        let in_use = |lane: &super::lanes::Lane| lane.key.arena == self.id() && state.has_holes(lane);
        let must_wait = !state.is_frozen(self.id()) && state.lanes.iter().any(|(_, lane)| in_use(lane));
        drop(state);
        if must_wait {
            core.wait_for_frees()?;
        }
        core.home.lock().arenas[self.id()].phase = Phase::Frozen;
        Ok(())
    }

    /// Announces a graph capture. Call it before the driver's own call that begins the capture.
    ///
    /// The arena is [frozen](Arena::freeze), which is the only way that this blocks. Allocations on `origin`, and
    /// on streams that join its capture, come here; with `None`, use [`Arena::alloc`]. Keep the arena for as long
    /// as the graph may be launched. Graphs that share an arena share its memory, so they must not run at once.
    pub fn begin_capture(&self, origin: Option<&Stream>) -> Result<Capture> {
        let core = self.core()?;
        self.freeze_for(origin.map(|origin| core.identify(origin)).transpose()?.map(|party| party.key))?;
        // Any stream may join the capture, and its earlier frees cannot be fenced once it has.
        let blocking = core.home.lock().blocking_unasked();
        core.fence_outstanding(Scope::Everything, blocking)?;
        let (route, life) = (self.route(Source::Capture(origin.cloned()))?, Arc::downgrade(&self.0));
        Ok(Capture { _route: route, _notice: core.device.announce_capture(life) })
    }

    /// The physical bytes that the arena has. Does not block.
    pub fn held_bytes(&self) -> u64 {
        self.core().map_or(0, |core| core.home.lock().arenas[self.id()].held())
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        let Ok(core) = self.arena.core() else { return };
        let mut state = core.home.lock();
        let source = state.routes.remove(self.id);
        state.refresh(core);
        drop(state);
        drop(source);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Some(core) = self.pool.core().ok().filter(|_| self.id != MAIN_ARENA) else { return };
        let mut state = core.home.lock();
        let replayed = state.is_frozen(self.id);
        state.arenas[self.id].phase = Phase::Closed { replayed };
        if replayed {
            state.await_replays(self.id);
        }
        drop(state);
        // On failure the memory stays until a trim, which reports it.
        if core.poll(Scope::Everything).is_ok() {
            core.tidy(Heaps::Closed);
        }
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} of {:?})", self.id(), self.0.pool)
    }
}
