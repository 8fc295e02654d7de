//! Turns a file's pointers and stream handles into slots and stream numbers.

use super::{Account, Event, Refusal, Trace};
use std::collections::HashMap;

/// Each stream of a trace becomes a real one, and on the host a thread.
const MOST_STREAMS: usize = 1 << 16;
const MOST_EVENTS: usize = 200_000_000;
pub(super) const MOST_REFUSALS: usize = 100;
const MOST_CLOCK_READINGS: usize = 4096;

/// A request that fails leaves the events as they were.
#[derive(Default)]
pub(super) struct Builder {
    pub trace: Trace,
    /// The slot and size of each live pointer.
    live: HashMap<u64, (u32, u64)>,
    live_bytes: u64,
    spare_slots: Vec<u32>,
    streams: HashMap<u64, u32>,
    unknown_frees: u64,
    /// The clock is read once in two to the power of this many events.
    clock_shift: u32,
    clock_is_broken: bool,
}

impl Builder {
    pub fn note(&mut self, note: String) {
        self.trace.notes.push(note);
    }

    pub fn moment(&self) -> usize {
        self.trace.events.len()
    }

    pub fn size_at(&self, pointer: u64) -> Option<u64> {
        self.live.get(&pointer).map(|&(_, bytes)| bytes)
    }

    fn stream(&mut self, handle: u64) -> Result<u32, String> {
        let handles = &mut self.trace.context.stream_handles;
        if handles.first() == Some(&handle) {
            return Ok(0);
        }
        if handles.len() == MOST_STREAMS && !self.streams.contains_key(&handle) {
            return Err(format!("more than the limit of {MOST_STREAMS} streams"));
        }
        Ok(*self.streams.entry(handle).or_insert_with(|| {
            handles.push(handle);
            handles.len() as u32 - 1
        }))
    }

    pub fn alloc(&mut self, pointer: u64, bytes: u64, stream: u64, origin: u32) -> Result<(), String> {
        if bytes == 0 {
            return Ok(());
        }
        if self.moment() >= MOST_EVENTS {
            return Err(format!("more than the limit of {MOST_EVENTS} requests"));
        }
        if self.live.contains_key(&pointer) {
            return Err(format!("{pointer:#x} is allocated again before it is freed"));
        }
        let live_bytes =
            self.live_bytes.checked_add(bytes).ok_or("the live blocks add up to more than 64 bits hold")?;
        let stream = self.stream(stream)?;
        let slot = self.spare_slots.pop().unwrap_or(self.live.len() as u32);
        self.live.insert(pointer, (slot, bytes));
        self.live_bytes = live_bytes;
        self.trace.slots = self.trace.slots.max(self.live.len());
        self.trace.events.push(Event::Alloc { slot, stream, origin, bytes });
        if live_bytes > self.trace.context.peak_live {
            (self.trace.context.peak_live, self.trace.context.peak_moment) = (live_bytes, self.moment());
        }
        Ok(())
    }

    pub fn free(&mut self, pointer: u64, bytes: u64, stream: u64) -> Result<(), String> {
        if bytes == 0 && pointer == 0 {
            return Ok(());
        }
        match self.live.get(&pointer).copied() {
            Some((slot, allocated)) if allocated == bytes => {
                let stream = self.stream(stream)?;
                self.live.remove(&pointer);
                self.live_bytes -= bytes;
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

    pub fn refuse(&mut self, bytes: u64, stream: u64, origin: u32, account: Option<Account>) -> Result<(), String> {
        let (moment, stream, live) = (self.moment(), self.stream(stream)?, self.live_bytes);
        let context = &mut self.trace.context;
        context.refused += 1;
        // The last is the one that the program did not survive.
        context.refusals.truncate(MOST_REFUSALS - 1);
        context.refusals.push(Refusal { moment, bytes, stream, origin, live, account });
        Ok(())
    }

    /// The recorded allocator holds `bytes` from now on.
    pub fn hold(&mut self, bytes: u64) {
        let (moment, held) = (self.moment(), &mut self.trace.context.held);
        // Of a run of changes at one moment, the highest and the last are all that matter.
        if let [.., (before, earlier), (last, latest)] = &mut held[..]
            && (*before, *last) == (moment, moment)
        {
            (*earlier, *latest) = ((*earlier).max(*latest), bytes);
        } else {
            held.push((moment, bytes));
        }
    }

    /// Asks for the time in microseconds, given the last one, if a reading is due.
    pub fn tick(&mut self, time: impl FnOnce(u64) -> Option<u64>) {
        let (moment, clock) = (self.moment(), &mut self.trace.context.clock);
        let last = clock.last().copied();
        if self.clock_is_broken || last.is_some_and(|(at, _)| moment < at + (1 << self.clock_shift)) {
            return;
        }
        let before = last.map_or(0, |(_, time)| time);
        match time(before) {
            Some(time) => clock.push((moment, time.max(before))),
            None => (self.clock_is_broken, *clock) = (true, Vec::new()),
        }
        if clock.len() > MOST_CLOCK_READINGS {
            *clock = clock.iter().copied().step_by(2).collect();
            self.clock_shift += 1;
        }
    }

    pub fn finish(mut self) -> Trace {
        self.trace.streams = self.streams.len();
        let context = &mut self.trace.context;
        let start = context.clock.first().map_or(0, |&(_, time)| time);
        context.clock.iter_mut().for_each(|(_, time)| *time -= start);
        if let refused @ 1.. = context.refused {
            self.note(format!("requests that failed in the recorded run are not replayed: {refused}"));
        }
        if self.unknown_frees > 0 {
            self.note(format!("frees with no allocation before them are skipped: {}", self.unknown_frees));
        }
        self.trace
    }
}
