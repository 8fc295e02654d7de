//! The handle through which every driver call goes.

use super::captures::{GraphLife, Notice};
use super::memory::Tally;
use super::staging::Staging;
use super::stream::WeakStream;
use super::turnstile::Turnstile;
use super::{Backend, PageFeatures, RawEvent, cuda, host, lock, process};
use crate::sync::{Arc, Mutex, OnceLock, RwLock, Weak, assert_no_spin_lock};
use crate::{Error, Result};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};

/// The family of a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceKind {
    /// An NVIDIA GPU.
    Cuda,
    /// An OpenCL device.
    OpenCl,
    /// Plain host memory, with a worker thread for each stream.
    Host,
    /// The simulator.
    Sim,
}

/// Facts about a device that never change.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its family.
    pub kind: DeviceKind,
    /// Its number within the family.
    pub ordinal: u32,
    /// A short name, such as `cuda:0` or `host`.
    pub name: String,
    /// The maker's name for it.
    pub model: String,
    /// Its memory in bytes.
    pub total_memory: u64,
    /// The most bytes that one block can have.
    pub largest_block: u64,
    /// Every block's address is a multiple of this.
    pub alignment: u64,
    /// The smallest page, on a device that can map pages.
    pub page_size: Option<u64>,
    /// Whether addresses mean anything to kernels. OpenCL's do not: its kernels take a `cl_mem`.
    pub has_addresses: bool,
}

/// Totals over all the pools of one device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceStats {
    /// Bytes requested and not yet freed.
    pub live_bytes: u64,
    /// The sum of the pools' peaks: exact with one pool, an upper bound with several.
    pub peak_live_bytes: u64,
    /// Physical bytes taken from the driver.
    pub held_bytes: u64,
    /// The most that `held_bytes` has been.
    pub peak_held_bytes: u64,
    /// Calls made to the driver, for pools or otherwise.
    pub driver_calls: u64,
}

/// A pool, as the other pools of its device see it.
pub(crate) trait Tenant: Send + Sync {
    /// Live bytes, and their peak.
    fn live(&self) -> (u64, u64);
    /// Gives free memory back to the driver, waiting for work on it if `wait` is set.
    fn release_for_neighbour(&self, wanted: u64, wait: bool) -> u64;
    /// A capture has been announced, perhaps to another pool.
    fn notice_capture(&self);
}

/// A driver call that gives something back, kept until it succeeds.
type Leftover = Box<dyn FnMut(&Device) -> Result<()> + Send>;

pub(crate) type Owner = Arc<dyn std::any::Any + Send + Sync>;

pub(super) struct Shared {
    pub backend: Arc<dyn Backend>,
    pub id: u64,
    generation: u32,
    pub shut_down: AtomicBool,
    /// Changes only under the lock of `spare_events`.
    pub resets: AtomicU32,
    /// For other devices' pools that use its events.
    pub peers: std::sync::Arc<Turnstile>,
    pub kept_streams: AtomicUsize,
    pub tally: Tally,
    /// The end of each range of reserved addresses, by its start.
    pub reservations: Mutex<BTreeMap<u64, u64>>,
    pub spare_events: Mutex<Vec<RawEvent>>,
    /// What pages are created with. It shrinks if the driver refuses what it advertised.
    pub page_features: Mutex<PageFeatures>,
    /// Announced captures.
    pub captures: AtomicUsize,
    /// Those of them that end by themselves.
    pub witnessed: Mutex<Vec<Weak<Notice>>>,
    /// Held while fencing all streams, so that no capture is announced meanwhile.
    pub announcing: Mutex<()>,
    /// Shared while a chunk is freed or unpinned, which an announcement waits for.
    pub freeing_chunks: RwLock<()>,
    /// Streams that other libraries may capture on without announcing it.
    pub watched_streams: Mutex<Vec<WeakStream>>,
    /// Whether the driver has turned out to have no fence on all streams.
    pub cannot_mark_all: AtomicBool,
    /// The captures so far whose graphs may still be launched, each with its number.
    pub graphs: Mutex<Vec<(u64, GraphLife)>>,
    pub captures_begun: AtomicU64,
    pub staging: Staging,
    leftovers: Mutex<Vec<Leftover>>,
    tenants: Mutex<Vec<Weak<dyn Tenant>>>,
    /// Keeps an adopted context alive, and so comes last.
    pub owner: OnceLock<Owner>,
}

