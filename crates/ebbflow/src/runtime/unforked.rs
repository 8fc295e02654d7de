//! Globals that a forked child must leave alone.

use crate::{Error, Result};
use ebbflow_base::process;
use std::sync::OnceLock;

/// A value that is set once. In a forked child, a thread that no longer exists may hold any lock in or around it.
pub(super) struct Unforked<T>(OnceLock<(u32, T)>);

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

    pub fn whoever_set_it(&self) -> Option<&T> {
        self.0.get().map(|(_, value)| value)
    }

    /// Keeps `value`, unless another thread was first.
    pub fn set(&self, value: T) -> &T {
        &self.0.get_or_init(|| (process::watch_forks(), value)).1
    }
}

/// A value that each forked child makes anew.
pub(super) struct PerProcess<T>(Unforked<Box<(T, PerProcess<T>)>>);

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(Unforked::new())
    }

    /// This process's place in the line of its ancestors.
    fn ours(&self) -> &Unforked<Box<(T, Self)>> {
        self.0.whoever_set_it().filter(|_| self.0.get().is_err()).map_or(&self.0, |parents| parents.1.ours())
    }

    pub fn own(&self) -> Option<&T> {
        self.ours().own().map(|ours| &ours.0)
    }

    pub fn get_or_make(&self, make: impl FnOnce() -> Result<T>) -> Result<&T> {
        self.own().map_or_else(|| Ok(&self.ours().set(Box::new((make()?, Self::new()))).0), Ok)
    }
}
