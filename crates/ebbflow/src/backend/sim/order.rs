//! Streams as queues, and vector clocks that say what is known to happen before what.

use super::contents::{Content, Image, Pieces};
use crate::backend::HostJob;
use std::collections::{BTreeMap, VecDeque};

/// Unlike a handle, never reused.
pub(super) type StreamId = u64;
/// How many steps of each stream are covered.
pub(super) type Clock = BTreeMap<StreamId, u64>;

pub(super) enum Step {
    Wait(Clock),
    /// A wait that takes place, but that the race check does not know of.
    HiddenWait(Clock),
    Host(HostJob),
    Write(Pieces, Image),
    Copy {
        to: Pieces,
        from: Pieces,
    },
    /// With no verdict to write the seed to, a mismatch is a fault.
    Check {
        pieces: Pieces,
        expected: Content,
        verdict: Option<(Pieces, u64)>,
    },
    /// Keeps what it read under this ticket.
    Read(Pieces, u64),
    /// Reads these host addresses when it runs.
    Upload(Pieces, std::ops::Range<u64>),
    /// Writes from this host address on when it runs.
    Download(Pieces, u64),
}

#[derive(Default)]
pub(super) struct Queue {
    steps: VecDeque<Step>,
    queued: u64,
    /// Steps that the host has been told are done. It acts on nothing else, however far the stream really is.
    seen_done: u64,
    /// What the next step is ordered after, through waits.
    after: Clock,
    pub stalled: bool,
    pub destroyed: bool,
    pub capture: Option<u64>,
}

impl Queue {
    fn done(&self) -> u64 {
        self.queued - self.steps.len() as u64
    }
}

/// A destroyed stream is forgotten once the host has seen all of its work done.
#[derive(Default)]
pub(super) struct Order {
    queues: BTreeMap<StreamId, Queue>,
    last_id: StreamId,
}

impl Order {
    pub fn add_stream(&mut self) -> StreamId {
        self.last_id += 1;
        self.queues.insert(self.last_id, Queue::default());
        self.last_id
    }

    pub fn queue(&mut self, stream: StreamId) -> &mut Queue {
        self.queues.entry(stream).or_default()
    }

    pub fn queues(&mut self) -> impl Iterator<Item = &mut Queue> {
        self.queues.values_mut()
    }

    /// The number that the next step of `stream` will have.
    pub fn next_step(&mut self, stream: StreamId) -> u64 {
        self.queue(stream).queued + 1
    }

    pub fn push(&mut self, stream: StreamId, step: Step) {
        let queue = self.queue(stream);
        if let Step::Wait(clock) = &step {
            for (&other, &steps) in clock {
                let known = queue.after.entry(other).or_default();
                *known = steps.max(*known);
            }
        }
        queue.steps.push_back(step);
        queue.queued += 1;
    }

    /// The present end of `stream`, or of all streams.
    pub fn now(&mut self, stream: Option<StreamId>) -> Clock {
        let Some(stream) = stream else {
            return self.queues.iter().map(|(&id, queue)| (id, queue.queued)).collect();
        };
        let mut clock = std::mem::take(&mut self.queue(stream).after);
        clock.retain(|&other, steps| !self.is_seen_done(other, *steps));
        let queue = self.queue(stream);
        queue.after = clock.clone();
        clock.insert(stream, queue.queued);
        clock
    }

    pub fn is_seen_done(&self, stream: StreamId, step: u64) -> bool {
        self.queues.get(&stream).is_none_or(|queue| queue.seen_done >= step)
    }

    /// Whether `step` of `earlier` is certain to end before the next step of `later` starts.
    pub fn precedes(&self, earlier: StreamId, step: u64, later: StreamId) -> bool {
        earlier == later
            || self.is_seen_done(earlier, step)
            || self.queues[&later].after.get(&earlier).is_some_and(|&known| known >= step)
    }

    fn is_done(&self, clock: &Clock) -> bool {
        clock.iter().all(|(stream, &steps)| self.queues.get(stream).is_none_or(|queue| queue.done() >= steps))
    }

    /// Whether a step that `clock` covers has yet to read or write host memory, or to wait for one that does.
    pub fn has_transfers_before(&self, clock: &Clock) -> bool {
        clock.iter().filter_map(|(stream, steps)| Some((self.queues.get(stream)?, steps))).any(|(queue, steps)| {
            let mut to_run = queue.steps.iter().take(steps.saturating_sub(queue.done()) as usize);
            to_run.any(|step| matches!(step, Step::Upload(..) | Step::Download(..) | Step::HiddenWait(_)))
        })
    }

    /// Whether `clock` has been reached. If so, the host now knows it.
    pub fn observe(&mut self, clock: &Clock) -> bool {
        if !self.is_done(clock) {
            return false;
        }
        for (stream, &steps) in clock {
            let Some(queue) = self.queues.get_mut(stream) else { continue };
            queue.seen_done = queue.seen_done.max(steps);
            if queue.destroyed && queue.seen_done == queue.queued {
                self.queues.remove(stream);
            }
        }
        true
    }

    /// Takes the next step that can run, among those that `goal` covers.
    pub fn pop(&mut self, goal: &Clock) -> Option<Step> {
        let stream = self.runnable(goal)?;
        self.queue(stream).steps.pop_front()
    }

    fn runnable(&self, goal: &Clock) -> Option<StreamId> {
        goal.iter().find_map(|(&stream, &steps)| {
            let queue = self.queues.get(&stream).filter(|queue| !queue.stalled && queue.done() < steps)?;
            match queue.steps.front()? {
                Step::Wait(clock) if !self.is_done(clock) => None,
                // No goal covers what it waits for.
                Step::HiddenWait(clock) if !self.is_done(clock) => self.runnable(clock),
                _ => Some(stream),
            }
        })
    }

    /// A goal that covers the next `steps` steps of `stream` and nothing else.
    pub fn ahead(&mut self, stream: StreamId, steps: u64) -> Clock {
        Clock::from([(stream, self.queue(stream).done().saturating_add(steps))])
    }
}
