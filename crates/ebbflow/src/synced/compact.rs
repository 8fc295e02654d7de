//! Moves unguarded sides together. The pool chooses where they go, and this copies them there.
#![allow(unsafe_code)]

use super::ranges::Ranges;
use super::residents::{Residents, Unguarded};
use super::uses::{EVERYTHING, Frontier, Point};
use crate::pool::{Movable, Move, MoveBudget};
use crate::{Block, Error, HostPool, Pool, Result, Stream};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// What a compaction did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// Sides of [`Synced`](crate::Synced) buffers that were moved.
    pub moved_blocks: u64,
    /// Their bytes.
    pub moved_bytes: u64,
    /// Bytes that went back to the driver.
    pub freed_bytes: u64,
    /// The time spent on queueing the copies and waiting for them.
    pub copy_time: Duration,
}

impl Pool {
    /// Moves unguarded [`Synced`](crate::Synced) data together, at most `budget` bytes of it, and gives back the
    /// pages and chunks that are then empty, down to the reserve. It needs no spare device memory. Memory that is
    /// guarded, kept alive, anchored, adopted or in a frozen arena stays put, as do plain blocks and buffers.
    ///
    /// Blocks the host until the work on freed and moved memory is done. Other threads' calls on the buffers wait
    /// while the copies are queued. Fails during a graph capture. After any failure all data is intact.
    pub fn compact(&self, budget: Option<u64>) -> Result<Compaction> {
        if self.device().is_capturing() {
            return Err(Error::Capturing("compacting"));
        }
        compact(self, &*Residents::of(self, false)?, budget)
    }
}

impl HostPool {
    /// Like [`Pool::compact`], for the host sides in this pool. The calling thread does the copying, after waiting
    /// for the transfers on them.
    pub fn compact(&self, budget: Option<u64>) -> Result<Compaction> {
        let pool = self.settled()?;
        let (residents, mut transfers) = (Residents::of(pool, true)?, Frontier::default());
        for buffer in &residents.all() {
            if let Some(mut unguarded) = residents.unguarded(buffer) {
                transfers.extend(unguarded.side().uses.fences()?);
            }
        }
        transfers.wait()?;
        compact(pool, &residents, budget)
    }
}

fn compact(pool: &Pool, residents: &Residents, budget: Option<u64>) -> Result<Compaction> {
    // With the empty pages gone first, nothing is moved into one, so this never ends up worse than a trim.
    let emptied = pool.release_spare()?;
    let moving = pool.lock_moves()?;
    let (held, mut done) = (pool.stats().held_bytes, residents.pack(true, budget)?);
    let grown = pool.stats().held_bytes.saturating_sub(held);
    drop(moving);
    if done.moved_blocks > 0 {
        let start = Instant::now();
        residents.outbound()?.synchronize()?;
        done.copy_time += start.elapsed();
    }
    done.freed_bytes = (emptied + pool.release_spare()?).saturating_sub(grown);
    Ok(done)
}

impl Residents {
    /// Queues the moves, and releases nothing. The caller has the pool's move lock.
    pub fn pack(&self, thorough: bool, budget: Option<u64>) -> Result<Compaction> {
        let (mut buffers, mut passed) = (self.all(), Frontier::default());
        // Another device may be locking the same buffers.
        buffers.sort_unstable_by_key(Arc::as_ptr);
        let mut sides: Vec<_> = buffers.iter().filter_map(|buffer| self.unguarded(buffer)).collect();
        sides.retain_mut(|each| {
            each.state.alignment as u64 <= self.device.info().alignment
                && (thorough && !self.on_host || each.side().is_idle(&mut passed))
        });
        let Some(pool) = sides.first_mut().and_then(|first| first.side().memory.source()) else {
            return Ok(Compaction::default());
        };
        let stream = self.outbound()?;
        let mut movable = Sides { sides, stream, on_host: self.on_host, copied: Vec::new(), copy_time: Duration::ZERO };
        let mut moved = MoveBudget::within(budget);
        pool.pack(&mut movable, stream, &mut moved)?;
        Ok(Compaction {
            moved_blocks: moved.blocks,
            moved_bytes: moved.bytes,
            freed_bytes: 0,
            copy_time: movable.copy_time,
        })
    }
}

