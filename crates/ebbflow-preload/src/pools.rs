//! The driver's memory pools: which are served, and the figures that programs ask of them.

use crate::driver::{Handle, NOT_SUPPORTED, Result, call};
use crate::runtime::code_of;
use crate::{books, captures, contexts};
use ebbflow_bridge::Maybe;
use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const PINNED: c_int = 1;
const ON_DEVICE: c_int = 1;
const RESERVED: c_int = 5;
const RESERVED_PEAK: c_int = 6;
const USED: c_int = 7;
const USED_PEAK: c_int = 8;

/// `CUmemPoolProps`
#[repr(C)]
pub struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: [c_int; 2],
    win32_attributes: usize,
    most: usize,
    /// Its usage, and what later versions add.
    rest: [u8; 56],
}

/// `CUmemAccessDesc`
#[repr(C)]
pub struct Access {
    location: [c_int; 2],
    flags: c_int,
}

/// What has been served in place of one of the driver's pools.
#[derive(Default)]
pub struct DriverPool {
    device: u32,
    /// Zero for no cap.
    most: u64,
    live: AtomicU64,
    used_peak: AtomicU64,
    reserved_peak: AtomicU64,
}

impl DriverPool {
    pub fn has_room(&self, bytes: u64) -> bool {
        self.most == 0 || self.live.load(Relaxed).saturating_add(bytes) <= self.most
    }

    pub fn add(&self, bytes: u64) {
        let live = self.live.fetch_add(bytes, Relaxed) + bytes;
        self.used_peak.fetch_max(live, Relaxed);
        self.reserved_peak.fetch_max(live, Relaxed);
    }

    pub fn remove(&self, bytes: u64) {
        self.live.fetch_sub(bytes, Relaxed);
    }

    /// Free memory is every library's, so a pool has reserved only what it uses.
    fn figure(&self, attribute: c_int) -> Option<&AtomicU64> {
        match attribute {
            RESERVED | USED => Some(&self.live),
            RESERVED_PEAK => Some(&self.reserved_peak),
            USED_PEAK => Some(&self.used_peak),
            _ => None,
        }
    }
}

fn known(pool: Handle) -> Option<Arc<DriverPool>> {
    books::with(|books| books.pools.get(&pool).cloned())
}

fn if_default(pool: Handle, device: u32) -> Option<Arc<DriverPool>> {
    let mut default = 0;
    // SAFETY: writes one handle.
    unsafe { call!(cuDeviceGetDefaultMemPool(&mut default => *mut Handle, device as c_int => c_int)) }.ok()?;
    let new = || Arc::new(DriverPool { device, ..DriverPool::default() });
    books::with(|books| (pool == default).then(|| books.pools.entry(pool).or_insert_with(new).clone()))
}

/// `pool`, or with none the device's current one, if that is plain memory of `device`.
pub fn served(pool: Option<Handle>, device: u32) -> Option<Arc<DriverPool>> {
    let pool = pool.or_else(|| {
        let mut current = 0;
        // SAFETY: writes one handle.
        unsafe { call!(cuDeviceGetMemPool(&mut current => *mut Handle, device as c_int => c_int)) }.ok()?;
        Some(current)
    })?;
    known(pool).or_else(|| if_default(pool, device)).filter(|pool| pool.device == device)
}

pub fn created(pool: Handle, properties: &Properties) {
    if let Properties { kind: PINNED, handle_types: 0, location: [ON_DEVICE, device], most, rest, .. } = *properties
        && rest == [0; 56]
    {
        let new = DriverPool { device: device as u32, most: most as u64, ..DriverPool::default() };
        books::with(|books| books.pools.insert(pool, Arc::new(new)));
    }
}

pub fn destroy(pool: Handle, real: impl FnOnce() -> Result) -> Result {
    // First, since another thread may have the handle as soon as it is destroyed.
    let known = books::with(|books| books.pools.remove(&pool));
    real().inspect_err(|_| _ = books::with(|books| books.pools.insert(pool, known?)))
}

/// # Safety
/// The driver has just written this attribute to `value`.
pub unsafe fn add_served(pool: Handle, attribute: c_int, value: *mut c_void) {
    if let Some(bytes) = known(pool).and_then(|pool| Some(pool.figure(attribute)?.load(Relaxed))) {
        // SAFETY: each of those attributes has 64 bits.
        unsafe { value.cast::<u64>().write_unaligned(value.cast::<u64>().read_unaligned().saturating_add(bytes)) };
    }
}

/// Setting a peak starts it again.
pub fn attribute_set(pool: Handle, attribute: c_int) {
    if let Some(pool) = known(pool).filter(|_| matches!(attribute, RESERVED_PEAK | USED_PEAK)) {
        pool.figure(attribute).into_iter().for_each(|peak| peak.store(pool.live.load(Relaxed), Relaxed));
    }
}

pub fn open(pool: Handle, access: &Access) -> Result {
    let mut count = 0;
    // SAFETY: writes one integer.
    unsafe { call!(cuDeviceGetCount(&mut count => *mut c_int)) }?;
    let found = known(pool).or_else(|| (0..count as u32).find_map(|device| if_default(pool, device)));
    match (found.filter(|_| access.flags != 0), access.location) {
        (None, _) => Ok(()),
        (Some(pool), [ON_DEVICE, user]) => contexts::open_to_peer(pool.device, user as u32),
        (Some(_), _) => Err(NOT_SUPPORTED),
    }
}

pub fn trim(pool: Handle, keep: usize) -> Result {
    let Some(device) = known(pool).filter(|_| !captures::any()).map(|pool| pool.device) else { return Ok(()) };
    let Some(table) = contexts::table_for(device) else { return Ok(()) };
    let stats = table.stats(device).map_err(code_of)?.get();
    let is_over = |figure: &ebbflow_bridge::Figure| figure.name.get() == "held_bytes" && figure.value > keep as u64;
    if stats.is_some_and(|stats| stats.figures.iter().any(is_over)) {
        table.trim(Maybe::Some(device)).map_err(code_of)?;
    }
    Ok(())
}
