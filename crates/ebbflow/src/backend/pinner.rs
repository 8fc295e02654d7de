//! A source of pinned host memory.

use crate::{Device, Error};
use std::sync::Arc;

/// Once dropped, it leaves the chunks that could not be unpinned for the pinning device's pools to try again.
pub(crate) struct Pinner {
    device: Device,
    source: Device,
}

impl Pinner {
    pub fn new(device: &Device) -> Arc<Self> {
        Arc::new(Self { device: device.clone(), source: Device::pinned_by(device) })
    }

    /// How often the context that pins has ended, and all pinning with it.
    pub fn resets(&self) -> u32 {
        self.device.resets()
    }

    /// The device whose chunks are pinned.
    pub fn source(&self) -> &Device {
        &self.source
    }
}

impl Drop for Pinner {
    fn drop(&mut self) {
        let source = self.source.clone();
        self.device.retire(move |device| match device.is_capturing() {
            true => Err(Error::Capturing("unpinning waits for the device")),
            false => source.retry_leftovers(),
        });
    }
}
