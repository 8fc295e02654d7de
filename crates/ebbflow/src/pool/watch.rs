//! Lets observers and debug mode see each request. While neither is on, the quick paths know nothing of them.

use super::heap::ArenaId;
use super::miss::Miss;
use super::origin::{CallSite, Origin};
use super::{Block, Core, Pool};
use crate::backend::lock;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{Arc, Mutex, Weak};
use crate::{Error, OutOfMemory, Result, Stream};
use std::panic::Location;

/// What happened to a request.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "trace"), allow(dead_code))]
pub(crate) enum Deed<'a> {
    Allocated,
    Freed,
    Refused(Option<&'a OutOfMemory>),
}

#[cfg_attr(not(feature = "trace"), allow(dead_code))]
pub(crate) struct Sighting<'a> {
    pub deed: Deed<'a>,
    pub address: u64,
    pub bytes: u64,
    pub stream: usize,
    pub origin: &'a Origin,
    pub held: u64,
}

/// Sees a block's allocation after it is made, and its free before the memory can be reused. No pool is locked.
pub(crate) trait Observer: Send + Sync {
    fn wants_sites(&self) -> bool;
    fn see(&self, sighting: &Sighting<'_>);
}

#[derive(Default)]
pub(super) struct Watch {
    observers: Mutex<Vec<Weak<dyn Observer>>>,
    is_observed: AtomicBool,
    /// The observer that the settings asked for.
    own: Mutex<Option<Arc<dyn Observer>>>,
}

/// What a block that was allocated under watch carries.
pub(super) struct Note {
    /// Those that saw its allocation. Later ones must not see its free.
    observers: Vec<Weak<dyn Observer>>,
    stream: usize,
    pub origin: Origin,
    /// Its entry in debug mode's books.
    pub entry: Option<usize>,
}

impl Note {
    pub fn tell(&self, core: &Core, deed: Deed<'_>, (address, bytes): (u64, u64), stream: Option<&Stream>) {
        let (stream, held) = (stream.map_or(self.stream, Stream::raw), core.tally.held());
        let sighting = Sighting { deed, address, bytes, stream, origin: &self.origin, held };
        self.observers.iter().filter_map(Weak::upgrade).for_each(|observer| observer.see(&sighting));
    }
}

/// What a caller asks for.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub bytes: u64,
    pub alignment: u64,
    pub stream: Option<&'a Stream>,
    pub arena: Option<ArenaId>,
    /// For a block that must lie here.
    pub address: Option<u64>,
}

impl Core {
    pub fn is_watched(&self) -> bool {
        self.watch.is_observed.load(Relaxed) || self.debug.is_some()
    }

    fn start_note(&self, stream: Option<&Stream>, caller: &Location<'_>) -> Note {
        let mut all = lock(&self.watch.observers);
        all.retain(|observer| observer.strong_count() > 0);
        // The request goes on to bring the quick paths' switches up to date.
        self.watch.is_observed.store(!all.is_empty(), Relaxed);
        let observers = all.clone();
        drop(all);
        let wants_sites = observers.iter().filter_map(Weak::upgrade).any(|observer| observer.wants_sites());
        let stack = if wants_sites || self.debug.is_some() { CallSite::stack(caller) } else { Arc::default() };
        Note { observers, stream: stream.map_or(0, Stream::raw), origin: Origin { tag: None, stack }, entry: None }
    }

    #[cold]
    pub fn alloc_watched(&self, request: Request<'_>, caller: &Location<'_>) -> Result<Block> {
        let Request { bytes, alignment, stream, arena, address } = request;
        let mut note = self.start_note(stream, caller);
        let mut serve = || {
            let mut miss = Miss::new(self, bytes, self.footprint(bytes, alignment)?, stream, arena)?;
            note.origin.tag = self.home.lock().arenas[miss.arena()].tag_name();
            let guard = self.debug.as_ref().map_or(0, |debug| debug.make_room_for_guards(self, &mut miss));
            let block = match address {
                Some(address) => miss.serve_at(address)?,
                None => miss.serve()?.align_past(guard, alignment),
            };
            if let Some(debug) = &self.debug {
                note.entry = Some(debug.admit(self, &block, guard, stream, &note.origin)?);
            }
            Ok(block)
        };
        let served: Result<Block> = serve();
        match &served {
            Ok(block) => note.tell(self, Deed::Allocated, (block.address(), bytes), stream),
            Err(Error::OutOfMemory(report)) => note.tell(self, Deed::Refused(Some(report)), (0, bytes), stream),
            Err(Error::TooLarge { .. }) => note.tell(self, Deed::Refused(None), (0, bytes), stream),
            Err(_) => {}
        }
        served.map(|block| block.with_note(note))
    }
}

#[cfg_attr(not(feature = "trace"), allow(dead_code))]
impl Pool {
    /// Shows `observer` the requests from now on, for as long as it lives. If `adopt` is set, the pool keeps it alive.
    pub(crate) fn observe(&self, observer: Arc<dyn Observer>, adopt: bool) -> Result<()> {
        let core = self.core()?;
        let mut observers = lock(&core.watch.observers);
        observers.push(Arc::downgrade(&observer));
        core.watch.is_observed.store(true, Relaxed);
        drop(observers);
        if adopt {
            *lock(&core.watch.own) = Some(observer);
        }
        core.home.lock().refresh(core);
        Ok(())
    }
}
