//! The one [`Device`] of each context, so that all its pools know of each other, however they came by it.

use super::api::{Api, Handle, driver};
use super::{context, discover};
use crate::backend::device::Shared;
use crate::sync::{Arc, SpinLock, Weak, process_wide};
use crate::{Device, Error, Result};
use std::collections::BTreeMap;
use std::ffi::c_int;

/// A primary context goes by its GPU, since it has no handle until it is first used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Primary(c_int),
    Other(Handle),
}

struct Entry {
    device: Weak<Shared>,
    /// Set once it has been asked for by number, so that it need not be probed again.
    kept: Option<Device>,
}

process_wide!(OPEN: SpinLock<BTreeMap<Key, Entry>> = SpinLock::new(BTreeMap::new()));

fn open(api: &'static Api, device: c_int, key: Key, keep: bool) -> Result<Device> {
    let find = |open: &mut BTreeMap<Key, Entry>| {
        let entry = open.get_mut(&key)?;
        let found = Device { shared: entry.device.upgrade()?, account: None };
        if keep {
            entry.kept.get_or_insert_with(|| found.clone());
        }
        Some(found)
    };
    if let Some(found) = find(&mut OPEN.lock()) {
        return Ok(found);
    }
    let new = discover::describe(api, device, if let Key::Other(context) = key { Some(context) } else { None })?;
    let mut open = OPEN.lock();
    // Another thread may have been first.
    Ok(find(&mut open).unwrap_or_else(|| {
        open.retain(|_, entry| entry.device.strong_count() > 0);
        open.insert(key, Entry { device: Arc::downgrade(&new.shared), kept: keep.then(|| new.clone()) });
        new.clone()
    }))
}

pub(crate) fn primary(ordinal: u32) -> Result<Device> {
    let (api, count, mut device) = (Api::get()?, discover::count()?, 0);
    if ordinal >= count {
        return Err(Error::Unavailable(format!("no device cuda:{ordinal}: the driver sees {count}")));
    }
    // SAFETY: writes one integer.
    unsafe { driver!(api, cuDeviceGet(&mut device, ordinal as c_int)) }?;
    open(api, device, Key::Primary(device), true)
}

pub(crate) fn current() -> Result<Device> {
    let no_context = || Error::InvalidArgument("this thread has no current CUDA context".into());
    let (api, device) = (Api::get()?, discover::current_ordinal()?.ok_or_else(no_context)? as c_int);
    let handle = context::current(api)?;
    open(api, device, if is_primary(api, device, handle)? { Key::Primary(device) } else { Key::Other(handle) }, false)
}

/// The device of a context that is not a primary one.
///
/// # Safety
/// `context` must be a context of `device`, and stay valid until `owner` is dropped.
#[cfg(feature = "cudarc")]
pub(crate) unsafe fn adopted(device: c_int, context: Handle, owner: crate::backend::device::Owner) -> Result<Device> {
    let api = Api::get()?;
    api.check_running()?;
    open(api, device, Key::Other(context), false).inspect(|device| _ = device.shared.owner.get_or_init(|| owner))
}

/// Makes no context where there is none.
fn is_primary(api: &Api, device: c_int, context: Handle) -> Result<bool> {
    let (mut is_active, mut primary) = (0, 0);
    // SAFETY: the calls write integers and one handle, and the release undoes our own retain.
    unsafe {
        driver!(api, cuDevicePrimaryCtxGetState(device, &mut 0, &mut is_active))?;
        if is_active != 0 {
            driver!(api, cuDevicePrimaryCtxRetain(&mut primary, device))?;
            driver!(api, cuDevicePrimaryCtxRelease_v2(device))?;
        }
    }
    Ok(primary == context)
}
