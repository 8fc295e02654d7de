//! Threads that work for a program behind its back, and so must stay out of its way.

use super::turnstile::{Pause, Turnstile};
use super::{exit, process};
use crate::{Error, Result};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

static IS_EXITING: AtomicBool = AtomicBool::new(false);
static AT_WORK: LazyLock<Arc<Turnstile>> = LazyLock::new(Arc::default);

struct Stop;

impl exit::ExitHook for Stop {
    fn is_moot(&self) -> bool {
        false
    }

    fn run(&self) {
        IS_EXITING.store(true, SeqCst);
        AT_WORK.wait_until_empty();
    }
}

/// Keeps such threads out of the driver for as long as the result lives. Blocks the host until they have left it.
pub(crate) fn pause() -> Pause {
    AT_WORK.pause()
}

/// Starts a thread that takes none of the program's signals, and that a closed socket cannot kill it through.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    // One more than the generation that has the hook.
    static HOOKED: AtomicU32 = AtomicU32::new(0);
    let generation = process::watch_forks().wrapping_add(1);
    if HOOKED.swap(generation, SeqCst) != generation {
        exit::at_exit(Stop);
    }
    let started = ebbflow_base::threads::spawn(name, work);
    started.map(drop).map_err(|error| Error::Unavailable(format!("cannot start the thread {name}: {error}")))
}

/// Runs `work`, which may call the driver, unless the process is exiting.
pub(crate) fn unless_exiting<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    AT_WORK.pass(|| if IS_EXITING.load(SeqCst) { Err(Error::ShutDown) } else { work() })
}
