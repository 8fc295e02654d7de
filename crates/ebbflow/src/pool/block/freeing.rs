//! What happens when a block is freed.

use super::{Berth, Block, Detail};
use crate::Stream;
use crate::backend::fence::Blocking;
use crate::backend::stream::StreamKey;
use crate::pool::Core;
use crate::pool::fencing::Scope;
use crate::pool::heap::Class;
use crate::pool::home::{Home, Locked};
use crate::pool::lanes::{LaneId, LaneKey, Party};
use crate::pool::release::Heaps;
use crate::pool::state::State;
use crate::pool::watch::Deed;
use ebbflow_base::fit::NodeId;
use std::sync::Arc;

impl Block {
    /// Frees it into the lane of all the streams that use it.
    pub(super) fn free_slowly(&mut self, last_user: Option<(Party, &Stream)>) {
        if let Some(note) = self.detail.as_mut().and_then(|detail| detail.note.take())
            && let Ok(Some(core)) = self.core()
        {
            let stream = last_user.as_ref().map(|(_, stream)| *stream);
            note.tell(&core, Deed::Freed, (self.address, self.len), stream);
            core.debug.iter().zip(note.entry).for_each(|(debug, entry)| debug.hold(&core, self, entry, stream));
        }
        let Some(home) = self.home.take() else { return };
        let detail = self.detail.take().unwrap_or_default();
        let mut state = home.lock();
        let origin = state.lanes[self.lane()].key.clone();
        let users = detail.marks.iter().chain(last_user.as_ref().map(|(party, _)| party));
        users.clone().for_each(|party| state.meet(party));
        let mut key = LaneKey {
            arena: origin.arena,
            owner: last_user.as_ref().map(|(party, _)| party.key).or(origin.owner),
            others: users.map(|party| party.key).chain(origin.streams()).collect(),
        };
        if state.arenas[key.arena].was_replayed() {
            state.meet(&Party::ALL);
            key.others.push(StreamKey::ALL);
        }
        key.others.retain(|&other| Some(other) != key.owner);
        key.others.sort_unstable();
        key.others.dedup();

        let lane = state.lane(key.clone());
        let nodes = detail.view.as_ref().map_or(std::slice::from_ref(&self.node), |(_, nodes)| nodes);
        state.free_nodes(nodes, self.class(), lane);
        if let Some((view, _)) = &detail.view {
            let stamp = state.clock;
            state.arenas[key.arena].views.leave(*view, key.streams(), stamp);
        }
        state.lanes[self.lane()].blocks -= 1;
        state.counts.remove_block(self.len);
        let at_hand = last_user.as_ref().filter(|(_, stream)| stream.is_borrowed());
        after_free(state, lane, at_hand.map(|(party, stream)| (party.key, *stream)));
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        match (self.home, self.detail.take()) {
            (Some(home), None) => home.put_back(self.berth, self.node, self.len),
            (home, Some(detail)) => drop_in_detail(home, self.address, self.len, self.node, self.berth, detail),
            (None, None) => {}
        }
    }
}

/// Takes a block apart, and does not unwind, for the same reason as [`Home::put_back`].
#[inline(never)]
#[expect(improper_ctypes_definitions, reason = "only Rust calls it")]
extern "C" fn drop_in_detail(
    home: Option<&'static Home>,
    address: u64,
    len: u64,
    node: NodeId,
    berth: Berth,
    detail: Box<Detail>,
) {
    if let Some(home) = home.filter(|home| !home.is_inherited()) {
        Block::new(home, address, len, node, berth, Some(detail)).free_slowly(None);
    }
}

impl State {
    pub fn free_nodes(&mut self, nodes: &[NodeId], class: Class, lane: LaneId) {
        let lane = &mut self.lanes[lane];
        lane.last_free = self.clock;
        nodes.iter().for_each(|&node| self.fit.give(node, lane.lists[class as usize], self.clock));
    }

    /// Lets go of the pool if nothing else needs it. The caller drops the result after unlocking.
    pub fn core_or_last(&mut self) -> Option<Arc<Core>> {
        if self.closed && self.counts.allocations == self.counts.frees { self.core.take() } else { self.core.clone() }
    }
}

/// The driver's part of a free into `lane`. If a call fails, the hole stays unfenced and so stays unshared, and
/// the next call that needs it tries again and reports the failure.
#[inline(never)]
pub fn after_free(mut state: Locked<'_>, lane: LaneId, at_hand: Option<(StreamKey, &Stream)>) {
    let key = &state.lanes[lane].key;
    let is_prompt = at_hand.is_some() || state.crowded && !state.is_frozen(key.arena);
    let prompt_owner = key.owner.filter(|owner| is_prompt && !owner.is_strict());
    let prompt: Vec<StreamKey> = key.others.iter().copied().chain(prompt_owner).collect();
    let blocking = if key.owner.is_some_and(StreamKey::is_strict) { Blocking::Never } else { Blocking::Allowed };
    let is_closed = state.arenas[key.arena].is_closed();
    if prompt.is_empty() && !is_closed && state.counts.live >= state.attend_below {
        return;
    }
    let Some(core) = state.core_or_last() else { return };
    let afresh = state.starts_afresh();
    let max_idle = if state.closed { Some(0) } else { core.max_idle };
    let keep = max_idle.map_or(u64::MAX, |max_idle| state.resident_live().saturating_add(max_idle).max(state.reserve));
    drop(state);

    let _ = core.fence(&prompt, at_hand, blocking);
    let excess = core.tally.held().saturating_sub(keep);
    if (is_closed || excess > 0 || afresh) && core.poll(Scope::Everything).is_ok() {
        if is_closed {
            core.tidy(Heaps::Closed);
        }
        if excess > 0 {
            core.release(Heaps::All, excess);
            // The poll has refilled the idle list, so no miss may ever come to do this.
            let _ = core.sweep_if_due();
        }
    }
}
