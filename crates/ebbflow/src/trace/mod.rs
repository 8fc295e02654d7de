//! Allocation histories: reading them, and replaying them on a pool.

mod builder;
mod cells;
mod context;
mod files;
mod foreign;
mod input;
mod notes;
mod origins;
mod record;
mod replay;
mod rmm;
mod snapshot;
mod verify;
mod writer;

pub use context::{Account, Context, Refusal, Segment, Source};
pub use origins::{Frame, Origin};
pub use record::Recording;
pub use replay::{Pass, Replay, ReplayError};

use input::{Format, Input};
use std::fmt;
use std::path::{Path, PathBuf};

/// One request. A `slot` names a block from its allocation to its free, and is then used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A block is allocated.
    #[non_exhaustive]
    Alloc {
        /// Less than [`Trace::slots`].
        slot: u32,
        /// Less than [`Trace::streams`].
        stream: u32,
        /// For [`Trace::origin`]. Zero if nothing is known.
        origin: u32,
        /// Not zero.
        bytes: u64,
    },
    /// A block is freed.
    #[non_exhaustive]
    Free {
        /// The block.
        slot: u32,
        /// The stream that it is freed on.
        stream: u32,
    },
}

/// A file that cannot be read as a trace.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub struct ReadError {
    /// The file.
    pub path: PathBuf,
    /// The line, counting from 1, if the trouble is on one.
    pub line: Option<u64>,
    /// What is wrong.
    pub cause: String,
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.path.display())?;
        self.line.map_or(Ok(()), |line| write!(f, ", line {line}"))?;
        write!(f, ": {}", self.cause)
    }
}

/// A reader's complaint: the line if there is one, and the cause.
type Complaint = (Option<u64>, String);

/// How to read a trace.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct ReadOptions<'a> {
    /// Which of a snapshot's GPUs. `None` takes one that ran out of memory, or else the busiest.
    pub gpu: Option<u32>,
    /// Called now and then with the share of the file that has been read, from 0 to 1.
    pub progress: Option<&'a dyn Fn(f64)>,
}

/// A program's allocations and frees, in order.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    events: Vec<Event>,
    slots: usize,
    streams: usize,
    notes: Vec<String>,
    origins: origins::Origins,
    context: Context,
    /// By moment.
    pool_changes: Vec<(usize, PoolChange)>,
}

/// A change to a snapshot's private pools, which are numbered from 1.
#[derive(Clone, Copy, Debug)]
enum PoolChange {
    /// Blocks come from this one from now on, or with 0 from none.
    Use(u32),
    Drop(u32),
}

impl Trace {
    /// Reads an RMM log, or a PyTorch memory snapshot or its HTML page, plain or gzipped. Blocks on the file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        Self::read_with(path, ReadOptions::default())
    }

    /// Like [`Trace::read`], with options.
    pub fn read_with(path: impl AsRef<Path>, options: ReadOptions<'_>) -> Result<Self, ReadError> {
        let path = path.as_ref();
        let read = |Input { format, head, bytes }| match format {
            Format::Pickle => snapshot::read(bytes, options.gpu).map_err(|cause| (None, cause)),
            Format::Text if snapshot::is_page(&head) => {
                let trace = snapshot::pickle_in(bytes).and_then(|pickle| snapshot::read(pickle, options.gpu));
                trace.map_err(|cause| (None, cause))
            }
            Format::Text if options.gpu.is_some() => {
                Err((None, foreign::complaint(&head).unwrap_or("a log has no GPUs to choose from".into())))
            }
            Format::Text => rmm::read(bytes, &head, notes::Notes::beside(path)),
        };
        let trace = input::open(path, options.progress).map_err(|error| (None, error.to_string())).and_then(read);
        trace.map_err(|(line, cause)| ReadError { path: path.into(), line, cause })
    }

    /// The requests. Blocks that the program never freed have no `Free`.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The most blocks that are live at once.
    pub fn slots(&self) -> usize {
        self.slots
    }

    /// How many streams it uses.
    pub fn streams(&self) -> usize {
        self.streams
    }

    /// What was left out or assumed in reading it.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The tag and call site that an event's or a refusal's `origin` stands for.
    pub fn origin(&self, origin: u32) -> Origin<'_> {
        self.origins.get(origin)
    }

    /// What else the file says about the run.
    pub fn context(&self) -> &Context {
        &self.context
    }
}
