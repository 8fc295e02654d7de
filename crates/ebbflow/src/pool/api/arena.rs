//! Parts of a pool that share no page with each other.

use super::Pool;
use crate::backend::captures::CaptureNotice;
use crate::pool::books::{ArenaId, MAIN_ARENA, Source, TagHandle};
use crate::pool::engine::{Block, Engine, Wanted};
use crate::sync::{Arc, Weak, thread};
use crate::{Error, Result, Stream};
use std::any::Any;
use std::fmt;

/// Closes the arena when it is dropped.
struct OpenArena {
    pool: Pool,
    id: ArenaId,
}

/// A part of a pool with pages of its own, for graphs and for memory that must be kept apart.
///
/// Clones refer to the same arena. Once the last is dropped, its memory goes back to the driver as soon as it is
/// free and idle, or failing that when the pool next trims or runs short. Dropping does not wait for that.
#[derive(Clone)]
pub struct Arena(Arc<OpenArena>);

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
    notice: CaptureNotice,
}

impl Arena {
    pub(super) fn new(pool: Pool, id: ArenaId) -> Self {
        Self(Arc::new(OpenArena { pool, id }))
    }

    pub(super) fn downgrade(&self) -> Weak<dyn Any + Send + Sync> {
        Arc::downgrade(&self.0) as _
    }

    pub(super) fn from_tag_handle(handle: TagHandle) -> Option<Self> {
        handle.downcast().ok().map(Self)
    }

    pub(in crate::pool) fn engine(&self) -> Result<&Engine> {
        self.0.pool.engine()
    }

    pub(in crate::pool) fn id(&self) -> ArenaId {
        self.0.id
    }

    /// Like [`Pool::alloc`], in this arena whatever the routes say.
    #[track_caller]
    pub fn alloc(&self, bytes: u64, stream: &Stream) -> Result<Block> {
        self.engine()?.alloc(Wanted { arena: Some(self.id()), ..Wanted::new(bytes, Some(stream)) })
    }

    /// Allocates exactly the bytes at `address`, which an earlier block of this frozen arena covered. This is how
    /// the blocks that a graph writes come back to life after a replay. It blocks the host only on a capturing
    /// stream, and only if another stream's work on those bytes is unfinished.
    #[track_caller]
    pub fn alloc_at(&self, address: u64, bytes: u64, stream: &Stream) -> Result<Block> {
        let engine = self.engine()?;
        if !engine.lock().arena(self.id()).is_frozen() {
            return Err(Error::InvalidArgument("addresses can be chosen only in a frozen arena".into()));
        }
        if !address.is_multiple_of(engine.settings().alignment) || bytes == 0 {
            return Err(Error::InvalidArgument(format!("no block of {bytes} bytes can start at {address:#x}")));
        }
        engine.alloc(Wanted { arena: Some(self.id()), address: Some(address), ..Wanted::new(bytes, Some(stream)) })
    }

    /// Sends `stream`'s allocations from the pool here. The latest route that applies wins. Does not block.
    pub fn route_stream(&self, stream: &Stream) -> Result<Route> {
        self.route(Source::Stream(self.engine()?.identify(stream)?.key))
    }

    /// Sends the calling thread's allocations from the pool here. Does not block.
    pub fn route_thread(&self) -> Result<Route> {
        self.route(Source::Thread(thread::current().id()))
    }

    fn route(&self, source: Source) -> Result<Route> {
        let id = self.engine()?.lock().routes_mut().add(source, self.id());
        Ok(Route { arena: self.clone(), id })
    }

    /// Keeps every address of the arena mapped, and each stream's freed blocks for that stream alone, until the
    /// arena is dropped. Blocks the host if the arena has freed blocks whose work is unfinished.
    ///
    /// If it has no memory yet, it joins the [tag](Pool::tag) that the calling thread is routed to.
    pub fn freeze(&self) -> Result<()> {
        self.engine()?.freeze(self.id(), None)
    }

    /// Announces a graph capture. Call it before the driver's own call that begins the capture.
    ///
    /// The arena is [frozen](Arena::freeze). This blocks only for that, and while another thread frees a chunk or
    /// unpins memory. Allocations on `origin`, and on streams that join its capture, come here; with `None`, use
    /// [`Arena::alloc`]. Keep the arena for as long as the graph may be launched. Graphs that share an arena share its
    /// memory, so they must not run at once.
    pub fn begin_capture(&self, origin: Option<&Stream>) -> Result<Capture> {
        let engine = self.engine()?;
        engine.freeze(self.id(), origin.map(|origin| engine.identify(origin)).transpose()?.map(|known| known.key))?;
        engine.prepare_for_capture()?;
        let (route, life) = (self.route(Source::Capture(origin.cloned()))?, Arc::downgrade(&self.0));
        Ok(Capture { _route: route, notice: engine.device().announce_capture(life) })
    }

    /// The physical bytes that the arena has. Does not block.
    pub fn held_bytes(&self) -> u64 {
        self.engine().map_or(0, |engine| engine.lock().arena(self.id()).held())
    }
}

impl Capture {
    /// Has the device see for itself when the capture that `witness` is in has ended.
    pub(crate) fn end_with(&self, witness: &Stream) {
        self.notice.end_with(witness);
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        let source = self.arena.engine().map(|engine| engine.lock().routes_mut().remove(self.id));
        drop(source);
    }
}

impl Drop for OpenArena {
    fn drop(&mut self) {
        self.pool.engine().iter().filter(|_| self.id != MAIN_ARENA).for_each(|engine| engine.close_arena(self.id));
    }
}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena({} of {:?})", self.id(), self.0.pool)
    }
}
