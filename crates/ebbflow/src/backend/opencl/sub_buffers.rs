//! The sub-buffers of one chunk, made on demand and kept for the next time.
//!
//! NVIDIA's driver crashes when it destroys a sub-buffer that overlaps another, used or not, and a released one lives
//! on until its commands are done. So there a sub-buffer is made only once all that it overlaps are gone.

use super::api::{Event, Object, Raw, failed};
use super::queues::Queues;
use crate::backend::lock;
use crate::{Error, Result};
use opencl3::memory::{self as cl, CL_BUFFER_CREATE_TYPE_REGION, release_mem_object};
use opencl3::types::cl_buffer_region;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

/// At this many, those that nobody holds are released. A driver slows down as a buffer gets more.
pub(super) const MOST_KEPT: usize = 1024;
/// How long the driver gets to destroy a sub-buffer once all queues are done with it.
const GRACE: Duration = Duration::from_secs(1);

/// Set when the driver destroys a sub-buffer.
#[derive(Default)]
struct Gone(Mutex<bool>, Condvar);

impl Gone {
    fn watch(buffer: &Object) -> Result<Arc<Self>> {
        extern "C" fn destroyed(_: Raw, gone: Raw) {
            // SAFETY: this is the reference leaked below, and the driver calls back once.
            let gone = unsafe { Arc::from_raw(gone.cast::<Gone>()) };
            *lock(&gone.0) = true;
            gone.1.notify_all();
        }
        let gone = Arc::<Self>::default();
        let leaked = Arc::into_raw(gone.clone()).cast_mut().cast();
        // SAFETY: the buffer is alive, and the callback does not call the driver.
        unsafe { cl::set_mem_object_destructor_callback(buffer.raw(), destroyed, leaked) }
            .map_err(failed("clSetMemObjectDestructorCallback"))?;
        Ok(gone)
    }

    fn within(&self, time: Duration) -> bool {
        *self.1.wait_timeout_while(lock(&self.0), time, |gone| !*gone).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Blocks the host, but fails if the sub-buffer outlasts the work before `ends`.
    fn wait(&self, ends: &[Arc<Event>]) -> Result<()> {
        let mut idle_since = None;
        while !self.within(Duration::from_millis(10)) {
            if Event::have_passed(ends)? && idle_since.get_or_insert_with(Instant::now).elapsed() > GRACE {
                return Err(overlap());
            }
        }
        Ok(())
    }
}

fn overlap() -> Error {
    let reason = "on NVIDIA's driver, a cl_mem that overlaps one that is still held; release that, or take an offset";
    Error::Unsupported(reason.into())
}

struct Entry {
    end: u64,
    /// `None` once it is released.
    buffer: Option<Arc<Object>>,
    /// `None` where sub-buffers may overlap.
    gone: Option<Arc<Gone>>,
}

impl Entry {
    /// Releases it unless a caller holds it, and says whether it can be forgotten.
    fn retire(&mut self) -> bool {
        self.buffer.take_if(|buffer| Arc::strong_count(buffer) == 1);
        self.gone.as_ref().is_none_or(|gone| *lock(&gone.0))
    }
}

pub(super) struct SubBuffers {
    /// By their starts. No two overlap.
    entries: Mutex<BTreeMap<u64, Entry>>,
    /// The queues to wait for, if the driver must never have two that overlap.
    keep_apart: Option<Weak<Mutex<Queues>>>,
}

impl SubBuffers {
    pub fn new(keep_apart: Option<Weak<Mutex<Queues>>>) -> Self {
        Self { entries: Mutex::default(), keep_apart }
    }

    /// `range` starts at a multiple of the alignment. Blocks the host only to keep sub-buffers apart.
    pub fn get(&self, parent: &Object, range: Range<u64>) -> Result<Arc<Object>> {
        loop {
            let mut entries = lock(&self.entries);
            if let Some(Entry { buffer: Some(buffer), .. }) = entries.get(&range.start).filter(|at| at.end == range.end)
            {
                return Ok(buffer.clone());
            }
            let Some(in_the_way) = clear(&mut entries, &range)? else {
                if entries.len() >= MOST_KEPT {
                    entries.retain(|_, entry| !entry.retire());
                }
                let buffer = Arc::new(create(parent, &range)?);
                let gone = self.keep_apart.as_ref().map(|_| Gone::watch(&buffer)).transpose()?;
                entries.insert(range.start, Entry { end: range.end, buffer: Some(buffer.clone()), gone });
                return Ok(buffer);
            };
            drop(entries);
            // Marking the queues also sets their work going.
            let queues = self.keep_apart.as_ref().and_then(Weak::upgrade);
            in_the_way.wait(&queues.map_or(Ok(Vec::new()), |queues| Queues::mark_all(&queues))?)?;
        }
    }
}

/// Releases the sub-buffers that overlap `range`. Returns one that has to be waited for.
fn clear(entries: &mut BTreeMap<u64, Entry>, range: &Range<u64>) -> Result<Option<Arc<Gone>>> {
    let (mut before, mut in_the_way) = (range.end, None);
    while let Some((&start, entry)) = entries.range_mut(..before).next_back().filter(|(_, at)| at.end > range.start) {
        before = start;
        if entry.retire() {
            entries.remove(&start);
        } else if entry.buffer.is_some() {
            return Err(overlap());
        } else {
            in_the_way.clone_from(&entry.gone);
        }
    }
    Ok(in_the_way)
}

fn create(parent: &Object, range: &Range<u64>) -> Result<Object> {
    let region = cl_buffer_region { origin: range.start as usize, size: (range.end - range.start) as usize };
    // SAFETY: the buffer is alive, the call reads one region, and the new reference is ours.
    unsafe {
        cl::create_sub_buffer(parent.raw(), 0, CL_BUFFER_CREATE_TYPE_REGION, std::ptr::from_ref(&region).cast())
            .map(|buffer| Object::own(buffer, release_mem_object))
            .map_err(failed("clCreateSubBuffer"))
    }
}
