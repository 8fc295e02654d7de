//! The pool as a user meets it, through the public API alone.
//!
//! The tests in `gpu` need one: `cargo test --test scenarios -- --ignored --test-threads=1`.

mod arenas;
mod buffers;
mod capture;
mod churn;
mod debugging;
mod devices;
mod failures;
mod fills;
mod gathering;
mod giving_back;
#[cfg(target_os = "linux")]
mod gpu;
mod handlers;
mod host_buffers;
mod host_pools;
mod modes;
mod out_of_memory;
mod overflow;
#[cfg(unix)]
mod process;
#[cfg(feature = "trace")]
mod recording;
mod rig;
mod settings;
mod sharing;
mod sizes;
mod sleep;
mod stats;
mod steady_state;
mod streams;
mod strict;
