//! Tags, sleep and wake. A tag covers every GPU, and reaches each one's pool only when that is used.

use crate::detached::Detached;
use crate::runtime::{self, Gpu, lock};
use crate::without_gil;
use ebbflow::{Arena, Contents, Error, Pool, Result, Route};
use pyo3::prelude::*;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, ThreadId};

struct Tag {
    contents: Contents,
    /// By GPU. They are never dropped.
    arenas: BTreeMap<u32, Arena>,
}

struct Open {
    id: u64,
    thread: ThreadId,
    name: String,
    routes: BTreeMap<u32, Route>,
}

struct Tags {
    known: BTreeMap<String, Tag>,
    /// Oldest first.
    open: Vec<Open>,
}

static TAGS: Mutex<Tags> = Mutex::new(Tags { known: BTreeMap::new(), open: Vec::new() });
/// How many scopes are open. With none, allocations take no lock here.
static OPEN: AtomicUsize = AtomicUsize::new(0);

fn arena_of(known: &mut BTreeMap<String, Tag>, name: &str, gpu: &Gpu) -> Result<Arena> {
    if name == Pool::UNTAGGED {
        return Ok(gpu.pool.main_arena());
    }
    let tag = known.get_mut(name).ok_or_else(|| unknown(name))?;
    let arena = gpu.pool.tag(name, tag.contents)?;
    Ok(tag.arenas.entry(gpu.ordinal).or_insert(arena).clone())
}

fn unknown(name: &str) -> Error {
    Error::InvalidArgument(format!("there is no tag {name:?}"))
}

/// Routes the calling thread to its latest open tag. Call it before allocating on `gpu`, or freezing an arena.
#[inline]
pub fn follow_tag(gpu: &Gpu) -> Result<()> {
    if OPEN.load(Relaxed) == 0 { Ok(()) } else { route(gpu) }
}

#[cold]
fn route(gpu: &Gpu) -> Result<()> {
    let (Tags { known, open }, thread) = (&mut *lock(&TAGS), thread::current().id());
    let latest = open.iter_mut().rfind(|scope| scope.thread == thread);
    if let Some(scope) = latest.filter(|scope| !scope.routes.contains_key(&gpu.ordinal)) {
        scope.routes.insert(gpu.ordinal, arena_of(known, &scope.name, gpu)?.route_thread()?);
    }
    Ok(())
}

struct Ticket(u64);

impl Drop for Ticket {
    fn drop(&mut self) {
        let open = &mut lock(&TAGS).open;
        open.retain(|scope| scope.id != self.0);
        OPEN.store(open.len(), Relaxed);
    }
}

/// Tags the allocations of the thread that made it, until it is closed or collected.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct TagScope(Mutex<Option<Detached<Ticket>>>);

#[pymethods]
impl TagScope {
    #[new]
    fn new(py: Python<'_>, name: String, keep: Option<bool>) -> PyResult<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Relaxed);
        without_gil(py, || {
            let Tags { known, open } = &mut *lock(&TAGS);
            let contents =
                if keep == Some(false) && name != Pool::UNTAGGED { Contents::Discard } else { Contents::Keep };
            let tag = known.entry(name.clone()).or_insert(Tag { contents, arenas: BTreeMap::new() });
            if keep.is_some_and(|keep| keep != (tag.contents == Contents::Keep)) {
                let keeps = if keep == Some(true) { "False" } else { "True" };
                return Err(Error::InvalidArgument(format!("the tag {name:?} exists already, with keep={keeps}")));
            }
            open.push(Open { id, thread: thread::current().id(), name, routes: BTreeMap::new() });
            OPEN.store(open.len(), Relaxed);
            Ok(Self(Mutex::new(Some(Detached::new(Ticket(id))))))
        })
    }

    fn close(&self) {
        let ticket = lock(&self.0).take();
        drop(ticket);
    }
}

/// Calls `action` on the open pools, or on one, once each has the tags named. With no names that is all tags.
fn on_pools(names: &[String], device: Option<u32>, action: impl Fn(&Pool, &[&str]) -> Result<()>) -> Result<()> {
    crate::graphs::catch_up();
    let gpus: Vec<&Gpu> = runtime::chosen_gpus(device).collect();
    let mut tags = lock(&TAGS);
    if let Some(name) = names.iter().find(|&name| name != Pool::UNTAGGED && !tags.known.contains_key(name)) {
        return Err(unknown(name));
    }
    for name in tags.known.keys().cloned().collect::<Vec<_>>() {
        gpus.iter().try_for_each(|gpu| arena_of(&mut tags.known, &name, gpu).map(drop))?;
    }
    drop(tags);
    let names: Vec<&str> = names.iter().map(String::as_str).collect();
    gpus.iter().try_for_each(|gpu| action(&gpu.pool, &names))
}

#[pyfunction]
pub fn sleep(py: Python<'_>, names: Vec<String>, device: Option<u32>) -> PyResult<()> {
    // SAFETY: Python's arrays are bare addresses, and `ebbflow.sleep` tells its caller to leave them alone.
    let sleep =
        |pool: &Pool, names: &[&str]| unsafe { if names.is_empty() { pool.sleep() } else { pool.sleep_tags(names) } };
    without_gil(py, || on_pools(&names, device, sleep))
}

#[pyfunction]
pub fn wake(py: Python<'_>, names: Vec<String>, device: Option<u32>) -> PyResult<()> {
    let wake = |pool: &Pool, names: &[&str]| if names.is_empty() { pool.wake() } else { pool.wake_tags(names) };
    without_gil(py, || on_pools(&names, device, wake))
}

#[pyfunction]
pub fn tags(device: u32) -> Vec<(String, bool, bool, u64, u64, u64)> {
    let tags = Gpu::if_open(device).into_iter().flat_map(|gpu| gpu.pool.tags());
    tags.map(|t| (t.name, t.contents == Contents::Keep, t.is_asleep, t.held_bytes, t.asleep_bytes, t.saved_bytes))
        .collect()
}
