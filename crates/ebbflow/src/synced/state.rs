//! Who has which range open, and what opening one does.
//!
//! Nothing here waits. A step that needs the host to wait fails with [`Error::WouldBlock`], and every step leaves
//! the state true, so the caller waits with the lock released and starts again.

use super::forecast::Forecast;
use super::lock::StateLock;
use super::memory::Memory;
use super::ranges::{Ranges, Span, overlap};
use super::side::{Place, Side};
use super::uses::{Point, Uses};
use super::{Access, SyncedStats};
use crate::sync::Weak;
use crate::{Device, Error, HostPool, Result, Stream};
use slab::Slab;

/// Past this many current ranges over all sides, the smallest are merged.
const MOST_RANGES: usize = 1024;

/// The record of an open guard.
pub(super) struct Lease {
    pub side: usize,
    pub span: Span,
    pub writes: bool,
    pub stream: Option<Stream>,
    /// Whether the guard borrows the buffer, so that a later borrow can prove it leaked.
    pub borrows: bool,
    /// The device's count of captures when it was opened.
    pub captures: u64,
}

/// A byte that is fresh on no side is zero.
pub(super) struct State {
    pub this: Weak<StateLock>,
    pub host_pool: HostPool,
    pub bytes: usize,
    pub alignment: usize,
    pub anchored: bool,
    /// While there are leases, none of these is removed and none that is leased moves.
    pub sides: Vec<Side>,
    pub leases: Slab<Lease>,
    pub moved: SyncedStats,
    pub forecast: Forecast,
    /// The work on devices' sides that are gone, which only a wait for the whole buffer cares about.
    pub retired_uses: Uses,
    /// Device memory that the holder of the lock allocated before taking it.
    pub spare: Option<Memory>,
}

impl State {
    pub fn find(&self, device: Option<&Device>) -> Option<usize> {
        self.sides.iter().position(|side| side.device() == device)
    }

    /// Opens a span that is not empty, and returns the lease's key.
    pub fn open(&mut self, access: Access, span: &Span, place: Place<'_>, borrows: bool) -> Result<usize> {
        let (writes, stream) = (access != Access::Read, place.stream());
        let index = self.prepare(access, span, place, stream)?;
        let side = &mut self.sides[index];
        side.uses.order(span, writes, stream)?;
        if writes {
            side.prefer(stream);
            self.make_only_copy(index, span);
        }
        if stream.is_some() {
            self.forecast.note_use(self.sides[index].memory.clock());
        }
        let captures = stream.map_or(0, |stream| stream.device().captures_begun());
        Ok(self.leases.insert(Lease {
            side: index,
            span: span.clone(),
            writes,
            stream: stream.cloned(),
            borrows,
            captures,
        }))
    }

    /// Queues what `access` needs at `place`, and returns that side. Downloads use `via` if they can.
    pub fn prepare(&mut self, access: Access, span: &Span, place: Place<'_>, via: Option<&Stream>) -> Result<usize> {
        let clashes = |lease: &Lease| (lease.writes || access != Access::Read) && overlap(&lease.span, span);
        if self.leases.iter().any(|(_, lease)| clashes(lease)) {
            return Err(Error::Guarded);
        }
        let index = self.side_at(place)?;
        if let Some(stream) = place.stream() {
            self.sides[index].memory.mark_used_on(stream)?;
        }
        if self.range_count() > MOST_RANGES {
            self.coarsen(index, via)?;
        }
        let side = &self.sides[index];
        if access == Access::Overwrite {
            // The caller may write nothing, and then whatever is here becomes the data.
            let unknown = Ranges::of(span.start.max(side.initialised)..span.end).without(&side.fresh);
            self.zero(index, &unknown, place.stream(), false)?;
        } else if !side.fresh.covers(span) {
            self.refresh(index, &Ranges::of(span.clone()), via)?;
        }
        Ok(index)
    }

    /// Ends a lease. `alive` is its stream, if the caller has just vouched for that.
    pub fn close(&mut self, key: usize, alive: Option<&Stream>) {
        if let Some(Lease { side, span, writes, stream: Some(stream), captures, .. }) = self.leases.try_remove(key) {
            self.sides[side].note_graphs(stream.device().graphs_since(captures));
            self.sides[side].uses.add(span, writes, alive.map_or_else(|| Point::now_if_kept(&stream), Point::now));
        }
    }

    /// Ends the leases whose guards cannot exist, given that the buffer is borrowed again.
    pub fn close_leaked(&mut self, exclusive: bool) {
        let leaked = self.leases.iter().filter(|(_, lease)| lease.borrows && (exclusive || lease.writes));
        leaked.map(|(key, _)| key).collect::<Vec<_>>().into_iter().for_each(|key| self.close(key, None));
    }

    /// A side that a sleep has zeroed stops counting as a copy of another. What only it had is zeros from then on.
    pub fn notice_discards(&mut self) {
        for index in 0..self.sides.len() {
            if self.sides[index].was_discarded() {
                let own = std::mem::take(&mut self.sides[index].fresh);
                self.sides[index].fresh = self.sides.iter().fold(own, |own, other| own.without(&other.fresh));
            }
        }
    }

    pub fn range_count(&self) -> usize {
        self.sides.iter().map(|side| side.fresh.spans().len()).sum()
    }

    fn make_only_copy(&mut self, index: usize, span: &Span) {
        for (other, side) in self.sides.iter_mut().enumerate() {
            if other == index { side.mark_fresh(span.clone()) } else { side.fresh.remove(span) }
        }
    }

    /// Halves the bookkeeping by making one side the only holder of the shortest stretches. Merely widening
    /// ranges would let stale bytes pass for fresh ones.
    fn coarsen(&mut self, index: usize, via: Option<&Stream>) -> Result<()> {
        while self.range_count() > MOST_RANGES / 2 {
            let spans = self.sides.iter().flat_map(|side| side.fresh.spans());
            let mut edges: Vec<_> = spans.flat_map(|span| [span.start, span.end]).collect();
            edges.sort_unstable();
            edges.dedup();
            let mut stretches: Vec<Span> = edges.windows(2).map(|pair| pair[0]..pair[1]).collect();
            stretches.retain(|span| {
                let differs = |(other, side): (usize, &Side)| side.fresh.meets(span) != (other == index);
                self.sides.iter().enumerate().any(differs)
                    && self.leases.iter().all(|(_, lease)| !overlap(&lease.span, span))
            });
            if stretches.is_empty() {
                break;
            }
            stretches.sort_by_key(Span::len);
            let mut chosen = Ranges::default();
            stretches.into_iter().take(MOST_RANGES / 8).for_each(|span| chosen.insert(span));
            self.refresh(index, &chosen, via)?;
            chosen.spans().iter().for_each(|span| self.make_only_copy(index, span));
        }
        Ok(())
    }
}
