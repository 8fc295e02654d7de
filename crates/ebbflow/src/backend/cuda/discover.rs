//! Finds GPUs and reads what they can do, without creating a context.

use super::api::{Api, Handle, Location, driver};
use super::context::{self, Context};
use super::{Cuda, paging};
use crate::backend::PageFeatures;
use crate::sync::Arc;
use crate::{Device, DeviceInfo, DeviceKind, Result};
use std::ffi::{CStr, c_int};

const IS_INTEGRATED: c_int = 18;
const READS_PINNED_IN_PLACE: c_int = 91;
const REGISTERS_HOST_MEMORY: c_int = 99;
const HAS_PAGES: c_int = 102;
const HAS_DESCRIPTORS: c_int = 103;
const HAS_RDMA_PAGES: c_int = 110;
const NEAREST_NODE: c_int = 134;
const HAS_HOST_PAGES: c_int = 141;

pub(crate) fn count() -> Result<u32> {
    let (api, mut count) = (Api::get()?, 0);
    api.check_running()?;
    // SAFETY: writes one integer.
    unsafe { driver!(api, cuDeviceGetCount(&mut count)) }?;
    Ok(count as u32)
}

/// The GPU of the calling thread's context, if it has one.
pub(crate) fn current_ordinal() -> Result<Option<u32>> {
    let (api, mut device) = (Api::get()?, 0);
    api.check_running()?;
    if context::current(api)? == 0 {
        return Ok(None);
    }
    // SAFETY: writes one integer.
    unsafe { driver!(api, cuCtxGetDevice(&mut device)) }?;
    Ok(Some(device as u32))
}

/// The NUMA node of the GPU's PCI slot, where the system says. With no node it says -1.
pub(super) fn host_node(api: &Api, device: c_int) -> Option<u32> {
    let mut slot = [0u8; 32];
    // SAFETY: the name is given one byte less than it has, so it ends in zero.
    unsafe { driver!(api, cuDeviceGetPCIBusId(slot.as_mut_ptr().cast(), 31, device)) }.ok()?;
    let slot = CStr::from_bytes_until_nul(&slot).ok()?.to_str().ok()?.to_ascii_lowercase();
    std::fs::read_to_string(format!("/sys/bus/pci/devices/{slot}/numa_node")).ok()?.trim().parse().ok()
}

pub(super) fn describe(api: &'static Api, device: c_int, context: Option<Handle>) -> Result<Device> {
    let attribute = |attribute| {
        let mut value = 0;
        // SAFETY: writes one integer. An old driver refuses attributes that it does not know.
        unsafe { driver!(api, cuDeviceGetAttribute(&mut value, attribute, device)) }.map_or(0, |_| value)
    };
    let has = |which| attribute(which) != 0;
    let (mut name, mut total, mut page_size) = ([0u8; 256], 0, 0);
    // SAFETY: the name is given one byte less than it has, so it ends in zero; the other call writes one size.
    unsafe {
        driver!(api, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        driver!(api, cuDeviceTotalMem_v2(&mut total, device))?;
    }
    let properties = paging::properties(Location::device(device), PageFeatures::default());
    let paged = has(HAS_PAGES)
        // SAFETY: reads the properties and writes one size.
        && unsafe { driver!(api, cuMemGetAllocationGranularity(&mut page_size, &properties, 0)) }.is_ok();
    let info = DeviceInfo {
        kind: DeviceKind::Cuda,
        ordinal: device as u32,
        name: format!("cuda:{device}"),
        model: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        total_memory: total as u64,
        largest_block: isize::MAX as u64 / 2,
        alignment: super::ALIGNMENT,
        page_size: paged.then_some(page_size as u64),
        has_addresses: true,
    };
    Ok(Device::new(Arc::new(Cuda {
        info,
        features: PageFeatures { exportable: cfg!(unix) && has(HAS_DESCRIPTORS), rdma: has(HAS_RDMA_PAGES) },
        tried_features: Default::default(),
        // With no NUMA the node is -1.
        host_page_node: has(HAS_HOST_PAGES).then(|| attribute(NEAREST_NODE).max(0)),
        is_integrated: has(IS_INTEGRATED),
        registers: has(REGISTERS_HOST_MEMORY).into(),
        reads_pinned: has(READS_PINNED_IN_PLACE),
        context: Context::new(api, device, context),
        kernels: Default::default(),
    })))
}
