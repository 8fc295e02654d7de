//! What the pool needs from a device, and the devices that provide it. No policy lives here.
#![allow(unsafe_code)]

pub(crate) mod background;
pub(crate) mod captures;
#[cfg(test)]
mod conformance;
pub(crate) mod cuda;
pub(crate) mod device;
pub(crate) mod error;
pub(crate) mod exit;
pub(crate) mod fence;
#[cfg(feature = "trace")]
pub(crate) mod file_lock;
mod host;
mod host_pages;
mod joining;
#[cfg(target_os = "linux")]
pub(crate) mod local_socket;
pub(crate) mod memory;
pub(crate) mod notice;
#[cfg(feature = "opencl")]
pub(crate) mod opencl;
pub(crate) mod pattern;
mod pinned;
pub(crate) mod pinner;
pub(crate) mod private_copy;
mod reset;
pub mod sim;
mod staging;
pub(crate) mod stream;
mod transfer;
pub(crate) mod turnstile;

pub(crate) use crate::sync::lock;
pub(crate) use ebbflow_base::process;

use crate::{DeviceInfo, Error, Result};
use std::fs::File;
use std::sync::OnceLock;

/// A driver's stream handle. Zero is the device's default stream.
pub(crate) type RawStream = usize;
/// A driver's event handle.
pub(crate) type RawEvent = usize;
/// A driver's handle to physical memory.
pub(crate) type RawPage = u64;
/// A function to run on the host in stream order.
pub(crate) type HostJob = Box<dyn FnOnce() + Send>;

/// Whether work put on a stream runs, or goes into a graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CaptureState {
    None,
    /// The stream is part of the capture with this id.
    Active(u64),
    /// The stream is not capturing, but using it would ruin another's capture.
    Blocked,
}

/// What a page can be used for besides mapping.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PageFeatures {
    pub exportable: bool,
    pub rdma: bool,
}

impl PageFeatures {
    /// The next to try when these are refused.
    fn plainer(self) -> Option<Self> {
        (self != Self::default()).then_some(Self { exportable: self.exportable && self.rdma, rdma: false })
    }
}

/// The host's memory, as far as this process may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct HostMemory {
    pub total: u64,
    /// What could be had without swapping.
    pub available: u64,
}

/// Queued work on device memory.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Fill {
        address: u64,
        len: u64,
        byte: u8,
    },
    /// Repeats `word` from `address` on. The last repeat may be cut short.
    Repeat {
        address: u64,
        len: u64,
        word: [u8; 8],
    },
    /// `from` is a host address.
    Upload {
        to: u64,
        from: u64,
        len: u64,
    },
    /// `to` is a host address.
    Download {
        to: u64,
        from: u64,
        len: u64,
    },
    Copy {
        to: u64,
        from: u64,
        len: u64,
    },
    /// Writes the [`pattern`] for `seed`. `address` is a multiple of 8.
    #[cfg_attr(not(feature = "trace"), allow(dead_code))]
    WritePattern {
        address: u64,
        len: u64,
        seed: u64,
    },
    /// Sets the 8 bytes at `verdict` to `seed` if the range does not hold that pattern.
    #[cfg_attr(not(feature = "trace"), allow(dead_code))]
    CheckPattern {
        address: u64,
        len: u64,
        seed: u64,
        verdict: u64,
    },
}

