//! CUDA's virtual memory management.

use super::Cuda;
use super::api::{Access, Location, PageProperties, driver};
use crate::Result;
use crate::backend::host::limits;
use crate::backend::{HostMemory, PageFeatures, Paging, RawPage};
use std::ffi::c_int;
use std::fs::File;
use std::sync::OnceLock;

const PINNED: c_int = 1;
const POSIX_DESCRIPTOR: c_int = 1;
const READ_WRITE: c_int = 3;

pub(super) fn properties(location: Location, features: PageFeatures) -> PageProperties {
    PageProperties {
        kind: PINNED,
        handle_types: if features.exportable { POSIX_DESCRIPTOR } else { 0 },
        location,
        win32_metadata: 0,
        compression: 0,
        rdma: features.rdma.into(),
        usage: 0,
        reserved: [0; 4],
    }
}

impl Cuda {
    fn create(&self, len: u64, properties: &PageProperties) -> Result<RawPage> {
        let (context, mut page) = (self.context.enter()?, 0);
        // SAFETY: reads the properties and writes one handle.
        unsafe { driver!(context.api, cuMemCreate(&mut page, len as usize, properties, 0)) }?;
        Ok(page)
    }
}

impl Paging for Cuda {
    fn features(&self) -> PageFeatures {
        self.features
    }

    fn tried_features(&self) -> Option<&OnceLock<Option<PageFeatures>>> {
        Some(&self.tried_features)
    }

    fn reserve_addresses(&self, len: u64) -> Result<u64> {
        let (context, mut address) = (self.context.enter()?, 0);
        // SAFETY: writes one address.
        unsafe { driver!(context.api, cuMemAddressReserve(&mut address, len as usize, 0, 0, 0)) }?;
        Ok(address)
    }

    fn free_addresses(&self, address: u64, len: u64) -> Result<()> {
        let context = self.context.enter_if_present()?;
        // SAFETY: the range is a whole reservation, whose owner outlives its mappings.
        unsafe { driver!(context.api, cuMemAddressFree(address, len as usize)) }.map(drop)
    }

    fn create_page(&self, len: u64, features: PageFeatures) -> Result<RawPage> {
        self.create(len, &properties(Location::device(self.context.device), features))
    }

    fn host_memory(&self) -> Option<HostMemory> {
        self.host_page_node.map(|_| limits::host_memory())
    }

    fn create_host_page(&self, len: u64) -> Result<RawPage> {
        self.create(len, &properties(Location::host_node(self.host_page_node.unwrap_or(0)), PageFeatures::default()))
    }

    fn release_page(&self, page: RawPage) -> Result<()> {
        let context = self.context.enter_if_present()?;
        // SAFETY: the handle's owner releases it once.
        unsafe { driver!(context.api, cuMemRelease(page)) }.map(drop)
    }

    fn map(&self, address: u64, len: u64, page: RawPage) -> Result<()> {
        let context = self.context.enter()?;
        // SAFETY: the page is alive, and the driver refuses addresses that are not reserved and unmapped.
        unsafe { driver!(context.api, cuMemMap(address, len as usize, 0, page, 0)) }.map(drop)
    }

    fn grant_access(&self, address: u64, len: u64, peers: &[u32]) -> Result<()> {
        let context = self.context.enter()?;
        let access: Vec<Access> = std::iter::once(self.context.device)
            .chain(peers.iter().map(|&peer| peer as c_int))
            .map(|device| Access { location: Location::device(device), flags: READ_WRITE })
            .collect();
        // SAFETY: reads `access.len()` descriptors.
        unsafe { driver!(context.api, cuMemSetAccess(address, len as usize, access.as_ptr(), access.len())) }.map(drop)
    }

    fn unmap(&self, address: u64, len: u64) -> Result<()> {
        let context = self.context.enter_if_present()?;
        // SAFETY: the range is a whole mapping, which its owner unmaps once no work uses it.
        unsafe { driver!(context.api, cuMemUnmap(address, len as usize)) }.map(drop)
    }

    #[cfg(unix)]
    fn export_page(&self, page: RawPage) -> Result<File> {
        use std::os::fd::FromRawFd;
        let context = self.context.enter()?;
        let mut descriptor: c_int = -1;
        let out = std::ptr::from_mut(&mut descriptor).cast();
        // SAFETY: for this handle type the driver writes one int.
        unsafe { driver!(context.api, cuMemExportToShareableHandle(out, page, POSIX_DESCRIPTOR, 0)) }?;
        // SAFETY: the descriptor is new, and ours to close.
        Ok(unsafe { File::from_raw_fd(descriptor) })
    }

    #[cfg(unix)]
    fn import_page(&self, descriptor: &File) -> Result<RawPage> {
        use std::os::fd::AsRawFd;
        let (context, mut page) = (self.context.enter()?, 0);
        let descriptor = descriptor.as_raw_fd() as usize;
        // SAFETY: the descriptor is open and passed by value, and the driver writes one handle.
        unsafe { driver!(context.api, cuMemImportFromShareableHandle(&mut page, descriptor, POSIX_DESCRIPTOR)) }?;
        Ok(page)
    }

    #[cfg(not(unix))]
    fn export_page(&self, _page: RawPage) -> Result<File> {
        Err(crate::Error::Unsupported("exporting pages needs file descriptors".into()))
    }

    #[cfg(not(unix))]
    fn import_page(&self, _descriptor: &File) -> Result<RawPage> {
        Err(crate::Error::Unsupported("importing pages needs file descriptors".into()))
    }
}
