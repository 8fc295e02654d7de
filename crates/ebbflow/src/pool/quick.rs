//! The two paths that most calls take: one hold of the lock, and no driver call.
//!
//! They take and return plain numbers, which lets a caller keep a block in registers.

use super::block::{Berth, after_free};
use super::heap::MAIN_ARENA;
use super::home::Home;
use super::state::State;
use crate::backend::stream::StreamKey;
use ebbflow_base::fit::NodeId;

impl Home {
    /// The node and address for `bytes` that take up `len`, if `berth` is in `stream`'s own lane and one hole will
    /// do. Otherwise the node is [`NodeId::NONE`].
    #[inline(never)]
    pub fn hit(&self, berth: Berth, stream: StreamKey, bytes: u64, len: u64) -> (NodeId, u64) {
        let found = if self.is_inherited() { None } else { self.lock().hit(berth, stream, bytes, len) };
        found.unwrap_or((NodeId::NONE, 0))
    }

    /// Frees a block into the lane that it came from. The C convention promises callers that it does not unwind.
    #[inline(never)]
    #[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
    pub extern "C" fn put_back(&self, berth: Berth, node: NodeId, bytes: u64) {
        if self.is_inherited() {
            return;
        }
        let mut locked = self.lock();
        let state = &mut *locked;
        let lane = &mut state.lanes[berth.lane()];
        lane.blocks -= 1;
        lane.last_free = state.clock;
        state.counts.remove_block(bytes);
        state.fit.give_latest(node, lane.lists[berth.class() as usize], state.clock);
        if state.counts.live < state.attend_below {
            after_free(locked, berth.lane(), None);
        }
    }
}

impl State {
    #[inline(always)]
    fn hit(&mut self, berth: Berth, stream: StreamKey, bytes: u64, len: u64) -> Option<(NodeId, u64)> {
        let lane = self.lanes.get_mut(berth.lane()).filter(|lane| lane.hit_key == stream && !self.detour)?;
        let own = lane.lists[berth.class() as usize];
        let found = match self.fit.take(own, len) {
            Some(found) => found,
            // This is how a stream that has taken over from another gets most of its blocks.
            None if self.last_to_miss == Some(stream) => {
                self.fit.take_beside(self.arenas[MAIN_ARENA].heap(berth.class()).idle, Some(own), len)?
            }
            None => return None,
        };
        lane.blocks += 1;
        self.counts.add_block(bytes);
        Some(found)
    }
}
