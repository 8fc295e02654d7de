//! The programs that the fuzzer's bytes stand for.

use arbitrary::Arbitrary;
use ebbflow::sim::SimConfig;
use ebbflow::{Amount, Config, Mode};

pub const MIB: u64 = 1 << 20;

/// Chooses one of several things, however many there are.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Pick(u8);

impl Pick {
    pub fn among(self, count: usize) -> Option<usize> {
        usize::from(self.0).checked_rem(count)
    }

    pub fn of<T: Copy, const N: usize>(self, choices: [T; N]) -> T {
        choices[usize::from(self.0) % N]
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Size(Pick, u8);

impl Size {
    pub fn bytes(self) -> u64 {
        self.0.of([17, 4099, 4096, 24_001, 32 << 10, 160_001, MIB / 4]) * (u64::from(self.1) + 1)
    }
}

#[derive(Arbitrary, Debug)]
pub struct Setup {
    memory: Pick,
    addresses: Pick,
    runs_at_once: bool,
    mode: Pick,
    limit: Pick,
    extra: Pick,
    debug: Pick,
    pub is_scaled_down: bool,
}

impl Setup {
    pub fn device(&self) -> SimConfig {
        let mut config = SimConfig::default();
        config.memory = self.memory.of([4096, 25, 64, 150]) * MIB;
        (config.largest_reservation, config.address_space) =
            self.addresses.of([(u64::MAX, 1 << 60), (u64::MAX, 1 << 60), (32 * MIB, 1 << 60), (u64::MAX, 256 * MIB)]);
        config.runs_at_once = self.runs_at_once;
        config
    }

    pub fn settings(&self) -> Config {
        let extras = ["", "", "max_idle=8M", "max_idle=0", "headroom=9M", "reserve=8M", "spill=no", "overflow=20M"];
        let mut config: Config = self.extra.of(extras).parse().unwrap();
        config.mode = Some(self.mode.of([Mode::Pages, Mode::Pages, Mode::Chunks, Mode::Off]));
        config.limit = self.limit.of([None, Some(12), Some(33), Some(96)]).map(|limit| Amount::Bytes(limit * MIB));
        config.debug = self.debug.of([false, false, false, true]);
        config
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Source {
    Pool,
    Aligned(Pick),
    Idle,
    Arena,
    Tag(Pick),
    Neighbour,
}

/// The first `Pick` of a tuple is a stream unless the comment says otherwise.
#[derive(Arbitrary, Debug)]
pub enum Op {
    Alloc(Pick, Size),
    AllocFrom(Pick, Size, Source),
    /// A block.
    Free(Pick),
    FreeOn(Pick, Pick),
    ReadOn(Pick, Pick),
    ReadUnnamed(Pick, Pick),
    Run(Pick, u8),
    ReplaceStream(Pick, bool),
    Capture(Pick, [Size; 3], Option<Pick>),
    Launch(Pick),
    DropGraph,
    ReplaceArena,
    Route(Option<Pick>),
    /// A tag, or the whole pool.
    Sleep(Option<Pick>),
    Wake(Option<Pick>),
    Trim(bool),
    SetLimit(Option<u8>),
    Occupy(u8),
    ResetPeaks,
    Check,
    /// Has the next call into the pool fail after this many driver calls, for lack of memory or not.
    Fail(u8, bool),
    NewArray(Pick, Size),
    /// Reads and rewrites a part of an array on a stream, or else on the host.
    Update(Option<Pick>, Pick, Pick),
    Guard(Pick, Pick),
    /// An array.
    Hint(Pick, bool),
    DropArray(Pick),
    Compact(Option<Size>),
}
