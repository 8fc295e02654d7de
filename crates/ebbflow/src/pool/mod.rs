//! The stream-ordered pool. `docs/architecture.md` explains how its parts fit together.

mod arena;
mod block;
mod config;
mod debug;
mod export;
mod fencing;
mod gather;
mod grow;
mod heap;
mod home;
mod hooks;
mod lanes;
mod miss;
mod origin;
mod pack;
mod plan;
mod policy;
mod quick;
mod reclaim;
mod release;
mod remap;
mod routing;
mod runs;
mod sleep;
mod state;
mod stats;
#[cfg(test)]
mod tests;
mod views;
mod watch;

pub use arena::{Arena, Capture, Route};
pub use block::{Block, Region};
pub use config::{Config, Mode};
pub use debug::{Finding, Misuse};
pub use export::{Export, Import, SharedPage};
pub use hooks::{Hook, Verdict};
pub use origin::CallSite;
pub(crate) use pack::{Cargo, Haul, Move};
pub(crate) use reclaim::{Reclaimer, Shortage};
pub use sleep::{Contents, TagStats};
pub use stats::Stats;
#[cfg(feature = "trace")]
pub(crate) use watch::{Deed, Observer, Sighting};

use crate::backend::device::Tenant;
use crate::backend::memory::Tally;
use crate::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};
use crate::{Amount, Device, Error, Result, Stream};
use block::Berth;
use config::bytes_of;
use ebbflow_base::fit::NodeId;
use fencing::Scope;
use heap::{ArenaId, ArenaState, Class, MAIN_ARENA};
use home::Home;
use miss::Miss;
use plan::Terms;
use release::Heaps;
use state::State;
use std::fmt;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;

/// What a pool has besides its locked state.
struct Core {
    home: &'static Home,
    /// Counts what it does in `tally`.
    device: Device,
    tally: Arc<Tally>,
    mode: Mode,
    alignment: u64,
    /// The smallest page, or the step that chunks grow by.
    granule: u64,
    headroom: u64,
    max_idle: Option<u64>,
    /// Shared while memory is between the driver and the books. Hits and frees do not take it.
    remap_gate: RwLock<()>,
    spills: bool,
    watch: watch::Watch,
    debug: Option<debug::Debug>,
    reclaiming: reclaim::Reclaiming,
    handlers: Mutex<hooks::Handlers>,
}

/// Closes the pool when the last `Pool` is dropped.
struct Handle {
    core: Arc<Core>,
    /// As the user gave it, so that their own calls are not counted as the pool's.
    device: Device,
}

/// A stream-ordered memory pool on one device. Clones are cheap and refer to the same pool.
///
/// It takes nothing before its first use, unless a reserve is set, and has no thread of its own. It lasts until
/// it and all its blocks are dropped; the last of those drops blocks the host until the work on them is done.
#[derive(Clone)]
pub struct Pool {
    home: &'static Home,
    /// The alignment less one.
    mask: u64,
    handle: Arc<Handle>,
}

