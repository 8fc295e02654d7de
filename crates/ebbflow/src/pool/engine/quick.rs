//! The two paths that most calls take: one hold of the lock, and no driver call.
//!
//! They take and return plain numbers, which lets a caller keep a block in registers.

use super::block::Block;
use super::cell::{Locked, PoolCell};
use super::freeing::after_free;
use crate::backend::stream::StreamKey;
use crate::pool::books::{Class, LaneAndClass};
use ebbflow_base::fit::NodeId;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

impl PoolCell {
    /// A block of `bytes` that take up `len`, if one hole of the stream's own will do. `len` is not zero.
    #[inline(always)]
    pub fn try_hit(&'static self, stream: StreamKey, hint: &AtomicU32, bytes: u64, len: u64) -> Option<Block> {
        let at = LaneAndClass::new(hint.load(Relaxed) as usize, Class::of(len));
        let (node, address) = self.hit(at, stream, bytes, len);
        (node != NodeId::NONE).then(|| Block::plain(self, address, bytes, node, at))
    }

    #[inline(never)]
    fn hit(&self, at: LaneAndClass, stream: StreamKey, bytes: u64, len: u64) -> (NodeId, u64) {
        let found = if self.is_inherited() { None } else { self.lock_quickly().books.hit(at, stream, bytes, len) };
        found.unwrap_or((NodeId::NONE, 0))
    }

    /// Frees a block into the lane that it came from. The C convention promises callers that it does not unwind.
    #[inline(never)]
    #[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
    pub(super) extern "C" fn put_back(&self, at: LaneAndClass, node: NodeId, bytes: u64) {
        if self.is_inherited() {
            return;
        }
        let mut locked = self.lock_quickly();
        if locked.books.put_back(at, node, bytes) {
            after_free(Locked(locked), at.lane(), None);
        }
    }
}

impl Block {
    /// Frees the block and leaves it with no memory, unless the free would have chores, which may block.
    #[inline]
    pub(crate) fn try_free(&mut self) -> bool {
        let Some(cell) = self.cell.filter(|cell| self.detail.is_none() && !cell.is_inherited()) else { return false };
        let books = &mut cell.lock_quickly().books;
        if !books.may_have_chores_without(self.len) {
            books.put_back(self.at, self.node, self.len);
            self.cell = None;
        }
        self.cell.is_none()
    }
}
