//! How much of the device the buffers may fill.

use super::Time;
use crate::size::MIB;

#[derive(Default)]
pub struct Room {
    capacity: u64,
    /// Free memory that has turned out to be of no use: parts of pages, and other streams' and arenas' holes.
    stranded: u64,
}

impl Room {
    /// Whether to ask for the capacity again. Other processes and a new limit change it.
    pub fn is_due(now: Time) -> bool {
        now % 256 == 1
    }

    pub fn set_capacity(&mut self, capacity: u64) {
        self.capacity = capacity;
    }

    /// The pool could not hold `bytes` in all.
    pub fn note_refusal(&mut self, bytes: u64) {
        self.stranded = self.stranded.max(self.capacity.saturating_sub(bytes));
    }

    pub fn could_hold(&self, bytes: u64) -> bool {
        bytes <= self.capacity
    }

    /// Whether more buffers should leave after the pool could not hold `bytes` in all, the last `block` of them new.
    /// If much is free already, or the block is small, the free memory is of the wrong kind.
    pub fn is_worth_clearing(&self, bytes: u64, block: u64) -> bool {
        block > MIB && bytes > self.capacity - self.capacity / 8
    }

    /// What may be filled before buffers leave that no plan has chosen. Plans are a little off.
    pub fn at_most(&self) -> u64 {
        self.for_planning() + self.capacity / 256
    }

    /// It leaves enough free for holes to be found.
    pub fn for_planning(&self) -> u64 {
        self.capacity - (self.stranded + self.capacity / 64).min(self.capacity)
    }
}

/// The bytes by which one operation's own needs are more than the room.
#[derive(Clone, Copy)]
pub struct Excess(pub(super) u64);

impl Excess {
    pub fn of(needs: u64, room: u64) -> Self {
        Self(needs.saturating_sub(room))
    }

    /// Whether a buffer that is away stays there for the operation. One that is too large updates in place: that crosses
    /// the link once, as a move would, and leaves the holes alone.
    pub fn leaves_away(self, writes: bool) -> bool {
        self.0 > 0 && writes
    }
}
