//! Globals that a forked child must leave alone.

use ebbflow::{Error, Result};
use ebbflow_base::process;
use std::sync::OnceLock;

/// A value that is set once. In a forked child, a thread that no longer exists may hold any lock in or around it.
pub struct Unforked<T>(OnceLock<(u32, T)>);

impl<T> Unforked<T> {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// The value, if it has been set. Fails if that was before a fork.
    #[inline]
    pub fn get(&self) -> Result<Option<&T>> {
        match self.0.get() {
            Some((generation, _)) if *generation != process::generation() => Err(Error::Forked),
            entry => Ok(entry.map(|(_, value)| value)),
        }
    }

    /// The value, if this process has set it.
    pub fn own(&self) -> Option<&T> {
        self.get().ok().flatten()
    }

    /// Keeps `value`, unless another thread was first.
    pub fn set(&self, value: T) -> &T {
        &self.0.get_or_init(|| (process::watch_forks(), value)).1
    }
}
