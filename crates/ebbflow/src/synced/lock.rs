//! The lock on one buffer. A forked child may inherit it held, by a thread that no longer exists.

use super::state::State;
use crate::backend::{lock, process};
use crate::sync::{Mutex, MutexGuard, TryLockError};
use crate::{Error, Result};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(super) struct StateLock {
    state: Mutex<State>,
    /// The process in which it is safe to wait for: the one that made it, or a child that has found it free.
    generation: AtomicU32,
}

impl StateLock {
    pub fn new(state: State) -> Self {
        Self { state: Mutex::new(state), generation: process::watch_forks().into() }
    }

    /// Fails only in a forked child.
    pub fn lock(&self) -> Result<MutexGuard<'_, State>> {
        if self.generation.load(Relaxed) == process::generation() {
            return Ok(lock(&self.state));
        }
        self.try_lock().inspect(|_| self.generation.store(process::generation(), Relaxed)).ok_or(Error::Forked)
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Ok(state) => Some(state),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}