impl Pool {
    /// A pool with the default settings and those in `EBBFLOW_CONF`. Blocks as [`Pool::with_config`] does.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_config(device, &Config::from_env()?)
    }

    /// A pool with exactly these settings. Blocks on the files of a recording, and a GPU's first pool makes the context
    /// to try whether pages work.
    pub fn with_config(device: &Device, config: &Config) -> Result<Self> {
        device.check_process()?;
        let info = device.info();
        let bytes = |key, amount| bytes_of(key, amount, info.total_memory);
        let page_size = info
            .page_size
            .filter(|_| matches!(config.mode, None | Some(Mode::Pages)) && device.usable_page_features().is_some());
        let mode = match (config.mode, page_size) {
            (Some(Mode::Pages), None) => return Err(Error::Unsupported(format!("{} cannot map pages", info.name))),
            (Some(mode), _) => mode,
            (None, Some(_)) => Mode::Pages,
            (None, None) => Mode::Chunks,
        };
        let (limit, reserve) = (bytes("limit", config.limit)?, bytes("reserve", config.reserve)?.unwrap_or(0));
        if reserve > limit.unwrap_or(u64::MAX) || reserve > 0 && mode == Mode::Off {
            let reason = "it is more than the limit, or pooling is off".into();
            return Err(Error::Setting { key: "reserve".into(), reason });
        }
        let tally = Arc::<Tally>::default();
        let core = Arc::new(Core {
            device: device.charging(tally.clone()),
            tally,
            mode,
            alignment: info.alignment,
            granule: page_size.unwrap_or(policy::GRANULE),
            headroom: bytes("headroom", config.headroom)?.unwrap_or(0),
            max_idle: if mode == Mode::Off { Some(0) } else { bytes("max_idle", config.max_idle)? },
            remap_gate: RwLock::new(()),
            spills: config.spill,
            watch: Default::default(),
            debug: config.debug.then(|| debug::Debug::new(device)),
            reclaiming: Default::default(),
            handlers: Mutex::default(),
            home: Home::occupy(State::new(limit, reserve)),
        });
        let mut state = core.home.lock();
        state.core = Some(core.clone());
        state.refresh(&core);
        drop(state);
        device.add_tenant(Arc::downgrade(&core) as Weak<dyn Tenant>);
        if config.debug {
            core.report_at_exit();
        }
        let pool = Self {
            home: core.home,
            mask: core.alignment - 1,
            handle: Arc::new(Handle { core, device: device.clone() }),
        };
        if reserve > info.total_memory {
            return Err(pool.handle.core.out_of_memory(reserve));
        }
        pool.handle.core.take_reserve(reserve)?;
        #[cfg(feature = "trace")]
        pool.record_as_set(config)?;
        #[cfg(not(feature = "trace"))]
        if config.record.is_some() {
            return Err(Error::Unsupported("recording needs the crate's feature `trace`".into()));
        }
        Ok(pool)
    }

    /// The device that the memory is on.
    pub fn device(&self) -> &Device {
        &self.handle.device
    }

    /// How the pool gets its memory.
    pub fn mode(&self) -> Mode {
        self.handle.core.mode
    }

    /// Allocates `bytes`, usable by work queued on `stream` from now on. Zero bytes give an empty block.
    ///
    /// If the stream has freed enough before, this makes no driver call. It blocks the host only to release
    /// chunks, or when the alternative is to run out of memory.
    #[inline(always)]
    #[track_caller]
    pub fn alloc(&self, bytes: u64, stream: &Stream) -> Result<Block> {
        // This is zero, and so falls through, both for no bytes and for a size that wraps.
        let len = bytes.wrapping_add(self.mask) & !self.mask;
        if len != 0 {
            let berth = Berth::new(stream.lane_hint().load(Relaxed) as usize, Class::of(len));
            let (node, address) = self.home.hit(berth, stream.key(), bytes, len);
            if node != NodeId::NONE {
                return Ok(Block::new(self.home, address, bytes, node, berth, None));
            }
        }
        // Unpacking keeps a hit's block in registers: it would otherwise share this result's place in memory.
        Ok(self.alloc_slowly(bytes, 1, stream)?.repack())
    }

    /// Like [`Pool::alloc`], at a multiple of `alignment`, which is a power of two. Every block is aligned to
    /// [`DeviceInfo::alignment`](crate::DeviceInfo::alignment) anyway.
    #[track_caller]
    pub fn alloc_aligned(&self, bytes: u64, alignment: u64, stream: &Stream) -> Result<Block> {
        let is_met_anyway = alignment.is_power_of_two() && alignment <= self.mask + 1;
        if is_met_anyway { self.alloc(bytes, stream) } else { self.alloc_slowly(bytes, alignment, stream) }
    }

    #[inline(never)]
    #[track_caller]
    fn alloc_slowly(&self, bytes: u64, alignment: u64, stream: &Stream) -> Result<Block> {
        self.core()?.alloc(bytes, alignment, Some(stream), None)
    }

    /// Allocates memory that no queued work uses, for callers that name no stream. Its free is ordered after all
    /// streams. Blocks the host rather than hold more than 1.5 times the live peak.
    #[track_caller]
    pub fn alloc_idle(&self, bytes: u64) -> Result<Block> {
        self.core()?.alloc(bytes, 1, None, None)
    }

    /// A new, empty arena. Does not block.
    pub fn arena(&self) -> Result<Arena> {
        let state = &mut *self.core()?.home.lock();
        Ok(Arena::new(self.clone(), state.arenas.insert(ArenaState::new(&mut state.fit))))
    }

    /// The arena that allocations go to when no route applies.
    pub fn main_arena(&self) -> Arena {
        Arena::new(self.clone(), MAIN_ARENA)
    }

    /// Gives all wholly free pages and chunks back to the driver, the reserve included, and returns how many
    /// bytes that was. Blocks the host until the work on freed blocks is done.
    pub fn trim(&self) -> Result<u64> {
        self.core()?.empty_quarantine()?;
        self.core()?.wait_for_frees()?;
        self.trim_idle()
    }

    /// Like [`Pool::trim`], but leaves memory whose work is unfinished. Blocks the host only to release chunks.
    pub fn trim_idle(&self) -> Result<u64> {
        let core = self.core()?;
        core.poll(Scope::Everything)?;
        let mut state = core.home.lock();
        state.reserve = 0;
        state.counts.reset_policy_peak();
        drop(state);
        let released = core.tidy(Heaps::All);
        core.device.retry_leftovers()?;
        Ok(released)
    }

    /// Changes the limit. If the pool holds more, it releases free memory, blocking the host as [`Pool::trim`]
    /// does. Live blocks are never taken away, so it may stay above a new limit, but then it does not grow.
    pub fn set_limit(&self, limit: Option<Amount>) -> Result<()> {
        let core = self.core()?;
        let limit = bytes_of("limit", limit, core.device.info().total_memory)?;
        let mut state = core.home.lock();
        state.limit = limit;
        state.refresh(core);
        drop(state);
        let excess = || core.tally.held().saturating_sub(limit.unwrap_or(u64::MAX));
        if excess() > 0 {
            core.empty_quarantine()?;
            core.wait_for_frees()?;
            core.release(Heaps::All, excess());
        }
        Ok(())
    }

    fn core(&self) -> Result<&Core> {
        if self.home.is_inherited() { Err(Error::Forked) } else { Ok(&self.handle.core) }
    }
}

