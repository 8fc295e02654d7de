//! Everything that the pool's lock guards.

use super::heap::{ArenaId, ArenaState, MAIN_ARENA, Phase};
use super::lanes::{Lane, LaneId, LaneKey, Timeline};
use super::routing::Routes;
use super::{Core, policy};
use crate::Device;
use crate::backend::stream::StreamKey;
use ebbflow_base::fit::Fit;
use slab::Slab;
use std::collections::BTreeMap;
use std::sync::Arc;

/// Counts that only grow, and the bytes that are live.
#[derive(Default)]
pub(super) struct Counts {
    pub live: u64,
    /// Since the last trim or reset of the peaks, whichever came later.
    pub peak_live: u64,
    pub allocations: u64,
    pub frees: u64,
    pub pages_remapped: u64,
    pub stream_waits: u64,
    pub out_of_memory: u64,
    /// Times that any arena has gone to sleep.
    pub sleeps: u64,
    /// The live peak from before the last reset, which policy works from until a trim.
    pub peak_before_reset: u64,
    /// The live peak from before the last trim, which is reported until a reset.
    pub peak_before_trim: u64,
}

#[derive(Default)]
pub(super) struct State {
    pub counts: Counts,
    /// Stamps each free. It advances with each fence, which covers the stamps up to its own.
    pub clock: u64,
    /// A free that leaves fewer live bytes than this has more to do.
    pub attend_below: u64,
    /// Whether allocations must take the long way, because of their arena, a route, a capture, the mode or a watch.
    pub detour: bool,
    pub fit: Fit,
    pub lanes: Slab<Lane>,
    pub lane_ids: BTreeMap<LaneKey, LaneId>,
    /// Unused lanes are looked for once there are this many.
    pub sweep_at: usize,
    pub last_to_miss: Option<StreamKey>,
    pub ration: policy::Ration,
    /// Times that a stream has taken over since the pool last started afresh.
    pub turns: usize,
    pub timelines: BTreeMap<StreamKey, Timeline>,
    pub arenas: Slab<ArenaState>,
    pub routes: Routes,
    pub limit: Option<u64>,
    /// Held bytes that only a trim or a shortage takes away.
    pub reserve: u64,
    /// Whether each free is fenced at once.
    pub crowded: bool,
    /// The devices that every mapping is opened to.
    pub peers: Vec<u32>,
    /// The other devices whose work may use the memory.
    pub users: Vec<Device>,
    /// Whether a strict stream has used the pool. It then adds no wait that the stream's own allocator would not.
    pub is_strict: bool,
    /// Whether every `Pool` handle is gone.
    pub closed: bool,
    /// Keeps the pool alive until it is closed and has no blocks.
    pub core: Option<Arc<Core>>,
}

impl State {
    pub fn new(limit: Option<u64>, reserve: u64) -> Self {
        let mut state = Self { limit, reserve, clock: 1, sweep_at: policy::FEW_LANES, ..Self::default() };
        state.arenas.insert(ArenaState::new(&mut state.fit));
        state
    }

    /// The live peak that policy works from, if `more` bytes were allocated now.
    pub fn peak_with(&self, more: u64) -> u64 {
        self.counts.live.saturating_add(more).max(self.counts.peak_live).max(self.counts.peak_before_reset)
    }

    /// Whether streams that took many turns have just left the pool empty. Merging all lanes then keeps the next
    /// stretch of work from inheriting this one's borders between streams.
    pub fn starts_afresh(&mut self) -> bool {
        let starts = self.counts.live == 0 && self.turns > policy::MANY_TURNS * self.timelines.len();
        if starts {
            self.turns = 0;
        }
        starts
    }

    /// Live bytes that have memory behind them, or a little less.
    pub fn resident_live(&self) -> u64 {
        self.counts.live.saturating_sub(self.asleep_bytes())
    }

    fn asleep_bytes(&self) -> u64 {
        let dropped = self.arenas.iter().filter(|(_, arena)| arena.pages_dropped).flat_map(|(_, arena)| arena.slots());
        dropped.map(|(_, slot)| slot.len).sum()
    }

    pub fn is_frozen(&self, arena: ArenaId) -> bool {
        self.arenas[arena].phase == Phase::Frozen
    }

    /// Brings the switches of the two quick paths up to date.
    pub fn refresh(&mut self, core: &Core) {
        let held = core.tally.held();
        let streams = self.timelines.len() - usize::from(self.timelines.contains_key(&StreamKey::ALL));
        let may_wait = self.timelines.keys().filter(|&&key| key != StreamKey::ALL && !key.is_strict()).count();
        self.crowded = may_wait > 1 && policy::is_crowded(held, self.peak_with(0), self.limit.unwrap_or(u64::MAX));
        self.detour = !core.reuses()
            || core.is_watched()
            || core.device.is_capturing()
            || !self.routes.is_empty()
            || self.arenas[MAIN_ARENA].pages_dropped;
        self.attend_below = match core.max_idle {
            _ if self.crowded || self.closed => u64::MAX,
            Some(max_idle) if held > self.reserve.max(max_idle) => held - max_idle + self.asleep_bytes(),
            _ => 0,
        };
        self.attend_below = self.attend_below.max(u64::from(streams > 1));
    }
}

impl Counts {
    pub fn reported_peak(&self) -> u64 {
        self.peak_live.max(self.peak_before_trim)
    }

    pub fn reset_reported_peak(&mut self) {
        self.peak_before_reset = self.peak_before_reset.max(self.peak_live);
        (self.peak_live, self.peak_before_trim) = (self.live, 0);
    }

    /// After a trim, an old peak is no reason to grow.
    pub fn reset_policy_peak(&mut self) {
        self.peak_before_trim = self.reported_peak();
        (self.peak_live, self.peak_before_reset) = (self.live, 0);
    }

    #[inline(always)]
    pub fn add_block(&mut self, bytes: u64) {
        self.live += bytes;
        self.peak_live = self.peak_live.max(self.live);
        self.allocations += 1;
    }

    #[inline(always)]
    pub fn remove_block(&mut self, bytes: u64) {
        self.live -= bytes;
        self.frees += 1;
    }
}
