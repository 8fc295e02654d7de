//! One array with copies on the host and on devices. `docs/synced.md` is its manual.

mod access;
mod allocating;
mod compact;
mod forecast;
mod guards;
mod lock;
mod memory;
mod placing;
mod ranges;
mod residents;
mod side;
mod spill;
mod state;
mod transfer;
mod uses;

pub use compact::Compaction;
pub use guards::{DeviceGuard, HostGuard, HostRead, HostWrite};
pub use memory::KeepAlive;

use crate::buffer::resolve;
use crate::sync::{Arc, MutexGuard, Weak};
use crate::{Device, Error, HostPool, Result, Stream};
use bytemuck::Pod;
use lock::StateLock;
use ranges::Span;
use side::Place;
use state::State;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;

type Shared = Arc<StateLock>;

/// What a guard is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// The range is made current here, and stays current elsewhere.
    Read,
    /// The range is made current here, and becomes stale elsewhere.
    Write,
    /// Like `Write`, but nothing is copied. Values that are not written are zero or earlier values of this buffer.
    Overwrite,
}

/// Where all of a range is current, counting copies that are queued. Values never touched are current nowhere.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Current {
    /// Whether the host has it.
    pub host: bool,
    /// The devices that have it.
    pub devices: Vec<Device>,
}

/// A [`Synced`] buffer's figures at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SyncedStats {
    /// Bytes copied from the host to devices.
    pub uploaded_bytes: u64,
    /// Bytes copied from devices to the host.
    pub downloaded_bytes: u64,
    /// The number of those copies.
    pub transfers: u64,
    /// Times that a device's side was taken away to make room.
    pub spills: u64,
    /// The size of the host's side.
    pub host_bytes: u64,
    /// The size of the devices' sides together.
    pub device_bytes: u64,
    /// Separate current ranges on record, over all sides.
    pub ranges: usize,
}

/// An array of `T` with a copy, or *side*, on the host and on any number of devices.
///
/// A side is allocated when it is first used, and values start as zero. Addresses are lent only through guards,
/// so the buffer knows which ranges are stale, copies only those, and orders streams by itself. Ranges count values.
///
/// ```
/// use ebbflow::{Config, Device, HostPool, Pool, Synced};
///
/// let device = Device::host();
/// let (pool, stream) = (Pool::new(&device)?, device.create_stream()?);
/// let mut data = Synced::<f32>::new(&HostPool::pinned(&device, &Config::default())?, 1000)?;
///
/// data.write(..)?.fill(1.0);
/// drop(data.read_on(.., &pool, &stream)?); // hand the guard's `address()` to a kernel
/// data.write(..10)?.fill(2.0);
/// drop(data.read_on(.., &pool, &stream)?);
/// assert_eq!(data.stats().uploaded_bytes, 4000 + 40);
/// # Ok::<(), ebbflow::Error>(())
/// ```
///
/// Guards whose ranges overlap may be open together only if all of them read. Where the borrow checker cannot see
/// a clash, the later call fails with [`Error::Guarded`]. After any error the data is intact and the call can be
/// repeated. Dropping the buffer frees its sides once the work on them is done, and blocks the host only as
/// dropping their blocks does.
///
/// # Not waiting
/// Where another call would wait for queued work, a `try_` form queues what it can and fails with
/// [`Error::WouldBlock`], which holds the fence to await before trying again. Any call that allocates a side can
/// block as its pool's `alloc` does, and a driver may block on copies of host memory that is not pinned.
pub struct Synced<T> {
    state: Shared,
    len: usize,
    _values: PhantomData<T>,
}

impl<T: Pod> Synced<T> {
    /// `len` zeros, whose host side will come from `host_pool`. Allocates nothing and does not block.
    pub fn new(host_pool: &HostPool, len: usize) -> Result<Self> {
        let bytes = Self::bytes_of(len)?;
        let state = |this: &Weak<_>| State {
            this: this.clone(),
            host_pool: host_pool.clone(),
            bytes,
            alignment: align_of::<T>(),
            anchored: false,
            sides: Vec::new(),
            leases: slab::Slab::new(),
            moved: SyncedStats::default(),
            forecast: Default::default(),
            retired_uses: Default::default(),
            spare: None,
        };
        Ok(Self { state: Arc::new_cyclic(|this| StateLock::new(state(this))), len, _values: PhantomData })
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Changes the length. Values that remain are kept and new ones are zero. A side keeps its memory, or if that
    /// is too short moves when it is next used. Fails if an owned guard is open, or an anchored or adopted side
    /// would have to move. Does not block.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        self.exclusive().lock()?.resize(Self::bytes_of(len)?)?;
        self.len = len;
        Ok(())
    }

    /// Gives back the memory that sides have beyond the length, by moving them. Adopted sides stay. Fails if an
    /// owned guard is open or an anchored side would move. Blocks the host until downloads are done.
    pub fn shrink_to_fit(&mut self) -> Result<()> {
        let this = self.exclusive();
        while let Some((pool, stream)) = waiting(|| this.lock()?.shrink_on_host())? {
            let place = Place::Device(&pool, &stream);
            place.check()?;
            waiting(|| this.with_memory(place, State::is_loose_on, |state| state.shrink_at(place)))?;
        }
        Ok(())
    }

