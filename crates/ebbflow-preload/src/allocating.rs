//! Allocating and freeing.

use crate::books::{self, Block};
use crate::captures;
use crate::contexts::{self, Place};
use crate::driver::{self, Handle, INVALID_VALUE, OUT_OF_MEMORY, Result, call};
use crate::pools::{self, DriverPool};
use crate::runtime::{self, Warning, code_of};
use ebbflow_bridge::Kind;
use std::ffi::c_uint;
use std::sync::Arc;

/// Textures accept rows that start at a multiple of this, and every block does.
const PITCH: usize = 512;

/// # Safety
/// `out` can be written.
unsafe fn serve(
    out: *mut u64,
    bytes: u64,
    Place { device, context, table }: Place,
    order: Option<(Arc<DriverPool>, Handle)>,
    real: impl FnOnce() -> Result,
) -> Result {
    static FAILED: Warning = Warning::new();
    let (pool, stream) = order.unzip();
    if pool.as_ref().is_some_and(|pool| !pool.has_room(bytes)) {
        return Err(OUT_OF_MEMORY);
    }
    // SAFETY: the stream is of this device's primary context, and the program keeps it for this call.
    match unsafe { table.alloc_as_driver(device, bytes, stream.into()) } {
        Ok(start) => {
            pool.iter().for_each(|pool| pool.add(bytes));
            books::with(|books| books.blocks.insert(start, Block { start, bytes, device, context, pool }));
            // SAFETY: passed on to the caller.
            unsafe { out.write(start) };
            Ok(())
        }
        Err(failure) if failure.kind == Kind::OutOfMemory => Err(OUT_OF_MEMORY),
        // If the context is broken, the driver says so in its own code.
        Err(failure) => real().map(|()| FAILED.say(&format!("allocating WITHOUT the pool: {}", failure.message.get()))),
    }
}

/// # Safety
/// As for `cuMemAlloc`.
pub unsafe fn alloc(out: *mut u64, bytes: usize, real: impl FnOnce() -> Result) -> Result {
    // Only the driver knows whether a capture's mode allows the call.
    let is_plain = !out.is_null() && bytes > 0 && !captures::any();
    match is_plain.then(contexts::place).flatten() {
        // SAFETY: passed on to the caller.
        Some(place) => unsafe { serve(out, bytes as u64, place, None, real) },
        None => real(),
    }
}

/// # Safety
/// As for `cuMemAllocPitch`.
pub unsafe fn alloc_rows(
    out: *mut u64,
    pitch: *mut usize,
    [width, height]: [usize; 2],
    element: c_uint,
    real: impl FnOnce() -> Result,
) -> Result {
    let row = width.checked_next_multiple_of(PITCH).filter(|_| !pitch.is_null() && matches!(element, 4 | 8 | 16));
    let Some((row, bytes)) = row.and_then(|row| Some((row, row.checked_mul(height)?))) else { return real() };
    // SAFETY: passed on to the caller. If the driver allocates, it writes its own pitch over this one.
    unsafe {
        pitch.write(row);
        alloc(out, bytes, real)
    }
}

/// # Safety
/// As for `cuMemAllocFromPoolAsync`. With no pool, it is the device's current one.
pub unsafe fn alloc_on(
    out: *mut u64,
    bytes: usize,
    pool: Option<Handle>,
    stream: Handle,
    real: impl FnOnce() -> Result,
) -> Result {
    // In a capture the driver makes a node, and the graph owns the memory.
    let is_plain = !out.is_null() && bytes > 0 && driver::is_capturing(stream) == Ok(false);
    let place = is_plain.then(|| contexts::place_of(stream)).flatten();
    match place.and_then(|place| Some((place, pools::served(pool, place.device)?))) {
        // SAFETY: passed on to the caller.
        Some((place, pool)) => unsafe { serve(out, bytes as u64, place, Some((pool, stream)), real) },
        None => real(),
    }
}

/// Gives a block back. `stream` is of its context, and is not capturing.
fn release(start: u64, stream: Option<Handle>) -> Result {
    books::with(|books| books.blocks.remove(&start)).map(|block| give_back(&block, stream)).ok_or(INVALID_VALUE)
}

/// The same for one that is out of the books.
pub fn give_back(block: &Block, stream: Option<Handle>) {
    block.pool.iter().for_each(|pool| pool.remove(block.bytes));
    // A free could use what the reset destroyed.
    if books::is_lost(block.device) == Some(true) {
        return;
    }
    // The block is freed even if this fails, and then waits for all streams.
    // SAFETY: the program keeps the stream for this call.
    let _ = runtime::table().map(|table| unsafe { table.free_as_driver(block.device, block.start, stream.into()) });
}

/// Has the driver free a block of its own, for the wait or the error that comes with that. Returns whether the card had
/// room for one.
fn free_a_token(context: Handle) -> Result<bool> {
    let mut token = 0;
    // SAFETY: the first call writes one address, and the second frees it.
    contexts::within(context, || unsafe {
        match call!(cuMemAlloc_v2(&mut token => *mut u64, 1 => usize)) {
            Err(OUT_OF_MEMORY) => Ok(false),
            made => made.and_then(|()| call!(cuMemFree_v2(token => u64))).map(|()| true),
        }
    })
}

pub fn free(address: u64, real: impl FnOnce() -> Result) -> Result {
    let Some(block) = books::block_at(address) else { return real() };
    if block.start != address {
        return Err(INVALID_VALUE);
    }
    // The driver does not wait for stream-ordered memory either.
    if block.pool.is_some() {
        return release(address, None);
    }
    if (captures::any() || books::is_lost(block.device) == Some(true)) && free_a_token(block.context)? {
        return release(address, None);
    }
    // In this order the wait covers the free's own fence, so the next request finds the memory idle.
    release(address, None)?;
    let waited = runtime::table().map_or(Ok(()), |table| table.synchronize(block.device).map_err(code_of));
    waited.or_else(|_| free_a_token(block.context).map(drop))
}

pub fn free_on(address: u64, stream: Handle, real: impl FnOnce() -> Result) -> Result {
    let Some(block) = books::block_at(address) else { return real() };
    // A graph can free only what a graph allocated.
    if block.start != address || driver::is_capturing(stream)? {
        return Err(INVALID_VALUE);
    }
    if contexts::of_stream(stream) == Ok(block.context) {
        return release(address, Some(stream));
    }
    // The pool cannot fence another context's stream.
    // SAFETY: the program keeps the stream for this call.
    unsafe { call!(cuStreamSynchronize(stream => Handle)) }?;
    release(address, None)
}
