//! Tests that look inside the pool. Those that need only its interface are in `tests/`.

#[cfg(not(feature = "check-locks"))]
mod programs;
#[cfg(feature = "check-locks")]
mod races;
#[cfg(not(feature = "check-locks"))]
mod threads;

impl crate::Pool {
    /// Call this only while no other thread is in the pool.
    pub(crate) fn check_books(&self) {
        self.engine().unwrap().lock().check();
    }
}
