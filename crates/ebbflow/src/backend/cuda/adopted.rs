//! Contexts that another library owns.

use super::api::{Api, Handle};
use super::{Owner, discover};
use crate::backend::device::Shared;
use crate::backend::lock;
use crate::sync::{Arc, Mutex, Weak};
use crate::{Device, Result};
use std::collections::BTreeMap;
use std::ffi::c_int;

/// The one [`Device`] for `context`, so that all its pools know of each other.
///
/// # Safety
/// `context` must be a context of `device`, and stay valid until `owner` is dropped.
pub(crate) unsafe fn device(device: c_int, context: Handle, owner: Owner) -> Result<Device> {
    static OPEN: Mutex<BTreeMap<Handle, Weak<Shared>>> = Mutex::new(BTreeMap::new());
    let api = Api::get()?;
    api.check_running()?;
    let mut open = lock(&OPEN);
    if let Some(shared) = open.get(&context).and_then(Weak::upgrade) {
        return Ok(Device { shared, account: None });
    }
    let device = discover::describe(api, device, Some(context), Some(owner))?;
    open.retain(|_, shared| shared.strong_count() > 0);
    open.insert(context, Arc::downgrade(&device.shared));
    Ok(device)
}
