//! Simulated pages, addresses and chunks, under CUDA's rules, and who has touched which byte.

use super::contents::{Contents, Pieces};
use super::order::{Clock, Order, StreamId};
use super::spans::Spans;
use super::{Fault, FaultKind, SimConfig};
use crate::backend::RawPage;
use crate::size::{GIB, MIB};
use std::collections::BTreeMap;
use std::ops::Range;

/// Pages and chunks are named by their physical address, which is never reused.
struct Physical {
    len: u64,
    /// Handles and mappings. The memory goes with the last of them.
    references: usize,
    is_on_host: bool,
}

struct Mapping {
    len: u64,
    physical: u64,
    is_chunk: bool,
    /// The devices that may use it.
    access: Vec<u32>,
    uses: Clock,
}

#[derive(Default)]
pub(super) struct Memory {
    pub contents: Contents,
    pub used: u64,
    pub used_on_host: u64,
    pub handles: usize,
    pub chunk_peers: Vec<u32>,
    physical: BTreeMap<u64, Physical>,
    physical_end: u64,
    reservations: BTreeMap<u64, u64>,
    reserved: u64,
    /// Freed addresses by length. They are handed out again at once, so that stale ones cause trouble.
    spare_addresses: BTreeMap<u64, Vec<u64>>,
    addresses_end: u64,
    mappings: BTreeMap<u64, Mapping>,
    last_write: Spans<Option<(StreamId, u64)>>,
    reads: Spans<Clock>,
}

fn misuse<T>(detail: String) -> Result<T, Fault> {
    Err(Fault { kind: FaultKind::Misuse, detail })
}

impl Memory {
    pub fn reserved(&self) -> u64 {
        self.reserved
    }

    pub fn mapping_count(&self) -> usize {
        self.mappings.len()
    }

    pub fn under(&self, ranges: impl IntoIterator<Item = Range<u64>>) -> u64 {
        let touched = ranges.into_iter().flat_map(|range| {
            let before_end = self.mappings.range(..range.end).rev();
            before_end.take_while(move |(start, mapping)| *start + mapping.len > range.start)
        });
        touched.map(|(_, mapping)| (mapping.physical, mapping.len)).collect::<BTreeMap<_, _>>().values().sum()
    }

    pub fn reserve(&mut self, len: u64) -> u64 {
        let start = self.spare_addresses.get_mut(&len).and_then(Vec::pop).unwrap_or_else(|| {
            let start = self.addresses_end.max(4 * GIB);
            self.addresses_end = start + len.next_multiple_of(2 * MIB);
            start
        });
        self.reservations.insert(start, len);
        self.reserved += len;
        start
    }

    pub fn unreserve(&mut self, start: u64, len: u64) -> Result<(), Fault> {
        if self.reservations.get(&start) != Some(&len) || self.mappings.range(start..start + len).next().is_some() {
            return misuse(format!("{start:#x} is not a whole reservation with nothing mapped"));
        }
        self.reservations.remove(&start);
        self.reserved -= len;
        self.spare_addresses.entry(len).or_default().push(start);
        Ok(())
    }

    fn total(&mut self, is_on_host: bool) -> &mut u64 {
        if is_on_host { &mut self.used_on_host } else { &mut self.used }
    }

    pub fn create(&mut self, len: u64) -> RawPage {
        self.create_in(len, false)
    }

    pub fn create_in(&mut self, len: u64, is_on_host: bool) -> RawPage {
        let start = self.physical_end;
        self.physical_end += len;
        *self.total(is_on_host) += len;
        self.handles += 1;
        self.physical.insert(start, Physical { len, references: 1, is_on_host });
        start
    }

    pub fn open(&mut self, page: RawPage) -> Result<(), Fault> {
        let Some(physical) = self.physical.get_mut(&page) else { return misuse(format!("no page {page:#x}")) };
        physical.references += 1;
        self.handles += 1;
        Ok(())
    }

    pub fn release(&mut self, page: RawPage) -> Result<(), Fault> {
        self.dereference(page)?;
        self.handles -= 1;
        Ok(())
    }

    fn dereference(&mut self, page: RawPage) -> Result<(), Fault> {
        let Some(physical) = self.physical.get_mut(&page) else { return misuse(format!("no page {page:#x}")) };
        physical.references -= 1;
        if physical.references == 0 {
            let (range, is_on_host) = (page..page + physical.len, physical.is_on_host);
            *self.total(is_on_host) -= range.end - range.start;
            self.physical.remove(&page);
            self.contents.forget(range.clone());
            self.last_write.clear(range.clone());
            self.reads.clear(range);
        }
        Ok(())
    }

