//! The ways to take a guard.

use super::forecast::Hint;
use super::guards::{Claim, DeviceGuard, HostGuard, HostRead, HostWrite};
use super::memory::Memory;
use super::residents::Residents;
use super::side::Place;
use super::state::State;
use super::{Access, Shared, Synced, waiting};
use crate::{Pool, Result, Stream};
use bytemuck::Pod;
use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

type Bounds = (Bound<usize>, Bound<usize>);

fn bounds(range: impl RangeBounds<usize>) -> Bounds {
    (range.start_bound().cloned(), range.end_bound().cloned())
}

/// Guards on the host.
impl<T: Pod> Synced<T> {
    /// The values in `range`. Blocks the host until they have arrived.
    pub fn read(&self, range: impl RangeBounds<usize>) -> Result<HostRead<'_, T>> {
        let range = bounds(range);
        waiting(|| self.try_read(range))
    }

    /// The values in `range`, to change. Blocks the host until they have arrived and no transfer is reading them.
    pub fn write(&mut self, range: impl RangeBounds<usize>) -> Result<HostWrite<'_, T>> {
        let (this, range) = (self.exclusive(), bounds(range));
        waiting(|| this.borrow(Access::Write, range, Place::Host)).map(HostWrite)
    }

    /// Like [`Synced::write`], but copies nothing: see [`Access::Overwrite`]. Blocks the host until no transfer is
    /// using the range.
    pub fn overwrite(&mut self, range: impl RangeBounds<usize>) -> Result<HostWrite<'_, T>> {
        let (this, range) = (self.exclusive(), bounds(range));
        waiting(|| this.borrow(Access::Overwrite, range, Place::Host)).map(HostWrite)
    }

    /// A guard that is `Send + 'static`. Blocks the host as [`Synced::read`] and [`Synced::write`] do.
    pub fn host_guard(&self, access: Access, range: impl RangeBounds<usize>) -> Result<HostGuard<T>> {
        let range = bounds(range);
        waiting(|| self.try_host_guard(access, range))
    }

    /// [`Synced::read`], [without waiting](Synced#not-waiting).
    pub fn try_read(&self, range: impl RangeBounds<usize>) -> Result<HostRead<'_, T>> {
        self.borrow(Access::Read, bounds(range), Place::Host).map(HostRead)
    }

    /// [`Synced::write`], [without waiting](Synced#not-waiting).
    pub fn try_write(&mut self, range: impl RangeBounds<usize>) -> Result<HostWrite<'_, T>> {
        self.exclusive().borrow(Access::Write, bounds(range), Place::Host).map(HostWrite)
    }

    /// [`Synced::overwrite`], [without waiting](Synced#not-waiting).
    pub fn try_overwrite(&mut self, range: impl RangeBounds<usize>) -> Result<HostWrite<'_, T>> {
        self.exclusive().borrow(Access::Overwrite, bounds(range), Place::Host).map(HostWrite)
    }

    /// [`Synced::host_guard`], [without waiting](Synced#not-waiting).
    pub fn try_host_guard(&self, access: Access, range: impl RangeBounds<usize>) -> Result<HostGuard<T>> {
        let claim = self.claim(access, bounds(range), Place::Host, Cow::Owned(self.state.clone()))?;
        Ok(HostGuard { claim, writes: access != Access::Read })
    }
}

/// Guards on a device. `pool` gives the memory if the device has no copy yet, or one that is too short. These queue
/// their copies and waits on `stream`, and block the host only for work on another device.
impl<T: Pod> Synced<T> {
    /// The values in `range`, for work on `stream` to read. Blocks the host only for another device.
    pub fn read_on(&self, range: impl RangeBounds<usize>, pool: &Pool, stream: &Stream) -> Result<DeviceGuard<'_, T>> {
        let range = bounds(range);
        waiting(|| self.try_read_on(range, pool, stream))
    }

    /// The values in `range`, for work on `stream` to change. Blocks the host only for another device.
    pub fn write_on(
        &mut self,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &Stream,
    ) -> Result<DeviceGuard<'_, T>> {
        let (this, range) = (self.exclusive(), bounds(range));
        waiting(|| this.borrow_on(Access::Write, range, pool, stream))
    }

    /// Like [`Synced::write_on`], but copies nothing: see [`Access::Overwrite`].
    pub fn overwrite_on(
        &mut self,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &Stream,
    ) -> Result<DeviceGuard<'_, T>> {
        let (this, range) = (self.exclusive(), bounds(range));
        waiting(|| this.borrow_on(Access::Overwrite, range, pool, stream))
    }

    /// A guard that is `Send + 'static`. Blocks the host only for another device.
    pub fn device_guard(
        &self,
        access: Access,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &Stream,
    ) -> Result<DeviceGuard<'static, T>> {
        let range = bounds(range);
        waiting(|| self.try_device_guard(access, range, pool, stream))
    }

    /// [`Synced::read_on`], [without waiting](Synced#not-waiting).
    pub fn try_read_on(
        &self,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &Stream,
    ) -> Result<DeviceGuard<'_, T>> {
        self.borrow_on(Access::Read, bounds(range), pool, stream)
    }

    /// [`Synced::device_guard`], [without waiting](Synced#not-waiting).
    pub fn try_device_guard(
        &self,
        access: Access,
        range: impl RangeBounds<usize>,
        pool: &Pool,
        stream: &Stream,
    ) -> Result<DeviceGuard<'static, T>> {
        let claim = self.claim(access, bounds(range), Place::Device(pool, stream), Cow::Owned(self.state.clone()))?;
        Ok(DeviceGuard::new(claim, stream))
    }
}

