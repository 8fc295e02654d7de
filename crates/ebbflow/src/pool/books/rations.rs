//! Limits on slow work, counted in allocations and not in time, so that a program's memory does not depend on its speed.

use super::policy::Policy;
use crate::backend::stream::StreamKey;

/// So many at once, and then one for each so many allocations.
#[derive(Clone, Copy)]
pub struct Rate {
    pub burst: u64,
    pub allocations_each: u64,
}

/// A token bucket, whose clock is the count of allocations.
#[derive(Default)]
pub struct Ration {
    /// When what has been spent is paid for.
    paid_at: u64,
}

impl Ration {
    pub fn has_some(&self, rate: Rate, now: u64) -> bool {
        self.paid_at + rate.allocations_each <= now + rate.burst * rate.allocations_each
    }

    /// Takes `count`, or all that is left.
    pub fn spend(&mut self, count: u64, rate: Rate, now: u64) {
        let cost = count * rate.allocations_each;
        self.paid_at = (self.paid_at.max(now) + cost).min(now + rate.burst * rate.allocations_each);
    }
}

/// Memory that the pool may hold beyond its live peak, so as not to gather. Gathering that does not die down earns it.
#[derive(Default)]
pub struct Slack {
    earned: u64,
    remaps: [Ration; 2],
}

impl Slack {
    /// What a view costs beside its pages, in pages: the search for it, and its addresses.
    const VIEW: u64 = 4;

    pub fn earned(&self) -> u64 {
        self.earned
    }

    /// Takes note of a new view of `bytes` in `pages`. Past a ration, it earns what would have made it needless.
    pub fn note_view(&mut self, pages: u64, bytes: u64, now: u64, peak_live: u64, policy: &Policy) {
        let mut most = self.earned;
        for ((ration, rate), slack) in self.remaps.iter_mut().zip(policy.remaps).zip(policy.most_slack(peak_live)) {
            ration.spend(pages + Self::VIEW, rate, now);
            most = if ration.has_some(rate, now) { most } else { most.max(slack) };
        }
        self.earned = (self.earned + bytes).min(most);
    }
}

/// Which stream is allocating. A *turn* lasts until another stream misses.
#[derive(Default)]
pub struct Turns {
    stream: Option<StreamKey>,
    polls: Ration,
}

impl Turns {
    const POLLS: Rate = Rate { burst: 9, allocations_each: 64 };

    #[inline(always)]
    pub fn is_of(&self, stream: StreamKey) -> bool {
        self.stream == Some(stream)
    }

    /// Gives `stream` the turn, and returns whether it should poll. That lets it build on all that the streams before
    /// it have left. Polls are rationed, so that busy streams cannot keep taking each other's memory away.
    pub fn begin(&mut self, stream: Option<StreamKey>, now: u64) -> bool {
        let polls = std::mem::replace(&mut self.stream, stream) != stream && self.polls.has_some(Self::POLLS, now);
        self.polls.spend(polls.into(), Self::POLLS, now);
        polls
    }
}