    pub fn map(&mut self, address: u64, len: u64, page: RawPage, is_chunk: bool) -> Result<(), Fault> {
        let end = address + len;
        let reserved = self.reservations.range(..=address).next_back().is_some_and(|(start, len)| end <= start + len);
        let taken = self.mappings.range(..end).next_back().is_some_and(|(start, other)| start + other.len > address);
        match self.physical.get_mut(&page) {
            Some(physical) if physical.len == len && reserved && !taken => physical.references += 1,
            _ => return misuse(format!("{address:#x} is not free and reserved, or the page is not whole")),
        }
        let mapping = Mapping { len, physical: page, is_chunk, access: Vec::new(), uses: Clock::new() };
        self.mappings.insert(address, mapping);
        Ok(())
    }

    pub fn grant(&mut self, mut address: u64, len: u64, devices: &[u32]) -> Result<(), Fault> {
        let end = address + len;
        while address < end {
            let Some(mapping) = self.mappings.get_mut(&address) else {
                return misuse(format!("no mapping starts at {address:#x}"));
            };
            mapping.access.extend(devices);
            address += mapping.len;
        }
        Ok(())
    }

    pub fn chunk_len(&self, address: u64) -> Result<u64, Fault> {
        match self.mappings.get(&address) {
            Some(mapping) if mapping.is_chunk => Ok(mapping.len),
            _ => misuse(format!("no chunk starts at {address:#x}")),
        }
    }

    pub fn unmap(&mut self, address: u64, len: u64, order: &Order, faults: &mut Vec<Fault>) -> Result<(), Fault> {
        let Some(mapping) = self.mappings.get(&address).filter(|mapping| mapping.len == len) else {
            return misuse(format!("{address:#x} is not a whole mapping"));
        };
        if let Some((stream, _)) = mapping.uses.iter().find(|&(&stream, &step)| !order.is_seen_done(stream, step)) {
            let detail = format!("{address:#x} was unmapped while stream {stream} may be using it");
            faults.push(Fault { kind: FaultKind::UnmapInUse, detail });
        }
        let page = mapping.physical;
        self.mappings.remove(&address);
        self.dereference(page)
    }

    pub fn is_reachable(&self, address: u64, device: u32) -> bool {
        self.mappings.range(..=address).next_back().is_some_and(|(start, mapping)| {
            address < start + mapping.len
                && (mapping.access.contains(&device) || mapping.is_chunk && self.chunk_peers.contains(&device))
        })
    }

    /// The physical bytes behind a range of addresses that step `at.1` of stream `at.0` uses.
    pub fn resolve(
        &mut self,
        config: &SimConfig,
        address: u64,
        len: u64,
        at: (StreamId, u64),
    ) -> Result<Pieces, Fault> {
        let (mut pieces, mut next, end) = (Pieces::new(), address, address.saturating_add(len));
        while next < end {
            let found = self.mappings.range_mut(..=next).next_back().filter(|(start, mapping)| {
                next < **start + mapping.len
                    && mapping.access.contains(&config.ordinal)
                    && (!mapping.is_chunk || **start <= address && end <= **start + mapping.len)
            });
            let Some((&start, mapping)) = found else {
                let detail = format!("{next:#x} is not mapped and accessible, or the access leaves its chunk");
                return Err(Fault { kind: FaultKind::BadAddress, detail });
            };
            mapping.uses.insert(at.0, at.1);
            let stop = end.min(start + mapping.len);
            pieces.push(mapping.physical + (next - start)..mapping.physical + (stop - start));
            next = stop;
        }
        Ok(pieces)
    }

    /// Notes an access, and returns a stream whose access to the same bytes is unordered with it.
    pub fn touch(&mut self, pieces: &Pieces, writes: bool, at: (StreamId, u64), order: &Order) -> Option<StreamId> {
        let mut earlier = Vec::new();
        for piece in pieces {
            earlier.extend(self.last_write.get(piece.clone()).into_iter().filter_map(|(_, write)| write));
            for (range, mut readers) in self.reads.get(piece.clone()) {
                if writes {
                    earlier.extend(readers);
                } else {
                    readers.insert(at.0, at.1);
                    self.reads.set(range, readers);
                }
            }
            if writes {
                self.reads.clear(piece.clone());
                self.last_write.set(piece.clone(), Some(at));
            }
        }
        earlier.into_iter().find(|&(stream, step)| !order.precedes(stream, step, at.0)).map(|(stream, _)| stream)
    }
}
