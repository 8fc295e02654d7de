//! Allocation histories: reading them, and replaying them on a pool.

mod replay;
mod rmm;
mod verify;

pub use replay::{Pass, Replay, ReplayError};

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Each stream of a trace becomes a real one, and on the host a thread.
const MOST_STREAMS: usize = 1 << 16;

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

/// A program's allocations and frees, in order.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    events: Vec<Event>,
    slots: usize,
    streams: usize,
    notes: Vec<String>,
}

impl Trace {
    /// Reads an RMM log, plain or gzipped. Blocks on the file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        let path = path.as_ref();
        let trace = open(path).map_err(|error| (None, error.to_string())).and_then(rmm::read);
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
}

fn open(path: &Path) -> std::io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    let gzipped = file.fill_buf()?.starts_with(&GZIP_MAGIC);
    Ok(if gzipped { Box::new(flate2::bufread::MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// Turns a log's pointers and stream handles into slots and stream numbers.
#[derive(Default)]
struct Builder {
    trace: Trace,
    /// The slot and size of each live pointer.
    live: HashMap<u64, (u32, u64)>,
    spare_slots: Vec<u32>,
    streams: HashMap<u64, u32>,
    unknown_frees: u64,
    failures: u64,
}

impl Builder {
    fn stream(&mut self, handle: u64) -> Result<u32, String> {
        let next = self.streams.len();
        if next == MOST_STREAMS && !self.streams.contains_key(&handle) {
            return Err(format!("more than {MOST_STREAMS} streams"));
        }
        Ok(*self.streams.entry(handle).or_insert(next as u32))
    }

    fn alloc(&mut self, pointer: u64, bytes: u64, stream: u64) -> Result<(), String> {
        if bytes == 0 {
            return Ok(());
        }
        let stream = self.stream(stream)?;
        let slot = self.spare_slots.pop().unwrap_or(self.live.len() as u32);
        if self.live.insert(pointer, (slot, bytes)).is_some() {
            return Err(format!("{pointer:#x} is allocated again before it is freed"));
        }
        self.trace.slots = self.trace.slots.max(self.live.len());
        self.trace.events.push(Event::Alloc { slot, stream, bytes });
        Ok(())
    }

    fn free(&mut self, pointer: u64, bytes: u64, stream: u64) -> Result<(), String> {
        if bytes == 0 && pointer == 0 {
            return Ok(());
        }
        match self.live.remove(&pointer) {
            Some((slot, allocated)) if allocated == bytes => {
                let stream = self.stream(stream)?;
                self.spare_slots.push(slot);
                self.trace.events.push(Event::Free { slot, stream });
            }
            Some((_, allocated)) => {
                return Err(format!("{pointer:#x} is freed with size {bytes} but was allocated with {allocated}"));
            }
            None => self.unknown_frees += 1,
        }
        Ok(())
    }

    fn finish(mut self) -> Trace {
        self.trace.streams = self.streams.len();
        if self.failures > 0 {
            self.trace.notes.push(format!("requests that failed in the recording are skipped: {}", self.failures));
        }
        if self.unknown_frees > 0 {
            self.trace.notes.push(format!("frees with no allocation before them are skipped: {}", self.unknown_frees));
        }
        self.trace
    }
}
