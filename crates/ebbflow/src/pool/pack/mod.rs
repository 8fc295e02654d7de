//! Moves blocks together, for owners that can follow them.
//!
//! Blocks are visited in order, and each goes to the best hole *behind* the visit. What it leaves joins those holes,
//! so the free memory rolls ahead and grows, and no spare memory is needed. Moves are made in *waves* whose
//! targets were all free before the wave began, so that a wave is one batch of copies.
//!
//! ```text
//! |aaa..bb..|cc...dd.|   |aaabb....|cc...dd.|   |aaabbccdd|........|
//! ```

mod survey;

use super::heap::{ArenaId, Class};
use super::lanes::LaneId;
use super::plan::Terms;
use super::state::State;
use super::{Block, Core, Pool, policy};
use crate::backend::stream::StreamKey;
use crate::{Result, Stream};
use ebbflow_base::fit::{Fit, ListId, Merge, NodeId, Span};
use std::collections::BTreeMap;
use survey::{Item, Survey};

/// A block's change of address.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    /// The block's place in the cargo.
    pub index: usize,
    pub from: u64,
    pub to: u64,
}

/// Blocks of one pool that nothing else touches meanwhile, and the means to copy what they hold.
///
/// Before it copies, the cargo orders the packing stream after every use of the blocks, since that stream gets
/// the memory that they leave.
pub(crate) trait Cargo {
    fn count(&self) -> usize;
    fn with_block(&mut self, index: usize, action: impl FnOnce(&mut Block));
    /// Queues the copies for moves that overlap nothing. After a failure none of them is made.
    fn copy(&mut self, moves: &[Move]) -> Result<()>;
    /// Like `copy`, for a block that overlaps its new place. It may decline.
    fn shift(&mut self, step: Move) -> Result<bool>;
}

/// What has been moved, and how much more may be.
#[derive(Clone, Copy)]
pub(crate) struct Haul {
    pub blocks: u64,
    pub bytes: u64,
    pub budget: u64,
}

impl Haul {
    pub fn within(budget: Option<u64>) -> Self {
        Self { blocks: 0, bytes: 0, budget: budget.unwrap_or(u64::MAX) }
    }
}

impl Pool {
    /// Packs `cargo` in the order of `stream`, which is kept alive and gets the memory that is left. Does not wait.
    pub(crate) fn pack(&self, cargo: &mut impl Cargo, stream: &Stream, haul: &mut Haul) -> Result<()> {
        let core = self.core()?;
        let party = core.identify(stream)?;
        let mut seats = Vec::with_capacity(cargo.count());
        (0..cargo.count()).for_each(|index| cargo.with_block(index, |block| seats.push(Item::of(index, block))));

        let mut heaps = BTreeMap::<(ArenaId, usize), Vec<Item>>::new();
        let state = core.home.lock();
        for mut item in seats.into_iter().filter(|_| core.reuses() && core.debug.is_none()) {
            let arena = state.lanes[item.seat.lane].key.arena;
            if state.arenas[arena].can_move() && item.measure(&state.fit, core.alignment) {
                heaps.entry((arena, item.seat.class as usize)).or_default().push(item);
            }
        }
        drop(state);

        for ((arena, class), items) in heaps {
            let mut state = core.home.lock();
            let (lane, behind) = (state.lane_of(arena, Some(&party)), state.fit.add_list(Merge::Always));
            // This keeps the lane, and with it the stream's timeline, from being swept.
            state.lanes[lane].blocks += 1;
            let class = Class::BOTH[class];
            let free = [state.arenas[arena].heap(class).idle, state.lanes[lane].lists[class as usize]];
            let site = Site { core, arena, class, lane, stream: party.key, free, behind };
            let survey = Survey::new(&state, &site, items);
            survey.far_holes.iter().for_each(|&hole| site.adopt(&mut state.fit, hole));
            drop(state);
            let mut packer = Packer { site, cargo: &mut *cargo, haul: &mut *haul, survey, wave: Vec::new() };
            packer.roll()?;
            packer.shrink_chunks()?;
        }
        Ok(())
    }
}

/// One heap while it is packed.
struct Site<'a> {
    core: &'a Core,
    arena: ArenaId,
    class: Class,
    lane: LaneId,
    stream: StreamKey,
    /// The lists whose holes the stream may use.
    free: [ListId; 2],
    /// The holes that blocks may move to. No one else sees them, and those that copies have touched have a stamp.
    behind: ListId,
}

impl Site<'_> {
    fn adopt(&self, fit: &mut Fit, hole: Span) {
        fit.claim(hole.node);
        fit.give(hole.node, self.behind, hole.stamp);
    }

    /// Adopts the holes that lie next to a node in use, on the side that `next` looks at.
    fn adopt_beside(&self, fit: &mut Fit, node: NodeId, next: fn(&Fit, NodeId) -> Option<Span>) {
        while let Some(hole) = next(fit, node)
            .and_then(|near| if near.list == Some(self.behind) { next(fit, near.node) } else { Some(near) })
            .filter(|hole| self.free.iter().any(|&list| hole.list == Some(list)))
        {
            self.adopt(fit, hole);
        }
    }

    /// Takes back a node that work queued on the stream may still use.
    fn vacate(&self, state: &mut State, node: NodeId) {
        self.adopt_beside(&mut state.fit, node, Fit::left);
        self.vacate_rightwards(state, node);
    }

    /// Like `vacate`, but a hole on the left keeps its start and its node.
    fn vacate_rightwards(&self, state: &mut State, node: NodeId) {
        self.adopt_beside(&mut state.fit, node, Fit::right);
        state.fit.give(node, self.behind, state.clock);
        state.lanes[self.lane].last_free = state.clock;
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        let state = &mut *self.core.home.lock();
        for hole in state.fit.holes(self.behind, 0).collect::<Vec<_>>() {
            state.fit.claim(hole.node);
            state.fit.give(hole.node, self.free[usize::from(hole.stamp > 0)], hole.stamp);
        }
        state.fit.remove_list(self.behind);
        state.lanes[self.lane].blocks -= 1;
    }
}