impl<T: Pod> Synced<T> {
    /// Queues on `stream` the copies that reading `range` there would need. Blocks the host only for another device.
    pub fn prefetch_to_device(&self, range: impl RangeBounds<usize>, pool: &Pool, stream: &Stream) -> Result<()> {
        self.prefetch(bounds(range), Place::Device(pool, stream), stream)
    }

    /// Queues the copies that reading `range` on the host would need: on `stream` for its own device's data, and
    /// else on the stream that wrote last. Blocks the host only while an earlier transfer is in the way that the
    /// stream cannot wait for, such as another device's.
    pub fn prefetch_to_host(&self, range: impl RangeBounds<usize>, stream: &Stream) -> Result<()> {
        self.prefetch(bounds(range), Place::Host, stream)
    }

    fn prefetch(&self, range: Bounds, place: Place<'_>, via: &Stream) -> Result<()> {
        let (span, _) = self.locate(range)?;
        place.check()?;
        if span.is_empty() {
            return Ok(());
        }
        let prepare = |state: &mut State| {
            if place.stream().is_some() {
                state.forecast.hint = Hint::Soon;
            }
            state.prepare(Access::Read, &span, place, Some(via))
        };
        waiting(|| self.at(place, prepare)).map(drop)
    }

    fn at<R>(&self, place: Place<'_>, action: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.with_memory(place, State::needs_memory, action)
    }

    /// Runs `action` under the lock. If it `needs` device memory, that is allocated outside: a pool may wait, spill
    /// this buffer, or call an out-of-memory handler that drops one of our guards.
    pub(super) fn with_memory<R>(
        &self,
        place: Place<'_>,
        needs: fn(&State, &Stream) -> bool,
        action: impl FnOnce(&mut State) -> Result<R>,
    ) -> Result<R> {
        let mut state = self.lock()?;
        if let Place::Device(pool, stream) = place
            && needs(&state, stream)
        {
            let this = state.this.clone();
            drop(state);
            let residents = Residents::of(pool, false)?;
            let ticket = residents.allocating.begin(&self.state);
            let memory = Memory::on_device(pool, (self.len * size_of::<T>(), align_of::<T>()), stream, &this);
            // With memory, the attempt ends under the lock, so that those who wait for it find the side there.
            let ticket = memory.is_ok().then_some(ticket);
            if ticket.is_none() {
                residents.allocating.wait_for_others(&self.state);
            }
            state = self.lock()?;
            drop(ticket);
            state.spare =
                memory.map(Some).or_else(|error| if needs(&state, stream) { Err(error) } else { Ok(None) })?;
        }
        let (result, _unused) = (action(&mut state), state.spare.take());
        drop(state);
        result
    }

    fn borrow(&self, access: Access, range: Bounds, place: Place<'_>) -> Result<Claim<'_, T>> {
        self.claim(access, range, place, Cow::Borrowed(&self.state))
    }

    fn borrow_on(&self, access: Access, range: Bounds, pool: &Pool, stream: &Stream) -> Result<DeviceGuard<'_, T>> {
        let claim = self.borrow(access, range, Place::Device(pool, stream))?;
        Ok(DeviceGuard::new(claim, stream))
    }

    fn claim<'a>(
        &self,
        access: Access,
        range: Bounds,
        place: Place<'_>,
        holder: Cow<'a, Shared>,
    ) -> Result<Claim<'a, T>> {
        let (span, len) = self.locate(range)?;
        place.check()?;
        let (mut lease, mut address) = (None, 0);
        if !span.is_empty() {
            (lease, address) = self.at(place, |state| {
                let key = state.open(access, &span, place, matches!(holder, Cow::Borrowed(_)))?;
                Ok((Some(key), state.sides[state.leases[key].side].memory.at(span.start)))
            })?;
        }
        Ok(Claim { state: holder, lease, address, len, values: PhantomData })
    }
}
