//! The synced buffers that have a side in one pool, which is whom the pool asks for room.

use super::Shared;
use super::allocating::Allocating;
use super::forecast::Clock;
use super::lock::StateLock;
use super::side::Side;
use super::state::State;
use crate::backend::lock;
use crate::pool::{Reclaimer, ToSpill};
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use crate::{Device, Pool, Result, Stream};
use slab::Slab;
use std::collections::BTreeSet;

pub(super) struct Residents {
    pub device: Device,
    /// Whether the pool holds host sides, which the host itself moves and which have nowhere to spill to.
    pub on_host: bool,
    pub allocating: Allocating,
    pub clock: Clock,
    buffers: Mutex<Slab<Weak<StateLock>>>,
    departures: AtomicU64,
    /// One stream for each direction, so that they overlap each other and the caller's work.
    inbound: OnceLock<Stream>,
    outbound: OnceLock<Stream>,
}

/// Keeps a buffer among a pool's residents.
pub(super) struct Enrolment {
    residents: Arc<Residents>,
    key: usize,
}

impl Enrolment {
    pub fn clock(&self) -> &Clock {
        &self.residents.clock
    }

    pub fn is_with(&self, residents: &Residents) -> bool {
        std::ptr::eq(&*self.residents, residents)
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        if self.residents.device.check_process().is_ok() {
            self.residents.departures.fetch_add(1, Relaxed);
            lock(&self.residents.buffers).remove(self.key);
        }
    }
}

/// A buffer that is locked, and whose side in the pool nothing points into.
pub(super) struct Unguarded<'a> {
    pub state: MutexGuard<'a, State>,
    pub side: usize,
}

impl Unguarded<'_> {
    pub fn side(&mut self) -> &mut Side {
        &mut self.state.sides[self.side]
    }
}

impl Residents {
    pub fn of(pool: &Pool, on_host: bool) -> Result<Arc<Self>> {
        pool.reclaimer(|| {
            let (allocating, clock, buffers, departures, inbound, outbound) = Default::default();
            Self { device: pool.device().clone(), on_host, allocating, clock, buffers, departures, inbound, outbound }
        })
    }

    pub fn enrol(self: Arc<Self>, buffer: &Weak<StateLock>) -> Enrolment {
        let key = lock(&self.buffers).insert(buffer.clone());
        Enrolment { residents: self, key }
    }

    pub fn all(&self) -> Vec<Shared> {
        // A buffer is enrolled once for each of its blocks, and one that is kept alive may outlast its side.
        let (buffers, mut seen) = (lock(&self.buffers), BTreeSet::new());
        buffers
            .iter()
            .filter(|(_, buffer)| seen.insert(buffer.as_ptr()))
            .filter_map(|(_, each)| each.upgrade())
            .collect()
    }

    /// Waits for the lock only on a device. Host memory is allocated under it, so its holder may be the very call
    /// that is asking a host pool for room.
    pub fn unguarded<'a>(&self, buffer: &'a Shared) -> Option<Unguarded<'a>> {
        let mut state = if self.on_host { buffer.try_lock() } else { buffer.lock().ok() }?;
        state.notice_discards();
        let side = state.sides.iter().position(|side| side.memory.is_with(self))?;
        let is_free = !state.anchored && state.leases.is_empty() && !state.sides[side].is_pointed_to();
        // Its owner may free adopted memory at any time after waiting, so no transfer may start unasked.
        let has_own_host = state.find(None).is_none_or(|host| !state.sides[host].memory.is_adopted());
        (is_free && has_own_host).then_some(Unguarded { state, side })
    }

    /// For uploads that hints ask for.
    pub fn inbound(&self) -> Result<&Stream> {
        self.stream(&self.inbound)
    }

    /// For moves and write-backs. A host pool's only stream never has work.
    pub fn outbound(&self) -> Result<&Stream> {
        self.stream(&self.outbound)
    }

    fn stream<'a>(&self, slot: &'a OnceLock<Stream>) -> Result<&'a Stream> {
        if let Some(stream) = slot.get() {
            return Ok(stream);
        }
        let stream = if self.on_host { self.device.default_stream() } else { self.device.create_stream()? };
        Ok(slot.get_or_init(|| stream))
    }
}

impl Reclaimer for Residents {
    fn compact(&self, thorough: bool) -> Result<bool> {
        Ok(self.pack(thorough, None)?.moved_blocks > 0)
    }

    fn spill(&self, shortage: ToSpill, heir: Option<&Stream>) -> Result<bool> {
        if self.on_host { Ok(false) } else { self.evict(shortage, heir) }
    }

    fn departures(&self) -> u64 {
        self.departures.load(Relaxed)
    }

    fn set_in_handler(&self, is_in_handler: bool) {
        self.allocating.set_in_handler(is_in_handler);
    }
}