    /// While it is anchored it is neither compacted nor spilled, and the addresses that guards give stay the same
    /// unless other memory is adopted. Using one without a guard is still neither tracked nor ordered. Does not block.
    pub fn set_anchored(&self, anchored: bool) {
        if let Ok(mut state) = self.lock()
            && std::mem::replace(&mut state.anchored, anchored)
        {
            state.sides.iter().for_each(|side| side.memory.note_lent());
        }
    }

    /// Whether it is [anchored](Synced::set_anchored). Does not block.
    pub fn is_anchored(&self) -> bool {
        self.lock().is_ok_and(|state| state.anchored)
    }

    /// Makes the `len` values at `values` the host's side, and the only current copy. They are never freed. Fails
    /// if they are too few or misaligned, or an owned guard is open. Does not block.
    ///
    /// # Safety
    /// The memory must be initialised, writable, and no part of a side that ebbflow allocated. It must stay valid,
    /// and be used only as guards allow, until the buffer and its guards are dropped or other memory is adopted in
    /// its place, and until the work queued on it is done: see [`Synced::synchronize`].
    #[allow(unsafe_code)]
    pub unsafe fn adopt_host(&mut self, values: *mut T, len: usize) -> Result<()> {
        self.exclusive().lock()?.adopt(values.expose_provenance() as u64, Self::bytes_of(len)?, None)
    }

    /// Like [`Synced::adopt_host`], for `len` values on the device of `stream`. Does not block.
    ///
    /// # Safety
    /// As for [`Synced::adopt_host`], once the work now queued on `stream` is done.
    #[allow(unsafe_code)]
    pub unsafe fn adopt_device(&mut self, address: u64, len: usize, stream: &Stream) -> Result<()> {
        side::check_runs(stream)?;
        self.exclusive().lock()?.adopt(address, Self::bytes_of(len)?, Some(stream))
    }

    /// Blocks the host until all transfers, and the work of all guards that have ended, are done.
    pub fn synchronize(&mut self) -> Result<()> {
        let this = self.exclusive();
        waiting(|| {
            let State { sides, retired_uses, .. } = &mut *this.lock()?;
            let mut all = sides.iter_mut().map(|side| &mut side.uses).chain([retired_uses]);
            all.try_for_each(|uses| uses.order(&uses::EVERYTHING, true, None))
        })
    }

    /// Where `range` can be read with no further copy. Does not block.
    pub fn current(&self, range: impl RangeBounds<usize>) -> Result<Current> {
        let (span, _) = self.locate(range)?;
        let mut current = Current::default();
        for side in self.lock()?.sides.iter().filter(|side| side.fresh.covers(&span)) {
            current.host |= side.device().is_none();
            current.devices.extend(side.device().cloned());
        }
        Ok(current)
    }

    /// The buffer's figures. Does not block.
    pub fn stats(&self) -> SyncedStats {
        let Ok(state) = self.lock() else { return SyncedStats::default() };
        let mut stats = SyncedStats { ranges: state.range_count(), ..state.moved };
        for side in &state.sides {
            let total = if side.device().is_some() { &mut stats.device_bytes } else { &mut stats.host_bytes };
            *total += side.memory.capacity as u64;
        }
        stats
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        let mut state = self.state.lock()?;
        state.close_leaked(false);
        state.notice_discards();
        Ok(state)
    }

    /// Uses the proof that no guard borrows the buffer.
    fn exclusive(&mut self) -> &Self {
        if let Ok(mut state) = self.state.lock() {
            state.close_leaked(true);
        }
        self
    }

    fn bytes_of(len: usize) -> Result<usize> {
        let (requested, largest) = (len as u128 * size_of::<T>() as u128, isize::MAX as u64);
        if requested > largest.into() { Err(Error::TooLarge { requested, largest }) } else { Ok(requested as usize) }
    }

    /// The bytes of `range`, and how many values they are.
    fn locate(&self, range: impl RangeBounds<usize>) -> Result<(Span, usize)> {
        let range = resolve(range, self.len)?;
        Ok((range.start * size_of::<T>()..range.end * size_of::<T>(), range.len()))
    }
}

/// Repeats `attempt`, waiting in between with no lock held, so that other threads' `try_` forms never wait.
fn waiting<R>(mut attempt: impl FnMut() -> Result<R>) -> Result<R> {
    loop {
        match attempt() {
            Err(Error::WouldBlock(fence)) => fence.wait()?,
            result => return result,
        }
    }
}

impl<T> Drop for Synced<T> {
    /// Frees the sides while pools can still reach the buffer, so that one that is short of memory waits for that.
    fn drop(&mut self) {
        if let Some(mut state) = self.state.try_lock().filter(|state| state.leases.is_empty()) {
            state.sides.clear();
        }
    }
}

impl<T> fmt::Debug for Synced<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Synced({} values)", self.len)
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/synced.md")]
struct Manual;
