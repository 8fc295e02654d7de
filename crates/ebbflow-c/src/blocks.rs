//! Allocating and freeing by pointer.

use crate::arguments::{Pointer, RawStream};
use crate::exported::{apply, exported};
use crate::handle::Handle;
use crate::pool::Pool;
use crate::status::{Out, Status, cleared, give, invalid, run};
use std::ffi::c_void;

#[apply(exported)]
extern "C" fn ebbflow_alloc(pool: Handle<Pool>, bytes: usize, stream: RawStream, pointer: Out<Pointer>) -> Status {
    // SAFETY: see `RawStream`.
    give(pointer, || unsafe { pool.get()?.raw.alloc(bytes as u64, stream.0) }.map(Pointer::at))
}

#[apply(exported)]
extern "C" fn ebbflow_alloc_aligned(
    pool: Handle<Pool>,
    bytes: usize,
    alignment: usize,
    stream: RawStream,
    pointer: Out<Pointer>,
) -> Status {
    give(pointer, || {
        // SAFETY: see `RawStream`.
        unsafe { pool.get()?.raw.alloc_aligned(bytes as u64, alignment as u64, stream.0) }.map(Pointer::at)
    })
}

#[apply(exported)]
extern "C" fn ebbflow_free(pool: Handle<Pool>, pointer: Pointer, stream: RawStream) -> Status {
    // SAFETY: see `RawStream`.
    run(|| unsafe { pool.get()?.raw.free(pointer.address(), stream.0) })
}

#[apply(exported)]
extern "C" fn ebbflow_mark_used_on(pool: Handle<Pool>, pointer: Pointer, stream: RawStream) -> Status {
    // SAFETY: see `RawStream`.
    run(|| unsafe { pool.get()?.raw.mark_used_on(pointer.address(), stream.0) })
}

#[apply(exported)]
extern "C" fn ebbflow_find_block(
    pool: Handle<Pool>,
    pointer: *const c_void,
    start: Out<Pointer>,
    bytes: Out<usize>,
) -> Status {
    let bytes = cleared(bytes);
    give(start, || {
        let (bytes, block) = (bytes?, pool.get()?.raw.find(pointer.addr() as u64));
        let block = block.ok_or_else(|| invalid(format!("{pointer:p} is in no live block of this pool")))?;
        *bytes = (block.end - block.start) as usize;
        Ok(Pointer::at(block.start))
    })
}
