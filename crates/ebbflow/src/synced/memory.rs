//! The memory behind one side, and the handle that keeps it alive.

use crate::backend::lock;
use crate::{Block, Fence, HostBlock, HostPool, Pool, Result, Stream};
use std::fmt;
use std::sync::{Arc, Mutex};

/// Host blocks are aligned to at least this.
const HOST_ALIGNMENT: usize = 512;

enum Owner {
    Host(Mutex<HostBlock>),
    Device(Mutex<Block>, Pool),
    Caller,
}

pub(super) struct Memory {
    pub address: u64,
    pub capacity: usize,
    owner: Owner,
}

impl Memory {
    pub fn on_host(pool: &HostPool, capacity: usize, alignment: usize) -> Result<Self> {
        let padding = if alignment > HOST_ALIGNMENT { alignment - 1 } else { 0 };
        let block = pool.alloc((capacity + padding) as u64)?;
        let address = block.as_ptr().expose_provenance().next_multiple_of(alignment) as u64;
        Ok(Self { address, capacity, owner: Owner::Host(Mutex::new(block)) })
    }

    pub fn on_device(pool: &Pool, capacity: usize, alignment: usize, stream: &Stream) -> Result<Self> {
        let block = pool.alloc_for(capacity as u64, alignment as u64, stream)?;
        Ok(Self { address: block.address(), capacity, owner: Owner::Device(Mutex::new(block), pool.clone()) })
    }

    pub fn adopted(address: u64, capacity: usize) -> Self {
        Self { address, capacity, owner: Owner::Caller }
    }

    pub fn is_adopted(&self) -> bool {
        matches!(self.owner, Owner::Caller)
    }

    pub fn is_host_block(&self) -> bool {
        matches!(self.owner, Owner::Host(_))
    }

    pub fn pool(&self) -> Option<&Pool> {
        match &self.owner {
            Owner::Device(_, pool) => Some(pool),
            _ => None,
        }
    }

    pub fn at(&self, offset: usize) -> u64 {
        self.address + offset as u64
    }

    /// Meaningful only for host memory.
    pub fn pointer(&self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.at(offset) as usize)
    }

    /// Makes the free of a device block wait for `stream`.
    pub fn mark_used_on(&self, stream: &Stream) -> Result<()> {
        match &self.owner {
            Owner::Device(block, _) => lock(block).mark_used_on(stream),
            _ => Ok(()),
        }
    }

    /// Makes the free of a host block wait for `fence`.
    pub fn hold_until(&self, fence: Fence) {
        if let Owner::Host(block) = &self.owner {
            lock(block).hold_until(fence);
        }
    }
}

/// Keeps the memory that a guard pointed into allocated, after the guard has ended and even after the
/// [`Synced`](crate::Synced) has moved or been dropped. Clones are cheap.
///
/// It gives no right to use the memory: what is there may be stale, or in use by a transfer. It cannot keep
/// adopted memory alive. Dropping it blocks only as dropping a [`Block`] does.
#[derive(Clone)]
pub struct KeepAlive(Option<Arc<Memory>>);

impl KeepAlive {
    pub(super) fn new(memory: Option<&Arc<Memory>>) -> Self {
        if let Some(Owner::Device(block, _)) = memory.map(|memory| &memory.owner) {
            // Whoever is handed the address may use it on streams that we never hear of.
            lock(block).mark_used_everywhere();
        }
        Self(memory.cloned())
    }
}

impl fmt::Debug for KeepAlive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeepAlive({} bytes)", self.0.as_ref().map_or(0, |memory| memory.capacity))
    }
}
