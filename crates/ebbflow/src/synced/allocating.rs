//! The threads that are allocating device sides in one pool.
//!
//! A thread that finds no memory for a side may have lost the last of it to another that wanted the same side. It waits
//! for that one, unless that is in an out-of-memory handler: it then has no memory either, and may be waiting for us.

use super::lock::StateLock;
use crate::sync::{Condvar, Mutex, PoisonError, lock, thread_local};

/// Asking std who a C program's main thread is takes memory, which leak checkers report.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

struct Attempt {
    thread: usize,
    buffer: usize,
    is_in_handler: bool,
}

#[derive(Default)]
pub(super) struct Allocating {
    attempts: Mutex<Vec<Attempt>>,
    changed: Condvar,
}

/// Ends the calling thread's latest attempt when it is dropped.
pub(super) struct Ticket<'a>(&'a Allocating);

impl Allocating {
    pub fn begin(&self, buffer: &StateLock) -> Ticket<'_> {
        let (thread, buffer) = (this_thread(), std::ptr::from_ref(buffer).addr());
        lock(&self.attempts).push(Attempt { thread, buffer, is_in_handler: false });
        Ticket(self)
    }

    pub fn set_in_handler(&self, is_in_handler: bool) {
        let (thread, mut attempts) = (this_thread(), lock(&self.attempts));
        attempts.iter_mut().filter(|each| each.thread == thread).for_each(|each| each.is_in_handler = is_in_handler);
        self.changed.notify_all();
    }

    /// Blocks until no other thread may be bringing memory to `buffer`.
    pub fn wait_for_others(&self, buffer: &StateLock) {
        let (thread, buffer) = (this_thread(), std::ptr::from_ref(buffer).addr());
        let mut attempts = lock(&self.attempts);
        while attempts.iter().any(|each| each.buffer == buffer && each.thread != thread && !each.is_in_handler) {
            attempts = self.changed.wait(attempts).unwrap_or_else(PoisonError::into_inner);
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let (thread, mut attempts) = (this_thread(), lock(&self.0.attempts));
        attempts.iter().rposition(|each| each.thread == thread).map(|index| attempts.remove(index));
        self.0.changed.notify_all();
    }
}
