//! What programs run on.

use spin::mutex::SpinMutex;
use std::time::Duration;

pub use spin::mutex::SpinMutexGuard as SpinGuard;
pub use std::sync::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard, atomic};
pub use std::{thread, thread_local};

pub struct SpinLock<T>(SpinMutex<T>);

impl<T> SpinLock<T> {
    pub fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> SpinGuard<'_, T> {
        let mut round = 0u32;
        loop {
            // Backing off lets the holder keep the state in its cache, and lets it run if it was preempted.
            match round {
                0..8 => (0..4 << round).for_each(|_| std::hint::spin_loop()),
                8..16 => thread::yield_now(),
                _ => thread::sleep(Duration::from_micros(20)),
            }
            round = round.saturating_add(1);
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}

/// Checks something only under shuttle.
#[inline(always)]
pub fn assert_no_spin_lock() {}
