//! The numbers that name arenas, heaps and lanes.

/// Blocks up to this size live apart from larger ones, so that they do not split large holes.
const SMALL_BLOCK: u64 = 1 << 20;

pub type ArenaId = usize;
pub const MAIN_ARENA: ArenaId = 0;

pub type LaneId = usize;

/// Which of an arena's two heaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Small = 0,
    Large = 1,
}

impl Class {
    pub const BOTH: [Self; 2] = [Self::Small, Self::Large];

    #[inline(always)]
    pub fn of(len: u64) -> Self {
        if len > SMALL_BLOCK { Self::Large } else { Self::Small }
    }

    pub fn other(self) -> Self {
        Self::BOTH[1 - self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeapId {
    pub arena: ArenaId,
    pub class: Class,
}

impl HeapId {
    pub fn both(arena: ArenaId) -> [Self; 2] {
        Class::BOTH.map(|class| Self { arena, class })
    }
}

/// A lane, and in the lowest bit a class.
#[derive(Clone, Copy)]
pub struct LaneAndClass(u32);

impl LaneAndClass {
    #[inline(always)]
    pub const fn new(lane: LaneId, class: Class) -> Self {
        Self((lane as u32) << 1 | class as u32)
    }

    #[inline(always)]
    pub fn lane(self) -> LaneId {
        self.0 as LaneId >> 1
    }

    #[inline(always)]
    pub fn class(self) -> Class {
        if self.0 & 1 == 0 { Class::Small } else { Class::Large }
    }
}
