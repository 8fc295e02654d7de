//! Which contexts are served, their figures, their peers and their resets.

use crate::driver::{Handle, PEER_ACCESS_ALREADY_ENABLED, Result, call};
use crate::runtime::{self, Warning, code_of};
use crate::{allocating, books};
use ebbflow_bridge::{Maybe, Table};
use std::collections::BTreeMap;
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

/// Makes no context where there is none.
fn primary(device: u32) -> Option<Handle> {
    books::with(|books| books.gpus.get(&device)?.primary).or_else(|| {
        let (number, mut is_active, mut context) = (device as c_int, 0, 0);
        // SAFETY: the calls write integers and one handle, and the release undoes our own retain.
        unsafe {
            call!(cuDevicePrimaryCtxGetState(number => c_int, &mut 0 => *mut c_uint, &mut is_active => *mut c_int))
                .ok()?;
            (is_active != 0).then_some(())?;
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

/// A library may reset a device by a way that has no hook. It is then too late to give the pool's memory back.
fn notice_unseen_reset(device: u32, context: Handle) {
    let mut id = 0;
    // SAFETY: the context is current, and the call writes one integer.
    let Ok(()) = (unsafe { call!(cuCtxGetId(context => Handle, &mut id => *mut u64)) }) else { return };
    if books::with(|books| books.gpus.get_mut(&device)?.id.replace(id)).is_some_and(|earlier| earlier != id) {
        give_up_pools(device);
    }
}

/// The calling thread's context, if it is served.
pub fn place() -> Option<Place> {
    let (device, mut context) = (current_device().ok()?, 0);
    // SAFETY: writes one handle.
    unsafe { call!(cuCtxGetCurrent(&mut context => *mut Handle)) }.ok()?;
    (primary(device)? == context).then_some(())?;
    notice_unseen_reset(device, context);
    Some(Place { device, context, table: table_for(device)? })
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
    books::with(|books| Some(books.gpus.entry(owner).or_default().peers.insert(user)));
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

/// A reset frees what `cuMemAlloc` gave, and leaves stream-ordered memory. The driver would free no pages.
pub fn reset(device: c_int, real: impl FnOnce() -> Result) -> Result {
    let device = device as u32;
    let blocks = books::with(|books| Some(Vec::from_iter(books.blocks.values().cloned()))).unwrap_or_default();
    for block in blocks.iter().filter(|block| block.device == device && block.pool.is_none()) {
        allocating::release(block.start, None)?;
    }
    for owner in give_up_pools(device) {
        // A reset is how programs leave a broken context, so it goes ahead even if the memory cannot be given back.
        let _ = runtime::table().map(|table| table.trim(Maybe::Some(owner)));
    }
    let _ended: Option<BTreeMap<_, _>> = books::with(|books| {
        let gpu = books.gpus.entry(device).or_default();
        (gpu.primary, gpu.id) = (None, None);
        let (ended, others) = std::mem::take(&mut books.captures).into_iter().partition(|(_, it)| it.device == device);
        books.captures = others;
        Some(ended)
    });
    real()
}

/// Stops using the open pools that keep events on a device which is reset, and returns their devices.
fn give_up_pools(reset: u32) -> Vec<u32> {
    let Some(open) = runtime::if_loaded().and_then(|table| table.open_devices().ok()) else { return Vec::new() };
    let give_up = |&owner: &u32| {
        books::with(|books| {
            let gpu = books.gpus.entry(owner).or_default();
            let is_hit = owner == reset || gpu.peers.contains(&reset);
            (is_hit && !std::mem::replace(&mut gpu.is_lost, true)).then_some(owner)
        })
    };
    open.iter().filter_map(give_up).collect()
}
