//! Questions about a served address, which the driver would answer for the page or chunk under it.

use crate::books;
use crate::driver::{INVALID_VALUE, NOT_SUPPORTED, Result, call};
use crate::runtime::Warning;
use std::ffi::{c_int, c_void};

const CONTEXT: c_int = 1;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;

/// # Safety
/// As for `cuMemGetAddressRange`.
pub unsafe fn range(start: *mut u64, bytes: *mut usize, address: u64, real: impl FnOnce() -> Result) -> Result {
    let Some(block) = books::block_at(address) else { return real() };
    // SAFETY: each is null or can be written.
    unsafe {
        (!start.is_null()).then(|| start.write(block.start));
        (!bytes.is_null()).then(|| bytes.write(block.bytes as usize));
    }
    Ok(())
}

/// Writes the attribute, if it is one that the driver would get wrong.
///
/// # Safety
/// As for `cuPointerGetAttribute`.
pub unsafe fn attribute(value: *mut c_void, attribute: c_int, address: u64) -> Option<()> {
    let is_ours = matches!(attribute, CONTEXT | RANGE_START | RANGE_SIZE) && !value.is_null();
    let block = is_ours.then(|| books::block_at(address))??;
    let answer = match attribute {
        RANGE_START => block.start,
        RANGE_SIZE => block.bytes,
        // Stream-ordered memory belongs to no context.
        _ => block.pool.map_or(block.context as u64, |_| 0),
    };
    // SAFETY: each of those attributes has 64 bits.
    unsafe { value.cast::<u64>().write_unaligned(answer) };
    Some(())
}

/// The program did not map this memory, and would take its first page for all of it.
pub fn refuse_pages(address: u64) -> Result {
    books::block_at(address).map_or(Ok(()), |_| Err(INVALID_VALUE))
}

/// A legacy handle names a whole allocation of the driver's, so for part of one it would open at the wrong place.
pub fn refuse_sharing(address: u64) -> Result {
    static REFUSED: Warning = Warning::new();
    let Some(block) = books::block_at(address) else { return Ok(()) };
    let (mut start, mut bytes) = (0, 0);
    // SAFETY: writes one address and one size.
    unsafe { call!(cuMemGetAddressRange_v2(&mut start => *mut u64, &mut bytes => *mut usize, address => u64)) }?;
    if (start, bytes as u64) == (block.start, block.bytes) {
        return Ok(());
    }
    REFUSED.say("pooled memory has no legacy IPC handle; set EBBFLOW_CONF=mode=off, or run without --preload");
    Err(NOT_SUPPORTED)
}
