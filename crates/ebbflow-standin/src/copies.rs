//! Fills and copies.

use crate::codes::*;
use crate::driver::{Driver, driver};
use crate::memory::{COPIERS, Kind};
use crate::streams::{self, Work};
use ebbflow::sim::engine::Task;
use std::sync::Arc;

/// The stream of the calls that take none.
const LEGACY: Handle = 0;

fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

impl Driver {
    /// Work that repeats `word` from `address` on.
    pub fn fill(&self, address: u64, len: u64, word: [u8; 8], user: u32) -> Result<Work> {
        if self.kind_of(address, len)? != Kind::Shared {
            return Ok(Work::Device(Task::repeat(address, len, word), user));
        }
        // SAFETY: the range is pinned or managed, and freeing it waits for queued work.
        let fill = move || (0..len).for_each(|at| unsafe { pointer(address + at).write(word[at as usize % 8]) });
        Ok(Work::Host(Arc::new(fill)))
    }

    /// Work that copies between two ranges, each with whether it is on the host.
    ///
    /// # Safety
    /// A range on the host must stay valid until the work has run.
    pub unsafe fn copy(to: (u64, bool), from: (u64, bool), len: u64, user: u32) -> Work {
        // SAFETY: passed on to the caller.
        unsafe {
            match (to, from) {
                ((to, false), (from, false)) => Work::Device(Task::copy(to, from, len), user),
                ((to, false), (from, true)) => Work::Device(Task::upload(to, from, len), user),
                ((to, true), (from, false)) => Work::Device(Task::download(to, from, len), user),
                ((to, true), (from, true)) => {
                    Work::Host(Arc::new(move || pointer(to).copy_from(pointer(from), len as usize)))
                }
            }
        }
    }
}

fn fill<const SIZE: usize>(address: u64, value: [u8; SIZE], count: usize, stream: Handle) -> Result {
    let mut driver = driver();
    let (user, len) = (COPIERS + driver.current_device()? as u32, count.checked_mul(SIZE).ok_or(INVALID_VALUE)?);
    if len == 0 {
        return driver.stream(stream).map(drop);
    }
    require(address.is_multiple_of(SIZE as u64) && driver.kind_of(address, 1)? != Kind::Pageable, INVALID_VALUE)?;
    let work = driver.fill(address, len as u64, std::array::from_fn(|at| value[at % SIZE]), user)?;
    driver.enqueue(work, stream)
}

/// What the caller says an end of a copy is.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Host(u64),
    Device(u64),
    Either(u64),
}

impl End {
    fn resolve(self, driver: &Driver, len: u64) -> Result<(u64, Kind)> {
        let (Self::Host(address) | Self::Device(address) | Self::Either(address)) = self;
        match (self, driver.kind_of(address, len)?) {
            (Self::Host(_), Kind::Device) | (Self::Device(_), Kind::Pageable) => Err(INVALID_VALUE.into()),
            (_, kind) => require(address != 0, INVALID_VALUE).map(|()| (address, kind)),
        }
    }
}

/// With no stream, this is the blocking form. As on CUDA, that does not wait for a copy to the device unless the
/// source is pinned, and either form is done with pageable memory when it returns.
fn copy(to: End, from: End, len: usize, stream: Option<Handle>) -> Result {
    let mut driver = driver();
    let (user, len, handle) = (COPIERS + driver.current_device()? as u32, len as u64, stream.unwrap_or(LEGACY));
    let queue = driver.stream(handle)?;
    if len == 0 {
        return Ok(());
    }
    let ((to, target), (from, source)) = (to.resolve(&driver, len)?, from.resolve(&driver, len)?);
    let is_captured = driver.streams[&queue].capture.is_some();
    if (target, source, is_captured) == (Kind::Device, Kind::Pageable, false) {
        // SAFETY: the caller gives `len` bytes.
        let bytes = unsafe { std::slice::from_raw_parts(pointer(from), len as usize) };
        return driver.enqueue(Work::Device(Task::write(to, bytes), user), handle);
    }
    // SAFETY: the caller keeps pinned or captured memory valid, and the rest is waited for below.
    let work = unsafe { Driver::copy((to, target != Kind::Device), (from, source != Kind::Device), len, user) };
    driver.enqueue(work, handle)?;
    drop(driver);
    let waits = [target, source].iter().any(|&kind| kind == Kind::Pageable || kind == Kind::Shared && stream.is_none());
    if waits && !is_captured { streams::synchronize(handle) } else { Ok(()) }
}

macro_rules! fills {
    ($($blocking:ident, $queued:ident: $value:ty;)*) => {$(entries! {
        fn $blocking(address: u64, value: $value, count: usize) {
            fill(address, value.to_le_bytes(), count, LEGACY)
        }

        fn $queued(address: u64, value: $value, count: usize, stream: Handle) {
            fill(address, value.to_le_bytes(), count, stream)
        }
    })*};
}

fills! {
    cuMemsetD8_v2, cuMemsetD8Async: u8;
    cuMemsetD16_v2, cuMemsetD16Async: u16;
    cuMemsetD32_v2, cuMemsetD32Async: u32;
}

macro_rules! copies {
    ($($blocking:ident, $queued:ident: $from:ident to $to:ident;)*) => {$(entries! {
        fn $blocking(to: u64, from: u64, len: usize) {
            copy(End::$to(to), End::$from(from), len, None)
        }

        fn $queued(to: u64, from: u64, len: usize, stream: Handle) {
            copy(End::$to(to), End::$from(from), len, Some(stream))
        }
    })*};
}

copies! {
    cuMemcpy, cuMemcpyAsync: Either to Either;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: Host to Device;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: Device to Host;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: Device to Device;
}
