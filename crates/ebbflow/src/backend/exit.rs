//! Last words when the process exits.

use super::process::{generation, watch_forks};
use std::sync::{Mutex, Once, PoisonError};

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
    let mut farewells = FAREWELLS.lock().unwrap_or_else(PoisonError::into_inner);
    farewells.retain(|(_, farewell)| !farewell.is_moot());
    farewells.push((watch_forks(), Box::new(farewell)));
}
