//! What a trace's file says besides the requests. A *moment* is a count of events done.

use crate::Cause;

/// What kind of file a trace came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// A log in RMM's format.
    #[default]
    Log,
    /// Such a log, with ebbflow's notes beside it.
    Recording,
    /// A PyTorch memory snapshot.
    Snapshot,
}

/// The recorded allocator's books when it refused a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Account {
    /// The main reason.
    pub cause: Cause,
    /// Bytes that it had from the driver.
    pub held: u64,
    /// Free bytes that the request was allowed to use.
    pub cached: u64,
    /// Free bytes kept for other streams or graphs, or still in use by other streams.
    pub stranded: u64,
    /// The longest stretch of `cached` bytes.
    pub largest_hole: u64,
    /// Bytes that the device and any limit still allowed it to add.
    pub room: u64,
}

/// A request that ran out of memory in the recorded run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// When.
    pub moment: usize,
    /// The bytes asked for.
    pub bytes: u64,
    /// Less than [`Trace::streams`](super::Trace::streams).
    pub stream: u32,
    /// For [`Trace::origin`](super::Trace::origin).
    pub origin: u32,
    /// The bytes that were live.
    pub live: u64,
    /// A plain log has none.
    pub account: Option<Account>,
}

/// A stretch of memory that PyTorch had from the driver.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Segment {
    /// Where it starts.
    pub address: u64,
    /// Its bytes.
    pub len: u64,
    /// The handle of the only stream that may use it.
    pub stream: u64,
    /// Whether it belongs to a graph's or the user's own pool.
    pub private: bool,
    /// The offset and length of each free stretch, in order.
    pub holes: Vec<(u64, u64)>,
}

impl Segment {
    /// The bytes in its holes.
    pub fn free_bytes(&self) -> u64 {
        self.holes.iter().map(|&(_, len)| len).sum()
    }
}

/// What is known about the recorded run. A moment is a count of events done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Context {
    /// The kind of file.
    pub source: Source,
    /// The device's name.
    pub device: Option<String>,
    /// The most that the allocator could hold: the device's memory, or a lower limit.
    pub capacity: Option<u64>,
    /// The handle that each stream had.
    pub stream_handles: Vec<u64>,
    /// How many of the first events stand for blocks that were live before the history began.
    pub inherited: usize,
    /// The most bytes live at once.
    pub peak_live: u64,
    /// The first moment with that many.
    pub peak_moment: usize,
    /// How many requests ran out of memory.
    pub refused: u64,
    /// The first 99 of them, and the last.
    pub refusals: Vec<Refusal>,
    /// The bytes that the recorded allocator held from each moment on. A plain log has none.
    pub held: Vec<(usize, u64)>,
    /// Microseconds since the start, at up to a few thousand evenly spaced moments. Empty if the times are unreadable.
    pub clock: Vec<(usize, u64)>,
    /// A snapshot's segments at `peak_moment`, by address.
    pub segments: Vec<Segment>,
    /// What PyTorch held when the history began.
    pub first_held: u64,
    /// The most that PyTorch could not have given back at any moment: its private pools, and the segments that had a
    /// live block. Zero if the file does not say.
    pub peak_stuck: u64,
    /// The most that PyTorch held in private pools, which graphs and `MemPool` keep for themselves.
    pub peak_private: u64,
}
