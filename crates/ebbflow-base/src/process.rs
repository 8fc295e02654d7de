//! Tells a forked child from its parent without a system call.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering};

static FORKS: AtomicU32 = AtomicU32::new(0);
static ERA: AtomicU32 = AtomicU32::new(0);

/// A number that differs between a process and any child it forks after [`watch_forks`].
#[inline(always)]
pub fn generation() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// A number that changes in a parent as it forks, after [`watch_forks`]. No child has what was made in the present era.
pub fn era() -> u32 {
    ERA.load(Ordering::SeqCst)
}

/// Starts counting forks, and returns the present [`generation`].
pub fn watch_forks() -> u32 {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            // Before and after, since other threads go on in between.
            extern "C" fn in_parent() {
                ERA.fetch_add(1, Ordering::SeqCst);
            }
            // SAFETY: the handlers only add to atomics, which is allowed around a fork.
            unsafe { libc::pthread_atfork(Some(in_parent), Some(in_parent), Some(in_child)) };
        }
    });
    generation()
}
