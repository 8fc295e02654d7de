//! Borrows the calling thread for one call and leaves it as it was.

use super::api::{Api, Handle, driver};
use crate::Result;
use crate::backend::lock;
use crate::sync::Mutex;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire, Ordering::Release};

const RELAXED_CAPTURE: c_int = 2;

pub(super) struct Context {
    pub api: &'static Api,
    pub device: c_int,
    /// Zero until first use, so that no context appears on a device that nobody uses.
    handle: AtomicUsize,
    is_primary: bool,
    retaining: Mutex<()>,
}

/// The context is current, and calls cannot ruin a graph capture on this or any other thread.
pub(super) struct Entered {
    pub api: &'static Api,
    pub handle: Handle,
    /// Its device, if it is a primary context.
    pub primary_of: Option<c_int>,
    pushed: bool,
    capture_mode: Option<c_int>,
}

impl Context {
    /// `handle`, or else the device's primary context.
    pub fn new(api: &'static Api, device: c_int, handle: Option<Handle>) -> Self {
        Self {
            api,
            device,
            handle: handle.unwrap_or(0).into(),
            is_primary: handle.is_none(),
            retaining: Mutex::new(()),
        }
    }

    fn handle(&self) -> Result<Handle> {
        loop {
            match self.handle.load(Acquire) {
                0 => self.hold(true)?,
                handle => return Ok(handle),
            };
        }
    }

    /// Retains or releases the primary context, which this must be, and returns whether it was retained before. Only
    /// the preload library has it released: frameworks expect it to last.
    pub fn hold(&self, holds: bool) -> Result<bool> {
        let _alone = lock(&self.retaining);
        let (held, mut handle) = (self.handle.load(Acquire) != 0, 0);
        if holds != held {
            // SAFETY: the first writes one handle, and the second undoes our own retain.
            unsafe {
                match holds {
                    true => driver!(self.api, cuDevicePrimaryCtxRetain(&mut handle, self.device)),
                    false => driver!(self.api, cuDevicePrimaryCtxRelease_v2(self.device)),
                }
            }?;
            self.handle.store(handle, Release);
        }
        Ok(held)
    }

    /// Only a retain makes a destroyed context anew, so the next use must be one.
    pub fn forget(&self) {
        let _alone = lock(&self.retaining);
        self.handle.store(0, Release);
    }

    /// Whether nobody holds it, so that entering it would make it.
    pub fn is_absent(&self) -> bool {
        let mut is_active = 1;
        self.handle.load(Acquire) == 0
            && self.api.check_running().is_ok()
            // SAFETY: writes two integers.
            && unsafe { driver!(self.api, cuDevicePrimaryCtxGetState(self.device, &mut 0, &mut is_active)) }.is_ok()
            && is_active == 0
    }

    pub fn enter(&self) -> Result<Entered> {
        self.api.check_running().and_then(|()| self.enter_at(self.handle()?))
    }

    /// For giving back pages and addresses, which belong to no context, without making one.
    pub fn enter_if_present(&self) -> Result<Entered> {
        if self.is_absent() { self.enter_at(0) } else { self.enter() }
    }

    fn enter_at(&self, handle: Handle) -> Result<Entered> {
        let (api, primary_of) = (self.api, self.is_primary.then_some(self.device));
        let mut entered = Entered { api, handle, primary_of, pushed: false, capture_mode: None };
        if handle != 0 && current(api)? != handle {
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
