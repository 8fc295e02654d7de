//! A host pool for callers that name blocks by address.

use super::library::Library;
use super::pointers::{Live, Pointers};
use crate::sync::{Arc, Mutex, lock};
use crate::{Fence, HostBlock, HostPool, Result};

struct Entry {
    bytes: u64,
    block: Option<HostBlock>,
    /// Where the block moves when it is first held. That may poll the driver, so it cannot be under the table's lock.
    held: Option<Arc<Mutex<Option<HostBlock>>>>,
}

impl Live for Entry {
    fn bytes(&self) -> u64 {
        self.bytes
    }

    fn library(&self) -> Library {
        Library::C
    }
}

/// A host pool with its table of pointers. Dropping it frees what is still allocated.
pub struct RawHostPool {
    blocks: Pointers<Entry>,
    pool: HostPool,
}

impl RawHostPool {
    /// Does not block.
    pub fn new(pool: HostPool) -> Self {
        // Leak checkers report a hash table's memory as possibly lost if it lasts until exit.
        Self { blocks: Pointers::sorted(), pool }
    }

    /// The pool itself.
    pub fn pool(&self) -> &HostPool {
        &self.pool
    }

    /// Like [`HostPool::alloc`]. Zero bytes give the address 0, which is not to be freed.
    pub fn alloc(&self, bytes: u64) -> Result<u64> {
        let block = self.pool.alloc(bytes)?;
        if block.is_empty() {
            return Ok(0);
        }
        let address = block.as_ptr().expose_provenance() as u64;
        self.blocks.add(address, Entry { bytes, block: Some(block), held: None });
        Ok(address)
    }

    /// Like [`HostBlock::hold_until`].
    pub fn hold_until(&self, address: u64, fence: Fence) -> Result<()> {
        let share = |entry: &mut Entry| entry.held.get_or_insert_with(|| Mutex::new(entry.block.take()).into()).clone();
        let held = self.blocks.change(address, share)?;
        lock(&held).iter_mut().for_each(|block| block.hold_until(fence.clone()));
        Ok(())
    }

    /// An address that [`RawHostPool::alloc`] did not give is an error that changes nothing. Does not block.
    pub fn free(&self, address: u64) -> Result<()> {
        self.blocks.take(address, Library::C, |_| Ok(()))
    }

    /// Whether a block starts at `address`. With `may_wait` unset, there is no answer if that means waiting.
    pub(super) fn has(&self, address: u64, may_wait: bool) -> Option<bool> {
        self.blocks.has(address, may_wait)
    }
}
