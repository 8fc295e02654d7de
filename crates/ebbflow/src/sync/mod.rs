//! The crate's locks and threads: std's, except in the tests that `scripts/test-locks` runs under shuttle.
//!
//! A thread takes locks in this order, and may leave any out:
//!
//! 1. a device pool's reclaim turn
//! 2. `Synced` buffers, by address if there are several
//! 3. a host pool's reclaim turn, whose holder only tries the buffers' locks
//! 4. a pool's quarantine
//! 5. its remap gate
//! 6. its spin lock, under which nothing waits or calls the driver

#[cfg(all(test, feature = "check-locks"))]
#[path = "checked.rs"]
mod chosen;
#[cfg(not(all(test, feature = "check-locks")))]
#[path = "real.rs"]
mod chosen;

pub(crate) use chosen::*;
pub(crate) use std::sync::{Arc, OnceLock, PoisonError, TryLockError, Weak};
