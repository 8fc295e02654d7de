//! Registers host memory, and remembers where it is so that kernels can read it in place.

use super::api::{Handle, driver};
use super::context::Entered;
use crate::Result;
use crate::backend::lock;
use crate::sync::Mutex;
use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::ops::Range;

const PORTABLE_AND_MAPPED: c_uint = 1 | 2;

/// The end of each range and the context that pinned it, by its start.
static PINNED: Mutex<BTreeMap<u64, (u64, Handle)>> = Mutex::new(BTreeMap::new());

/// # Safety
/// The range must stay mapped until it is unpinned.
pub(super) unsafe fn pin(context: &Entered, address: u64, len: u64) -> Result<()> {
    // SAFETY: the caller vouches for the range.
    unsafe { driver!(context.api, cuMemHostRegister_v2(address, len as usize, PORTABLE_AND_MAPPED)) }?;
    lock(&PINNED).insert(address, (address + len, context.handle));
    Ok(())
}

pub(super) fn unpin(context: &Entered, address: u64) -> Result<()> {
    lock(&PINNED).remove(&address);
    // SAFETY: the range's owner unpins it once, when no work uses it.
    unsafe { driver!(context.api, cuMemHostUnregister(address)) }.map(drop)
}

/// The range around `address` that this context has pinned, or else an empty one.
pub(super) fn range_around(context: &Entered, address: u64) -> Range<u64> {
    match lock(&PINNED).range(..=address).next_back() {
        Some((&start, &(end, owner))) if address < end && owner == context.handle => start..end,
        _ => 0..0,
    }
}
