//! Serves a request that its stream's own holes could not, by trying each remedy in turn.

mod remedies;
mod steps;

use super::arenas::ArenaPin;
use super::cell::Locked;
use super::relief::{Need, Round, Shortage, Urgency};
use super::requests::Wanted;
use super::{Block, Engine};
use crate::pool::books::{Allowed, ArenaId, Class, Heaps, Mode, OrderedAfter, Request, Scope, Step, StreamRef, Waiter};
use crate::{Error, OutOfMemory, Result, Stream};
use remedies::{Cap, REMEDIES, Remedy, WHOLLY_ON_HOST, Waiting};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The block, or by how many bytes the cap was too low.
type Outcome = Result<Result<Block, u64>>;

/// How many misses each remedy has served.
#[derive(Default)]
pub(super) struct Served([AtomicU64; REMEDIES.len()]);

impl Engine {
    pub fn misses_by_remedy(&self) -> Vec<(&'static str, u64)> {
        REMEDIES.iter().zip(&self.served.0).map(|(remedy, count)| (remedy.name, count.load(Relaxed))).collect()
    }
}

pub(in crate::pool) struct Miss<'a> {
    engine: &'a Engine,
    stream: Option<&'a Stream>,
    known: Option<StreamRef>,
    request: Request,
    address: Option<u64>,
    order: OrderedAfter,
    /// As of the start of this attempt.
    peak_live: u64,
    budget: u64,
    streams_are_busy: bool,
    wants_own_holes: bool,
    _arena: ArenaPin<'a>,
}

impl<'a> Miss<'a> {
    /// What is `wanted` takes up `len` bytes.
    pub fn new(engine: &'a Engine, wanted: &Wanted<'a>, len: u64) -> Result<Self> {
        let (known, arena) = engine.route(wanted.stream, wanted.arena)?;
        Ok(Self {
            engine,
            stream: wanted.stream,
            request: Request::new(arena.id(), wanted.bytes, len),
            address: wanted.address,
            order: OrderedAfter::new(known.as_ref().map(|known| known.key)),
            known,
            peak_live: 0,
            budget: 0,
            streams_are_busy: false,
            wants_own_holes: false,
            _arena: arena,
        })
    }

    pub fn arena(&self) -> ArenaId {
        self.request.heap.arena
    }

    /// Makes the block take up `more` bytes, if it can.
    pub fn pad(&mut self, more: u64) -> bool {
        let padded = self.request.len.checked_add(more).filter(|&len| len <= self.engine.settings.largest_block);
        padded.map(|len| self.request = Request::new(self.arena(), self.request.bytes, len)).is_some()
    }

    /// For a block that does not count as live.
    pub fn uncounted(mut self) -> Self {
        self.request.bytes = 0;
        self
    }

    pub fn serve(mut self) -> Result<Block> {
        let engine = self.engine;
        if let Some(address) = self.address {
            return self.serve_at(address);
        }
        if let Some(block) = self.reuse()? {
            return Ok(block);
        }
        let served = engine.meet(&mut self);
        if matches!(served, Err(Error::OutOfMemory(_))) {
            engine.lock().account_mut().count_refusal();
        }
        served
    }

    /// Serves it from the device alone, unless that would take relief.
    pub fn serve_on_device(mut self) -> Result<Option<Block>> {
        if let Some(block) = self.reuse()? {
            return Ok(Some(block));
        }
        let device_cap = self.engine.lock().known_device_cap();
        Ok(self.attempt(&mut Round::only(device_cap))?.ok())
    }

    /// Serves it from host pages alone, unless they have run out.
    pub fn serve_on_host(mut self) -> Result<Option<Block>> {
        self.engine.poll(self.scope())?;
        let mut tries = WHOLLY_ON_HOST.iter().map(|remedy| self.try_until(0, remedy, &mut Round::default()));
        tries.find_map(|outcome| outcome.map(Result::ok).transpose()).transpose()
    }

