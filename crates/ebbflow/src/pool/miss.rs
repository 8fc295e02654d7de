//! Serves a request that its stream's own holes could not, trying the cheapest remedies first.

use super::block::{Berth, Block, Detail};
use super::fencing::Scope;
use super::heap::{ArenaId, Class, MAIN_ARENA};
use super::home::Locked;
use super::lanes::Party;
use super::plan::{Placement, Step, Terms};
use super::reclaim::Effort;
use super::release::Heaps;
use super::runs::{Debt, Piece, Standing};
use super::views::ViewId;
use super::{Core, policy};
use crate::backend::CaptureState;
use crate::fit::NodeId;
use crate::{Error, Result, Stream};
use std::sync::atomic::Ordering::Relaxed;

/// The block, or by how many bytes the cap was too low.
type Outcome = Result<Result<Block, u64>>;

/// Returns from the calling function if an [`Outcome`] is a block or an error, and else gives the shortage.
macro_rules! or_shortage {
    ($outcome:expr) => {
        match $outcome? {
            Ok(block) => return Ok(Ok(block)),
            Err(shortage) => shortage,
        }
    };
}

pub(super) struct Miss<'a> {
    core: &'a Core,
    stream: Option<&'a Stream>,
    party: Option<Party>,
    terms: Terms,
    standing: Standing,
    /// The most that the device has turned out to let this pool hold.
    device_cap: u64,
    /// Times that other pools have given memory for it.
    gifts: usize,
}

impl<'a> Miss<'a> {
    /// A request for `bytes` that takes up `len`. With no `arena`, it goes where its stream or thread is routed.
    pub fn new(
        core: &'a Core,
        bytes: u64,
        len: u64,
        stream: Option<&'a Stream>,
        arena: Option<ArenaId>,
    ) -> Result<Self> {
        let (party, arena) = core.route(stream, arena)?;
        let terms = core.terms(arena, bytes, len);
        let standing = Standing { stream: party.as_ref().map(|party| party.key), ..Standing::default() };
        Ok(Self { core, stream, party, terms, standing, device_cap: u64::MAX, gifts: 0 })
    }

    pub fn arena(&self) -> ArenaId {
        self.terms.arena
    }

    /// Makes the block take up `more` bytes, if it can.
    pub fn pad(&mut self, more: u64) -> bool {
        let Terms { arena, bytes, len, .. } = self.terms;
        let padded = len.checked_add(more).filter(|&len| len <= self.core.device.info().largest_block);
        padded.map(|len| self.terms = self.core.terms(arena, bytes, len)).is_some()
    }

    pub fn serve(mut self) -> Result<Block> {
        if self.core.home.lock().takes_over(self.standing.stream) {
            self.core.poll(self.scope())?;
        }
        if let Some(block) = self.reuse()? {
            return Ok(block);
        }
        self.core.sweep_if_due()?;
        let (terms, mut second_looks, mut retries) = (self.terms, policy::SecondLooks::default(), 0);
        let mut effort = Effort::default();
        loop {
            let (before, turns) = (self.circumstances(), self.core.reclaiming.turns_ended());
            if let Ok(block) = self.climb()? {
                return Ok(block);
            }
            (self.terms, self.device_cap, self.gifts, self.standing.horizon) = (terms, u64::MAX, 0, 0);
            // Another thread's free may have come too late, or what was released may have opened a way that was shut.
            if second_looks.take(self.circumstances() != before) || self.core.empty_quarantine()? {
                continue;
            }
            let report = self.core.explain(&self.terms, &self.standing);
            if self.core.make_room(&mut effort, &report, (terms.len, self.stream), turns)? {
                continue;
            }
            (effort, retries) = (Effort::default(), retries + 1);
            if retries > policy::MOST_RETRIES || !self.core.reclaim(&report)? {
                self.core.home.lock().counts.out_of_memory += 1;
                return Err(Error::OutOfMemory(Box::new(report)));
            }
        }
    }

    /// While these stay the same, so does the outcome of a request.
    fn circumstances(&self) -> [u64; 3] {
        [self.core.home.lock().counts.frees, self.core.tally.held(), self.core.tally.addresses()]
    }

