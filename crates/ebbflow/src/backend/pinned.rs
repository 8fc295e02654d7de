//! Host memory that is quick to pin. The driver's cost is mostly faulting in small pages on one thread, so this
//! hands it huge pages that several threads have touched already.

use super::host::memory::pointer;
use crate::error::DriverErrorKind;
use crate::size::MIB;
use crate::{Device, DeviceKind, Result};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const SMALL_PAGE: u64 = 4096;
const HUGE_PAGE: u64 = 2 * MIB;
/// What a thread touches at a time: enough to be worth starting it for.
const SHARE: u64 = 16 * MIB;
const MOST_THREADS: usize = 16;

/// Whole pages of host memory. Its owner unpins it before dropping it.
pub(super) struct Mapping {
    address: u64,
    /// `None` if the memory is the driver's, and so goes when it is unpinned.
    _pages: Option<system::Allocation>,
}

impl Mapping {
    /// `len` bytes in one registration, since a copy cannot span two. Blocks while it pins them.
    pub fn pinned(device: &Device, len: u64) -> Result<Self> {
        let refused = || DriverErrorKind::Exhausted.error("mapping host memory", 0, "out of memory");
        let whole = len.checked_next_multiple_of(SMALL_PAGE).ok_or_else(refused)?;
        if device.info().kind == DeviceKind::OpenCl
            && let Some(address) = device.call(|backend| backend.alloc_pinned(len))?
        {
            return Ok(Self { address, _pages: None });
        }
        let pages = system::Allocation::new(whole).ok_or_else(refused)?;
        let mapping = Self { address: pages.address(), _pages: Some(pages) };
        // Only a GPU really locks pages, so elsewhere they can stay untouched.
        if device.info().kind == DeviceKind::Cuda {
            if let Some(node) = device.call(|backend| Ok(backend.host_node()))? {
                system::prefer_node(mapping.address(), whole, node);
            }
            mapping.touch(whole);
        }
        // SAFETY: the mapping's owner unpins it before dropping it.
        device.call(|backend| unsafe { backend.pin(mapping.address(), len) })?;
        Ok(mapping)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    fn touch(&self, len: u64) {
        let next = AtomicU64::new(0);
        in_parallel(len.div_ceil(SHARE).min(MOST_THREADS as u64) as usize, |_| {
            for start in std::iter::repeat_with(|| next.fetch_add(SHARE, Relaxed)).take_while(|&start| start < len) {
                for offset in (start..len.min(start + SHARE)).step_by(SMALL_PAGE as usize) {
                    // SAFETY: within the new mapping, and in a share that no other thread has.
                    unsafe { pointer(self.address() + offset).write_volatile(0) };
                }
            }
        });
    }
}

/// Runs `job` on this thread and on as many more as there are cores and can be started, up to `most` in all.
/// Each gets a different number below `most`.
pub(super) fn in_parallel(most: usize, job: impl Fn(usize) + Sync) {
    thread_local! {
        /// Asking reads several files. New threads get their starter's cores, so each thread has its own answer.
        static CORES: usize = std::thread::available_parallelism().map_or(1, usize::from);
    }
    let threads = if most > 1 { CORES.try_with(|&cores| cores.min(most)).unwrap_or(1) } else { 1 };
    std::thread::scope(|scope| {
        let job = &job;
        for number in 1..threads {
            // The others take over the share of a thread that fails to start.
            let _ = std::thread::Builder::new().name("ebbflow-memory".into()).spawn_scoped(scope, move || job(number));
        }
        job(0);
    });
}

#[cfg(target_os = "linux")]
mod system {
    use super::{HUGE_PAGE, pointer};
    use libc::{MAP_ANONYMOUS, MAP_PRIVATE, PROT_READ, PROT_WRITE, c_ulong};

    pub struct Allocation {
        start: u64,
        mapped: usize,
    }

    impl Allocation {
        pub fn new(len: u64) -> Option<Self> {
            // The slack for alignment is never touched, and so costs only addresses.
            let mapped = usize::try_from(len.checked_add(HUGE_PAGE)?).ok()?;
            let (anywhere, access) = (std::ptr::null_mut(), PROT_READ | PROT_WRITE);
            // SAFETY: asks for new memory, and changes none that exists.
            let start = unsafe { libc::mmap(anywhere, mapped, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) };
            let allocation =
                (start != libc::MAP_FAILED).then(|| Self { start: start.expose_provenance() as u64, mapped })?;
            // SAFETY: the range is ours, and the advice changes no contents. It is fine for it to be refused.
            unsafe { libc::madvise(pointer(allocation.address()).cast(), len as usize, libc::MADV_HUGEPAGE) };
            Some(allocation)
        }

        pub fn address(&self) -> u64 {
            self.start.next_multiple_of(HUGE_PAGE)
        }
    }

    impl Drop for Allocation {
        fn drop(&mut self) {
            // SAFETY: this is the range that `new` mapped.
            unsafe { libc::munmap(pointer(self.start).cast(), self.mapped) };
        }
    }

    /// A preference rather than a rule, so that a full node does not get the process killed.
    pub fn prefer_node(address: u64, len: u64, node: u32) {
        const PREFERRED: c_ulong = 1;
        let mut mask: Vec<c_ulong> = vec![0; (node / c_ulong::BITS) as usize];
        mask.push(1 << (node % c_ulong::BITS));
        // The kernel reads one bit fewer than it is told.
        let bits = mask.len() * c_ulong::BITS as usize + 1;
        // SAFETY: reads the mask, and changes no contents. It is fine for it to be refused.
        unsafe {
            libc::syscall(libc::SYS_mbind, pointer(address), len as usize, PREFERRED, mask.as_ptr(), bits, 0usize)
        };
    }
}

#[cfg(not(target_os = "linux"))]
mod system {
    use super::HUGE_PAGE;
    use crate::backend::host::memory;

    pub struct Allocation(memory::Allocation);

    impl Allocation {
        /// From this size on the memory is aligned, so that no two registrations share a page.
        pub fn new(len: u64) -> Option<Self> {
            memory::Allocation::new(len.max(HUGE_PAGE)).map(Self)
        }

        pub fn address(&self) -> u64 {
            self.0.address()
        }
    }

    pub fn prefer_node(_address: u64, _len: u64, _node: u32) {}
}
