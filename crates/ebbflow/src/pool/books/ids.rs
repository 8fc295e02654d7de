//! The numbers that name arenas, heaps and lanes.

/// Blocks up to this size live apart from larger ones, so that they do not split large holes.
const SMALL_BLOCK: u64 = 1 << 20;

pub type ArenaId = usize;
pub const MAIN_ARENA: ArenaId = 0;

pub type LaneId = usize;

/// Which of an arena's heaps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Small = 0,
    Large = 1,
    /// Host pages, for what the device has no room for. No block is of this class: only some of its pieces are.
    Overflow = 2,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Small, Self::Large, Self::Overflow];

    #[inline(always)]
    pub fn of(len: u64) -> Self {
        if len > SMALL_BLOCK { Self::Large } else { Self::Small }
    }

    pub fn other(self) -> Self {
        if self == Self::Small { Self::Large } else { Self::Small }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeapId {
    pub arena: ArenaId,
    pub class: Class,
}

impl HeapId {
    pub fn all(arena: ArenaId) -> [Self; 3] {
        Class::ALL.map(|class| Self { arena, class })
    }

    pub fn on_device(arena: ArenaId) -> [Self; 2] {
        [Class::Small, Class::Large].map(|class| Self { arena, class })
    }

    pub fn overflow(arena: ArenaId) -> Self {
        Self { arena, class: Class::Overflow }
    }
}

/// A lane, and in the lowest bit whether a block is large.
#[derive(Clone, Copy)]
pub struct LaneAndClass(u32);

impl LaneAndClass {
    #[inline(always)]
    pub const fn new(lane: LaneId, class: Class) -> Self {
        Self((lane as u32) << 1 | !matches!(class, Class::Small) as u32)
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
