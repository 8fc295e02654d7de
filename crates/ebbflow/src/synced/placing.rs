//! Gives sides their memory: first touch, growing, shrinking and adopting.
#![allow(unsafe_code)]

use super::memory::Memory;
use super::ranges::Ranges;
use super::side::{Place, Side};
use super::state::State;
use super::uses::Point;
use crate::backend::private_copy::PrivateCopy;
use crate::sync::Arc;
use crate::{Error, Pool, Result, Stream};

impl Side {
    fn is_longer_than(&self, bytes: usize) -> bool {
        self.memory.capacity > bytes && !self.memory.is_adopted()
    }
}

impl State {
    /// The side at `place`, made or moved so that it holds the whole length.
    pub fn side_at(&mut self, place: Place<'_>) -> Result<usize> {
        let Some(index) = self.find(place.stream().map(Stream::device)) else {
            let mut side = self.allocate(place)?;
            self.note_made(&mut side, place);
            self.sides.push(side);
            return Ok(self.sides.len() - 1);
        };
        if self.sides[index].memory.capacity < self.bytes {
            self.relocate(index, place)?;
        } else if self.sides[index].memory.is_parents() {
            self.stop_sharing(index)?;
        }
        Ok(index)
    }

    /// Gives a forked child a host side that its parent can neither change nor see. The old one is never unmapped here,
    /// so guards from before the fork can go on reading it.
    fn stop_sharing(&mut self, index: usize) -> Result<()> {
        // What such a guard went on to write would be missing from the copy.
        if self.leases.iter().any(|(_, lease)| lease.side == index && lease.writes) {
            return Err(Error::Forked);
        }
        let memory = &mut self.sides[index].memory;
        // SAFETY: the side is that long, no guard is writing it, and a child runs no transfers.
        let copy = unsafe { PrivateCopy::of(memory.pointer(0), memory.capacity, self.alignment) }?;
        *memory = Arc::new(Memory::in_child(copy, memory.capacity));
        Ok(())
    }

    /// Whether [`State::side_at`] would allocate on the device of `stream`.
    pub fn needs_memory(&self, stream: &Stream) -> bool {
        self.find(Some(stream.device())).is_none_or(|index| self.sides[index].memory.capacity < self.bytes)
    }

    /// Sides that are too short grow when they are next used.
    pub fn resize(&mut self, bytes: usize) -> Result<()> {
        self.check_unguarded()?;
        let pinned_down = |side: &Side| side.memory.capacity < bytes && (self.anchored || side.memory.is_adopted());
        if bytes > self.bytes && self.sides.iter().any(pinned_down) {
            return Err(Error::Anchored);
        }
        self.sides.iter_mut().for_each(|side| side.fresh.remove(&(bytes..usize::MAX)));
        self.bytes = bytes;
        Ok(())
    }

    /// Shrinks what needs no device memory. Returns the pool and stream of a side that is still too long.
    pub fn shrink_on_host(&mut self) -> Result<Option<(Pool, Stream)>> {
        self.check_unguarded()?;
        let bytes = self.bytes;
        let is_loose = |side: &Side| side.is_longer_than(bytes);
        if self.anchored && self.sides.iter().any(is_loose) {
            return Err(Error::Anchored);
        }
        while let Some(index) = self.sides.iter().position(|side| is_loose(side) && side.fresh.is_empty()) {
            let side = self.sides.remove(index);
            self.retire(side);
        }
        self.shrink_at(Place::Host)?;
        let loose = self.sides.iter().find(|side| is_loose(side));
        Ok(loose.and_then(|side| side.memory.pool().cloned().zip(side.stream.clone())))
    }

    /// Whether [`State::shrink_at`] would allocate on the device of `stream`.
    pub fn is_loose_on(&self, stream: &Stream) -> bool {
        self.loose_side(Some(stream)).is_some()
    }

    pub fn shrink_at(&mut self, place: Place<'_>) -> Result<()> {
        self.loose_side(place.stream()).map_or(Ok(()), |index| self.relocate(index, place))
    }

