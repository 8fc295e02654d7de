//! Hooks for when the process exits.

use super::process::{generation, watch_forks};
use std::sync::{Mutex, Once, PoisonError};

/// Something to do when the process exits.
pub(crate) trait ExitHook: Send {
    /// Whether there is nothing left to do, so that it can be forgotten.
    fn is_moot(&self) -> bool;
    fn run(&self);
}

/// Each with the generation that it belongs to.
static HOOKS: Mutex<Vec<(u32, Box<dyn ExitHook>)>> = Mutex::new(Vec::new());

/// Has `hook` run when this process, but no fork of it, exits. That happens only on Unix.
pub(crate) fn at_exit(hook: impl ExitHook + 'static) {
    #[cfg_attr(not(unix), allow(dead_code))]
    extern "C" fn exiting() {
        let hooks = HOOKS.try_lock().map(|mut all| std::mem::take(&mut *all)).unwrap_or_default();
        for (_, hook) in hooks.iter().filter(|(born, _)| *born == generation()) {
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| hook.run()));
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
    let mut hooks = HOOKS.lock().unwrap_or_else(PoisonError::into_inner);
    hooks.retain(|(_, hook)| !hook.is_moot());
    hooks.push((watch_forks(), Box::new(hook)));
}
