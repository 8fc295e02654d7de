//! What programs run on.

pub use ebbflow_base::spin_lock::{SpinGuard, SpinLock};
pub use std::sync::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard, atomic};
pub use std::{thread, thread_local};

/// Checks something only under shuttle.
#[inline(always)]
pub fn assert_no_spin_lock() {}