    fn loose_side(&self, stream: Option<&Stream>) -> Option<usize> {
        self.find(stream.map(Stream::device)).filter(|&index| self.sides[index].is_longer_than(self.bytes))
    }

    /// Makes the caller's memory the only current copy: on the device of `stream`, or else on the host.
    pub fn adopt(&mut self, address: u64, capacity: usize, stream: Option<&Stream>) -> Result<()> {
        self.check_unguarded()?;
        if capacity < self.bytes {
            return Err(Error::InvalidArgument(format!("cannot adopt {capacity} bytes in place of {}", self.bytes)));
        }
        if address == 0
            || !address.is_multiple_of(self.alignment as u64)
            || address.checked_add(capacity as u64).is_none()
        {
            return Err(Error::InvalidArgument(format!("cannot adopt the null or misaligned address {address:#x}")));
        }
        let mut side = Side::new(Memory::adopted(address, capacity), stream);
        if let Some(index) = self.find(stream.map(Stream::device)) {
            let mut old = self.sides.swap_remove(index);
            if old.memory.is_adopted() {
                // It may be the same memory again, and its owner still needs a way to wait for it.
                side.uses = std::mem::take(&mut old.uses);
            }
            self.retire(old);
        }
        if let Some(stream) = stream {
            side.uses.add(0..capacity, true, Point::now(stream));
        }
        side.mark_fresh(0..self.bytes);
        self.sides.iter_mut().for_each(|other| other.fresh = Ranges::default());
        self.sides.push(side);
        Ok(())
    }

    /// Frees a side that has been taken out, and remembers its work. The host's is all transfers, which the devices'
    /// sides have on record too.
    pub fn retire(&mut self, mut side: Side) {
        if side.device().is_some() {
            self.retired_uses.absorb(std::mem::take(&mut side.uses));
        }
    }

    fn check_unguarded(&self) -> Result<()> {
        if self.leases.is_empty() { Ok(()) } else { Err(Error::Guarded) }
    }

    fn allocate(&mut self, place: Place<'_>) -> Result<Side> {
        let memory = match place {
            Place::Host => Memory::on_host(&self.host_pool, (self.bytes, self.alignment), &self.this)?,
            // A device's pool may wait for this buffer's lock, so it is never asked from here.
            Place::Device(..) => self.spare.take().ok_or(Error::Guarded)?,
        };
        Ok(Side::new(memory, place.stream()))
    }

    /// A device block is ours only from this point of the stream that it was allocated on.
    fn note_made(&self, side: &mut Side, place: Place<'_>) {
        if let Some(stream) = place.stream() {
            side.uses.add(0..self.bytes, true, Point::now(stream));
        }
    }

    /// Moves an unguarded side into memory of exactly the present length. A failure leaves it where it was.
    fn relocate(&mut self, index: usize, place: Place<'_>) -> Result<()> {
        let old = &mut self.sides[index];
        if let Some(hull) = old.fresh.hull() {
            old.uses.order(&hull, false, place.stream())?;
        }
        let mut new = self.allocate(place)?;
        let old = &mut self.sides[index];
        if let Some(stream) = place.stream() {
            old.memory.mark_used_on(stream)?;
        }
        let result = old.fresh.spans().iter().try_for_each(|span| {
            let (to, from, at) = (&new.memory, &old.memory, span.start);
            match place.stream() {
                // SAFETY: both blocks hold the span, the stream follows its writes, and both frees follow the stream.
                Some(stream) => unsafe { stream.copy(to.at(at), from.at(at), span.len() as u64) }?,
                // SAFETY: both blocks hold the span, its writes are done, and nothing else knows the new block.
                None => unsafe { to.pointer(at).copy_from_nonoverlapping(from.pointer(at), span.len()) },
            }
            new.mark_fresh(span.clone());
            Ok(())
        });
        if let (Err(_), Some(stream)) = (&result, place.stream()) {
            old.uses.add(0..old.memory.capacity, false, Point::now(stream));
        }
        result.map(|()| {
            self.note_made(&mut new, place);
            let old = std::mem::replace(&mut self.sides[index], new);
            self.retire(old);
        })
    }
}
