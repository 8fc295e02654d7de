//! Records, polls and waits for fences, always outside the pool's lock.

use super::Core;
use super::heap::ArenaId;
use super::lanes::Lane;
use super::state::State;
use crate::backend::fence::Blocking;
use crate::backend::stream::StreamKey;
use crate::{Device, Fence, Result, Stream};
use std::collections::BTreeMap;

/// Which frees to catch up on.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    /// Those that keep holes of one arena from `asker`.
    Arena {
        arena: ArenaId,
        asker: Option<StreamKey>,
    },
    Everything,
}

/// A request that is about to block the host.
#[derive(Clone, Copy)]
pub(super) struct Asker {
    pub arena: ArenaId,
    pub stream: Option<StreamKey>,
    /// Whether the alternative is to run out. Only then may it wait for all streams on behalf of a strict one.
    pub is_desperate: bool,
}

impl State {
    /// Whether a fence that nobody waits for may block the host, on a driver that has no other way.
    pub fn blocking_unasked(&self) -> Blocking {
        if self.is_strict { Blocking::Never } else { Blocking::Allowed }
    }

    /// The streams in `scope` that are not known to be done, each with the stamp that it has to reach.
    pub fn outstanding(&self, scope: Scope) -> BTreeMap<StreamKey, u64> {
        let mut wanted = BTreeMap::new();
        for (_, lane @ Lane { key, last_free, .. }) in &self.lanes {
            let skipped = match scope {
                Scope::Everything => [None, None],
                Scope::Arena { arena, .. } if key.arena != arena || !self.has_holes(lane) => continue,
                Scope::Arena { arena, asker } => [asker, key.owner.filter(|_| self.is_frozen(arena))],
            };
            for stream in key.streams().filter(|&stream| !skipped.contains(&Some(stream))) {
                if self.passed(stream) < *last_free {
                    let stamp = wanted.entry(stream).or_default();
                    *stamp = (*last_free).max(*stamp);
                }
            }
        }
        wanted
    }

    /// Whether `stream` starts a new turn. Polling then lets it build on all that the streams before it have left,
    /// where it would otherwise scatter its blocks over whatever scraps happen to be idle.
    pub fn takes_over(&mut self, stream: Option<StreamKey>) -> bool {
        let starts =
            std::mem::replace(&mut self.last_to_miss, stream) != stream && self.ration.take(self.counts.allocations);
        self.turns += usize::from(starts);
        starts
    }

    /// The next fence, up to `stamp`, of the stream most worth waiting for: the oldest among those that hold back
    /// `wanted` bytes, or else that of the stream that holds back most. A stalled bystander so comes last.
    fn best_fence(&self, stamp: u64, wanted: u64, asker: Asker) -> Option<(StreamKey, u64, Fence)> {
        let Asker { arena, stream: asker, is_desperate } = asker;
        let mut held_back = BTreeMap::<StreamKey, u64>::new();
        for (_, Lane { key, lists, .. }) in &self.lanes {
            // A frozen arena's holes serve only their owner there, and so wait only for the other streams.
            let keeper = key.owner.filter(|_| self.is_frozen(key.arena));
            if self.is_frozen(key.arena) && key.arena != arena || keeper.is_some() && keeper != asker {
                continue;
            }
            for hole in lists.iter().flat_map(|&list| self.fit.holes(list, 0)) {
                for stream in key.streams().filter(|&stream| Some(stream) != keeper && self.passed(stream) < hole.stamp)
                {
                    *held_back.entry(stream).or_default() += hole.len();
                }
            }
        }
        held_back.retain(|stream, _| is_desperate || !stream.is_strict());
        let fences = held_back.into_iter().filter_map(|(stream, bytes)| {
            let (covered, fence) = self.timelines.get(&stream)?.fences.front().filter(|next| next.0 <= stamp)?;
            Some(((wanted.saturating_sub(bytes), *covered), stream, fence))
        });
        fences.min_by_key(|(rank, ..)| *rank).map(|((_, covered), stream, fence)| (stream, covered, fence.clone()))
    }

    fn pass(&mut self, stream: StreamKey, stamp: u64) {
        if let Some(timeline) = self.timelines.get_mut(&stream) {
            timeline.pass(stamp);
        }
    }
}

impl Core {
    /// A fence after all streams that can reach the pool's memory, unless a capture or `blocking` is in the way.
    pub fn fence_everywhere(&self, blocking: Blocking) -> Result<Option<Fence>> {
        let peers = self.home.lock().users.clone();
        self.device.fence_with(&peers, blocking)
    }

    /// Whether no work at all is queued, so that a call which waits for the device returns at once.
    pub fn is_quiet(&self) -> bool {
        matches!(self.fence_everywhere(Blocking::Never), Ok(Some(fence)) if fence.has_passed().unwrap_or(false))
    }

