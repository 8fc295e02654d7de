//! The end of a primary context, by a reset or by its last release.
//!
//! That frees what `cuMemAlloc` gave and closes IPC handles, and leaves stream-ordered memory. The driver itself would
//! do neither for pages.

use crate::driver::{Handle, Result, call};
use crate::{allocating, books, contexts, runtime};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Held from before a context may end until the pool knows, so that no block of the next passes for one of the last.
fn alone() -> Option<MutexGuard<'static, ()>> {
    static ENDING: Mutex<()> = Mutex::new(());
    // A forked child has no books, and must not take the lock.
    books::with(|_| Some(())).map(|()| ENDING.lock().unwrap_or_else(PoisonError::into_inner))
}

fn take_where<K: Ord, V>(map: &mut BTreeMap<K, V>, wanted: impl Fn(&V) -> bool) -> Vec<V> {
    let (taken, others): (BTreeMap<K, V>, _) = std::mem::take(map).into_iter().partition(|(_, value)| wanted(value));
    *map = others;
    taken.into_values().collect()
}

fn set_aside(device: u32) {
    books::with(|books| {
        let (blocks, opened) = &mut books.gpus.entry(device).or_default().remains;
        blocks.extend(take_where(&mut books.blocks, |block| block.device == device && block.pool.is_none()));
        opened.extend(take_where(&mut books.opened, |opened| opened.device == device && opened.is_in_primary));
        Some(())
    });
}

fn clear_remains(device: u32) {
    let remains = books::with(|books| Some(std::mem::take(&mut books.gpus.get_mut(&device)?.remains)));
    remains.iter().flat_map(|(blocks, _opened)| blocks).for_each(|block| allocating::give_back(block, None));
}

fn ended(device: u32) {
    set_aside(device);
    // It fails only where there can be no pool.
    let goes_on = runtime::if_loaded().and_then(|table| table.notice_reset(device).ok()).unwrap_or(true);
    let _captures = books::with(|books| {
        let gpu = books.gpus.entry(device).or_default();
        (gpu.primary, gpu.id, gpu.is_lost) = (None, None, gpu.is_lost || !goes_on);
        Some(take_where(&mut books.captures, |capture| capture.device == device))
    });
}

/// Call before serving `context`, which is current. A library may have reset it by a way that has no hook.
pub fn catch_up(device: u32, context: Handle) {
    let mut id = 0;
    // SAFETY: the context is current, and the call writes one integer.
    let Ok(()) = (unsafe { call!(cuCtxGetId(context => Handle, &mut id => *mut u64)) }) else { return };
    let known = || books::with(|books| books.gpus.get(&device)?.id);
    let Some(_alone) = (known() != Some(id)).then(alone).flatten() else { return };
    if known().is_some_and(|earlier| earlier != id) {
        ended(device);
    }
    clear_remains(device);
    books::with(|books| books.gpus.get_mut(&device)?.id.replace(id));
}

fn may_end(device: c_int, is_reset: bool, real: impl FnOnce() -> Result) -> Result {
    let table = runtime::if_loaded();
    let Some((device, _alone)) = u32::try_from(device).ok().zip(alone()) else { return real() };
    if is_reset {
        set_aside(device);
        clear_remains(device);
    }
    // If this fails the pool keeps its hold, which stops no reset.
    let absence = table.filter(|_| books::is_lost(device) == Some(false)).map(|it| it.leave_context(device, is_reset));
    let result = real();
    if is_reset && result.is_ok() || !is_reset && contexts::is_active(device) == Ok(false) {
        ended(device);
        drop(absence);
        clear_remains(device);
    }
    result
}

pub fn reset(device: c_int, real: impl FnOnce() -> Result) -> Result {
    may_end(device, true, real)
}

/// Only the driver knows whether a release is the last, since the runtime may retain by a way that has no hook.
pub fn release(device: c_int, real: impl FnOnce() -> Result) -> Result {
    may_end(device, false, real)
}
