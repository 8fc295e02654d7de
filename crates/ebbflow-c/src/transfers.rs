//! Fills and copies. The caller vouches for the memory, as with the driver's own calls.

use crate::arguments::{Pointer, RawStream};
use crate::exported::{apply, exported};
use crate::handle::Handle;
use crate::pool::Pool;
use crate::status::{Status, invalid, run};
use std::ffi::c_void;

#[repr(C)]
struct Range {
    pointer: Pointer,
    bytes: usize,
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_fill(
    pool: Handle<Pool>,
    pointer: Pointer,
    count: usize,
    value: *const c_void,
    value_size: usize,
    stream: RawStream,
) -> Status {
    run(|| {
        let (stream, address, count) = (pool.get()?.stream(stream), pointer.address(), count as u64);
        // SAFETY: the caller vouches for the range, and for `value_size` bytes at `value`.
        unsafe {
            match value_size {
                _ if value.is_null() => Err(invalid("the value is null")),
                1 => stream.fill(address, count, value.cast::<[u8; 1]>().read()),
                2 => stream.fill(address, count, value.cast::<[u8; 2]>().read()),
                4 => stream.fill(address, count, value.cast::<[u8; 4]>().read()),
                8 => stream.fill(address, count, value.cast::<[u8; 8]>().read()),
                _ => Err(invalid(format!("a fill's value has 1, 2, 4 or 8 bytes, not {value_size}"))),
            }
        }
    })
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_fill_many(
    pool: Handle<Pool>,
    ranges: *const Range,
    count: usize,
    byte: u8,
    stream: RawStream,
) -> Status {
    run(|| {
        let stream = pool.get()?.stream(stream);
        if count == 0 {
            return Ok(());
        }
        if ranges.is_null() || count > isize::MAX as usize / size_of::<Range>() {
            return Err(invalid(format!("there are no {count} ranges at {ranges:p}")));
        }
        // SAFETY: the caller passes that many.
        let ranges = unsafe { std::slice::from_raw_parts(ranges, count) };
        let ranges: Vec<_> = ranges.iter().map(|range| (range.pointer.address(), range.bytes as u64)).collect();
        // SAFETY: the caller vouches for each range.
        unsafe { stream.fill_many(&ranges, byte) }
    })
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_upload(
    pool: Handle<Pool>,
    to: Pointer,
    from: *const c_void,
    bytes: usize,
    stream: RawStream,
) -> Status {
    // SAFETY: the caller vouches for both ranges.
    run(|| unsafe { pool.get()?.stream(stream).upload(to.address(), from.cast(), bytes as u64) })
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_download(
    pool: Handle<Pool>,
    to: Pointer,
    from: *const c_void,
    bytes: usize,
    stream: RawStream,
) -> Status {
    // SAFETY: the caller vouches for both ranges.
    run(|| unsafe { pool.get()?.stream(stream).download(to.on_host(), from as u64, bytes as u64) })
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_copy(
    pool: Handle<Pool>,
    to: Pointer,
    from: *const c_void,
    bytes: usize,
    stream: RawStream,
) -> Status {
    // SAFETY: the caller vouches for both ranges.
    run(|| unsafe { pool.get()?.stream(stream).copy(to.address(), from as u64, bytes as u64) })
}
