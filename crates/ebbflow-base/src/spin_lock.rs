//! A lock for bookkeeping that never waits. It costs one atomic operation, where a mutex costs two.

use spin::mutex::SpinMutex;
use std::hint::spin_loop;
use std::time::Duration;

pub use spin::mutex::SpinMutexGuard as SpinGuard;

/// Guards a value that is only ever held briefly.
pub struct SpinLock<T>(SpinMutex<T>);

impl<T> SpinLock<T> {
    /// An open lock.
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    /// Spins, and then naps, until the lock is free.
    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    /// The lock, if it is free now.
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        self.0.try_lock()
    }

    #[cold]
    fn lock_contended(&self) -> SpinGuard<'_, T> {
        let mut round = 0u32;
        loop {
            // Backing off lets the holder keep the state in its cache, and lets it run if it was preempted.
            match round {
                0..3 => (0..16 << round).for_each(|_| spin_loop()),
                _ => std::thread::sleep(Duration::from_micros(20)),
            }
            round = round.saturating_add(1);
            if let Some(guard) = self.try_lock_if_quiet() {
                return guard;
            }
        }
    }

    /// Looks twice, because cutting in between two calls of a busy thread slows both threads down.
    fn try_lock_if_quiet(&self) -> Option<SpinGuard<'_, T>> {
        let was_locked = self.0.is_locked();
        spin_loop();
        if was_locked || self.0.is_locked() { None } else { self.0.try_lock() }
    }
}
