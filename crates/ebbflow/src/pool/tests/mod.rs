//! Tests that look inside the pool. Those that need only its interface are in `tests/`.

mod invariants;
mod programs;
mod threads;
