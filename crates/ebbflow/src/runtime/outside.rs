//! Memory that CNMeM takes from the driver itself. It counts against the same cap as the pool's.
//!
//! Nothing here opens a pool, which would not survive the device resets that CNMeM's programs make.

use super::caps;
use super::gpus::Gpu;
use super::library::Usage;
use crate::sync::{SpinLock, process_wide};
use crate::{Config, Result};
use std::collections::BTreeMap;

process_wide!(CHARGED: SpinLock<BTreeMap<u32, Usage>> = SpinLock::new(BTreeMap::new()));

pub(super) fn usage(ordinal: u32) -> Usage {
    CHARGED.lock().get(&ordinal).copied().unwrap_or_default()
}

/// Sets `bytes` aside on a GPU with `total` bytes, and returns whether the cap had room for them. Blocks the host if
/// the pool has to give memory back.
pub fn charge(ordinal: u32, total: u64, bytes: u64) -> Result<bool> {
    let configured = Gpu::if_open(ordinal).map_or_else(|| Config::from_env().ok()?.limit, |gpu| gpu.configured_limit);
    let cap = caps::lowest(ordinal, total, configured).unwrap_or(u64::MAX);
    let mut charged = CHARGED.lock();
    let usage = charged.entry(ordinal).or_default();
    let Some(all) = usage.live_bytes.checked_add(bytes).filter(|&all| all <= cap) else { return Ok(false) };
    usage.live_bytes = all;
    drop(charged);

    let held = Gpu::if_open(ordinal).map_or(Ok(0), |gpu| gpu.apply_caps().map(|()| gpu.pool.stats().held_bytes));
    let fits = held.map(|held| held <= cap - all);
    if !matches!(fits, Ok(true)) {
        return refund(ordinal, bytes).and(fits);
    }
    CHARGED.lock().entry(ordinal).and_modify(|usage| usage.add(0));
    Ok(true)
}

/// Undoes a [`charge`]. Blocks the host only if the pool is over its limit.
pub fn refund(ordinal: u32, bytes: u64) -> Result<()> {
    CHARGED.lock().entry(ordinal).and_modify(|usage| usage.live_bytes = usage.live_bytes.saturating_sub(bytes));
    Gpu::if_open(ordinal).map_or(Ok(()), Gpu::apply_caps)
}

/// Whether a capture on the GPU has been announced, which waiting for the whole device would ruin. Does not block.
pub fn is_capturing(ordinal: u32) -> bool {
    Gpu::if_open(ordinal).is_some_and(|gpu| gpu.pool.device().is_capturing())
}
