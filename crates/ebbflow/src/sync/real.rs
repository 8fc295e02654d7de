//! What programs run on.

#[path = "spin_lock.rs"]
mod spin_lock;

pub use spin_lock::{SpinGuard, SpinLock};
pub use std::sync::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard, atomic};
pub use std::{thread, thread_local};

/// Checks something only under shuttle.
#[inline(always)]
pub fn assert_no_spin_lock() {}
