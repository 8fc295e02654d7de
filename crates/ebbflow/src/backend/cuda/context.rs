//! Borrows the calling thread for one call and leaves it as it was.

use super::api::{Api, Handle, driver};
use crate::Result;
use crate::backend::lock;
use crate::sync::{Mutex, OnceLock};
use std::ffi::c_int;

const RELAXED_CAPTURE: c_int = 2;

pub(super) struct Context {
    pub api: &'static Api,
    pub device: c_int,
    /// Empty until first use, so that no context appears on a device that nobody uses.
    handle: OnceLock<Handle>,
    retaining: Mutex<()>,
}

/// The context is current, and calls cannot ruin a graph capture on this or any other thread.
pub(super) struct Entered {
    pub api: &'static Api,
    pub handle: Handle,
    pushed: bool,
    capture_mode: Option<c_int>,
}

impl Context {
    /// `handle`, or else the device's primary context.
    pub fn new(api: &'static Api, device: c_int, handle: Option<Handle>) -> Self {
        Self { api, device, handle: handle.map_or_else(OnceLock::new, OnceLock::from), retaining: Mutex::new(()) }
    }

    fn handle(&self) -> Result<Handle> {
        if let Some(&handle) = self.handle.get() {
            return Ok(handle);
        }
        let _alone = lock(&self.retaining);
        let mut handle = 0;
        if self.handle.get().is_none() {
            // SAFETY: writes one handle. It is never released: frameworks expect it to last.
            unsafe { driver!(self.api, cuDevicePrimaryCtxRetain(&mut handle, self.device)) }?;
        }
        Ok(*self.handle.get_or_init(|| handle))
    }

    pub fn enter(&self) -> Result<Entered> {
        let api = self.api;
        api.check_running()?;
        let mut entered = Entered { api, handle: self.handle()?, pushed: false, capture_mode: None };
        if current(api)? != entered.handle {
            // SAFETY: the context is alive, being retained by us or vouched for by the user.
            unsafe { driver!(api, cuCtxPushCurrent_v2(entered.handle)) }?;
            entered.pushed = true;
        }
        let mut mode = RELAXED_CAPTURE;
        // SAFETY: swaps one integer.
        unsafe { driver!(api, cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        entered.capture_mode = Some(mode);
        Ok(entered)
    }
}

/// The calling thread's context, or 0.
pub(super) fn current(api: &Api) -> Result<Handle> {
    let mut handle = 0;
    // SAFETY: writes one handle.
    unsafe { driver!(api, cuCtxGetCurrent(&mut handle)) }?;
    Ok(handle)
}

impl Drop for Entered {
    fn drop(&mut self) {
        // These fail only once the driver has gone, and then there is nothing to restore.
        if let Some(mut mode) = self.capture_mode {
            // SAFETY: swaps one integer.
            let _ = unsafe { driver!(self.api, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        }
        if self.pushed {
            // SAFETY: pops the context that `enter` pushed, and writes one handle.
            let _ = unsafe { driver!(self.api, cuCtxPopCurrent_v2(&mut self.handle)) };
        }
    }
}
