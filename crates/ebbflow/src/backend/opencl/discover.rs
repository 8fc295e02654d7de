//! Finds devices and reads what they can do, without creating a context.

use super::api::{self, Raw, failed};
use super::chunks::LONGEST_CHUNK;
use super::{OpenCl, Session};
use crate::backend::device::Shared;
use crate::backend::lock;
use crate::{Device, DeviceInfo, DeviceKind, Error, Result};
use opencl3::device::{self as cl, get_device_ids, get_device_info};
use opencl3::error_codes::DLOPEN_RUNTIME_LOAD_FAILED;
use opencl3::platform::platform::get_platform_ids;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock, Weak};

const NVIDIA: u32 = 0x10DE;
const LEAST_ALIGNMENT: u64 = 512;

struct Open {
    /// The devices in ebbflow's own contexts, which last.
    numbered: BTreeMap<u32, Device>,
    all: Vec<Weak<Shared>>,
}

static OPEN: Mutex<Open> = Mutex::new(Open { numbered: BTreeMap::new(), all: Vec::new() });

/// Every platform's devices, GPUs first. There is at least one.
fn ids() -> Result<&'static [usize]> {
    static IDS: OnceLock<Result<Vec<usize>>> = OnceLock::new();
    api::check_running()?;
    IDS.get_or_init(search).as_deref().map_err(Clone::clone)
}

fn search() -> Result<Vec<usize>> {
    let platforms = get_platform_ids().map_err(|code| {
        Error::Unavailable(match code {
            DLOPEN_RUNTIME_LOAD_FAILED => "no OpenCL driver: the OpenCL library could not be loaded".into(),
            _ => format!("no OpenCL platform: {}", failed("clGetPlatformIDs")(code)),
        })
    })?;
    let mut ids = Vec::new();
    for kind in [cl::CL_DEVICE_TYPE_GPU, cl::CL_DEVICE_TYPE_ACCELERATOR, cl::CL_DEVICE_TYPE_CPU] {
        // One broken platform must not hide the others.
        for id in platforms.iter().flat_map(|&platform| get_device_ids(platform, kind).unwrap_or_default()) {
            if !ids.contains(&id.expose_provenance()) {
                ids.push(id.expose_provenance());
            }
        }
    }
    api::watch_exit();
    if ids.is_empty() { Err(Error::Unavailable("no OpenCL device: no platform has one".into())) } else { Ok(ids) }
}

fn id(ordinal: u32) -> Result<usize> {
    let ids = ids()?;
    let missing = || Error::Unavailable(format!("no device opencl:{ordinal}: the drivers see {}", ids.len()));
    ids.get(ordinal as usize).copied().ok_or_else(missing)
}

impl Device {
    /// The OpenCL device numbered `ordinal` among those of all platforms, GPUs first. It works in a context of
    /// ebbflow's own, which is made on first use. The same number always gives the same device.
    ///
    /// The first call loads the drivers, which can block for a second or more.
    pub fn opencl(ordinal: u32) -> Result<Self> {
        let id = id(ordinal)?;
        let mut open = lock(&OPEN);
        if let Some(device) = open.numbered.get(&ordinal) {
            return Ok(device.clone());
        }
        let device = describe(id, OnceLock::new(), false)?;
        open.numbered.insert(ordinal, device.clone());
        open.all.push(Arc::downgrade(&device.shared));
        Ok(device)
    }

    /// How many devices [`Device::opencl`] can open. Having none is an error that says why. The first call loads
    /// the drivers, which can block.
    pub fn opencl_count() -> Result<u32> {
        ids().map(|ids| ids.len() as u32)
    }

    /// The `cl_device_id` `device`, working in the caller's `cl_context`, which it retains. The same pair gives the
    /// same device for as long as that is in use. Blocks only as [`Device::opencl`] does.
    ///
    /// # Safety
    /// Both handles must be valid or null. A sub-device must outlive the result and everything made from it.
    pub unsafe fn opencl_in(context: *mut std::ffi::c_void, device: *mut std::ffi::c_void) -> Result<Self> {
        ids()?;
        if context.is_null() || device.is_null() {
            return Err(Error::InvalidArgument("an OpenCL context or device is null".into()));
        }
        let is_wanted = |other: &Self| {
            other.shared.backend.opencl().is_some_and(|other| {
                other.id == device.addr() && other.session.get().is_some_and(|other| other.context.raw() == context)
            })
        };
        let others: Vec<Self>;
        let mut open = lock(&OPEN);
        open.all.retain(|shared| shared.strong_count() > 0);
        // Declared before the lock is taken, since dropping the last handle to a device calls the driver.
        others = open.all.iter().filter_map(Weak::upgrade).map(|shared| Self { shared, account: None }).collect();
        if let Some(device) = others.iter().find(|other| is_wanted(other)) {
            return Ok(device.clone());
        }
        // SAFETY: the caller vouches for both handles.
        let session = unsafe { Session::join(context, device) }?;
        let device = describe(device.expose_provenance(), session.into(), false)?;
        open.all.push(Arc::downgrade(&device.shared));
        Ok(device)
    }
}

/// The first device, in a context that nothing else uses. It can be treated as NVIDIA's whatever it is.
#[cfg(test)]
pub(in crate::backend) fn private_device(as_nvidia: bool) -> Result<Device> {
    describe(id(0)?, OnceLock::new(), as_nvidia)
}

fn describe(id: usize, session: OnceLock<Session>, as_nvidia: bool) -> Result<Device> {
    static COMMITTED: Mutex<BTreeMap<usize, Arc<AtomicU64>>> = Mutex::new(BTreeMap::new());
    let device: Raw = api::raw(id);
    let ask = |name| get_device_info(device, name).map_err(failed("clGetDeviceInfo"));
    // The driver gives it in bits.
    let base = u64::from(ask(cl::CL_DEVICE_MEM_BASE_ADDR_ALIGN)?.to_uint()) / 8;
    let alignment = base.next_power_of_two().max(LEAST_ALIGNMENT);
    let largest = ask(cl::CL_DEVICE_MAX_MEM_ALLOC_SIZE)?.to_ulong().min(LONGEST_CHUNK).min(isize::MAX as u64);
    let ordinal = ids()?.iter().position(|&other| other == id);
    let info = DeviceInfo {
        kind: DeviceKind::OpenCl,
        ordinal: ordinal.map_or(u32::MAX, |ordinal| ordinal as u32),
        name: ordinal.map_or("opencl".into(), |ordinal| format!("opencl:{ordinal}")),
        model: String::from(ask(cl::CL_DEVICE_NAME)?).trim().to_owned(),
        total_memory: ask(cl::CL_DEVICE_GLOBAL_MEM_SIZE)?.to_ulong(),
        largest_block: largest - largest % alignment,
        alignment,
        page_size: None,
        has_addresses: false,
    };
    Ok(Device::new(Arc::new(OpenCl {
        info,
        id,
        is_nvidia: as_nvidia || ask(cl::CL_DEVICE_VENDOR_ID)?.to_uint() == NVIDIA,
        refusal: Mutex::default(),
        committed: lock(&COMMITTED).entry(id).or_default().clone(),
        events: Mutex::default(),
        pinned: Mutex::default(),
        pattern: Mutex::default(),
        queues: Arc::default(),
        opening: Mutex::default(),
        session,
    })))
}
