//! The whole simulated device: turns work into steps, checks them, and runs them.

use super::contents::{self, Content, Image, Pieces};
use super::memory::Memory;
use super::order::{Clock, Order, Step, StreamId};
use super::{Call, Failure, Fault, FaultKind, SimConfig};
use crate::backend::host::memory::pointer;
use crate::backend::{RawEvent, RawPage, RawStream, Work};
use std::collections::BTreeMap;
use std::thread::ThreadId;

const PER_THREAD: RawStream = 2;
const FIRST_HANDLE: RawStream = 16;

/// Work by address, as a graph keeps it.
#[derive(Clone)]
pub(super) enum Op {
    Write { address: u64, len: u64, content: Content },
    Copy { to: u64, from: u64, len: u64 },
    Check { address: u64, len: u64, expected: Content, verdict: Option<(u64, u64)> },
    Read { address: u64, len: u64, ticket: u64 },
    Upload { to: u64, from: u64, len: u64 },
    Download { to: u64, from: u64, len: u64 },
}

impl From<Work> for Op {
    fn from(work: Work) -> Self {
        let pattern = |seed| Content::Pattern { seed, origin: 0 };
        match work {
            Work::Fill { address, len, byte } => Self::Write { address, len, content: Content::Fill(byte) },
            Work::Repeat { address, len, word } => {
                Self::Write { address, len, content: Content::Repeat { word, origin: 0 } }
            }
            Work::Upload { to, from, len } => Self::Upload { to, from, len },
            Work::Download { to, from, len } => Self::Download { to, from, len },
            Work::Copy { to, from, len } => Self::Copy { to, from, len },
            Work::WritePattern { address, len, seed } => Self::Write { address, len, content: pattern(seed) },
            Work::CheckPattern { address, len, seed, verdict } => {
                Self::Check { address, len, expected: pattern(seed), verdict: Some((verdict, seed)) }
            }
        }
    }
}

#[derive(Clone)]
pub(super) enum Event {
    At(Clock),
    InCapture,
}

pub(super) struct PlannedFailure {
    pub call: Option<Call>,
    pub skip: u64,
    pub failure: Failure,
}

#[derive(Default)]
pub(super) struct Machine {
    pub config: SimConfig,
    pub memory: Memory,
    pub order: Order,
    pub handles: BTreeMap<RawStream, StreamId>,
    implicit_streams: Vec<(Option<ThreadId>, StreamId)>,
    pub events: BTreeMap<RawEvent, Event>,
    pub captures: BTreeMap<u64, Vec<Op>>,
    /// Exported pages by descriptor number.
    pub exports: BTreeMap<i32, RawPage>,
    pub downloads: BTreeMap<u64, Image>,
    /// The lengths of pinned host ranges, by address.
    pub pinned: BTreeMap<u64, u64>,
    last_number: u64,
    pub faults: Vec<Fault>,
    pub calls: BTreeMap<Call, u64>,
    pub planned: Option<PlannedFailure>,
    /// Fails every call once set.
    pub permanent: Option<Failure>,
    pub ignores_waits: bool,
    /// Bytes that other programs hold.
    pub occupied: u64,
}

impl Machine {
    pub fn new(config: SimConfig) -> Self {
        Self { config, ..Self::default() }
    }

    pub fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn free_memory(&self) -> u64 {
        self.config.memory.saturating_sub(self.memory.used + self.occupied)
    }

    /// Like a real driver, hands out the lowest handle that is not in use.
    pub fn create_stream(&mut self) -> RawStream {
        let handle = (FIRST_HANDLE..).find(|handle| !self.handles.contains_key(handle)).unwrap_or(RawStream::MAX);
        self.handles.insert(handle, self.order.add_stream());
        handle
    }

    pub fn destroy_stream(&mut self, handle: RawStream) -> Result<(), Fault> {
        let stream = self.stream(handle)?;
        self.order.queue(stream).destroyed = true;
        self.handles.remove(&handle);
        Ok(())
    }

    pub fn stream(&mut self, handle: RawStream) -> Result<StreamId, Fault> {
        if handle >= FIRST_HANDLE {
            let dead = || Fault { kind: FaultKind::Misuse, detail: format!("stream handle {handle} is dead") };
            return self.handles.get(&handle).copied().ok_or_else(dead);
        }
        let thread = (handle == PER_THREAD).then(|| std::thread::current().id());
        if let Some(&(_, stream)) = self.implicit_streams.iter().find(|(owner, _)| *owner == thread) {
            return Ok(stream);
        }
        let stream = self.order.add_stream();
        self.implicit_streams.push((thread, stream));
        Ok(stream)
    }

    /// The stream behind `handle`, for a call that a capturing stream does not allow.
    pub fn running_stream(&mut self, handle: RawStream, call: &str) -> Result<StreamId, Fault> {
        let stream = self.stream(handle)?;
        self.order.queue(stream).capture.map_or(Ok(stream), |_| Err(ruined(call)))
    }

