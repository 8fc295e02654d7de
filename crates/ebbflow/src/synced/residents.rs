//! The synced buffers that have a side in one pool, which is whom the pool asks for room.

use super::Shared;
use super::state::State;
use crate::backend::lock;
use crate::pool::{Reclaimer, Shortage};
use crate::{Device, Pool, Result, Stream};
use slab::Slab;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError, Weak};
use std::time::Duration;

/// How long to wait, each time, for other threads' calls on buffers to end before giving up on spilling them.
const PAUSES: [Duration; 3] = [Duration::from_micros(50), Duration::from_micros(500), Duration::from_millis(5)];

pub(super) struct Residents {
    pub device: Device,
    /// Whether the pool holds host sides, which the host itself moves and which have nowhere to spill to.
    pub on_host: bool,
    buffers: Mutex<Slab<Weak<Mutex<State>>>>,
    /// Whether a buffer has been passed over because it was locked.
    met_a_lock: AtomicBool,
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
    pub fn is_with(&self, residents: &Residents) -> bool {
        std::ptr::eq(&*self.residents, residents)
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        if self.residents.device.check_process().is_ok() {
            lock(&self.residents.buffers).remove(self.key);
        }
    }
}

/// A buffer that is locked, and whose side in the pool nothing points into.
pub(super) struct Unguarded<'a> {
    pub state: MutexGuard<'a, State>,
    pub side: usize,
}

impl Residents {
    pub fn of(pool: &Pool, on_host: bool) -> Result<Arc<Self>> {
        let (device, (buffers, met_a_lock, inbound, outbound)) = (pool.device(), Default::default());
        pool.reclaimer(|| Self { device: device.clone(), on_host, buffers, met_a_lock, inbound, outbound })
    }

    pub fn enrol(self: Arc<Self>, buffer: &Weak<Mutex<State>>) -> Enrolment {
        let key = lock(&self.buffers).insert(buffer.clone());
        Enrolment { residents: self, key }
    }

    pub fn all(&self) -> Vec<Shared> {
        lock(&self.buffers).iter().filter_map(|(_, buffer)| buffer.upgrade()).collect()
    }

    /// Never waits for the lock: its holder may be the very call that is asking for memory.
    pub fn unguarded<'a>(&self, buffer: &'a Shared) -> Option<Unguarded<'a>> {
        let state = match buffer.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.met_a_lock.store(true, Relaxed);
                return None;
            }
        };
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

    fn spill(&self, shortage: Shortage, asker: Option<&Stream>) -> Result<bool> {
        if self.on_host {
            return Ok(false);
        }
        let mut pauses = PAUSES.into_iter();
        while !self.evict(shortage, asker)? {
            match pauses.next().filter(|_| self.met_a_lock.swap(false, Relaxed)) {
                Some(pause) => std::thread::sleep(pause),
                None => return Ok(false),
            }
        }
        Ok(true)
    }
}
