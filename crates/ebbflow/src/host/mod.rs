//! Pools of host memory: the device pool's code, in chunk mode, over plain or pinned memory.
//!
//! The host is ordered with no stream, so a block goes back to that pool only once its transfers are done.

#[cfg(feature = "allocator-api2")]
mod allocator;
mod block;
mod buffer;
mod resets;
mod waiting;

pub use block::HostBlock;
pub use buffer::HostBuffer;

use crate::backend::pinner::Pinner;
use crate::pool::{Holdback, Policy};
use crate::{Amount, Config, Device, Error, Mode, OutOfMemory, Pool, Result, Stats, Stream};
use resets::Resets;
use std::fmt;
use std::num::NonZeroU8;
use std::sync::Arc;
use waiting::Waiting;

/// Blocks that one allocation finds still in use before it stops looking.
const PATIENCE: usize = 4;

struct Shared {
    waiting: Waiting,
    resets: Resets,
    pool: Pool,
    /// Last, so that it outlasts the pool.
    pinner: Option<Arc<Pinner>>,
}

/// A pool of plain or pinned host memory. Clones are cheap and refer to the same pool.
///
/// It lasts until it and all its blocks are dropped. If transfers are still running then, a thread waits for them
/// and frees the memory. Otherwise the last drop frees it, and unpinning may wait for the device.
#[derive(Clone)]
pub struct HostPool {
    shared: Arc<Shared>,
    /// Never has work. It gives this handle's blocks one lane.
    stream: Stream,
    fallback: Option<Arc<HostPool>>,
    /// What collections hold, by address.
    #[cfg(feature = "allocator-api2")]
    lent: Arc<crate::sync::Mutex<std::collections::HashMap<usize, HostBlock>>>,
}

impl HostPool {
    /// A pool of ordinary memory, which needs no GPU. Percentages in `config` are of the host's memory. Does not
    /// block.
    pub fn plain(config: &Config) -> Result<Self> {
        Self::over(&Device::host(), None, config)
    }

    /// A pool of page-locked memory near `device`, which every CUDA device, or that one OpenCL device, can copy to
    /// and from without blocking the host. Blocks only to pin a reserve.
    pub fn pinned(device: &Device, config: &Config) -> Result<Self> {
        device.check_process()?;
        let pinner = Pinner::new(device);
        let pool = Self::over(pinner.source(), Some(pinner.clone()), config)?;
        pool.used_by(device).map(|()| pool)
    }

    fn over(source: &Device, pinner: Option<Arc<Pinner>>, config: &Config) -> Result<Self> {
        // Settings meant for a GPU's pool should do here too.
        let config = Config { mode: config.mode.filter(|&mode| mode != Mode::Pages), overflow: None, ..config.clone() };
        let (pool, stream) = (Pool::open(source, &config, Policy::HOST)?, source.default_stream());
        let resets = Resets::after(pinner.as_deref().map_or(0, Pinner::resets));
        let shared = Arc::new(Shared { waiting: Waiting::default(), resets, pool, pinner });
        shared.pool.set_holdback(Arc::downgrade(&shared) as _)?;
        Ok(Self {
            shared,
            stream,
            fallback: None,
            #[cfg(feature = "allocator-api2")]
            lent: Arc::default(),
        })
    }

    /// A handle that gives plain memory when pinning fails or the limit is reached, which
    /// [`HostBlock::is_pinned`] shows. That memory is outside the limit and the stats. A plain pool is returned as
    /// it is. Does not block.
    #[must_use]
    pub fn or_pageable(mut self) -> Self {
        if self.shared.pinner.is_some() && self.fallback.is_none() {
            self.fallback = Self::plain(&Config::default()).ok().map(Arc::new);
        }
        self
    }

    /// A handle that keeps the rule of [`Stream::strict`]: what it frees serves the same `library` at once, and anyone
    /// else only after all work queued before the free, on each device that the pool is [used by](HostPool::used_by).
    /// Does not block.
    #[must_use]
    pub fn strict(&self, library: NonZeroU8) -> Self {
        Self { stream: self.stream.strict(library), ..self.clone() }
    }