    pub fn submit(&mut self, op: Op, handle: RawStream) -> Result<(), Fault> {
        let stream = self.stream(handle)?;
        if let Some(capture) = self.order.queue(stream).capture {
            self.captures.entry(capture).or_default().push(op);
            return Ok(());
        }
        let step = match op {
            Op::Write { address, len, content } => {
                Step::Write(self.access(address, len, true, stream)?, vec![(0..len, content)])
            }
            Op::Copy { to, from, len } => {
                Step::Copy { from: self.access(from, len, false, stream)?, to: self.access(to, len, true, stream)? }
            }
            Op::Check { address, len, expected, verdict } => {
                let at = (stream, self.order.next_step(stream));
                // Streams may race to set a verdict, so it is left out of the race check.
                let verdict = verdict.map(|(word, seed)| Ok((self.memory.resolve(&self.config, word, 8, at)?, seed)));
                Step::Check {
                    pieces: self.access(address, len, false, stream)?,
                    expected,
                    verdict: verdict.transpose()?,
                }
            }
            Op::Read { address, len, ticket } => Step::Read(self.access(address, len, false, stream)?, ticket),
            Op::Upload { to, from, len } => {
                self.check_host_range(from, len)?;
                Step::Upload(self.access(to, len, true, stream)?, from..from + len)
            }
            Op::Download { to, from, len } => {
                self.check_host_range(to, len)?;
                Step::Download(self.access(from, len, false, stream)?, to)
            }
        };
        self.push(stream, step);
        Ok(())
    }

    /// As on CUDA, a copy that starts in a pinned range must end in it.
    fn check_host_range(&self, address: u64, len: u64) -> Result<(), Fault> {
        let end = self.pinned.range(..=address).next_back().map_or(0, |(start, len)| start + len);
        if address < end && address + len > end {
            return Err(Fault {
                kind: FaultKind::BadAddress,
                detail: format!("{address:#x}+{len} leaves its pinned range"),
            });
        }
        Ok(())
    }

    fn access(&mut self, address: u64, len: u64, writes: bool, stream: StreamId) -> Result<Pieces, Fault> {
        let at = (stream, self.order.next_step(stream));
        let pieces = self.memory.resolve(&self.config, address, len, at)?;
        if let Some(other) = self.memory.touch(&pieces, writes, at, &self.order) {
            let detail = format!("streams {stream} and {other} use bytes of {address:#x}+{len} in no certain order");
            self.faults.push(Fault { kind: FaultKind::Race, detail });
        }
        Ok(pieces)
    }

    pub fn push(&mut self, stream: StreamId, step: Step) {
        self.order.push(stream, step);
        if self.config.runs_at_once {
            let goal = self.order.now(Some(stream));
            self.run(&goal);
        }
    }

    /// Runs what `goal` covers, as far as stalls allow.
    pub fn run(&mut self, goal: &Clock) {
        while let Some(step) = self.order.pop(goal) {
            let contents = &mut self.memory.contents;
            match step {
                Step::Wait(_) | Step::HiddenWait(_) => {}
                Step::Host(job) => job(),
                Step::Write(pieces, image) => contents.write(&pieces, &image),
                Step::Copy { to, from } => contents.write(&to, &contents.read(&from)),
                Step::Read(pieces, ticket) => drop(self.downloads.insert(ticket, contents.read(&pieces))),
                Step::Upload(pieces, from) => {
                    let len = from.end - from.start;
                    // SAFETY: whoever queued the upload keeps the range valid and unchanged until it has run.
                    let data = unsafe { std::slice::from_raw_parts(pointer(from.start), len as usize) }.into();
                    contents.write(&pieces, &vec![(0..len, Content::Bytes { data, origin: 0 })]);
                }
                // SAFETY: whoever queued the download keeps the range valid and unused until it has run.
                Step::Download(pieces, to) => unsafe { contents::copy_out(&contents.read(&pieces), pointer(to)) },
                Step::Check { pieces, expected, .. } if contents::holds(&contents.read(&pieces), &expected) => {}
                Step::Check { verdict: Some((word, seed)), .. } => {
                    contents.write(&word, &vec![(0..8, Content::Bytes { data: seed.to_le_bytes().into(), origin: 0 })]);
                }
                Step::Check { pieces, verdict: None, .. } => {
                    let detail = format!("physical bytes {pieces:x?} do not hold what was expected");
                    self.faults.push(Fault { kind: FaultKind::WrongData, detail });
                }
            }
        }
    }
}

pub(super) fn ruined(call: &str) -> Fault {
    Fault { kind: FaultKind::CaptureRuined, detail: format!("{call} is not allowed during capture") }
}
