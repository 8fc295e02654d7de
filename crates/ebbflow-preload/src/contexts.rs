//! Which contexts are served, their figures and their peers.

use crate::driver::{Handle, PEER_ACCESS_ALREADY_ENABLED, Result, call};
use crate::runtime::{self, Warning, code_of};
use crate::{books, resets};
use ebbflow_bridge::{Maybe, Table};
use std::ffi::{c_int, c_uint};

/// A primary context, which is where the default pools work.
#[derive(Clone, Copy)]
pub struct Place {
    pub device: u32,
    pub context: Handle,
    pub table: &'static Table,
}

pub fn of_stream(stream: Handle) -> Result<Handle> {
    let mut context = 0;
    // SAFETY: the stream is the program's, and the call writes one handle.
    unsafe { call!(cuStreamGetCtx(stream => Handle, &mut context => *mut Handle)) }.map(|()| context)
}

pub fn within<T>(context: Handle, action: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: the driver checks the handle.
    unsafe { call!(cuCtxPushCurrent_v2(context => Handle)) }?;
    let result = action();
    // SAFETY: pops what was pushed, and writes one handle.
    unsafe { call!(cuCtxPopCurrent_v2(&mut 0 => *mut Handle)) }.and(result)
}

pub fn current_device() -> Result<u32> {
    let mut device = 0;
    // SAFETY: writes one integer.
    unsafe { call!(cuCtxGetDevice(&mut device => *mut c_int)) }.map(|()| device as u32)
}

/// Whether the device has a primary context now.
pub fn is_active(device: u32) -> Result<bool> {
    let (number, mut is_active) = (device as c_int, 0);
    // SAFETY: writes two integers.
    unsafe { call!(cuDevicePrimaryCtxGetState(number => c_int, &mut 0 => *mut c_uint, &mut is_active => *mut c_int)) }
        .map(|()| is_active != 0)
}

/// Makes no context where there is none.
fn primary(device: u32) -> Option<Handle> {
    books::with(|books| books.gpus.get(&device)?.primary).or_else(|| {
        let (number, mut context) = (device as c_int, 0);
        is_active(device).ok()?.then_some(())?;
        // SAFETY: the first call writes one handle, and the release undoes our own retain.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, number => c_int)).ok()?;
            call!(cuDevicePrimaryCtxRelease_v2(number => c_int)).ok()?;
        }
        books::with(|books| Some(*books.gpus.entry(device).or_default().primary.insert(context)))
    })
}

/// The runtime, unless this device's pool must be left alone.
pub fn table_for(device: u32) -> Option<&'static Table> {
    static LOST: Warning = Warning::new();
    if books::is_lost(device)? {
        LOST.say(&format!("after a device reset, cuda:{device} is used WITHOUT the pool"));
        return None;
    }
    runtime::table()
}

/// The calling thread's context, if it is served.
pub fn place() -> Option<Place> {
    let (device, mut context) = (current_device().ok()?, 0);
    // SAFETY: writes one handle.
    unsafe { call!(cuCtxGetCurrent(&mut context => *mut Handle)) }.ok()?;
    (primary(device)? == context).then_some(())?;
    resets::catch_up(device, context);
    Some(Place { device, context, table: table_for(device)? })
}

/// The same for a stream's context, which need not be the current one.
pub fn place_of(stream: Handle) -> Option<Place> {
    let context = of_stream(stream).ok()?;
    place().filter(|place| place.context == context).or_else(|| within(context, || Ok(place())).ok()?)
}

/// # Safety
/// The driver has just written its figures to those of the pointers that are not null.
pub unsafe fn correct_memory_info(free: *mut usize, total: *mut usize) {
    let Some(Place { device, table, .. }) = place() else { return };
    let Ok([available, memory]) = table.memory_info(device) else { return };
    let limit = table.stats(device).ok().and_then(Maybe::get).and_then(|stats| stats.limit.get());
    let most = limit.unwrap_or(memory).min(memory) as usize;
    // SAFETY: passed on to the caller.
    let (free, total) = unsafe { (free.as_mut(), total.as_mut()) };
    free.into_iter().for_each(|free| *free = most.min(available as usize));
    total.into_iter().for_each(|total| *total = most.min(*total));
}

pub fn open_to_peer(owner: u32, user: u32) -> Result {
    table_for(owner).map_or(Ok(()), |table| table.open_to_peer(owner, user).map_err(code_of))
}

/// The driver's call opens no mapped pages.
pub fn enable_peer(peer: Handle, real: impl FnOnce() -> Result) -> Result {
    let result = real();
    // The second case lets a program try again after a failure here.
    if matches!(result, Ok(()) | Err(PEER_ACCESS_ALREADY_ENABLED)) {
        open_to_peer(within(peer, current_device)?, current_device()?)?;
    }
    result
}
