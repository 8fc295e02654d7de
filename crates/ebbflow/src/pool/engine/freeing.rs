//! What happens when a block is freed.

use super::block::{Block, Detail};
use super::cell::{Locked, PoolCell};
use super::hooks::EventKind;
use crate::Stream;
use crate::backend::fence::Blocking;
use crate::backend::stream::StreamKey;
use crate::pool::books::{LaneAndClass, LaneId, Location, Scope, StreamRef};
use ebbflow_base::fit::NodeId;

impl Block {
    /// Frees it into the lane of all the streams that use it.
    pub(super) fn free_slowly(&mut self, last_user: Option<(StreamRef, &Stream)>) {
        if let Some(note) = self.detail.as_mut().and_then(|detail| detail.note.take())
            && let Ok(Some(engine)) = self.engine()
        {
            let stream = last_user.as_ref().map(|(_, stream)| *stream);
            note.tell(&engine, EventKind::Freed, (self.address, self.len), stream);
            if let Some((inspector, entry)) = engine.hooks.inspector().zip(note.entry) {
                inspector.hold(&engine, self, entry, stream);
            }
        }
        let Some(cell) = self.cell.take() else { return };
        let Detail { view, marks, .. } = *self.detail.take().unwrap_or_default();
        let location = Location { address: self.address, bytes: self.len, at: self.at, node: self.node, view };
        let mut books = cell.lock();
        let lane = books.remove_block(&location, &marks, last_user.as_ref().map(|(user, _)| user));
        let at_hand = last_user.as_ref().filter(|(_, stream)| stream.is_borrowed());
        after_free(books, lane, at_hand.map(|(user, stream)| (user.key, *stream)));
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        match (self.cell, self.detail.take()) {
            (Some(cell), None) => cell.put_back(self.at, self.node, self.len),
            (cell, Some(detail)) => drop_in_detail(cell, self.address, self.len, self.node, self.at, detail),
            (None, None) => {}
        }
    }
}

/// Takes a block apart, and does not unwind, for the same reason as [`PoolCell::put_back`].
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
extern "C" fn drop_in_detail(
    cell: Option<&'static PoolCell>,
    address: u64,
    len: u64,
    node: NodeId,
    at: LaneAndClass,
    detail: Box<Detail>,
) {
    if cell.is_some_and(|cell| !cell.is_inherited()) {
        Block { cell, address, len, node, at, detail: Some(detail) }.free_slowly(None);
    }
}

/// The driver's part of a free into `lane`. If a call fails, the hole stays unfenced and so stays unshared, and
/// the next call that needs it tries again and reports the failure.
#[inline(never)]
pub(super) fn after_free(mut books: Locked<'_>, lane: LaneId, at_hand: Option<(StreamKey, &Stream)>) {
    let Some(chores) = books.chores(lane, at_hand.is_some()) else { return };
    let Some(engine) = books.engine_or_last() else { return };
    drop(books);

    let _ = engine.fence(&chores.to_fence, at_hand, if chores.is_strict { Blocking::Never } else { Blocking::Allowed });
    let excess = engine.tally.held().saturating_sub(chores.keep);
    if (chores.is_in_closed_arena || excess > 0) && engine.poll(Scope::Everything).is_ok() {
        if chores.is_in_closed_arena {
            engine.release_closed();
        }
        if excess > 0 {
            engine.release_excess(excess);
            // The poll has refilled the idle list, so no miss may ever come to do this.
            let _ = engine.forget_unused_if_due();
        }
    }
}
