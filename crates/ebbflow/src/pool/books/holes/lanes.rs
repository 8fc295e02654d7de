//! The one rule for who may take a hole.
//!
//! A freed block becomes a hole in the *lane* of the streams that used it, stamped with the pool's clock.

use crate::backend::stream::StreamKey;
use crate::pool::books::ids::ArenaId;
use crate::pool::books::timelines::Timelines;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneKey {
    arena: ArenaId,
    /// The stream that gets the holes once the others are done with them.
    owner: Option<StreamKey>,
    /// Sorted.
    others: Vec<StreamKey>,
}

impl LaneKey {
    /// The lane of one stream, or with no stream, the lane that waits for all.
    pub fn of(arena: ArenaId, owner: Option<StreamKey>) -> Self {
        Self::shared(arena, owner, owner.is_none().then_some(StreamKey::ALL))
    }

    pub fn shared(arena: ArenaId, owner: Option<StreamKey>, users: impl IntoIterator<Item = StreamKey>) -> Self {
        let mut others: Vec<StreamKey> = users.into_iter().filter(|&user| Some(user) != owner).collect();
        others.sort_unstable();
        others.dedup();
        Self { arena, owner, others }
    }

    pub fn arena(&self) -> ArenaId {
        self.arena
    }

    pub fn owner(&self) -> Option<StreamKey> {
        self.owner
    }

    pub fn others(&self) -> &[StreamKey] {
        &self.others
    }

    pub fn streams(&self) -> impl Iterator<Item = StreamKey> {
        self.owner.into_iter().chain(self.others.iter().copied())
    }

    /// Who may take the lane's holes: `taker` may, once it is after each of these streams' work up to the hole's
    /// stamp. No `taker` stands for anybody, the driver included. In a frozen arena a graph may use a stream's holes
    /// again at any time, so nobody else ever may.
    pub fn blockers(&self, taker: Option<StreamKey>, is_frozen: bool) -> Option<impl Iterator<Item = StreamKey>> {
        let is_kept = is_frozen && self.owner.is_some() && self.owner != taker;
        (!is_kept).then(move || self.streams().filter(move |&stream| Some(stream) != taker))
    }
}

/// What a request is ordered after.
#[derive(Clone, Default)]
pub struct OrderedAfter {
    stream: Option<StreamKey>,
    /// Other streams that it already waits for, and up to which stamp.
    waited: Vec<(StreamKey, u64)>,
}

impl OrderedAfter {
    pub fn new(stream: Option<StreamKey>) -> Self {
        Self { stream, waited: Vec::new() }
    }

    pub fn stream(&self) -> Option<StreamKey> {
        self.stream
    }

    pub fn note_wait(&mut self, other: StreamKey, stamp: u64) {
        self.waited.push((other, stamp));
    }

    /// The latest stamp of `other` that the request is after with no new wait.
    pub(in crate::pool::books) fn covers(&self, other: StreamKey, timelines: &Timelines) -> u64 {
        let waited = self.waited.iter().filter(|(stream, _)| *stream == other).map(|(_, stamp)| *stamp);
        waited.fold(timelines.passed(other), u64::max)
    }
}
