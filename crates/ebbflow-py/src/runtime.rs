//! The process's pools, one for each GPU, which all libraries share.

use crate::unforked::Unforked;
use ebbflow::sim::{Sim, SimConfig};
use ebbflow::{Amount, Block, Config, Device, Error, Mode, Pool, Result, Stats, Stream};
use std::collections::BTreeMap;
use std::num::NonZeroU8;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

const MOST_DEVICES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Library {
    Torch,
    Cupy,
    Numba,
}

impl Library {
    pub const ALL: [(Self, &str); 3] = [(Self::Torch, "torch"), (Self::Cupy, "cupy"), (Self::Numba, "numba")];

    /// What tells its strict streams and pinned blocks from those of the others.
    pub fn number(self) -> NonZeroU8 {
        NonZeroU8::MIN.saturating_add(self as u8)
    }

    pub fn named(name: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|(_, known)| *known == name);
        found.map(|(library, _)| library).ok_or_else(|| Error::InvalidArgument(format!("no library {name:?}")))
    }
}

/// Who set a cap: a library, or with `None` the user.
pub type Source = Option<Library>;

#[derive(Default)]
pub struct Usage {
    pub live: AtomicU64,
    pub peak_live: AtomicU64,
    pub allocations: AtomicU64,
}

/// An open pool. It is never dropped, so nothing has to wait for the GPU at exit.
pub struct Gpu {
    pub pool: Pool,
    pub ordinal: u32,
    /// The limit in `EBBFLOW_CONF`.
    configured_limit: Option<Amount>,
    pub usage: [Usage; 3],
    /// The live and held peaks from before PyTorch last reset them.
    earlier_peaks: [AtomicU64; 2],
    /// Streams that are never destroyed, by handle, and as each library allocates on them.
    lasting_streams: Mutex<BTreeMap<(usize, Option<Library>), Stream>>,
}

struct Settings {
    mode: Option<Mode>,
    /// By source and device. One for a device comes before one for all, and `None` lifts the cap.
    caps: BTreeMap<(Source, Option<u32>), Option<Amount>>,
}

static SETTINGS: Mutex<Settings> = Mutex::new(Settings { mode: None, caps: BTreeMap::new() });
static GPUS: [Unforked<Gpu>; MOST_DEVICES] = [const { Unforked::new() }; MOST_DEVICES];
/// The number and size of simulated devices.
static SIMULATED: OnceLock<(u32, u64)> = OnceLock::new();

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Settings {
    fn cap(&self, source: Source, ordinal: u32) -> Option<Option<Amount>> {
        self.caps.get(&(source, Some(ordinal))).or(self.caps.get(&(source, None))).copied()
    }

    /// The lowest cap on a device with `total` bytes.
    fn limit(&self, ordinal: u32, total: u64, configured: Option<Amount>) -> Option<Amount> {
        let libraries = Library::ALL.map(|(library, _)| self.cap(Some(library), ordinal).flatten());
        let caps = libraries.into_iter().chain([self.cap(None, ordinal).unwrap_or(configured)]).flatten();
        caps.filter_map(|cap| cap.bytes_of(total).ok()).min().map(Amount::Bytes)
    }
}

/// The pools that this process has opened. Those inherited through a fork do not count.
pub fn open_gpus() -> impl Iterator<Item = &'static Gpu> {
    GPUS.iter().filter_map(Unforked::own)
}

/// The open pool of `device`, or with `None` all that are open.
pub fn chosen_gpus(device: Option<u32>) -> impl Iterator<Item = &'static Gpu> {
    open_gpus().filter(move |gpu| device.is_none_or(|device| device == gpu.ordinal))
}

/// Sets the mode of pools yet to open, and checks the environment.
pub fn configure(mode: Option<&str>) -> Result<()> {
    Config::from_env()?;
    let Some(mode) = mode else { return Ok(()) };
    let mode = format!("mode={}", mode.replace(',', ";")).parse::<Config>()?.mode;
    if let Some(gpu) = open_gpus().find(|gpu| mode.is_some_and(|mode| mode != gpu.pool.mode())) {
        let open = gpu.pool.mode();
        return Err(Error::Unsupported(format!(
            "changing the mode of a pool in use ({open}); set it before first use"
        )));
    }
    lock(&SETTINGS).mode = mode;
    Ok(())
}

pub fn simulate(devices: u32, memory: u64) {
    SIMULATED.get_or_init(|| (devices, memory));
}

/// Whether there is a GPU, real or simulated. Loads the driver, which can block.
pub fn has_gpu() -> bool {
    SIMULATED.get().map_or_else(|| Device::cuda_count().unwrap_or(0), |&(count, _)| count) > 0
}

/// Sets one source's cap. Blocks the host if memory has to go back.
pub fn set_cap(source: Source, cap: Option<Amount>, device: Option<u32>) -> Result<()> {
    cap.map(|cap| cap.bytes_of(0)).transpose()?;
    let mut settings = lock(&SETTINGS);
    settings.caps.retain(|(other, _), _| device.is_some() || *other != source);
    settings.caps.insert((source, device), cap);
    drop(settings);
    open_gpus().try_for_each(Gpu::apply_caps)
}