    fn reuse(&mut self) -> Result<Option<Block>> {
        let polls = self.engine.lock().begin_turn(self.order.stream());
        if polls {
            self.engine.poll(self.scope())?;
        }
        self.engine.forget_unused_if_due()?;
        let reused = self.lock()?.reuse(&self.request, self.known.as_ref());
        Ok(reused.map(|location| self.block_at(location)))
    }

    /// Takes the bytes at `address`, in a frozen arena.
    fn serve_at(&mut self, address: u64) -> Result<Block> {
        self.engine.poll(Scope::Everything)?;
        loop {
            let books = self.lock()?;
            let plan = |request| Some((request, books.plan_at(&request, &self.order, address)?));
            match [Class::Small, Class::Large].map(|class| self.request.in_class(class)).into_iter().find_map(plan) {
                Some((_, Step::Wait(waits))) => {
                    drop(books);
                    self.wait_on_device(waits)?;
                }
                Some((request, Step::Place(placement))) => return self.place(books, &request, placement),
                _ => {
                    let bytes = self.request.bytes;
                    return Err(Error::InvalidArgument(format!(
                        "{bytes} bytes at {address:#x} are not free in this arena"
                    )));
                }
            }
        }
    }

    fn lock(&self) -> Result<Locked<'static>> {
        let books = self.engine.lock();
        if books.arena(self.arena()).is_asleep() { Err(Error::PagesDropped) } else { Ok(books) }
    }

    fn scope(&self) -> Scope {
        Scope::Arena(self.arena(), self.order.stream())
    }

    fn waiter(&self, is_desperate: bool) -> Waiter {
        Waiter { arena: self.arena(), stream: self.order.stream(), is_desperate }
    }

    /// Where free memory is of no use to this request.
    fn other_heaps(&self, round: &Round) -> Heaps {
        let gathers = self.engine.settings.mode == Mode::Pages && round.address_shortages == 0;
        if gathers { Heaps::Except(self.request.heap) } else { Heaps::All }
    }

    /// A strict stream's program may have waited for it on the host, and go on to use the block on any stream.
    fn can_wait_on_device(&self) -> bool {
        self.order.stream().is_some_and(|stream| !stream.is_strict())
            && !self.engine.lock().arena(self.arena()).is_frozen()
    }

    /// `lacking` is what the last remedy was short of.
    fn apply(&mut self, remedy: &Remedy, lacking: u64, round: &mut Round) -> Outcome {
        if remedy.releases_first {
            round.chunks_stayed =
                !self.engine.release_before_growing(self.other_heaps(round), lacking, self.peak_live)?;
        }
        match remedy.waiting {
            Waiting::No => self.try_until(0, remedy, round),
            Waiting::OldestFirst => self.wait_oldest_first(remedy, round).map(|block| block.ok_or(lacking)),
            Waiting::ForAny => self.try_until(if self.can_wait_on_device() { u64::MAX } else { 0 }, remedy, round),
        }
    }

    fn wait_oldest_first(&mut self, remedy: &Remedy, round: &mut Round) -> Result<Option<Block>> {
        let books = self.engine.lock();
        let (now, is_frozen) = (books.timelines().now(), books.arena(self.arena()).is_frozen());
        let mut stamps: Vec<u64> =
            books.held_back(self.request.heap, self.order.stream(), 0).map(|(stamp, _)| stamp).collect();
        drop(books);
        // A request with no stream can wait only on the host.
        while self.stream.is_none()
            && !is_frozen
            && self.engine.wait_for_one(now, self.request.len, self.waiter(false))?
        {
            if let Ok(block) = self.try_until(0, remedy, round)? {
                return Ok(Some(block));
            }
        }
        stamps.sort_unstable();
        stamps.dedup();
        // Doubling keeps the number of plans logarithmic.
        let mut count = 1;
        while count / 2 < stamps.len() && self.can_wait_on_device() {
            if let Ok(block) = self.try_until(stamps[count.min(stamps.len()) - 1], remedy, round)? {
                return Ok(Some(block));
            }
            count *= 2;
        }
        Ok(None)
    }

    /// The terms of a remedy, in the light of what the driver has refused.
    fn allowed(&self, remedy: &Remedy, horizon: u64, round: &Round) -> Allowed {
        let policy = &self.engine.settings.policy;
        let cap = match remedy.cap {
            Cap::Held => 0,
            Cap::Budget => self.budget,
            Cap::Spacious => policy.wait_above(self.peak_live),
            Cap::Limit => u64::MAX,
        };
        let old_views = round.address_shortages == 0 && !remedy.is_in_other_class;
        Allowed {
            cap,
            device_cap: round.device_cap.unwrap_or(u64::MAX),
            host_pages: remedy.host_pages,
            horizon,
            pages: self.engine.settings.mode == Mode::Pages && round.address_shortages < 2,
            idle_holes: remedy.takes_idle,
            old_views,
            new_views: old_views && remedy.maps_views,
            is_thorough: round.is_thorough(),
            is_frugal: round.was_refused,
            splits_any_chunk: round.chunks_stayed || round.urgency >= Urgency::Pressed,
            is_generous: round.chunks_stayed,
        }
    }
}

