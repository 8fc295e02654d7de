//! Puts hooks in the answers of `cuGetProcAddress`, which is how the CUDA runtime reaches the driver.

use crate::driver::{self, Result, call};
use crate::hooks::{HOOKS, Hook};
use std::ffi::{CStr, c_char, c_int, c_void};

const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

/// Whether `address` is the function that `hook` replaces, and so has its signature.
fn is_replaced_by(address: *mut c_void, base: &CStr, hook: &Hook) -> bool {
    if address == driver::address_of(hook.name) {
        return true;
    }
    // Nothing promises that the resolver gives the exported address, so ask it for the version that the hook has.
    let flags = if hook.name.to_bytes().ends_with(b"_ptsz") { PER_THREAD_STREAM } else { LEGACY_STREAM };
    let mut known = std::ptr::null_mut();
    // SAFETY: reads the name and writes one address.
    let asked = unsafe {
        call!(cuGetProcAddress(base.as_ptr() => *const c_char, &mut known => *mut *mut c_void, hook.since => c_int, flags => u64))
    };
    asked.is_ok() && known == address
}

/// # Safety
/// The driver has just answered a request for `base` in `answer`.
pub unsafe fn substitute(base: *const c_char, answer: *mut *mut c_void) -> Result {
    // SAFETY: passed on to the caller.
    let Some((base, answer)) = (unsafe { (!base.is_null()).then(|| CStr::from_ptr(base)).zip(answer.as_mut()) }) else {
        return Ok(());
    };
    let is_variant = |hook: &&Hook| hook.name.to_bytes().split(|&byte| byte == b'_').next() == Some(base.to_bytes());
    let found = HOOKS.iter().filter(is_variant).find(|hook| !answer.is_null() && is_replaced_by(*answer, base, hook));
    *answer = found.map_or(*answer, |hook| hook.address);
    Ok(())
}