struct Packer<'a, C> {
    site: Site<'a>,
    cargo: &'a mut C,
    haul: &'a mut Haul,
    survey: Survey,
    /// Items, each with the node and address that it is going to.
    wave: Vec<(usize, NodeId, u64)>,
}

impl<C: Cargo> Packer<'_, C> {
    fn roll(&mut self) -> Result<()> {
        for at in 0..self.survey.items.len() {
            let Item { len, .. } = self.survey.items[at];
            if len > self.haul.budget || self.place(at) {
                continue;
            }
            self.flush()?;
            let node = self.survey.items[at].seat.node;
            self.site.adopt_beside(&mut self.site.core.home.lock().fit, node, Fit::left);
            if !self.place(at) && !self.slide(at)? {
                self.site.adopt_beside(&mut self.site.core.home.lock().fit, node, Fit::right);
            }
        }
        self.flush()
    }

    /// Adds an item to the wave, if a hole fits it.
    fn place(&mut self, at: usize) -> bool {
        let len = self.survey.items[at].len;
        let Some((node, address)) = self.site.core.home.lock().fit.take(self.site.behind, len) else { return false };
        self.wave.push((at, node, address));
        self.haul.budget -= len;
        true
    }

    fn flush(&mut self) -> Result<()> {
        if self.wave.is_empty() {
            return Ok(());
        }
        let (site, wave) = (&self.site, std::mem::take(&mut self.wave));
        let moves: Vec<Move> = wave.iter().map(|&(at, _, to)| self.survey.items[at].going_to(to)).collect();
        let copied = self.cargo.copy(&moves);

        let mut state = site.core.home.lock();
        if copied.is_err() {
            wave.iter().for_each(|&(_, target, _)| site.vacate(&mut state, target));
            return copied;
        }
        for seat in wave.iter().map(|&(at, ..)| &self.survey.items[at].seat) {
            seat.nodes().iter().for_each(|&node| site.vacate(&mut state, node));
            if let Some((view, _)) = seat.view {
                let stamp = state.clock;
                state.arenas[site.arena].views.leave(view, [site.stream].into_iter(), stamp);
            }
        }
        drop(state);
        wave.into_iter().for_each(|(at, node, address)| self.arrive(at, node, address));
        Ok(())
    }

    fn arrive(&mut self, at: usize, node: NodeId, address: u64) {
        let item = &mut self.survey.items[at];
        self.cargo.with_block(item.index, |block| {
            block.reseat(self.site.core, node, address);
            item.seat = block.seat();
        });
        self.haul.blocks += 1;
        self.haul.bytes += item.seat.bytes;
    }

    /// Moves an item down into the hole before it, which is shorter than itself. The hole then meets the next one.
    fn slide(&mut self, at: usize) -> Result<bool> {
        let (site, item) = (&self.site, &self.survey.items[at]);
        let state = site.core.home.lock();
        let node = item.seat.node;
        let gap = state.fit.left(node).filter(|gap| gap.list == Some(site.behind));
        let leads_on = state.fit.right(node).is_some_and(|next| next.list.is_some() || self.survey.has(next.node));
        drop(state);
        let is_worthwhile = |gap: &Span| leads_on && item.seat.view.is_none() && policy::is_loose(gap.len(), item.len);
        let Some(gap) = gap.filter(is_worthwhile) else { return Ok(false) };
        if !self.cargo.shift(item.going_to(gap.start))? {
            return Ok(false);
        }
        let mut state = site.core.home.lock();
        site.vacate_rightwards(&mut state, node);
        let node = state.fit.carve(gap.node, gap.start, gap.start + item.len);
        drop(state);
        self.haul.budget -= item.len;
        self.arrive(at, node, gap.start);
        Ok(true)
    }

    /// Moves what is left in oversized chunks to new ones that fit it, for as long as there is room for those.
    fn shrink_chunks(&mut self) -> Result<()> {
        let (core, arena, class) = (self.site.core, self.site.arena, self.site.class);
        for (chunk_len, tenants) in self.survey.unpinned_chunks() {
            let used: u64 = tenants.iter().map(|&at| self.survey.items[at].len).sum();
            let len = used.next_multiple_of(core.granule);
            let _shared = core.remapping();
            let state = core.home.lock();
            let held = core.tally.held() + len;
            let is_allowed = held <= state.limit.unwrap_or(u64::MAX) && held >= state.reserve + chunk_len;
            if !policy::is_oversized(chunk_len, len) || used > self.haul.budget || !is_allowed {
                continue;
            }
            let terms = Terms { class, ..core.terms(arena, used, used) };
            let (mut state, mut rest) = match core.add_chunk(state, &terms, len) {
                Err(error) if error.is_exhausted() => break,
                added => added?,
            };
            for at in tenants {
                let (target, len) = (state.fit.span(rest), self.survey.items[at].len);
                if target.len() > len {
                    rest = state.fit.split(rest, len);
                }
                self.wave.push((at, target.node, target.start));
            }
            drop(state);
            self.haul.budget -= used;
            self.flush()?;
        }
        Ok(())
    }
}
