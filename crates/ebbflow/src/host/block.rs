//! An allocation of host memory, and the transfers that keep it from being reused.

use super::Shared;
use crate::{Block, Fence, Pool, Result};
use std::fmt;
use std::sync::Arc;

/// Fences that a block keeps before it asks which have passed.
const FEW_FENCES: usize = 8;

/// Uninitialised host memory at a fixed address.
///
/// Dropping it frees it, from any thread, and never waits for the fences that it is
/// [held until](HostBlock::hold_until). It can block only to unpin memory: under an idle ceiling, with pooling
/// off, or as the last of a dropped pool.
pub struct HostBlock {
    /// `None` only during the drop.
    block: Option<Block>,
    fences: Vec<Fence>,
    prune_at: usize,
    pool: Arc<Shared>,
}

impl HostBlock {
    pub(super) fn new(block: Block, pool: Arc<Shared>) -> Self {
        Self { block: Some(block), fences: Vec::new(), prune_at: FEW_FENCES, pool }
    }

    /// The first byte. For an empty block it is aligned and not null, but points to nothing.
    pub fn as_ptr(&self) -> *mut u8 {
        let address = self.block.as_ref().filter(|block| !block.is_empty()).map(Block::address);
        std::ptr::with_exposed_provenance_mut(address.unwrap_or(self.pool.pool.device().info().alignment) as usize)
    }

    /// The bytes that were asked for.
    pub fn len(&self) -> u64 {
        self.block.as_ref().map_or(0, Block::len)
    }

    /// Whether no bytes were asked for.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the memory is page-locked.
    pub fn is_pinned(&self) -> bool {
        self.pool.pinner.is_some()
    }

    /// Keeps the memory from being reused or freed before `fence`, of any device, has passed. The block keeps only
    /// the latest fence of each stream (unless that is borrowed), and forgets those that pass. Does not block.
    pub fn hold_until(&mut self, fence: Fence) {
        if self.fences.iter().any(|held| held.covers(&fence)) {
            return;
        }
        self.fences.retain(|held| !fence.covers(held));
        if self.fences.len() >= self.prune_at {
            self.fences.retain(|held| !held.has_passed().unwrap_or(false));
            self.prune_at = FEW_FENCES.max(2 * self.fences.len());
        }
        self.fences.push(fence);
    }

    /// The pool beneath the host pool that it came from.
    pub(crate) fn source(&self) -> &Pool {
        &self.pool.pool
    }

    pub(crate) fn inner(&mut self) -> Option<&mut Block> {
        self.block.as_mut()
    }

    pub(super) fn fences(&self) -> &[Fence] {
        &self.fences
    }

    /// Blocks the host until every fence has passed.
    pub(super) fn wait(&mut self) -> Result<()> {
        self.fences.iter().try_for_each(Fence::wait)?;
        self.fences.clear();
        Ok(())
    }
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        let is_held = !self.fences.is_empty() && self.pool.pool.device().check_process().is_ok();
        if let Some(block) = self.block.take().filter(|block| is_held && !block.is_empty()) {
            self.pool.waiting.add(block, std::mem::take(&mut self.fences));
        }
    }
}

impl fmt::Debug for HostBlock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "HostBlock({} {} bytes at {:p})",
            self.len(),
            if self.is_pinned() { "pinned" } else { "plain" },
            self.as_ptr()
        )
    }
}
