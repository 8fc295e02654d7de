//! PyTorch's segments and blocks at one moment of a snapshot's history.

use crate::Cause;
use crate::size::MIB;
use crate::trace::{Account, Segment};
use std::collections::{BTreeMap, HashMap};

/// PyTorch rounds every block up to this.
const ROUNDING: u64 = 512;
/// A request can fail with this much more than its size free, since segments are rounded and the driver needs some.
const DRIVER_SLACK: u64 = 64 * MIB;

/// Memory that PyTorch has from the driver.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: u64,
    pub end: u64,
    pub stream: u64,
    /// The number of its private pool, or 0.
    pub pool: u32,
    /// Part of an expandable segment, and so one with its neighbours.
    pub expandable: bool,
}

#[derive(Clone, Default)]
pub(super) struct Books {
    /// By start. They never overlap.
    spans: BTreeMap<u64, Span>,
    pub held: u64,
    pub private_held: u64,
    /// How many spans each pool has.
    pools: HashMap<u32, u64>,
    /// The size of each block, by address.
    pub blocks: BTreeMap<u64, u64>,
    /// Blocks that the program has dropped while another stream still uses them.
    pub pending: HashMap<u64, u64>,
}

impl Books {
    pub fn add(&mut self, span: Span) {
        self.remove(span);
        self.put(span);
    }

    fn put(&mut self, span: Span) {
        if span.start < span.end {
            self.held += span.end - span.start;
            self.private_held += if span.pool > 0 { span.end - span.start } else { 0 };
            *self.pools.entry(span.pool).or_default() += 1;
            self.spans.insert(span.start, span);
        }
    }

    pub fn remove(&mut self, cut: Span) {
        while let Some((_, &span)) = self.spans.range(..cut.end).next_back().filter(|(_, span)| span.end > cut.start) {
            self.spans.remove(&span.start);
            self.held -= span.end - span.start;
            self.private_held -= if span.pool > 0 { span.end - span.start } else { 0 };
            self.pools.entry(span.pool).and_modify(|spans| *spans -= 1);
            self.put(Span { end: cut.start, ..span });
            self.put(Span { start: cut.end, ..span });
        }
    }

    pub fn span_at(&self, address: u64) -> Option<Span> {
        self.spans.range(..=address).next_back().map(|(_, &span)| span).filter(|span| address < span.end)
    }

    pub fn pool_at(&self, address: u64) -> u32 {
        self.span_at(address).map_or(0, |span| span.pool)
    }

    pub fn has_pool(&self, pool: u32) -> bool {
        self.pools.get(&pool).is_some_and(|&spans| spans > 0)
    }

    pub fn starts(&self) -> impl Iterator<Item = u64> {
        self.spans.keys().copied()
    }

    pub fn segments(&self) -> Vec<Segment> {
        let mut joined: Vec<Span> = self.spans.values().copied().collect();
        joined.dedup_by(|next, span| {
            let joins = span.expandable && next.expandable && span.end == next.start && span.stream == next.stream;
            span.end = if joins { next.end } else { span.end };
            joins
        });
        let segment = |span: Span| {
            let (mut holes, mut covered) = (Vec::new(), span.start);
            for (&start, &bytes) in self.blocks.range(span.start..span.end).chain([(&span.end, &0)]) {
                if start > covered {
                    holes.push((covered - span.start, start - covered));
                }
                covered = covered.max(start.saturating_add(bytes.div_ceil(ROUNDING).saturating_mul(ROUNDING)));
            }
            Segment {
                address: span.start,
                len: span.end - span.start,
                stream: span.stream,
                private: span.pool > 0,
                holes,
            }
        };
        joined.into_iter().map(segment).collect()
    }

    /// Why `bytes` could not be had on `stream`. `most_held` is the most that PyTorch has held so far.
    pub fn account(&self, bytes: u64, stream: u64, device_free: u64, most_held: u64) -> Account {
        let (mut cached, mut largest_hole) = (0, 0);
        let mut stranded = self.pending.values().copied().fold(0, u64::saturating_add);
        for segment in self.segments() {
            for &(_, len) in &segment.holes {
                if segment.stream == stream && !segment.private {
                    (cached, largest_hole) = (cached + len, len.max(largest_hole));
                } else {
                    stranded = stranded.saturating_add(len);
                }
            }
        }
        // If the device had room, a memory fraction was set. All that is known of it is what it has allowed.
        let is_capped = device_free > bytes.saturating_add(DRIVER_SLACK);
        let room = if is_capped { most_held.saturating_sub(self.held).min(device_free) } else { device_free };
        let usable = room.saturating_add(cached);
        let cause = match () {
            () if bytes > usable.saturating_add(stranded) && is_capped => Cause::Limit,
            () if bytes > usable.saturating_add(stranded) => Cause::DeviceFull,
            () if cached.saturating_add(stranded) < bytes.min(DRIVER_SLACK) && bytes <= room => Cause::DeviceFull,
            () if cached < bytes && stranded > cached => Cause::Withheld,
            () => Cause::Fragmented,
        };
        Account { cause, held: self.held, cached, stranded, largest_hole, room }
    }
}