/// A device. No call blocks the host unless it says so.
pub(crate) trait Backend: Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn free_memory(&self) -> Result<u64>;
    #[cfg(feature = "opencl")]
    fn opencl(&self) -> Option<&opencl::OpenCl> {
        None
    }

    /// Takes or gives up the hold on a context that the program shares, and returns whether there was one. The next
    /// call takes it again.
    fn hold_context(&self, _holds: bool) -> Result<bool> {
        Ok(false)
    }
    /// Whether the context has ended or is yet to be made, so that there can be no work. Makes none.
    fn lacks_context(&self) -> bool {
        false
    }
    /// Forgets all that went with the context, which has been destroyed. Calls no driver.
    fn forget_context(&self) {}

    fn alloc_chunk(&self, len: u64) -> Result<u64>;
    /// May wait for the whole device. No work may be using the chunk.
    fn free_chunk(&self, address: u64) -> Result<()>;
    /// Another device that freeing a chunk waits for.
    fn pinner(&self) -> Option<&crate::Device> {
        None
    }
    /// Lets the device numbered `peer` use all chunks, present and future.
    fn share_chunks(&self, peer: u32) -> Result<()>;
    fn paging(&self) -> Option<&dyn Paging>;

    /// Page-locked host memory, from a driver that can only lock its own. [`Backend::unpin`] frees it. Blocks for as
    /// long as that takes.
    fn alloc_pinned(&self, _len: u64) -> Result<Option<u64>> {
        Ok(None)
    }
    /// Page-locks host memory for every device. Blocks for as long as that takes. After [`Error::Unsupported`],
    /// [`Backend::alloc_pinned`] is the way.
    ///
    /// # Safety
    /// The range must stay mapped until it is unpinned.
    unsafe fn pin(&self, address: u64, len: u64) -> Result<()>;
    /// May wait for the whole device. No work may be using the range.
    fn unpin(&self, address: u64) -> Result<()>;
    /// The NUMA node that the device is attached to.
    fn host_node(&self) -> Option<u32> {
        None
    }

    fn create_stream(&self) -> Result<RawStream>;
    /// Queued work still runs, and the handle may be handed out again.
    fn destroy_stream(&self, stream: RawStream) -> Result<()>;
    /// A number that no other stream ever has. Not allowed while `stream` captures.
    fn stream_id(&self, stream: RawStream) -> Result<u64>;
    fn capture_state(&self, stream: RawStream) -> Result<CaptureState>;
    /// The id of a stream that no capture affects, as cheaply as it can be had.
    fn running_stream_id(&self, stream: RawStream) -> Result<Option<u64>> {
        (self.capture_state(stream)? == CaptureState::None).then(|| self.stream_id(stream)).transpose()
    }

    fn create_event(&self) -> Result<RawEvent>;
    fn destroy_event(&self, event: RawEvent) -> Result<()>;
    /// Marks the end of the work now on `stream`, or on all streams. The latter is not allowed during any capture,
    /// and is [`Error::Unsupported`] on a driver that can only wait for them.
    fn record(&self, event: RawEvent, stream: Option<RawStream>) -> Result<()>;
    /// Blocks the host until the work now on all streams is done. Only a driver that cannot mark that needs it.
    fn wait_for_all_streams(&self) -> Result<()> {
        Err(Error::Unsupported(format!("{} cannot wait for all its streams", self.info().name)))
    }
    fn has_passed(&self, event: RawEvent) -> Result<bool>;
    /// Blocks the host.
    fn wait_on_host(&self, event: RawEvent) -> Result<()>;
    /// Blocks the host until the work now on `stream`, which is not capturing, is done.
    fn wait_for_stream(&self, stream: RawStream) -> Result<()>;
    fn wait_on_stream(&self, event: RawEvent, stream: RawStream) -> Result<()>;

    fn run_on_host(&self, job: HostJob, stream: RawStream) -> Result<()>;
    /// Runs `job`, which must not call the device, on any thread once the graph that `stream` is capturing, its copies
    /// and their launches are all gone.
    fn run_after_graph(&self, _job: HostJob, _stream: RawStream) -> Result<()> {
        Err(Error::Unsupported(format!("{} cannot tell when a graph is destroyed", self.info().name)))
    }

    /// # Safety
    /// The ranges must stay allocated until the work ends, and all other use of them must be ordered before
    /// or after it. Those that it reads must be initialised, and a copy's two ranges must not overlap.
    unsafe fn enqueue(&self, work: Work, stream: RawStream) -> Result<()>;
    /// Fills each `(address, len)`.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`].
    unsafe fn fill_many(&self, ranges: &[(u64, u64)], byte: u8, stream: RawStream) -> Result<()> {
        let mut fills = ranges.iter().filter(|range| range.1 > 0);
        // SAFETY: passed on to the caller.
        fills.try_for_each(|&(address, len)| unsafe { self.enqueue(Work::Fill { address, len, byte }, stream) })
    }
    /// Queues pieces of work, none of them empty, that may run in any order or at once.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`].
    unsafe fn enqueue_many(&self, batch: &[Work], stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        batch.iter().try_for_each(|&work| unsafe { self.enqueue(work, stream) })
    }
    /// Copies in stream order, and blocks the host until `from` has been read.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`].
    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()>;
    /// Copies in stream order, and blocks the host until that is done.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`].
    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()>;
}

/// Physical pages apart from addresses. A page maps whole, and may be mapped at several addresses.
pub(crate) trait Paging {
    /// What the device claims that its pages can do.
    fn features(&self) -> PageFeatures;
    /// For a driver whose claims have to be tried: a place for what turns out to work, which is `None` if no page does.
    fn tried_features(&self) -> Option<&OnceLock<Option<PageFeatures>>> {
        None
    }
    fn reserve_addresses(&self, len: u64) -> Result<u64>;
    fn free_addresses(&self, address: u64, len: u64) -> Result<()>;
    fn create_page(&self, len: u64, features: PageFeatures) -> Result<RawPage>;
    /// The memory that host pages come from, if the device claims to have them.
    fn host_memory(&self) -> Option<HostMemory>;
    /// A page in the host's memory, which kernels use in place. Blocks for as long as pinning it takes.
    fn create_host_page(&self, len: u64) -> Result<RawPage>;
    fn release_page(&self, page: RawPage) -> Result<()>;
    fn map(&self, address: u64, len: u64, page: RawPage) -> Result<()>;
    /// Makes adjacent mappings usable by this device and by those numbered in `peers`.
    fn grant_access(&self, address: u64, len: u64, peers: &[u32]) -> Result<()>;
    /// Does not wait for work that uses the mapping.
    fn unmap(&self, address: u64, len: u64) -> Result<()>;
    fn export_page(&self, page: RawPage) -> Result<File>;
    fn import_page(&self, descriptor: &File) -> Result<RawPage>;
}

impl dyn Backend {
    pub fn pages(&self) -> Result<&dyn Paging> {
        self.paging().ok_or_else(|| Error::Unsupported(format!("{} cannot map pages", self.info().name)))
    }
}
