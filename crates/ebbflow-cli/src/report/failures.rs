//! Why each request ran out of memory.

use ebbflow::Cause;
use ebbflow::trace::{Account, Event, Refusal, Source, Trace};

/// No allocator can gain on one that has less than one part in this many free.
const NEARLY_NOTHING: u64 = 50;

pub struct Diagnosis {
    pub refusal: Refusal,
    pub cause: Cause,
    /// Whether the cause is inferred from the requests alone.
    pub is_guess: bool,
    /// The most that the allocator could have held then.
    pub capacity: Option<u64>,
    /// Whether ebbflow serves the request in that much memory.
    pub is_served: Option<bool>,
}

impl Diagnosis {
    /// The live bytes with the request.
    pub fn needed(&self) -> u64 {
        self.refusal.live.saturating_add(self.refusal.bytes)
    }

    /// For PyTorch under a memory fraction, whose size the snapshot does not give.
    fn under_fraction(&mut self, account: Account, memory: Option<u64>) {
        self.capacity = memory;
        match memory {
            Some(memory) if self.needed() <= memory => {
                self.cause = if account.stranded > account.cached { Cause::Withheld } else { Cause::Fragmented };
            }
            None if account.cached.saturating_add(account.stranded) < self.needed() / NEARLY_NOTHING => {
                self.is_served = Some(false);
            }
            _ => {}
        }
    }
}

/// What each stream has live and the most that it has had. A caching allocator keeps the difference for it.
struct Streams<'a> {
    events: std::slice::Iter<'a, Event>,
    moment: usize,
    slots: Vec<(u32, u64)>,
    bytes: Vec<(u64, u64)>,
}

impl Streams<'_> {
    /// Whether the request would have fitted in what other streams have freed, and not in what its own has.
    fn strand(&mut self, refusal: &Refusal) -> bool {
        for event in self.events.by_ref().take(refusal.moment - self.moment) {
            match *event {
                Event::Alloc { slot, stream, bytes, .. } => {
                    self.slots[slot as usize] = (stream, bytes);
                    let (live, most) = &mut self.bytes[stream as usize];
                    (*live, *most) = (*live + bytes, (*live + bytes).max(*most));
                }
                Event::Free { slot, .. } => {
                    let (stream, bytes) = self.slots[slot as usize];
                    self.bytes[stream as usize].0 -= bytes;
                }
                _ => {}
            }
        }
        self.moment = refusal.moment;
        let kept = |&(live, most): &(u64, u64)| most - live;
        let own = kept(&self.bytes[refusal.stream as usize]);
        own < refusal.bytes && self.bytes.iter().map(kept).sum::<u64>() - own >= refusal.bytes
    }
}

/// `capacity` counts for failures that come with no account. Mostly leaves `is_served` to the simulator.
pub fn diagnose(trace: &Trace, capacity: Option<u64>) -> Vec<Diagnosis> {
    let (slots, bytes) = (vec![(0, 0); trace.slots()], vec![(0, 0); trace.streams()]);
    let mut streams = Streams { events: trace.events().iter(), moment: 0, slots, bytes };
    let diagnosis = |&refusal: &Refusal| {
        let mut it =
            Diagnosis { refusal, cause: Cause::DeviceFull, is_guess: capacity.is_none(), capacity, is_served: None };
        if let Some(account) = refusal.account {
            (it.cause, it.is_guess, it.capacity) =
                (account.cause, false, Some(account.held.saturating_add(account.room)));
            if account.cause == Cause::Limit && trace.context().source == Source::Snapshot {
                it.under_fraction(account, capacity);
            }
        } else if it.needed() <= capacity.unwrap_or(trace.context().peak_live) {
            (it.cause, it.is_guess) =
                (if streams.strand(&refusal) { Cause::Withheld } else { Cause::Fragmented }, true);
        }
        it
    };
    trace.context().refusals.iter().map(diagnosis).collect()
}