impl Gpu {
    /// The pool of GPU `ordinal`, which starts CUDA on first use.
    #[inline]
    pub fn get(ordinal: u32) -> Result<&'static Self> {
        let slot = GPUS.get(ordinal as usize).ok_or_else(|| Error::Unavailable(format!("no device cuda:{ordinal}")))?;
        slot.get()?.map_or_else(|| Self::open(ordinal, slot), Ok)
    }

    /// The pool of GPU `ordinal`, if this process has opened it.
    pub fn if_open(ordinal: u32) -> Option<&'static Self> {
        GPUS.get(ordinal as usize)?.own()
    }

    /// Like [`Gpu::get`], for a call that allocates or that freezes an arena: the thread's tag applies.
    #[inline]
    pub fn for_allocating(ordinal: u32) -> Result<&'static Self> {
        let gpu = Self::get(ordinal)?;
        crate::graphs::catch_up();
        crate::sleep::follow_tag(gpu).map(|()| gpu)
    }

    #[cold]
    fn open(ordinal: u32, slot: &'static Unforked<Self>) -> Result<&'static Self> {
        let settings = lock(&SETTINGS);
        if let Some(gpu) = slot.get()? {
            return Ok(gpu);
        }
        let device = match SIMULATED.get().copied() {
            None => Device::cuda(ordinal)?,
            Some((count, _)) if ordinal >= count => return Err(Error::Unavailable(format!("no device sim:{ordinal}"))),
            Some((_, memory)) => {
                let mut config = SimConfig::default();
                (config.ordinal, config.memory, config.runs_at_once) = (ordinal, memory, true);
                Sim::new(config).device().clone()
            }
        };
        let mut config = Config::from_env()?;
        let configured_limit = config.limit;
        config.mode = settings.mode.or(config.mode);
        config.limit = settings.limit(ordinal, device.info().total_memory, configured_limit);
        let pool = Pool::with_config(&device, &config)?;
        let gpu = slot.set(Self {
            pool,
            ordinal,
            configured_limit,
            usage: Default::default(),
            earlier_peaks: Default::default(),
            lasting_streams: Mutex::default(),
        });
        crate::pinned::follow_gpus().map(|()| gpu)
    }

    fn apply_caps(&self) -> Result<()> {
        let total = self.pool.device().info().total_memory;
        let limit = lock(&SETTINGS).limit(self.ordinal, total, self.configured_limit);
        self.pool.set_limit(limit)
    }

    /// The share of the device that `source` has capped the pool at.
    pub fn share_of(&self, source: Source) -> f64 {
        match lock(&SETTINGS).cap(source, self.ordinal).flatten() {
            Some(Amount::Percent(percent)) => percent / 100.0,
            Some(Amount::Bytes(bytes)) => bytes as f64 / self.pool.device().info().total_memory as f64,
            _ => 1.0,
        }
    }

    /// The stream behind `handle`. Once it has been called `lasting`, it takes the pool's quick path.
    ///
    /// # Safety
    /// `handle` is a stream of this GPU: for good if `lasting`, and otherwise whenever the result is used.
    pub unsafe fn stream(&self, handle: usize, lasting: bool) -> Stream {
        let mut known = lock(&self.lasting_streams);
        match known.get(&(handle, None)) {
            Some(stream) => stream.clone(),
            None if lasting || handle == 0 => {
                // SAFETY: the caller says that it is never destroyed.
                known.entry((handle, None)).or_insert(unsafe { Stream::adopt(self.pool.device(), handle, ()) }).clone()
            }
            // SAFETY: passed on to the caller.
            None => unsafe { Stream::borrow(self.pool.device(), handle) },
        }
    }

    /// The same stream for `library` to allocate on, under the rule of its own allocator.
    ///
    /// # Safety
    /// As for [`Gpu::stream`].
    pub unsafe fn strict_stream(&self, library: Library, handle: usize, lasting: bool) -> Stream {
        if let Some(stream) = lock(&self.lasting_streams).get(&(handle, Some(library))) {
            return stream.clone();
        }
        // SAFETY: passed on to the caller.
        let strict = unsafe { self.stream(handle, lasting) }.strict(library.number());
        let mut known = lock(&self.lasting_streams);
        if known.contains_key(&(handle, None)) {
            known.entry((handle, Some(library))).or_insert_with(|| strict.clone());
        }
        strict
    }

    /// Statistics whose peaks cover the life of the process.
    pub fn lifetime_stats(&self) -> Stats {
        let mut stats = self.pool.stats();
        stats.peak_live_bytes = stats.peak_live_bytes.max(self.earlier_peaks[0].load(Relaxed));
        stats.peak_held_bytes = stats.peak_held_bytes.max(self.earlier_peaks[1].load(Relaxed));
        stats
    }

    pub fn reset_peaks(&self) {
        let stats = self.pool.stats();
        self.earlier_peaks[0].fetch_max(stats.peak_live_bytes, Relaxed);
        self.earlier_peaks[1].fetch_max(stats.peak_held_bytes, Relaxed);
        self.pool.reset_peaks();
    }

    /// Counts `block` as `library`'s for as long as the result lives.
    pub fn count(&'static self, library: Library, block: &Block) -> Counted {
        let usage = &self.usage[library as usize];
        let live = usage.live.fetch_add(block.len(), Relaxed) + block.len();
        usage.peak_live.fetch_max(live, Relaxed);
        usage.allocations.fetch_add(u64::from(!block.is_empty()), Relaxed);
        Counted { usage, bytes: block.len() }
    }
}

pub struct Counted {
    usage: &'static Usage,
    bytes: u64,
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.usage.live.fetch_sub(self.bytes, Relaxed);
    }
}