struct Sides<'a> {
    sides: Vec<Unguarded<'a>>,
    stream: &'a Stream,
    on_host: bool,
    /// The sides that the stream has work on.
    copied: Vec<usize>,
    copy_time: Duration,
}

impl Sides<'_> {
    /// Orders the stream after all uses of the sides, and their frees after the stream.
    fn take_over(&mut self, moves: &[Move]) -> Result<()> {
        let mut uses = Frontier::default();
        for step in moves {
            let side = self.sides[step.index].side();
            uses.extend(side.last_uses()?);
            side.memory.mark_used_on(self.stream)?;
            self.copied.push(step.index);
        }
        uses.hold_back(self.stream)
    }

    /// The `(to, from, len)` of what is current in the sides. The rest of them stops counting as initialised.
    fn copies(&mut self, moves: &[Move]) -> Vec<(u64, u64, u64)> {
        let mut copies = Vec::with_capacity(moves.len());
        for &Move { index, from, to } in moves {
            let side = self.sides[index].side();
            side.forget_stale();
            let spans = side.fresh.spans().iter();
            copies.extend(spans.map(|span| (to + span.start as u64, from + span.start as u64, span.len() as u64)));
        }
        copies
    }

    /// The spans of a side are in order and a block only overlaps its new place by moving down, so none is spoilt.
    fn copy_on_host(&mut self, moves: &[Move]) {
        let (copies, start) = (self.copies(moves), Instant::now());
        for (to, from, len) in copies {
            let [to, from] = [to, from].map(|address| std::ptr::with_exposed_provenance_mut::<u8>(address as usize));
            // SAFETY: the pool holds both ranges for this move, and no guard or transfer is using them.
            unsafe { to.copy_from(from, len as usize) };
        }
        self.copy_time += start.elapsed();
    }

    /// A copy within a device cannot overlap itself, so the data goes by way of the host.
    fn shift_on_device(&mut self, step: Move) -> Result<bool> {
        let Unguarded { state, side } = &mut self.sides[step.index];
        let (current, start) = (state.sides[*side].fresh.clone(), Instant::now());
        match state.write_back(*side, self.stream) {
            Err(Error::OutOfMemory(_) | Error::WouldBlock(_)) => return Ok(false),
            written => written?,
        }
        self.take_over(&[step])?;
        let Unguarded { state, side } = &mut self.sides[step.index];
        state.sides[*side].fresh = Ranges::default();
        state.sides[*side].forget_stale();
        state.sides[*side].memory.set_address(step.to);
        // What this fails to bring back is safe on the host, and comes with the next guard.
        let _ = state.refresh(*side, &current, Some(self.stream));
        self.copy_time += start.elapsed();
        Ok(true)
    }
}

impl Movable for Sides<'_> {
    fn count(&self) -> usize {
        self.sides.len()
    }

    fn with_block(&mut self, index: usize, action: impl FnOnce(&mut Block)) {
        self.sides[index].side().memory.with_block(action);
    }

    fn copy(&mut self, moves: &[Move]) -> Result<()> {
        if self.on_host {
            self.copy_on_host(moves);
            return Ok(());
        }
        self.take_over(moves)?;
        let (copies, start) = (self.copies(moves), Instant::now());
        // SAFETY: the pool holds the targets for these moves and keeps the sources for this stream, which follows
        // all earlier uses of both. Later ones follow the use that the drop records.
        let queued = unsafe { self.stream.copy_many(&copies) };
        self.copy_time += start.elapsed();
        queued
    }

    fn shift(&mut self, step: Move) -> Result<bool> {
        if self.on_host { self.copy(&[step]).map(|()| true) } else { self.shift_on_device(step) }
    }
}

impl Drop for Sides<'_> {
    fn drop(&mut self) {
        if !self.copied.is_empty() {
            let end = Point::now(self.stream);
            self.copied.iter().for_each(|&index| self.sides[index].side().uses.add(EVERYTHING, true, end.clone()));
        }
    }
}
