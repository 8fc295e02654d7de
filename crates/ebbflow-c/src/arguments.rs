//! Arguments that only C can make, and whose validity the header makes the caller's duty.

use crate::status::invalid;
use ebbflow::{Device, Result, Stream};
use std::borrow::Cow;
use std::ffi::{CStr, c_char};

/// A string, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(pub *const c_char);

impl Default for Text {
    fn default() -> Self {
        Self(std::ptr::null())
    }
}

impl Text {
    pub fn get(&self) -> Option<Cow<'_, str>> {
        // SAFETY: the caller passes a string that ends in zero.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }

    /// Null reads as empty.
    pub fn read(&self) -> Cow<'_, str> {
        self.get().unwrap_or_default()
    }
}

/// A `void *` that is only passed on.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub struct Pointer(pub usize);

impl Pointer {
    pub fn at(address: u64) -> Self {
        Self(address as usize)
    }

    pub fn address(self) -> u64 {
        self.0 as u64
    }

    pub fn on_host<T>(self) -> *mut T {
        std::ptr::with_exposed_provenance_mut(self.0)
    }
}

/// A stream of the device that it is passed with, valid for as long as the header asks.
#[repr(transparent)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct RawStream(pub usize);

impl RawStream {
    pub fn borrow(self, device: &Device) -> Stream {
        // SAFETY: the header asks that it is valid at every call that uses it.
        unsafe { Stream::borrow(device, self.0) }
    }
}

/// `None` for `EBBFLOW_NO_LIMIT`.
pub fn limit<T: From<u64>>(bytes: u64) -> Option<T> {
    (bytes != u64::MAX).then(|| bytes.into())
}

pub fn range(offset: usize, bytes: usize) -> Result<std::ops::Range<usize>> {
    let end = offset.checked_add(bytes).ok_or_else(|| invalid(format!("{bytes} bytes at offset {offset} wrap")))?;
    Ok(offset..end)
}
