//! The C interface. `include/ebbflow.h` documents each function, and says what its caller must vouch for.

mod arena;
mod arguments;
mod blocks;
mod bridge;
mod exported;
mod handle;
mod host;
mod opencl;
mod pool;
mod sleep;
mod stats;
mod status;
mod streams;
mod synced;
mod transfers;
mod workspace;

/// Locks a mutex whose data stays consistent even if a holder panicked.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
