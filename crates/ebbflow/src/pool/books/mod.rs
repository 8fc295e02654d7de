//! Everything that the pool's lock guards: plain data with private fields, which makes no driver call.
//!
//! The books hold the driver's pages, streams and fences, and hand them out to be dropped after unlocking.

mod account;
mod arenas;
mod blocks;
mod gather;
mod growth;
mod holes;
mod ids;
#[cfg(test)]
mod invariants;
mod ordering;
mod overflow;
mod packing;
mod plan;
mod policy;
mod rations;
mod room;
mod routes;
mod search;
mod settings;
mod sleeping;
mod surplus;
mod survey;
mod tags;
#[cfg(test)]
mod tests;
mod timelines;

pub(super) use account::Account;
pub(super) use arenas::{Arena, Backing, MapSite, Pane, Saved, ViewId};
pub(super) use blocks::Location;
pub(super) use growth::ViewPlan;
pub(super) use holes::OrderedAfter;
pub(super) use ids::{ArenaId, Class, HeapId, LaneAndClass, LaneId, MAIN_ARENA};
pub(super) use ordering::{Scope, Waiter};
pub(super) use packing::Packing;
pub(super) use plan::{Allowed, HostPages, Placement, Request, Step};
pub(crate) use policy::Policy;
pub(super) use routes::{Routes, Source};
pub use settings::Mode;
pub(super) use settings::Settings;
pub(super) use sleeping::Part;
pub(super) use surplus::{Heaps, Idle};
pub(super) use survey::{Item, Survey};
pub(super) use tags::TagHandle;
pub use tags::{Contents, TagStats, UNTAGGED};
pub(super) use timelines::{PendingWait, StreamRef, Timelines};

use crate::backend::memory::Tally;
use crate::backend::stream::StreamKey;
use arenas::Arenas;
use ebbflow_base::fit::NodeId;
use holes::Holes;
use rations::{Ration, Slack, Turns};
use std::sync::Arc;

#[derive(Default)]
pub(super) struct Books {
    switches: Switches,
    account: Account,
    timelines: Timelines,
    holes: Holes,
    arenas: Arenas,
    routes: Routes,
    turns: Turns,
    slack: Slack,
    /// Whether views have had to make way for new ones, which shows that they are not being used again.
    has_evicted_views: bool,
    /// Whether an offloader keeps the device full. It can make up for stranded memory, and not for slow gathering.
    prefers_large_pages: bool,
    exchanges: Ration,
    leads: search::Leads,
    device_room: Option<room::DeviceRoom>,
    settings: Settings,
}

/// What the two quick paths need to know of all the rest.
#[derive(Default)]
struct Switches {
    /// Whether allocations must take the long way, because of their arena, a route, a capture, the mode or a hook.
    detour: bool,
    /// A free that leaves fewer live bytes than this has chores.
    chores_below: u64,
    /// Unless the free memory in a row that it leaves is less than this.
    chores_from: u64,
    /// Shorter blocks may take an idle hole at once.
    idle_below: u64,
    /// See [`Books::most_waste`].
    most_waste: u64,
}

impl Books {
    pub fn new(settings: Settings, tally: Arc<Tally>) -> Self {
        let (account, timelines) = (Account::new(&settings, tally), Timelines::new(settings.policy.most_fences));
        let mut books = Self { account, timelines, settings, ..Self::default() };
        books.add_arena();
        books
    }

    pub fn account(&self) -> &Account {
        &self.account
    }

    pub fn account_mut(&mut self) -> &mut Account {
        &mut self.account
    }

    pub fn timelines(&self) -> &Timelines {
        &self.timelines
    }

    pub fn timelines_mut(&mut self) -> &mut Timelines {
        &mut self.timelines
    }

    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    pub fn routes_mut(&mut self) -> &mut Routes {
        &mut self.routes
    }

    pub fn arena(&self, id: ArenaId) -> &Arena {
        &self.arenas[id]
    }

    pub fn has_chunks(&self) -> bool {
        self.arenas().any(|(_, arena)| arena.has_chunks())
    }

    pub fn arenas(&self) -> impl Iterator<Item = (ArenaId, &Arena)> {
        self.arenas.iter()
    }

    pub fn add_arena(&mut self) -> ArenaId {
        let id = self.arenas.add();
        self.holes.add_arena(id);
        id
    }

