//! Tags, sleep and wake. A tag covers every pool, and reaches each only when that is used.

use super::graphs;
use super::raw_pool::RawPool;
use crate::sync::thread::{self, ThreadId};
use crate::sync::{SpinLock, process_wide};
use crate::{Arena, Contents, Error, Pool, Result, Route};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

struct Open {
    id: u64,
    thread: ThreadId,
    name: String,
    contents: Contents,
    /// Each with the id of its pool's [`TagArenas`].
    routes: Vec<(u64, Route)>,
}

struct Tags {
    known: BTreeMap<String, Contents>,
    /// Oldest first.
    open: Vec<Open>,
}

process_wide!(TAGS: SpinLock<Tags> = SpinLock::new(Tags { known: BTreeMap::new(), open: Vec::new() }));
// How many scopes are open. With none, allocations take no lock here.
process_wide!(OPEN: AtomicUsize = AtomicUsize::new(0));

fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Keeps one pool's tags for as long as the pool.
pub(super) struct TagArenas {
    id: u64,
    arenas: SpinLock<BTreeMap<String, Arena>>,
}

impl TagArenas {
    pub fn new() -> Self {
        Self { id: new_id(), arenas: SpinLock::new(BTreeMap::new()) }
    }
}

/// Tags the allocations of the thread that made it, until it is dropped. The thread's latest wins.
pub struct TagScope(u64);

impl TagScope {
    /// The first use of a name settles its contents, by default as kept. Does not block.
    pub fn new(name: &str, contents: Option<Contents>) -> Result<Self> {
        let (id, thread, mut tags) = (new_id(), thread::current().id(), TAGS.lock());
        let first = contents.filter(|_| name != Pool::UNTAGGED).unwrap_or(Contents::Keep);
        let settled = *tags.known.entry(name.into()).or_insert(first);
        if contents.is_some_and(|contents| contents != settled) {
            let keeps = if settled == Contents::Keep { "True" } else { "False" };
            return Err(Error::InvalidArgument(format!("the tag {name:?} exists already, with keep={keeps}")));
        }
        tags.open.push(Open { id, thread, name: name.into(), contents: settled, routes: Vec::new() });
        OPEN.store(tags.open.len(), Relaxed);
        Ok(Self(id))
    }
}

impl Drop for TagScope {
    fn drop(&mut self) {
        let mut tags = TAGS.lock();
        let closed: Vec<Open> = tags.open.extract_if(.., |scope| scope.id == self.0).collect();
        OPEN.store(tags.open.len(), Relaxed);
        drop(tags);
        drop(closed);
    }
}

impl RawPool {
    #[inline(always)]
    pub(super) fn may_be_tagged() -> bool {
        OPEN.load(Relaxed) > 0
    }

    /// Routes the calling thread to its latest open tag.
    #[inline(always)]
    pub(super) fn follow_tag(&self) -> Result<()> {
        if Self::may_be_tagged() { self.route_to_tag() } else { Ok(()) }
    }

    #[cold]
    fn route_to_tag(&self) -> Result<()> {
        let (thread, tags) = (thread::current().id(), TAGS.lock());
        let latest = tags.open.iter().rfind(|scope| scope.thread == thread);
        let unrouted = latest.filter(|scope| scope.routes.iter().all(|(pool, _)| *pool != self.tags.id));
        let Some((id, name, contents)) = unrouted.map(|scope| (scope.id, scope.name.clone(), scope.contents)) else {
            return Ok(());
        };
        drop(tags);
        let route = self.arena_of(&name, contents)?.route_thread()?;
        let mut tags = TAGS.lock();
        // Another thread may have closed the scope. The route is then dropped, after the lock.
        if let Some(scope) = tags.open.iter_mut().find(|scope| scope.id == id) {
            scope.routes.push((self.tags.id, route));
        }
        Ok(())
    }

    fn arena_of(&self, name: &str, contents: Contents) -> Result<Arena> {
        let arena = self.pool().tag(name, contents)?;
        self.tags.arenas.lock().entry(name.into()).or_insert_with(|| arena.clone());
        Ok(arena)
    }

    /// Fails unless each of `names` has been a tag, in any pool.
    pub fn check_tags(names: &[&str]) -> Result<()> {
        let tags = TAGS.lock();
        let unknown = names.iter().find(|&&name| name != Pool::UNTAGGED && !tags.known.contains_key(name));
        unknown.map_or(Ok(()), |name| Err(Error::InvalidArgument(format!("there is no tag {name:?}"))))
    }

    /// The pool, once it has every tag. One that it has not used yet can then be asleep too.
    fn with_all_tags(&self, names: &[&str]) -> Result<&Pool> {
        Self::check_tags(names)?;
        graphs::catch_up();
        let known = TAGS.lock().known.clone();
        known.iter().try_for_each(|(name, contents)| self.arena_of(name, *contents).map(drop)).map(|()| self.pool())
    }

    /// Like [`Pool::sleep_tags`], or with no names [`Pool::sleep`].
    ///
    /// # Safety
    /// As for those.
    pub unsafe fn sleep(&self, names: &[&str]) -> Result<()> {
        let pool = self.with_all_tags(names)?;
        // SAFETY: passed on to the caller.
        unsafe { if names.is_empty() { pool.sleep() } else { pool.sleep_tags(names) } }
    }

    /// Like [`Pool::wake_tags`], or with no names [`Pool::wake`].
    pub fn wake(&self, names: &[&str]) -> Result<()> {
        let pool = self.with_all_tags(names)?;
        if names.is_empty() { pool.wake() } else { pool.wake_tags(names) }
    }
}