impl Core {
    fn reuses(&self) -> bool {
        self.mode != Mode::Off
    }

    fn remapping(&self) -> RwLockReadGuard<'_, ()> {
        self.remap_gate.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for other threads to finish mapping and releasing, and keeps them from starting.
    fn alone(&self) -> RwLockWriteGuard<'_, ()> {
        self.remap_gate.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn terms(&self, arena: ArenaId, bytes: u64, len: u64) -> Terms {
        let paged = self.mode == Mode::Pages;
        Terms {
            arena,
            class: Class::of(len),
            bytes,
            len,
            cap: u64::MAX,
            paged,
            may_gather: true,
            may_remap: true,
            frugal: false,
            generous: false,
        }
    }

    /// The bytes that a request takes up.
    fn footprint(&self, bytes: u64, alignment: u64) -> Result<u64> {
        if !alignment.is_power_of_two() {
            return Err(Error::InvalidArgument(format!("an alignment of {alignment} is not a power of two")));
        }
        // With pooling off the size is exact, so that a checker sees an overrun by one byte.
        let step = if self.reuses() { self.alignment } else { 1 };
        let padded =
            u128::from(bytes).next_multiple_of(step.into()) + u128::from(alignment.saturating_sub(self.alignment));
        let largest = self.device.info().largest_block;
        u64::try_from(padded)
            .ok()
            .filter(|&len| len <= largest)
            .ok_or(Error::TooLarge { requested: bytes.into(), largest })
    }

    #[track_caller]
    fn alloc(&self, bytes: u64, alignment: u64, stream: Option<&Stream>, arena: Option<ArenaId>) -> Result<Block> {
        if self.is_watched() && bytes > 0 {
            let request = watch::Request { bytes, alignment, stream, arena, address: None };
            return self.alloc_watched(request, Location::caller());
        }
        let len = self.footprint(bytes, alignment)?;
        if bytes == 0 {
            return Ok(Block::EMPTY);
        }
        Ok(Miss::new(self, bytes, len, stream, arena)?.serve()?.align_past(0, alignment))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let core = &self.core;
        if core.home.is_inherited() {
            return;
        }
        let mut state = core.home.lock();
        (state.closed, state.reserve) = (true, 0);
        state.refresh(core);
        drop(state);
        core.debug.iter().for_each(|debug| debug.close(core));
        let mut state = core.home.lock();
        let _core = state.core_or_last();
        let outlived = state.core.is_some();
        drop(state);
        if outlived && core.poll(Scope::Everything).is_ok() {
            core.tidy(Heaps::All);
        }
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        if self.home.is_inherited() {
            return;
        }
        let settled = self.wait_for_frees().is_ok() && self.home.lock().outstanding(Scope::Everything).is_empty();
        let state = self.home.vacate();
        if !settled {
            return self.device.retire_when_idle(state);
        }
        drop(state);
        // There is nobody left to report to. What still fails stays for the device's other pools to retry.
        let _ = self.device.retry_leftovers();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} on {:?})", self.mode(), self.device())
    }
}