/// A GPU, the host or a simulator. Clones are cheap and refer to the same device.
#[derive(Clone)]
pub struct Device {
    pub(super) shared: Arc<Shared>,
    /// The pool that calls and memory through this handle are also counted for.
    pub(super) account: Option<Arc<Tally>>,
}

/// A number that no other device or stream of this process has.
pub(super) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl Device {
    pub(super) fn new(backend: Arc<dyn Backend>) -> Self {
        let shared = Shared {
            id: unique_id(),
            generation: process::watch_forks(),
            shut_down: AtomicBool::new(false),
            resets: AtomicU32::new(0),
            peers: Default::default(),
            kept_streams: AtomicUsize::new(0),
            tally: Tally::default(),
            reservations: Mutex::default(),
            spare_events: Mutex::default(),
            page_features: Mutex::new(backend.paging().map(|paging| paging.features()).unwrap_or_default()),
            captures: AtomicUsize::new(0),
            witnessed: Mutex::default(),
            announcing: Mutex::new(()),
            freeing_chunks: RwLock::new(()),
            watched_streams: Mutex::default(),
            cannot_mark_all: AtomicBool::new(false),
            graphs: Mutex::default(),
            captures_begun: AtomicU64::new(0),
            staging: Staging::default(),
            leftovers: Mutex::default(),
            tenants: Mutex::default(),
            owner: OnceLock::new(),
            backend,
        };
        Self { shared: Arc::new(shared), account: None }
    }

    /// The GPU numbered `ordinal`, in its primary context: the one that the CUDA runtime and the frameworks
    /// use. The context is made on first use, and is made current only for the length of a call.
    ///
    /// The first call loads the driver, which can block for a second or more.
    pub fn cuda(ordinal: u32) -> Result<Self> {
        cuda::registry::primary(ordinal)
    }

    /// The GPU of the calling thread's current CUDA context, working in that context. A context has one device, so
    /// for a primary one this equals [`Device::cuda`]. Does not block.
    ///
    /// # Safety
    /// The context must outlive the device and everything made from it.
    pub unsafe fn cuda_current() -> Result<Self> {
        cuda::registry::current()
    }

    pub(crate) fn cuda_current_ordinal() -> Result<Option<u32>> {
        cuda::current_ordinal()
    }

    /// How many GPUs the CUDA driver sees. The first call loads the driver, which can block.
    pub fn cuda_count() -> Result<u32> {
        cuda::count()
    }

    /// A new device made of host memory, whose streams are worker threads. Does not block.
    pub fn host() -> Self {
        Self::new(Arc::new(host::Host::new()))
    }

    /// A source of host memory that `device` pins. Only its chunks are of use.
    pub(crate) fn pinned_by(device: &Self) -> Self {
        Self::new(Arc::new(host::Host::pinned_by(device)))
    }

    /// The first CUDA GPU if there is one, else the host. The first call loads the driver, which can block.
    pub fn auto() -> Self {
        Self::cuda(0).unwrap_or_else(|_| Self::host())
    }

    /// What the device is. Does not block.
    pub fn info(&self) -> &DeviceInfo {
        self.shared.backend.info()
    }

    /// Bytes that the driver has free, not counting what pools could release. Does not block.
    pub fn free_memory(&self) -> Result<u64> {
        self.call(|backend| backend.free_memory())
    }

    /// Totals over this device's pools. Does not block.
    pub fn stats(&self) -> DeviceStats {
        let tally = &self.shared.tally;
        let mut stats = DeviceStats {
            held_bytes: tally.held(),
            peak_held_bytes: tally.peak_held(),
            driver_calls: tally.calls(),
            ..DeviceStats::default()
        };
        for (live, peak) in self.tenants().iter().map(|tenant| tenant.live()) {
            stats.live_bytes += live;
            stats.peak_live_bytes += peak;
        }
        stats
    }

    /// A fence after the work queued so far on all streams. Fails during a capture. Does not block, except on
    /// drivers older than CUDA 12.5.
    pub fn fence(&self) -> Result<crate::Fence> {
        self.fence_all_streams()?.ok_or(Error::Capturing("waiting for the whole device"))
    }

    /// Blocks the host until all work queued on the device so far is done.
    pub fn synchronize(&self) -> Result<()> {
        self.fence()?.wait()
    }

    /// A handle whose calls and memory also count towards `account`.
    pub(crate) fn charging(&self, account: Arc<Tally>) -> Self {
        Self { shared: self.shared.clone(), account: Some(account) }
    }

    pub(super) fn tallies(&self) -> impl Iterator<Item = &Tally> {
        std::iter::once(&self.shared.tally).chain(self.account.as_deref())
    }

    /// Fails in a forked child, where any lock may be held by a thread that no longer exists.
    pub(crate) fn check_process(&self) -> Result<()> {
        if self.shared.generation == process::generation() { Ok(()) } else { Err(Error::Forked) }
    }

    pub(crate) fn check_same(&self, other: &Self) -> Result<()> {
        if self == other { Ok(()) } else { Err(Error::WrongDevice) }
    }

    /// Makes one driver call, unless the process has forked or the driver has shut down.
    pub(crate) fn call<T>(&self, call: impl FnOnce(&(dyn Backend + 'static)) -> Result<T>) -> Result<T> {
        self.check_process()?;
        assert_no_spin_lock();
        if self.shared.shut_down.load(Relaxed) {
            return Err(Error::ShutDown);
        }
        self.tallies().for_each(Tally::count_call);
        let result = call(&*self.shared.backend);
        if matches!(result, Err(Error::ShutDown)) {
            self.shared.shut_down.store(true, Relaxed);
        }
        result
    }

    /// Runs `release` now, and keeps it for [`Device::retry_leftovers`] if it fails. What it has captured
    /// stays alive, and so stays counted as held, until it succeeds.
    pub(crate) fn retire(&self, release: impl FnMut(&Device) -> Result<()> + Send + 'static) {
        // The failure is reported by the retry.
        let _ = self.attempt(Box::new(release));
    }

    /// Drops `memory` once all work queued so far is done. Blocks the host, unless a capture puts it off.
    pub(crate) fn retire_when_idle(&self, memory: impl Send + 'static) {
        self.retire(move |device| {
            let _kept = &memory;
            device.synchronize()
        });
    }

    /// Tries again to give back whatever the driver refused to take.
    pub(crate) fn retry_leftovers(&self) -> Result<()> {
        self.check_process()?;
        let leftovers = std::mem::take(&mut *lock(&self.shared.leftovers));
        let results: Vec<_> = leftovers.into_iter().map(|release| self.attempt(release)).collect();
        results.into_iter().collect()
    }

    fn attempt(&self, mut release: Leftover) -> Result<()> {
        match release(self) {
            Ok(()) | Err(Error::Forked | Error::ShutDown) => Ok(()),
            Err(error) => {
                lock(&self.shared.leftovers).push(release);
                if matches!(error, Error::Capturing(_)) { Ok(()) } else { Err(error) }
            }
        }
    }

    pub(crate) fn add_tenant(&self, tenant: Weak<dyn Tenant>) {
        let mut tenants = lock(&self.shared.tenants);
        tenants.retain(|tenant| tenant.strong_count() > 0);
        tenants.push(tenant);
    }

    pub(crate) fn tenants(&self) -> Vec<Arc<dyn Tenant>> {
        if self.check_process().is_err() {
            return Vec::new();
        }
        lock(&self.shared.tenants).iter().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.generation != process::generation() {
            // The backend's own locks and threads are the parent's.
            std::mem::forget((self.backend.clone(), self.owner.take()));
        } else if !self.shut_down.load(Relaxed) {
            self.staging.release(&*self.backend);
            for event in lock(&self.spare_events).drain(..) {
                if matches!(self.backend.destroy_event(event), Err(Error::ShutDown)) {
                    break;
                }
            }
        }
    }
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.shared, &other.shared)
    }
}

impl Eq for Device {}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.info().name)
    }
}