    /// Keeps an arena from being forgotten, and so its id from being reused, until it is unpinned as often.
    pub fn pin_arena(&mut self, id: ArenaId) {
        self.arenas[id].pin();
    }

    pub fn unpin_arena(&mut self, id: ArenaId) {
        self.arenas[id].unpin();
    }

    pub fn freeze_arena(&mut self, id: ArenaId) {
        self.arenas[id].freeze();
    }

    /// Says that no handle to the arena is left. If it was frozen, graphs may still be running on any stream.
    pub fn close_arena(&mut self, id: ArenaId) {
        self.arenas[id].close();
        if self.arenas[id].was_replayed() {
            let (everyone, now) = (self.lane_of(id, None), self.timelines.now());
            self.holes.move_all(id, Some((everyone, now)));
            self.arenas[id].views_mut().note_use_of_all(StreamKey::ALL, now);
        }
    }

    /// Live bytes that have the device's memory behind them.
    pub fn resident_live(&self) -> u64 {
        self.account.live().saturating_sub(self.live_elsewhere())
    }

    fn live_elsewhere(&self) -> u64 {
        self.arenas.asleep_among(self.account.live()) + self.account.overflow()
    }

    /// The node and address for `bytes` that take up `len`, if `at` is `stream`'s own lane and one hole will do.
    #[inline(always)]
    pub fn hit(&mut self, at: LaneAndClass, stream: StreamKey, bytes: u64, len: u64) -> Option<(NodeId, u64)> {
        if self.switches.detour {
            return None;
        }
        // Idle holes are how a stream that has taken over from another gets most of its blocks.
        let may_take_idle = || self.turns.is_of(stream) && len < self.switches.idle_below;
        let found = self.holes.hit(at, stream, len, self.switches.most_waste, may_take_idle)?;
        self.account.add_block(bytes);
        Some(found)
    }

    /// Frees a block into the lane that it came from. Returns whether there may be [chores](Books::chores).
    #[inline(always)]
    pub fn put_back(&mut self, at: LaneAndClass, node: NodeId, bytes: u64) -> bool {
        self.account.remove_block(bytes);
        let hole = self.holes.put_back(at, node, self.timelines.now());
        self.account.live() < self.switches.chores_below
            && !self.holes.fit().is_hemmed_in(hole, self.switches.chores_from)
    }

    /// If this is false, so is what [`Books::put_back`] would return for a block of `bytes`.
    #[inline(always)]
    pub fn may_have_chores_without(&self, bytes: u64) -> bool {
        self.account.live() - bytes < self.switches.chores_below
    }

    /// Works the switches out afresh. The lock's guard calls this, so nothing else has to.
    pub fn set_switches(&mut self, is_watched: bool) {
        let Settings { mode, max_idle, granule, .. } = self.settings;
        let (held, reserve) = (self.account.held(), self.account.reserve());
        let (chores_below, chores_from) = match max_idle {
            _ if self.is_crowded() || self.account.is_closed() => (u64::MAX, 0),
            Some(max_idle) if held > reserve.max(max_idle) => {
                (held - max_idle + self.live_elsewhere(), if self.could_release(Heaps::All, 1) { 0 } else { granule })
            }
            _ => (0, 0),
        };
        self.switches = Switches {
            detour: is_watched || mode == Mode::Off || !self.routes.is_empty() || self.arenas[MAIN_ARENA].is_asleep(),
            chores_below,
            chores_from,
            most_waste: self.most_waste(),
            idle_below: if self.timelines.strict_streams() > 1 && !self.has_evicted_views {
                self.settings.policy.own_holes_first_from(self.account.peak_with(0))
            } else {
                u64::MAX
            },
        };
    }

    /// Whether a block of `len` bytes should come from its stream's own holes, even if that takes a view.
    pub fn wants_own_holes(&self, len: u64) -> bool {
        len >= self.switches.idle_below
    }

    /// Whether each free is fenced at once.
    fn is_crowded(&self) -> bool {
        let Self { account, settings, .. } = self;
        let is_crowded_at = |held| settings.policy.is_crowded(held, account.peak_with(0), account.most());
        // Memory on its way from the driver is for a block that the peak does not have yet.
        self.timelines.plain_streams() > 1
            && is_crowded_at(account.held())
            && is_crowded_at(self.arenas().map(|(_, arena)| arena.held()).sum())
    }
}
