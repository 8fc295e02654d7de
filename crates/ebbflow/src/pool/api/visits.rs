//! Lets a background thread work on a pool with no handle to it.
//!
//! With a handle it could be the one to drop the last. The program's own drop would then return with memory still held
//! and the driver still in use, although the program may go on to destroy its streams or its context.

use crate::pool::books::Scope;
use crate::pool::engine::Engine;
use crate::sync::{Arc, Mutex, Weak, lock};
use crate::{Device, Result};
use std::cell::Cell;

/// Locked during a visit, and empty once the door is shut.
type Way = Arc<Mutex<Weak<Engine>>>;

thread_local!(static IS_VISITING: Cell<bool> = const { Cell::new(false) });

/// Dropping it waits for a visit that is under way, and rules out any more.
pub(super) struct Door(Way, Device);

pub(crate) struct Visitor(Way);

pub(crate) struct Visit<'a>(&'a Engine);

impl Door {
    pub fn new(engine: &Arc<Engine>) -> Self {
        Self(Arc::new(Mutex::new(Arc::downgrade(engine))), engine.device().clone())
    }

    pub fn visitor(&self) -> Visitor {
        Visitor(self.0.clone())
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        // A visit may drop an adopted stream whose owner has a handle, and must not wait for itself.
        if self.1.check_process().is_ok() && !IS_VISITING.get() {
            *lock(&self.0) = Weak::new();
        }
    }
}

impl Visitor {
    /// Runs `work`, unless the pool's last handle is gone.
    pub fn visit<T>(&self, work: impl FnOnce(Visit<'_>) -> T) -> Option<T> {
        let way = lock(&self.0);
        IS_VISITING.set(true);
        let outcome = way.upgrade().map(|engine| work(Visit(&engine)));
        IS_VISITING.set(false);
        outcome
    }
}

impl Visit<'_> {
    /// Allocations and frees so far.
    pub fn requests(&self) -> u64 {
        let counts = self.0.lock().account().counts();
        counts.allocations + counts.frees
    }

    /// Releases what is idle beyond the reserve, and returns whether that was all. Since a drop may be waiting, it
    /// blocks only to release chunks, or on a driver with no fence on all streams.
    pub fn release_spare(&self) -> Result<bool> {
        let engine = self.0;
        let was_capturing = engine.device().is_capturing();
        let books = engine.lock();
        let could_ruin_a_capture = !books.outstanding(Scope::Everything).is_empty() || books.has_chunks();
        drop(books);
        if could_ruin_a_capture {
            engine.refuse_unannounced_capture()?;
        }
        engine.fence_outstanding(Scope::Everything, true)?;
        engine.release_spare()?;
        let is_idle = engine.lock().outstanding(Scope::Everything).is_empty();
        Ok(is_idle && !was_capturing && !engine.device().is_capturing())
    }
}
