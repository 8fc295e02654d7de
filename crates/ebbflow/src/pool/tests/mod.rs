//! Tests that look inside the pool. Those that need only its interface are in `tests/`.

mod invariants;
#[cfg(not(feature = "check-locks"))]
mod programs;
#[cfg(feature = "check-locks")]
mod races;
#[cfg(not(feature = "check-locks"))]
mod threads;