    /// Puts a fence after the frees so far on each of `streams`, unless a capture is in the way. `at_hand` is a
    /// borrowed stream that is valid during this call.
    pub fn fence(
        &self,
        streams: &[StreamKey],
        at_hand: Option<(StreamKey, &Stream)>,
        blocking: Blocking,
    ) -> Result<()> {
        if streams.is_empty() {
            return Ok(());
        }
        let mut state = self.home.lock();
        let stamp = state.clock;
        state.clock += 1;
        let kept: Vec<Option<Stream>> = streams.iter().map(|key| state.timelines.get(key)?.stream.clone()).collect();
        drop(state);
        let mut after_all = None;
        for (key, kept) in streams.iter().zip(&kept) {
            let own = kept.as_ref().or(at_hand.filter(|(lent, _)| lent == key).map(|(_, stream)| stream));
            let fence = match own.filter(|_| !key.is_strict()) {
                Some(stream) => self.device.fence_stream(stream.raw())?,
                None if after_all.is_some() => after_all.clone(),
                None => {
                    after_all = self.fence_everywhere(blocking)?;
                    after_all.clone()
                }
            };
            if let (Some(fence), Some(timeline)) = (fence, self.home.lock().timelines.get_mut(key)) {
                timeline.add_fence(stamp, fence);
            }
        }
        Ok(())
    }

    /// Fences the frees in `scope` that have no fence yet. Returns the streams that are not known to be done.
    pub fn fence_outstanding(&self, scope: Scope, blocking: Blocking) -> Result<Vec<StreamKey>> {
        let state = self.home.lock();
        let wanted = state.outstanding(scope);
        let is_unfenced = |stream: &StreamKey| state.timelines.get(stream).is_some_and(|t| t.fenced() < wanted[stream]);
        let unfenced: Vec<StreamKey> = wanted.keys().copied().filter(is_unfenced).collect();
        drop(state);
        self.fence(&unfenced, None, blocking)?;
        Ok(wanted.into_keys().collect())
    }

    /// Finds out, without blocking, which frees in `scope` are done, and promotes their holes.
    pub fn poll(&self, scope: Scope) -> Result<()> {
        let blocking = self.home.lock().blocking_unasked();
        let streams = self.fence_outstanding(scope, blocking)?;
        let polled = streams.iter().try_for_each(|&stream| self.poll_stream(stream));
        if !streams.is_empty() {
            self.home.lock().promote();
        }
        polled
    }

    fn poll_stream(&self, stream: StreamKey) -> Result<()> {
        loop {
            let oldest = self.home.lock().timelines.get(&stream).and_then(|timeline| timeline.fences.front().cloned());
            let Some((stamp, fence)) = oldest else { return Ok(()) };
            match fence.has_passed() {
                Ok(true) => self.home.lock().pass(stream, stamp),
                Ok(false) => return Ok(()),
                Err(error) => {
                    // The event itself may be what is wrong, so the next poll starts from a new one.
                    if let Some(timeline) = self.home.lock().timelines.get_mut(&stream) {
                        timeline.fences.retain(|(covered, _)| *covered != stamp);
                    }
                    return Err(error);
                }
            }
        }
    }

    /// Blocks on one fence up to `stamp`, in the hope of `wanted` bytes. Returns whether there was one.
    pub fn wait_for_one(&self, stamp: u64, wanted: u64, asker: Asker) -> Result<bool> {
        let Some((stream, covered, fence)) = self.home.lock().best_fence(stamp, wanted, asker) else {
            return if asker.is_desperate { self.wait_without_a_fence() } else { Ok(false) };
        };
        fence.wait()?;
        let mut state = self.home.lock();
        state.pass(stream, covered);
        state.promote();
        Ok(true)
    }

    /// Blocks for the frees that this driver cannot fence any other way. Returns whether there were any.
    fn wait_without_a_fence(&self) -> Result<bool> {
        let state = self.home.lock();
        let (before, peers) = (state.outstanding(Scope::Everything), state.users.clone());
        drop(state);
        if peers.iter().chain([&self.device]).all(Device::can_mark_all_streams) {
            return Ok(false);
        }
        self.wait_for_frees()?;
        let state = self.home.lock();
        Ok(before.into_iter().any(|(stream, stamp)| state.passed(stream) >= stamp))
    }

    /// Blocks until the work on all frees so far is done, except what a capture keeps from being fenced.
    pub fn wait_for_frees(&self) -> Result<()> {
        for stream in self.fence_outstanding(Scope::Everything, Blocking::Allowed)? {
            let latest = self.home.lock().timelines.get(&stream).and_then(|timeline| timeline.fences.back().cloned());
            if let Some((stamp, fence)) = latest {
                fence.wait()?;
                self.home.lock().pass(stream, stamp);
            }
        }
        self.home.lock().promote();
        Ok(())
    }
}
