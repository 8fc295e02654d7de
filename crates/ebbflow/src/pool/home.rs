//! The lock around a pool's state.
//!
//! A block points at its pool's `Home` with a plain `&'static`, because an `Arc` would cost two more atomic
//! operations for each block. The state counts blocks under the lock instead and keeps the pool alive. A home is
//! never freed: the next pool moves into it.

use super::state::State;
use crate::backend::process;
use crate::sync::{SpinGuard, SpinLock};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(super) type Locked<'a> = SpinGuard<'a, State>;

pub(super) struct Home {
    generation: AtomicU32,
    /// Held for bookkeeping alone: never across a driver call, a hook, or the drop of a stream or of memory.
    state: SpinLock<State>,
}

/// Only ever tried, since a forked child may find it locked for good.
static VACANT: Mutex<Vec<&'static Home>> = Mutex::new(Vec::new());

impl Home {
    pub fn occupy(state: State) -> &'static Self {
        let generation = process::generation();
        let Some(home) = VACANT.try_lock().ok().and_then(|mut homes| homes.pop()) else {
            return Box::leak(Box::new(Self { generation: AtomicU32::new(generation), state: SpinLock::new(state) }));
        };
        home.generation.store(generation, Relaxed);
        *home.lock() = state;
        home
    }

    /// Moves out. Nothing may refer to the home afterwards.
    pub fn vacate(&'static self) -> State {
        let state = std::mem::take(&mut *self.lock());
        if let Ok(mut homes) = VACANT.try_lock() {
            homes.push(self);
        }
        state
    }

    /// Whether the pool belongs to the process that this one was forked from. If so, it must not be locked.
    #[inline(always)]
    pub fn is_inherited(&self) -> bool {
        self.generation.load(Relaxed) != process::generation()
    }

    #[inline(always)]
    pub fn lock(&self) -> Locked<'_> {
        self.state.lock()
    }
}
