//! Moves blocks together, for owners that can follow them.
//!
//! Blocks are visited in order, and each goes to the best hole *behind* the visit. What it leaves joins those holes,
//! so the free memory rolls ahead and grows, and no spare memory is needed. Moves are made in *waves* whose
//! targets were all free before the wave began, so that a wave is one batch of copies.
//!
//! ```text
//! |aaa..bb..|cc...dd.|   |aaabb....|cc...dd.|   |aaabbccdd|........|
//! ```

use super::books::{Item, Mode, Packing, Survey};
use super::engine::{Block, Engine};
use crate::{Result, Stream};
use ebbflow_base::fit::NodeId;

/// A block's change of address.
#[derive(Clone, Copy)]
pub(crate) struct Move {
    /// The block's place among the movable ones.
    pub index: usize,
    pub from: u64,
    pub to: u64,
}

/// Blocks of one pool that nothing else touches meanwhile, and the means to copy what they hold.
///
/// Before it copies, it orders the packing stream after every use of the blocks, since that stream gets
/// the memory that they leave.
pub(crate) trait Movable {
    fn count(&self) -> usize;
    fn with_block(&mut self, index: usize, action: impl FnOnce(&mut Block));
    /// Queues the copies for moves that overlap nothing. After a failure none of them is made.
    fn copy(&mut self, moves: &[Move]) -> Result<()>;
    /// Like `copy`, for a block that overlaps its new place. It may decline.
    fn shift(&mut self, step: Move) -> Result<bool>;
}

/// What has been moved, and how much more may be.
#[derive(Clone, Copy)]
pub(crate) struct MoveBudget {
    pub blocks: u64,
    pub bytes: u64,
    pub left: u64,
}

impl MoveBudget {
    pub fn within(budget: Option<u64>) -> Self {
        Self { blocks: 0, bytes: 0, left: budget.unwrap_or(u64::MAX) }
    }
}

pub(super) fn pack(engine: &Engine, blocks: &mut impl Movable, stream: &Stream, budget: &mut MoveBudget) -> Result<()> {
    let stream = engine.identify(stream)?;
    if engine.settings().mode == Mode::Off || engine.hooks().has_inspector() {
        return Ok(());
    }
    let mut locations = vec![None; blocks.count()];
    for (index, location) in locations.iter_mut().enumerate() {
        blocks.with_block(index, |block| *location = Some(block.location()));
    }
    let heaps = engine.lock().movable(locations);
    for (heap, items) in heaps {
        let (packing, survey) = engine.lock().begin_packing(heap, &stream, items);
        let mut packer =
            Packer { engine, packing, blocks: &mut *blocks, budget: &mut *budget, survey, wave: Vec::new() };
        packer.roll()?;
        packer.shrink_chunks()?;
    }
    Ok(())
}

/// One heap while it is packed.
struct Packer<'a, M> {
    engine: &'a Engine,
    packing: Packing,
    blocks: &'a mut M,
    budget: &'a mut MoveBudget,
    survey: Survey,
    /// Items, each with the node and address that it is going to.
    wave: Vec<(usize, NodeId, u64)>,
}

impl<M> Drop for Packer<'_, M> {
    fn drop(&mut self) {
        self.engine.lock().end_packing(&self.packing);
    }
}

fn going_to(item: &Item, to: u64) -> Move {
    Move { index: item.index, from: item.location.address, to }
}

impl<M: Movable> Packer<'_, M> {
    fn roll(&mut self) -> Result<()> {
        for at in 0..self.survey.items.len() {
            if self.survey.items[at].len > self.budget.left || self.place(at) {
                continue;
            }
            self.flush()?;
            self.packing.adopt_left_of(&mut self.engine.lock(), &self.survey.items[at]);
            if !self.place(at) && !self.slide(at)? {
                self.packing.adopt_right_of(&mut self.engine.lock(), &self.survey.items[at]);
            }
        }
        self.flush()
    }

    /// Adds an item to the wave, if a hole fits it.
    fn place(&mut self, at: usize) -> bool {
        let item = &self.survey.items[at];
        let Some((node, address)) = self.packing.take(&mut self.engine.lock(), item) else { return false };
        self.wave.push((at, node, address));
        self.budget.left -= item.len;
        true
    }

    fn flush(&mut self) -> Result<()> {
        if self.wave.is_empty() {
            return Ok(());
        }
        let wave = std::mem::take(&mut self.wave);
        let moves: Vec<Move> = wave.iter().map(|&(at, _, to)| going_to(&self.survey.items[at], to)).collect();
        let copied = self.blocks.copy(&moves);

        let mut books = self.engine.lock();
        if copied.is_err() {
            wave.iter().for_each(|&(_, target, _)| self.packing.vacate(&mut books, target));
            return copied;
        }
        wave.iter().for_each(|&(at, ..)| self.packing.move_out(&mut books, &self.survey.items[at]));
        drop(books);
        wave.into_iter().for_each(|(at, node, address)| self.arrive(at, node, address));
        Ok(())
    }

    fn arrive(&mut self, at: usize, node: NodeId, address: u64) {
        let item = &mut self.survey.items[at];
        self.blocks.with_block(item.index, |block| {
            block.relocate(self.engine, node, address);
            item.location = block.location();
        });
        self.budget.blocks += 1;
        self.budget.bytes += item.location.bytes;
    }

    /// Moves an item down into the hole before it, which is shorter than itself. The hole then meets the next one.
    fn slide(&mut self, at: usize) -> Result<bool> {
        let item = &self.survey.items[at];
        let Some(gap) = self.packing.gap_before(&self.engine.lock(), item, &self.survey) else { return Ok(false) };
        if !self.blocks.shift(going_to(item, gap.start))? {
            return Ok(false);
        }
        let node = self.packing.slide(&mut self.engine.lock(), item, gap);
        self.budget.left -= item.len;
        self.arrive(at, node, gap.start);
        Ok(true)
    }

    /// Moves what is left in oversized chunks to new ones that fit it, for as long as the pool may hold those.
    fn shrink_chunks(&mut self) -> Result<()> {
        let (engine, settings) = (self.engine, self.engine.settings());
        for (chunk_len, tenants) in self.survey.unpinned_chunks() {
            let lens: Vec<u64> = tenants.iter().map(|&at| self.survey.items[at].len).collect();
            let used: u64 = lens.iter().sum();
            let len = used.next_multiple_of(settings.granule);
            let (_gate, books) = (engine.remapping(), engine.lock());
            let held = books.account().held() + len;
            let is_allowed = held <= books.account().most() && held >= books.account().reserve() + chunk_len;
            if !settings.policy.is_oversized(chunk_len, len) || used > self.budget.left || !is_allowed {
                continue;
            }
            let targets = match engine.add_chunk(books, self.packing.heap(), len, &lens) {
                Err(error) if error.is_exhausted() => break,
                added => added.map(|(_, targets)| targets)?,
            };
            self.wave.extend(tenants.into_iter().zip(targets).map(|(at, (node, address))| (at, node, address)));
            self.budget.left -= used;
            self.flush()?;
        }
        Ok(())
    }
}
