//! Serves a request that its stream's own holes could not, trying the cheapest remedies first.

mod steps;

use super::block::Block;
use super::fencing::{Asker, Scope};
use super::heap::{ArenaId, Class, MAIN_ARENA, Slot};
use super::home::Locked;
use super::lanes::Party;
use super::plan::{Step, Terms};
use super::reclaim::Effort;
use super::release::Heaps;
use super::runs::Standing;
use super::{Core, policy};
use crate::{Error, Result, Stream};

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
        self.core.sweep_if_due()?;
        if let Some(block) = self.reuse()? {
            return Ok(block);
        }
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
            let heir = self.stream.filter(|stream| !stream.key().is_strict());
            if self.core.make_room(&mut effort, &report, (terms.len, heir), turns)? {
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
        self.terms.generous = !self.core.shed(self.other_heaps(), shortage, peak)?;
        or_shortage!(self.attempt(policy::room(peak)));
        or_shortage!(self.borrow(policy::room(peak)));
        or_shortage!(self.relieve());
        // What the driver still refuses to take back shows in the report as held.
        let _ = self.core.device.retry_leftovers();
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

    /// Whether its own heap can have free memory that is neither enough nor gathered: chunks from a time when addresses
    /// ran out, or pages smaller than a small block.
    fn own_heap_strands_memory(&self) -> bool {
        let Terms { arena, class, len, .. } = self.terms;
        class == Class::Small && len > self.core.granule
            || self.core.home.lock().arenas[arena].heap(class).slots.values().any(Slot::is_chunk)
    }

    /// A strict stream's program may have waited for it on the host, and go on to use the block on any stream.
    fn farthest_horizon(&self) -> u64 {
        let can_wait = self.standing.stream.is_some_and(|stream| !stream.is_strict())
            && !self.core.home.lock().is_frozen(self.terms.arena);
        if can_wait { u64::MAX } else { 0 }
    }

    fn wait_for_one(&self, stamp: u64, wanted: u64, is_desperate: bool) -> Result<bool> {
        self.core.wait_for_one(
            stamp,
            wanted,
            Asker { arena: self.terms.arena, stream: self.standing.stream, is_desperate },
        )
    }

    /// Takes what other streams have freed, oldest first, by waiting for their fences.
    fn borrow(&mut self, cap: u64) -> Outcome {
        let state = self.core.home.lock();
        let (stamps, now) = (state.waiting_stamps(self.terms.arena, self.terms.class, &self.standing), state.clock);
        let frozen = state.is_frozen(self.terms.arena);
        drop(state);
        if self.stream.is_none() && !frozen {
            while self.wait_for_one(now, self.terms.len, false)? {
                or_shortage!(self.attempt(cap));
            }
        }
        // Doubling keeps the number of plans logarithmic.
        let mut count = 1;
        while count / 2 < stamps.len() && self.farthest_horizon() > 0 {
            self.standing.horizon = stamps[count.min(stamps.len()) - 1];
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
            let heaps = if self.own_heap_strands_memory() { Heaps::All } else { self.other_heaps() };
            if self.core.release(heaps, shortage) > 0 {
                continue;
            }
            or_shortage!(self.in_other_class());
            let is_eased = self.take_from_neighbours(shortage, false)
                || self.wait_for_one(now, shortage, true)?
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
}

impl Drop for Miss<'_> {
    fn drop(&mut self) {
        if self.terms.arena != MAIN_ARENA {
            self.core.home.lock().arenas[self.terms.arena].visitors -= 1;
        }
    }
}
