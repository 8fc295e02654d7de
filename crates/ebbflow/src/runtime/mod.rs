//! What a process has once, however many fronts it loads: the default pools, their caps, tags, and followed graphs.
//!
//! It is for ebbflow's own fronts, and is not stable. Its spin locks guard plain data: nothing waits, calls the
//! driver, takes another lock or drops memory under one.
#![allow(unsafe_code, reason = "fronts pass raw handles")]

mod caps;
#[cfg(target_os = "linux")]
pub mod channel;
mod frameworks;
mod gpus;
mod graphs;
mod host_pools;
mod last_failure;
mod library;
mod outside;
mod pointers;
mod preloaded;
mod raw_host_pool;
mod raw_pool;
mod resets;
mod retired;
mod shared;
mod streams;
mod tags;
mod unforked;

pub use crate::offload::{Holder, Offloader, Offloading, Operation, Recall, Ticket, Use};
pub use caps::{Source, configure, set_cap};
pub use gpus::{Gpu, chosen_gpus, current_gpu, has_gpu, open_gpus, simulate, trim};
pub use graphs::{Announcement, catch_up};
pub use host_pools::{
    is_pinned, open_pinned_pool, pinned_pool, pinned_pool_for, plain_pool, pool_for_synced, trim_host,
};
pub use library::{Counted, Library, Usage};
pub use outside::{charge, is_capturing, refund};
pub use preloaded::notice_capture;
pub use raw_host_pool::RawHostPool;
pub use raw_pool::RawPool;
pub use resets::{before_release, before_reset, notice_reset};
pub use retired::{UntrackedBlock, alloc_pinned, pinned_stats};
pub use tags::TagScope;