    /// Takes the bytes at `address`, in a frozen arena.
    pub fn serve_at(mut self, address: u64) -> Result<Block> {
        self.core.poll(Scope::Everything)?;
        self.standing.horizon = u64::MAX;
        loop {
            let state = self.lock()?;
            let plan = |class| Some((class, state.plan_at(&Terms { class, ..self.terms }, &self.standing, address)?));
            match Class::BOTH.into_iter().find_map(plan) {
                Some((_, Step::Wait(debts))) => {
                    drop(state);
                    self.wait_on_device(debts)?;
                }
                Some((class, Step::Place(placement))) => {
                    self.terms.class = class;
                    return self.place(state, placement);
                }
                _ => {
                    let bytes = self.terms.bytes;
                    return Err(Error::InvalidArgument(format!(
                        "{bytes} bytes at {address:#x} are not free in this arena"
                    )));
                }
            }
        }
    }

    fn lock(&self) -> Result<Locked<'a>> {
        let state = self.core.home.lock();
        if state.arenas[self.terms.arena].pages_dropped { Err(Error::PagesDropped) } else { Ok(state) }
    }

    /// One hole of the stream's own, or an idle one.
    fn reuse(&self) -> Result<Option<Block>> {
        let Terms { arena, class, len, .. } = self.terms;
        let mut state = self.lock()?;
        if !self.core.reuses() {
            return Ok(None);
        }
        let lane = state.lane_of(arena, self.party.as_ref());
        let own = Some(state.lanes[lane].lists[class as usize]).filter(|_| self.party.is_some());
        let idle = state.arenas[arena].heap(class).idle;
        let found = own.and_then(|own| state.fit.take(own, len)).or_else(|| state.fit.take_beside(idle, own, len));
        Ok(found.map(|(node, address)| self.finish(state, node, address, None)))
    }

    fn climb(&mut self) -> Outcome {
        let Terms { bytes, len, .. } = self.terms;
        let state = self.core.home.lock();
        let (peak, limit) = (state.peak_with(bytes), state.limit.unwrap_or(u64::MAX));
        let most = limit.min(self.core.device.info().total_memory);
        // A request that cannot fit must not flush the cache or tie streams together.
        if state.resident_live().saturating_add(len) > most {
            return Ok(Err(len));
        }
        drop(state);

        self.core.poll(self.scope())?;
        or_shortage!(self.beside_busy_streams(peak));
        let shortage = or_shortage!(self.attempt(policy::budget(peak)));
        self.core.shed(self.other_heaps(), shortage, peak)?;
        or_shortage!(self.attempt(policy::room(peak)));
        or_shortage!(self.borrow(policy::room(peak)));
        or_shortage!(self.relieve());
        // What other threads are creating or releasing is in no list, so the last word waits for them.
        let _alone = self.core.alone();
        self.core.poll(Scope::Everything)?;
        // The device may have gained room since it last refused.
        (self.standing.horizon, self.device_cap) = (self.farthest_horizon(), u64::MAX);
        self.steps(u64::MAX).or_else(|error| if error.is_exhausted() { Ok(Err(len)) } else { Err(error) })
    }

    /// While other streams hold much back, what is free shifts with their timing, so a new view would seldom be used
    /// twice. Growing within the room, and then waiting, costs less.
    fn beside_busy_streams(&mut self, peak_live: u64) -> Outcome {
        let Terms { arena, class, len, .. } = self.terms;
        let held_back = self.core.home.lock().held_back(arena, class, &self.standing, self.core.granule);
        if class == Class::Small || self.stream.is_none() || !policy::streams_overlap(held_back, len, peak_live) {
            return Ok(Err(0));
        }
        self.terms.may_remap = false;
        let mut remedies = || {
            or_shortage!(self.attempt(policy::room(peak_live)));
            self.borrow(policy::room(peak_live))
        };
        let outcome = remedies();
        self.terms.may_remap = true;
        outcome
    }

    fn scope(&self) -> Scope {
        Scope::Arena { arena: self.terms.arena, asker: self.standing.stream }
    }

    /// Where free pages are of no use to this request.
    fn other_heaps(&self) -> Heaps {
        let gathers = self.terms.paged && self.terms.may_gather;
        if gathers { Heaps::Except(self.terms.arena, self.terms.class) } else { Heaps::All }
    }

    fn farthest_horizon(&self) -> u64 {
        let can_wait = self.stream.is_some() && !self.core.home.lock().is_frozen(self.terms.arena);
        if can_wait { u64::MAX } else { 0 }
    }

    /// Takes what other streams have freed, oldest first, by waiting for their fences.
    fn borrow(&mut self, cap: u64) -> Outcome {
        let state = self.core.home.lock();
        let (stamps, now) = (state.waiting_stamps(self.terms.arena, self.terms.class, &self.standing), state.clock);
        let frozen = state.is_frozen(self.terms.arena);
        drop(state);
        if self.stream.is_none() && !frozen {
            while self.core.wait_for_one(now, self.terms.len)? {
                or_shortage!(self.attempt(cap));
            }
        }
        // Doubling keeps the number of plans logarithmic.
        let mut count = 1;
        while count / 2 < stamps.len() {
            self.standing.horizon = stamps[count.min(stamps.len()) - 1].min(self.farthest_horizon());
            or_shortage!(self.attempt(cap));
            count *= 2;
        }
        self.standing.horizon = 0;
        Ok(Err(0))
    }

    /// Makes room at the limit, or on a full device, and blocks the host if it must.
    fn relieve(&mut self) -> Outcome {
        or_shortage!(self.attempt(u64::MAX));
        self.core.poll(Scope::Everything)?;
        let now = self.core.home.lock().clock;
        self.standing.horizon = self.farthest_horizon();
        loop {
            let shortage = or_shortage!(self.attempt(u64::MAX));
            if self.core.release(self.other_heaps(), shortage) > 0 {
                continue;
            }
            or_shortage!(self.in_other_class());
            let is_eased = self.take_from_neighbours(shortage, false)
                || self.core.wait_for_one(now, shortage)?
                || self.take_from_neighbours(shortage, true);
            if !is_eased {
                return Ok(Err(shortage));
            }
        }
    }

    /// Whether the device is full and its other pools gave some memory. That may not be enough, if they have eaten
    /// into the headroom.
    fn take_from_neighbours(&mut self, shortage: u64, wait: bool) -> bool {
        let device_is_full = self.device_cap < self.core.home.lock().limit.unwrap_or(u64::MAX);
        let gave = device_is_full && self.gifts < policy::MOST_RETRIES && self.core.ask_neighbours(shortage, wait) > 0;
        if gave {
            (self.gifts, self.device_cap) = (self.gifts + 1, u64::MAX);
        }
        gave
    }

    /// Small and large blocks mix only to stave off failure.
    fn in_other_class(&mut self) -> Outcome {
        let terms = self.terms;
        self.terms = Terms { class: terms.class.other(), may_gather: false, ..terms };
        let outcome = self.attempt(0);
        self.terms = terms;
        outcome
    }

    fn attempt(&mut self, cap: u64) -> Outcome {
        loop {
            let outcome = {
                let _shared = self.core.remapping();
                self.steps(cap)
            };
            match outcome {
                Err(error) if error.is_exhausted() && self.terms.paged => self.find_addresses()?,
                Ok(Ok(block)) => {
                    self.core.prune_views(self.terms.arena);
                    return Ok(Ok(block));
                }
                outcome => return outcome,
            }
        }
    }

    /// Out of address space: gives some back, or else does with less.
    fn find_addresses(&mut self) -> Result<()> {
        self.core.wait_for_frees()?;
        if !self.core.drop_unused_addresses() {
            self.terms.paged = self.terms.may_gather;
            self.terms.may_gather = false;
        }
        Ok(())
    }

    /// Plans and acts until there is a block or no way on. A lack of addresses comes back as the driver's error.
    fn steps(&mut self, cap: u64) -> Outcome {
        let core = self.core;
        loop {
            self.terms.cap = cap.min(self.device_cap);
            let state = self.lock()?;
            let (attempted, grown) = match state.plan(core, &self.terms, &self.standing) {
                Step::Place(placement) => return self.place(state, placement).map(Ok),
                Step::Short(shortage) => return Ok(Err(shortage)),
                Step::Wait(debts) => {
                    drop(state);
                    self.wait_on_device(debts)?;
                    continue;
                }
                Step::Reserve { wanted, least } => {
                    drop(state);
                    core.reserve_addresses(&self.terms, wanted, least)?;
                    continue;
                }
                Step::Grow { vacant, pages } => (pages.iter().sum(), core.grow(state, &self.terms, vacant, &pages)),
                Step::Chunk(len) => match core.add_chunk(state, &self.terms, len) {
                    Ok((state, node)) => {
                        let address = state.fit.span(node).start;
                        return Ok(Ok(self.finish(state, node, address, None)));
                    }
                    Err(error) => (len, Err(error)),
                },
            };
            match grown {
                Err(error) if error.is_exhausted() => {
                    // The first refusal may have been bad luck or the rounding. After that, ask for less each time.
                    let less = if self.terms.frugal { attempted - 1 } else { u64::MAX };
                    self.device_cap = core.tally.held().saturating_add(core.device_room()?.min(less));
                    self.terms.frugal = true;
                }
                grown => grown?,
            }
        }
    }

    fn wait_on_device(&mut self, debts: Vec<Debt>) -> Result<()> {
        for (other, stamp, fence) in debts {
            match self.stream {
                Some(stream) if stream.capture_state(&self.core.device)? == CaptureState::None => {
                    fence.hold_back(stream.raw())?;
                }
                _ => fence.wait()?,
            }
            self.standing.waited.push((other, stamp));
            self.core.home.lock().counts.stream_waits += 1;
        }
        Ok(())
    }

    fn place(&self, mut state: Locked<'_>, placement: Placement) -> Result<Block> {
        let nodes = state.claim(placement.pieces());
        match placement {
            Placement::Home(piece) => Ok(self.finish(state, nodes[0], piece.range.start, None)),
            Placement::InView { view, address, .. } => Ok(self.finish(state, nodes[0], address, Some((view, nodes)))),
            Placement::NewView(pieces) => self.place_in_new_view(state, &pieces, nodes),
        }
    }

    fn place_in_new_view(&self, state: Locked<'_>, pieces: &[Piece], nodes: Vec<NodeId>) -> Result<Block> {
        let (blueprint, peers) = (state.blueprint(&self.terms, pieces), state.peers.clone());
        drop(state);
        match self.core.add_view(&self.terms, blueprint, &peers) {
            Ok((state, view, address)) => Ok(self.finish(state, nodes[0], address, Some((view, nodes)))),
            Err(error) => {
                // The stream is ordered after all earlier use of these pieces, so it can stand for that use.
                let mut state = self.core.home.lock();
                let lane = state.lane_of(self.terms.arena, self.party.as_ref());
                state.free_nodes(&nodes, self.terms.class, lane);
                Err(error)
            }
        }
    }

    fn finish(&self, mut state: Locked<'_>, node: NodeId, address: u64, view: Option<(ViewId, Vec<NodeId>)>) -> Block {
        let Terms { arena, class, bytes, .. } = self.terms;
        let lane = state.lane_of(arena, self.party.as_ref());
        state.lanes[lane].blocks += 1;
        state.counts.add_block(bytes);
        let now = state.counts.allocations;
        if let Some((view, _)) = &view {
            state.arenas[arena].views.enter(*view, now);
        }
        state.refresh(self.core);
        drop(state);
        if let Some(stream) = self.stream.filter(|_| arena == MAIN_ARENA) {
            stream.lane_hint().store(lane as u32, Relaxed);
        }
        let plain = view.is_none() && arena == MAIN_ARENA && self.stream.is_some();
        let detail = (!plain).then(|| Box::new(Detail { view, ..Detail::default() }));
        Block::new(self.core.home, address, bytes, node, Berth::new(lane, class), detail)
    }
}

impl Drop for Miss<'_> {
    fn drop(&mut self) {
        if self.terms.arena != MAIN_ARENA {
            self.core.home.lock().arenas[self.terms.arena].visitors -= 1;
        }
    }
}