    /// Says that work on `device` may use the blocks of [strict](HostPool::strict) handles. The device that a pool is
    /// pinned for counts anyway. Does not block.
    pub fn used_by(&self, device: &Device) -> Result<()> {
        self.shared.pool.add_user(device)
    }

    /// Allocates `bytes` that no transfer is using, aligned to 512. Zero bytes give an empty block.
    ///
    /// Blocks the host to pin or unpin memory, and for transfers on dropped blocks only when the alternative is to
    /// run out.
    pub fn alloc(&self, bytes: u64) -> Result<HostBlock> {
        self.alloc_aligned(bytes, 1)
    }

    pub(crate) fn alloc_aligned(&self, bytes: u64, alignment: u64) -> Result<HostBlock> {
        match (self.shared.alloc(bytes, alignment, &self.stream), &self.fallback) {
            (Ok(block), _) => Ok(HostBlock::new(block, self.shared.clone())),
            (Err(Error::OutOfMemory(_) | Error::Driver(_) | Error::Unsupported(_)), Some(fallback)) => {
                fallback.alloc_aligned(bytes, alignment)
            }
            (Err(error), _) => Err(error),
        }
    }

    /// The pool's figures. A dropped block that waits for a transfer is held, but not live. Does not block.
    pub fn stats(&self) -> Stats {
        let Shared { pool, waiting, .. } = &*self.shared;
        if pool.device().check_process().is_err() {
            return Stats::default();
        }
        let (mut stats, (blocks, bytes)) = (pool.stats(), waiting.totals());
        stats.live_bytes = stats.live_bytes.saturating_sub(bytes);
        stats.frees += blocks;
        stats
    }

    /// Gives all wholly free chunks back to the system, and returns how many bytes that was. Blocks the host until
    /// the transfers on dropped blocks are done.
    pub fn trim(&self) -> Result<u64> {
        Ok(self.settled()?.trim()? + self.fallback.as_ref().map_or(Ok(0), |fallback| fallback.trim())?)
    }

    /// The pool beneath, once the transfers on dropped blocks are done.
    pub(crate) fn settled(&self) -> Result<&Pool> {
        self.shared.pool.device().check_process()?;
        self.shared.waiting.wait_for_all().map(|()| &self.shared.pool)
    }

    /// Changes the limit, as [`Pool::set_limit`] does. If the pool holds more, it blocks as [`HostPool::trim`] does.
    pub fn set_limit(&self, limit: Option<Amount>) -> Result<()> {
        let Shared { pool, waiting, .. } = &*self.shared;
        pool.set_limit(limit)?;
        let stats = pool.stats();
        if stats.limit.is_some_and(|limit| stats.held_bytes > limit) {
            waiting.wait_for_all()?;
            pool.set_limit(limit)?;
        }
        Ok(())
    }
}

impl Shared {
    fn alloc(&self, bytes: u64, alignment: u64, stream: &Stream) -> Result<crate::Block> {
        self.pool.device().check_process()?;
        self.waiting.poll(PATIENCE);
        self.resets.notice(self.pinner.as_deref().map_or(0, Pinner::resets), &self.pool, stream)?;
        self.pool.alloc_aligned(bytes, alignment, stream)
    }
}

impl Holdback for Shared {
    fn let_go(&self, shortage: &OutOfMemory) -> Result<bool> {
        let needed = shortage.live.saturating_sub(self.waiting.totals().1).saturating_add(shortage.requested);
        let can_fit = needed <= shortage.limit.unwrap_or(shortage.device_total);
        Ok(can_fit && (self.waiting.poll(usize::MAX) || self.waiting.wait_for_oldest()?))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if self.pool.device().check_process().is_ok() {
            self.waiting.finish_in_background(self.pinner.clone());
        }
    }
}

impl fmt::Debug for HostPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostPool(on {:?})", self.shared.pool.device())
    }
}
