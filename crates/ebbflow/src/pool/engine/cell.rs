//! The lock around a pool's books.
//!
//! A block points at its pool's cell with a plain `&'static`, because an `Arc` would cost two more atomic
//! operations for each block. The books count blocks under the lock instead, and the cell keeps the engine alive. A
//! cell is never freed: the next pool moves into it.

use super::Engine;
use crate::pool::books::Books;
use crate::sync::{Arc, SpinGuard, SpinLock};
use ebbflow_base::process;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[derive(Default)]
pub(super) struct Contents {
    pub books: Books,
    /// Kept until the pool is closed and has no blocks.
    engine: Option<Arc<Engine>>,
}

pub(in crate::pool) struct PoolCell {
    generation: AtomicU32,
    /// Held for bookkeeping alone: never across a driver call, a hook, or the drop of a stream or of memory.
    contents: SpinLock<Contents>,
}

/// Only ever tried, since a forked child may find it locked for good.
static VACANT: Mutex<Vec<&'static PoolCell>> = Mutex::new(Vec::new());

impl PoolCell {
    pub(super) fn occupy(books: Books) -> &'static Self {
        let (generation, contents) = (process::generation(), Contents { books, engine: None });
        let Some(cell) = VACANT.try_lock().ok().and_then(|mut cells| cells.pop()) else {
            return Box::leak(Box::new(Self { generation: generation.into(), contents: SpinLock::new(contents) }));
        };
        cell.generation.store(generation, Relaxed);
        *cell.contents.lock() = contents;
        cell
    }

    /// Moves out. Nothing may refer to the cell afterwards.
    pub(super) fn vacate(&'static self) -> Books {
        let contents = std::mem::take(&mut *self.contents.lock());
        if let Ok(mut cells) = VACANT.try_lock() {
            cells.push(self);
        }
        contents.books
    }

    /// Whether the pool belongs to the process that this one was forked from. If so, it must not be locked.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation.load(Relaxed) != process::generation()
    }

    pub(super) fn lock(&self) -> Locked<'_> {
        Locked(self.contents.lock())
    }

    /// For the quick paths, which change nothing that their switches depend on.
    #[inline(always)]
    pub(super) fn lock_quickly(&self) -> SpinGuard<'_, Contents> {
        self.contents.lock()
    }
}

/// The books, locked. Unlocking brings the quick paths' switches up to date.
pub(in crate::pool) struct Locked<'a>(pub(super) SpinGuard<'a, Contents>);

impl Locked<'_> {
    pub(super) fn keep_engine(&mut self, engine: Arc<Engine>) {
        self.0.engine = Some(engine);
    }

    pub(super) fn engine(&self) -> Option<Arc<Engine>> {
        self.0.engine.clone()
    }

    /// Lets go of the engine if nothing else needs it.
    #[must_use = "drop it after unlocking"]
    pub(super) fn engine_or_last(&mut self) -> Option<Arc<Engine>> {
        if self.account().is_finished() { self.0.engine.take() } else { self.engine() }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let Contents { books, engine } = &mut *self.0;
        if let Some(engine) = engine {
            books.set_switches(engine.hooks.sees_requests() || engine.device.may_be_capturing());
        }
    }
}

impl Deref for Locked<'_> {
    type Target = Books;

    fn deref(&self) -> &Books {
        &self.0.books
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Books {
        &mut self.0.books
    }
}
