//! Carries out what the plan says, one step at a time, until there is a block.

use super::{Miss, Outcome};
use crate::Result;
use crate::backend::CaptureState;
use crate::pool::block::{Berth, Block, Detail};
use crate::pool::heap::MAIN_ARENA;
use crate::pool::home::Locked;
use crate::pool::plan::{Placement, Step, Terms};
use crate::pool::runs::{Debt, Piece};
use crate::pool::views::ViewId;
use ebbflow_base::fit::NodeId;
use std::sync::atomic::Ordering::Relaxed;

impl Miss<'_> {
    /// Tries for a block while holding at most `cap` bytes.
    pub(super) fn attempt(&mut self, cap: u64) -> Outcome {
        loop {
            let outcome = {
                let _shared = self.core.remapping();
                self.steps(cap)
            };
            match outcome {
                Err(error) if error.is_exhausted() && self.terms.paged => self.find_addresses()?,
                Ok(Ok(block)) => {
                    self.core.prune_views(self.terms.arena);
                    return Ok(Ok(block));
                }
                outcome => return outcome,
            }
        }
    }

    /// Out of address space: gives some back, or else does with less.
    fn find_addresses(&mut self) -> Result<()> {
        self.core.wait_for_frees()?;
        if !self.core.drop_unused_addresses() {
            self.terms.paged = self.terms.may_gather;
            self.terms.may_gather = false;
        }
        Ok(())
    }

    /// Plans and acts until there is a block or no way on. A lack of addresses comes back as the driver's error.
    pub(super) fn steps(&mut self, cap: u64) -> Outcome {
        let core = self.core;
        loop {
            self.terms.cap = cap.min(self.device_cap);
            let state = self.lock()?;
            let (attempted, grown) = match state.plan(core, &self.terms, &self.standing) {
                Step::Place(placement) => return self.place(state, placement).map(Ok),
                Step::Short(shortage) => return Ok(Err(shortage)),
                Step::Wait(debts) => {
                    drop(state);
                    self.wait_on_device(debts)?;
                    continue;
                }
                Step::Reserve { wanted, least } => {
                    drop(state);
                    core.reserve_addresses(&self.terms, wanted, least)?;
                    continue;
                }
                Step::Grow { vacant, pages } => (pages.iter().sum(), core.grow(state, &self.terms, vacant, &pages)),
                Step::Chunk(len) => match core.add_chunk(state, &self.terms, len) {
                    Ok((state, node)) => {
                        let address = state.fit.span(node).start;
                        return Ok(Ok(self.finish(state, node, address, None)));
                    }
                    Err(error) => (len, Err(error)),
                },
            };
            match grown {
                Err(error) if error.is_exhausted() => {
                    // The first refusal may have been bad luck or the rounding. After that, ask for less each time.
                    let less = if self.terms.frugal { attempted - 1 } else { u64::MAX };
                    self.device_cap = core.tally.held().saturating_add(core.device_room()?.min(less));
                    self.terms.frugal = true;
                }
                grown => grown?,
            }
        }
    }

    pub(super) fn wait_on_device(&mut self, debts: Vec<Debt>) -> Result<()> {
        for (other, stamp, fence) in debts {
            match self.stream {
                Some(stream) if stream.capture_state(&self.core.device)? == CaptureState::None => {
                    fence.hold_back(stream.raw())?;
                }
                _ => fence.wait()?,
            }
            self.standing.waited.push((other, stamp));
            self.core.home.lock().counts.stream_waits += 1;
        }
        Ok(())
    }

    pub(super) fn place(&self, mut state: Locked<'_>, placement: Placement) -> Result<Block> {
        let nodes = state.claim(placement.pieces());
        match placement {
            Placement::Home(piece) => Ok(self.finish(state, nodes[0], piece.range.start, None)),
            Placement::InView { view, address, .. } => Ok(self.finish(state, nodes[0], address, Some((view, nodes)))),
            Placement::NewView(pieces) => self.place_in_new_view(state, &pieces, nodes),
        }
    }

    fn place_in_new_view(&self, state: Locked<'_>, pieces: &[Piece], nodes: Vec<NodeId>) -> Result<Block> {
        let (blueprint, peers) = (state.blueprint(&self.terms, pieces), state.peers.clone());
        drop(state);
        match self.core.add_view(&self.terms, blueprint, &peers) {
            Ok((state, view, address)) => Ok(self.finish(state, nodes[0], address, Some((view, nodes)))),
            Err(error) => {
                // The stream is ordered after all earlier use of these pieces, so it can stand for that use.
                let mut state = self.core.home.lock();
                let lane = state.lane_of(self.terms.arena, self.party.as_ref());
                state.free_nodes(&nodes, self.terms.class, lane);
                Err(error)
            }
        }
    }

    pub(super) fn finish(
        &self,
        mut state: Locked<'_>,
        node: NodeId,
        address: u64,
        view: Option<(ViewId, Vec<NodeId>)>,
    ) -> Block {
        let Terms { arena, class, bytes, .. } = self.terms;
        let lane = state.lane_of(arena, self.party.as_ref());
        state.lanes[lane].blocks += 1;
        state.counts.add_block(bytes);
        let now = state.counts.allocations;
        if let Some((view, _)) = &view {
            state.arenas[arena].views.enter(*view, now);
        }
        state.refresh(self.core);
        drop(state);
        if let Some(stream) = self.stream.filter(|_| arena == MAIN_ARENA) {
            stream.lane_hint().store(lane as u32, Relaxed);
        }
        let plain = view.is_none() && arena == MAIN_ARENA && self.stream.is_some();
        let detail = (!plain).then(|| Box::new(Detail { view, ..Detail::default() }));
        Block::new(self.core.home, address, bytes, node, Berth::new(lane, class), detail)
    }
}
