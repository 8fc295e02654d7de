//! Runs a trace's requests against a pool.

use super::verify::Verifier;
use super::{Event, PoolChange, Trace};
use crate::{Arena, Block, Error, Pool, Stream};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

/// Why a replay stopped.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReplayError {
    /// The pool or the device failed.
    #[error(transparent)]
    Pool(#[from] Error),
    /// A block did not hold what was written to it.
    #[error("wrong bytes in allocation number {0} of the pass")]
    WrongBytes(u64),
}

/// What one pass over a trace did. Freeing what was left at its end is not counted.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Pass {
    /// Blocks allocated.
    pub allocations: u64,
    /// Allocations and frees.
    pub calls: u64,
    /// The pool's calls to the driver.
    pub driver_calls: u64,
    /// Pages mapped a second time.
    pub pages_remapped: u64,
    /// Bytes of the blocks left at its end that had overflowed to the host.
    pub overflow_bytes: u64,
    /// The time taken by the calls, and by queueing the checks if there are any.
    pub elapsed: Duration,
}

struct Live {
    block: Block,
    stream: u32,
    /// Counts from 1 in each pass.
    number: u32,
}

/// A snapshot's private pools. Each is a frozen arena, as it is under PyTorch on ebbflow.
#[derive(Default)]
struct PrivatePools {
    arenas: HashMap<u32, Arena>,
    in_use: Option<Arena>,
}

impl PrivatePools {
    #[cold]
    fn apply(&mut self, change: PoolChange, pool: &Pool) -> Result<(), Error> {
        match change {
            PoolChange::Use(0) => self.in_use = None,
            PoolChange::Use(number) => {
                let arena = match self.arenas.entry(number) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(place) => place.insert(pool.arena().and_then(|new| new.freeze().map(|()| new))?),
                };
                self.in_use = Some(arena.clone());
            }
            PoolChange::Drop(number) => drop(self.arenas.remove(&number)),
        }
        Ok(())
    }
}

/// A trace, ready to be run on a pool any number of times.
pub struct Replay<'a> {
    trace: &'a Trace,
    pool: &'a Pool,
    streams: Vec<Stream>,
    verifier: Option<Verifier>,
}

impl<'a> Replay<'a> {
    /// Makes a stream for each of the trace's. With `verify`, every block is filled with a pattern of its own
    /// and checked before it is freed, both in stream order. Blocks the host only if `verify` is set.
    pub fn new(trace: &'a Trace, pool: &'a Pool, verify: bool) -> Result<Self, ReplayError> {
        let device = pool.device();
        let streams = (0..trace.streams()).map(|_| device.create_stream()).collect::<Result<_, _>>()?;
        Ok(Self { trace, pool, streams, verifier: verify.then(|| Verifier::new(device)).transpose()? })
    }

    /// Runs the trace once, and frees what is still live. With checks, it blocks the host until they are done.
    pub fn pass(&mut self) -> Result<Pass, ReplayError> {
        self.pass_watched(|_, _| ControlFlow::Continue(()))
    }

    /// Like [`Replay::pass`], and calls `watch` at the start and after each event, with how many events are done
    /// and the streams. It may end the pass early.
    pub fn pass_watched(
        &mut self,
        mut watch: impl FnMut(usize, &[Stream]) -> ControlFlow<()>,
    ) -> Result<Pass, ReplayError> {
        let mut slots: Vec<Option<Live>> = std::iter::repeat_with(|| None).take(self.trace.slots()).collect();
        let (before, start, mut number) = (self.pool.stats(), Instant::now(), 0u32);
        let (mut done, mut private) = (0, PrivatePools::default());
        let mut changes = self.trace.pool_changes.iter().peekable();
        while watch(done, &self.streams).is_continue()
            && let Some(event) = self.trace.events().get(done)
        {
            match *event {
                Event::Alloc { slot, stream, bytes, .. } => {
                    let on = &self.streams[stream as usize];
                    while let Some(&(_, change)) = changes.next_if(|&&(moment, _)| moment <= done) {
                        private.apply(change, self.pool)?;
                    }
                    let block = match &private.in_use {
                        None => self.pool.alloc(bytes, on)?,
                        Some(arena) => arena.alloc(bytes, on)?,
                    };
                    number = number.wrapping_add(1);
                    if let Some(verifier) = &self.verifier {
                        verifier.write(&block, number.into(), on)?;
                    }
                    slots[slot as usize] = Some(Live { block, stream, number });
                }
                Event::Free { slot, stream } => {
                    slots[slot as usize].take().map_or(Ok(()), |live| self.free(live, stream))?;
                }
            }
            done += 1;
        }
        let (elapsed, after) = (start.elapsed(), self.pool.stats());
        for live in slots.into_iter().flatten() {
            let stream = live.stream;
            self.free(live, stream)?;
        }
        if let Some(number) = self.verifier.as_ref().map(Verifier::wrong_block).transpose()?.flatten() {
            return Err(ReplayError::WrongBytes(number));
        }
        Ok(Pass {
            allocations: after.allocations - before.allocations,
            calls: done as u64,
            driver_calls: after.driver_calls - before.driver_calls,
            pages_remapped: after.pages_remapped - before.pages_remapped,
            overflow_bytes: after.overflow_bytes,
            elapsed,
        })
    }

    #[inline(always)]
    fn free(&self, live: Live, stream: u32) -> Result<(), Error> {
        if let Some(verifier) = &self.verifier {
            verifier.check(&live.block, live.number.into(), &self.streams[live.stream as usize])?;
        }
        if stream == live.stream { Ok(()) } else { live.block.free_on(&self.streams[stream as usize]) }
    }
}
