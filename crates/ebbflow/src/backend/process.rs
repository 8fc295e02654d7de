//! The life of the process: telling a forked child from its parent without a system call, and exiting.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, Once};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// A number that differs between a process and any child it forks after [`watch_forks`].
#[inline(always)]
pub(crate) fn generation() -> u32 {
    FORKS.load(Ordering::Relaxed)
}

/// Starts counting forks, and returns the present [`generation`].
pub(crate) fn watch_forks() -> u32 {
    static WATCHING: Once = Once::new();
    WATCHING.call_once(|| {
        #[cfg(unix)]
        {
            extern "C" fn in_child() {
                FORKS.fetch_add(1, Ordering::Relaxed);
            }
            // SAFETY: the handler only adds to an atomic, which is allowed after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        }
    });
    generation()
}

/// Something to do when the process exits.
pub(crate) trait Farewell: Send {
    /// Whether there is nothing left to do, so that it can be forgotten.
    fn is_moot(&self) -> bool;
    fn say(&self);
}

/// Each with the generation that it belongs to.
static FAREWELLS: Mutex<Vec<(u32, Box<dyn Farewell>)>> = Mutex::new(Vec::new());

/// Has `farewell` said when this process, but no fork of it, exits. That happens only on Unix.
pub(crate) fn at_exit(farewell: impl Farewell + 'static) {
    #[cfg_attr(not(unix), allow(dead_code))]
    extern "C" fn exiting() {
        let farewells = FAREWELLS.try_lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
        for (_, farewell) in farewells.iter().filter(|(born, _)| *born == generation()) {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| farewell.say()));
        }
    }
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handler does not unwind.
        #[cfg(unix)]
        unsafe {
            libc::atexit(exiting)
        };
    });
    let mut farewells = super::lock(&FAREWELLS);
    farewells.retain(|(_, farewell)| !farewell.is_moot());
    farewells.push((watch_forks(), Box::new(farewell)));
}

/// Tries to lock `file` until it is closed. Where files cannot be locked, it counts as free.
#[cfg(feature = "trace")]
pub(crate) fn is_locked_elsewhere(file: &std::fs::File) -> bool {
    #[cfg(unix)]
    // SAFETY: the descriptor is open.
    let failed = unsafe { libc::flock(std::os::fd::AsRawFd::as_raw_fd(file), libc::LOCK_EX | libc::LOCK_NB) } != 0;
    #[cfg(not(unix))]
    let (failed, _) = (false, file);
    failed && std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock
}
