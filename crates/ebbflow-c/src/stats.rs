//! Figures, in structures that can grow.

use crate::arguments::Text;
use crate::exported::{apply, exported};
use crate::handle::Handle;
use crate::host::HostPool;
use crate::pool::Pool;
use crate::status::{Status, invalid, run};
use crate::synced::Synced;
use ebbflow::Result;
use ebbflow::runtime::RawPool;

#[repr(C)]
struct Stats {
    live_bytes: u64,
    peak_live_bytes: u64,
    held_bytes: u64,
    peak_held_bytes: u64,
    limit_bytes: u64,
    allocations: u64,
    frees: u64,
    driver_calls: u64,
    pages_remapped: u64,
    stream_waits: u64,
    out_of_memory: u64,
    overflow_bytes: u64,
    peak_overflow_bytes: u64,
    overflow_held_bytes: u64,
}

#[repr(C)]
struct SyncedStats {
    bytes: u64,
    uploaded_bytes: u64,
    downloaded_bytes: u64,
    transfers: u64,
    host_bytes: u64,
    device_bytes: u64,
}

#[repr(C)]
struct TagStats {
    held_bytes: u64,
    asleep_bytes: u64,
    saved_bytes: u64,
    is_asleep: u64,
}

impl From<ebbflow::Stats> for Stats {
    fn from(stats: ebbflow::Stats) -> Self {
        Self {
            live_bytes: stats.live_bytes,
            peak_live_bytes: stats.peak_live_bytes,
            held_bytes: stats.held_bytes,
            peak_held_bytes: stats.peak_held_bytes,
            limit_bytes: stats.limit.unwrap_or(u64::MAX),
            allocations: stats.allocations,
            frees: stats.frees,
            driver_calls: stats.driver_calls,
            pages_remapped: stats.pages_remapped,
            stream_waits: stats.stream_waits,
            out_of_memory: stats.out_of_memory,
            overflow_bytes: stats.overflow_bytes,
            peak_overflow_bytes: stats.peak_overflow_bytes,
            overflow_held_bytes: stats.overflow_held_bytes,
        }
    }
}

/// Writes as much as both the caller's version of `T` and ours have, and zeroes the rest of the caller's.
///
/// # Safety
/// `out` is null or has room for `size` bytes.
unsafe fn report<T>(out: *mut T, size: usize, figures: impl FnOnce() -> Result<T>) -> Status {
    run(|| {
        if out.is_null() {
            return Err(invalid("the pointer to the figures is null"));
        }
        let out = out.cast::<u8>();
        // SAFETY: the caller gives the room.
        unsafe { out.write_bytes(0, size) };
        let figures = figures()?;
        // SAFETY: both have that many bytes.
        unsafe { out.copy_from_nonoverlapping((&raw const figures).cast(), size.min(size_of::<T>())) };
        Ok(())
    })
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_pool_stats(pool: Handle<Pool>, stats: *mut Stats, size: usize) -> Status {
    // SAFETY: passed on to the caller.
    unsafe { report(stats, size, || Ok(pool.get()?.stats().into())) }
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_host_pool_stats(host_pool: Handle<HostPool>, stats: *mut Stats, size: usize) -> Status {
    // SAFETY: passed on to the caller.
    unsafe { report(stats, size, || Ok(host_pool.get()?.core().stats().into())) }
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_synced_get_stats(synced: Handle<Synced>, stats: *mut SyncedStats, size: usize) -> Status {
    let figures = || {
        let core = synced.get()?.shared();
        let ebbflow::SyncedStats { uploaded_bytes, downloaded_bytes, transfers, host_bytes, device_bytes, .. } =
            core.stats();
        let bytes = core.len() as u64;
        Ok(SyncedStats { bytes, uploaded_bytes, downloaded_bytes, transfers, host_bytes, device_bytes })
    };
    // SAFETY: passed on to the caller.
    unsafe { report(stats, size, figures) }
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_pool_tag_stats(
    pool: Handle<Pool>,
    tag: Text,
    stats: *mut TagStats,
    size: usize,
) -> Status {
    let figures = || {
        let (pool, name) = (pool.get()?, tag.get().ok_or_else(|| invalid("the tag's name is null"))?);
        RawPool::check_tags(&[&name])?;
        let found = pool.core().tags().into_iter().find(|tag| tag.name == name);
        let [held_bytes, asleep_bytes, saved_bytes, is_asleep] =
            found.map_or([0; 4], |tag| [tag.held_bytes, tag.asleep_bytes, tag.saved_bytes, tag.is_asleep.into()]);
        Ok(TagStats { held_bytes, asleep_bytes, saved_bytes, is_asleep })
    };
    // SAFETY: passed on to the caller.
    unsafe { report(stats, size, figures) }
}
