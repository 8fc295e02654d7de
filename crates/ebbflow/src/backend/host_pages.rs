//! Finds out whether a device can use pages of the host's memory.

use super::memory::{Charge, Page, Reservation};
use super::{HostMemory, Work};
use crate::{Device, Error, Result};

impl Device {
    /// The memory that host pages come from, if the device claims to have them.
    pub(crate) fn host_memory(&self) -> Option<HostMemory> {
        self.shared.backend.paging()?.host_memory()
    }

    /// Makes a host page of `len` bytes and has the device write to it. Blocks until that write is done.
    pub(crate) fn try_host_page(&self, len: u64) -> Result<HostMemory> {
        let memory = self.host_memory().ok_or_else(|| Error::Unsupported("it has no such pages".into()))?;
        let (addresses, stream) = (Reservation::new(self, len)?, self.create_stream()?);
        let mappings = addresses.map(addresses.start, &[Page::new(Charge::on_host(self, len))?], &[])?;
        let fill = Work::Fill { address: addresses.start, len: 8, byte: 0 };
        // SAFETY: nothing else uses the page, and it stays mapped until the fill is done.
        self.call(|backend| unsafe { backend.enqueue(fill, stream.raw()) })?;
        stream.synchronize().inspect_err(|_| self.retire_when_idle(mappings)).map(|()| memory)
    }
}