impl Need for Miss<'_> {
    type Met = Block;

    fn attempt(&mut self, round: &mut Round) -> Result<Result<Block, Shortage>> {
        let (engine, Request { heap, bytes, len }) = (self.engine, self.request);
        let mut shortage = Shortage { bytes: len, heaps: Heaps::All, waiter: self.waiter(true), is_hopeless: true };
        let books = engine.lock();
        self.peak_live = books.account().peak_with(bytes);
        let on_host = engine.settings.overflow.filter(|_| round.overflows).unwrap_or(0);
        let most = books.account().most().min(engine.settings.total_memory);
        let room = most.saturating_sub(books.resident_live());
        if len.saturating_sub(room) > on_host.saturating_sub(books.account().overflow()) {
            return Ok(Err(shortage));
        }
        let asks_device = engine.settings.mode != Mode::Off && books.needs_device_room();
        drop(books);

        if asks_device {
            engine.device_room()?;
        }
        if !round.has_polled() {
            engine.poll(self.scope())?;
        }
        let mut books = engine.lock();
        if round.has_polled() && heap.class == Class::Large && engine.settings.mode == Mode::Pages {
            books.find_leads(heap);
        }
        (self.budget, self.wants_own_holes) = (books.budget(self.peak_live), books.wants_own_holes(len));
        let held_back =
            || books.held_back(heap, self.order.stream(), engine.settings.granule).map(|(_, len)| len).sum();
        self.streams_are_busy = heap.class == Class::Large
            && self.stream.is_some()
            && !books.arena(heap.arena).is_frozen()
            && engine.settings.policy.streams_overlap(held_back(), len, self.peak_live);
        drop(books);

        for (remedy, served) in REMEDIES.iter().zip(&engine.served.0) {
            if !(remedy.applies)(self, round) {
                continue;
            }
            match self.apply(remedy, shortage.bytes, round)? {
                Ok(block) => {
                    served.fetch_add(1, Relaxed);
                    return Ok(Ok(block));
                }
                Err(lacking) if !remedy.is_in_other_class => shortage.bytes = lacking,
                Err(_) => {}
            }
        }
        let heaps = if engine.lock().strands_memory(&self.request) { Heaps::All } else { self.other_heaps(round) };
        Ok(Err(Shortage { heaps, is_hopeless: false, ..shortage }))
    }

    fn explain(&self) -> (OutOfMemory, u64) {
        (self.engine.explain(&self.request, &self.order), self.request.len)
    }

    fn heir(&self) -> Option<&Stream> {
        self.stream.filter(|stream| !stream.key().is_strict())
    }

    fn calls_handlers(&self) -> bool {
        true
    }

    fn can_overflow(&self) -> bool {
        true
    }
}
