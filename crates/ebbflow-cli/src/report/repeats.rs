//! Where the program's outermost loop starts again: a training step, a batch or a request.

use super::roles::{self, Role, Roles, allocations};
use ebbflow::trace::{Event, Frame, Trace};
use std::collections::{HashMap, HashSet};

pub struct Repeats {
    /// The moment at which each starts.
    pub starts: Vec<usize>,
    /// How far live memory falls between them, if that is the only sign of them.
    pub swing: Option<u64>,
}

/// The calls that led to the model.
fn callers(trace: &Trace, origin: u32) -> Vec<&Frame> {
    let mut stack = trace.origin(origin).stack;
    stack.split_off(stack.iter().rposition(|frame| roles::is_forward(&frame.function)).map_or(0, |at| at + 1))
}

/// A repeat starts where the program calls a model from the same place again, having allocated outside it between.
/// A loop over layers never leaves the model.
fn by_passes(trace: &Trace, roles: &Roles, end: usize) -> Vec<usize> {
    let (mut starts, mut called, mut known) = (Vec::new(), HashSet::new(), HashMap::new());
    let mut is_outside = true;
    let history = allocations(trace).skip(trace.context().inherited).take_while(|&(born, ..)| born < end);
    for (born, origin, _) in history {
        let role = roles.at(born, origin);
        if role == Role::Forward && is_outside {
            let caller = known.entry(origin).or_insert_with(|| callers(trace, origin));
            if starts.is_empty() || called.contains(caller) {
                starts.push(born);
                called.clear();
            }
            called.insert(caller.clone());
        }
        // Layers also load weights and fill caches.
        if !matches!(role, Role::Loading | Role::Caching) {
            is_outside = role != Role::Forward;
        }
    }
    starts
}

/// The moment and the live bytes after each event.
fn live_bytes(trace: &Trace, end: usize) -> impl Iterator<Item = (usize, u64)> {
    let (mut sizes, mut live) = (vec![0; trace.slots()], 0);
    trace.events()[..end].iter().enumerate().map(move |(index, event)| {
        match *event {
            Event::Alloc { slot, bytes, .. } => (sizes[slot as usize], live) = (bytes, live + bytes),
            Event::Free { slot, .. } => live -= sizes[slot as usize],
            _ => {}
        }
        (index + 1, live)
    })
}

/// A repeat starts at the bottom of each fall that is at least half the deepest. Setting up does not count.
fn by_swings(trace: &Trace, end: usize) -> Repeats {
    let first = trace.context().inherited;
    let (mut top, mut deepest) = (0, 0);
    for (_, live) in live_bytes(trace, end).skip(first + (end - first) / 3) {
        top = live.max(top);
        deepest = deepest.max(top - live);
    }
    let (mut starts, enough) = (vec![first], deepest.div_ceil(2).max(1));
    let (mut top, mut bottom) = (0, None::<(usize, u64)>);
    for (moment, live) in live_bytes(trace, end).skip(first) {
        match bottom {
            Some((at, lowest)) if live >= lowest.saturating_add(enough) => {
                starts.push(at);
                (top, bottom) = (live, None);
            }
            Some((_, lowest)) if live >= lowest => {}
            None if live.saturating_add(enough) > top => top = live.max(top),
            _ => bottom = Some((moment, live)),
        }
    }
    Repeats { starts, swing: Some(deepest) }
}

impl Repeats {
    /// Those before the moment `end`.
    pub fn find(trace: &Trace, roles: &Roles, end: usize) -> Self {
        if roles.has_passes {
            Self { starts: by_passes(trace, roles, end), swing: None }
        } else {
            by_swings(trace, end)
        }
    }

    /// How many had started when the event with this index came.
    pub fn number_of(&self, index: usize) -> usize {
        self.starts.partition_point(|&start| start <= index)
    }
}
