//! Carries out the plan, and makes room at once where there is none or it was wrong.

use super::buffer::{Buffer, Refusal};
use super::state::{State, Work};
use super::{Recall, Use};
use crate::spill::{Excess, Id, Plan, Standing};
use crate::{Block, Error, Result, Stream};
use std::collections::BTreeSet;

/// Indices of the streams for transfers.
const OUT: usize = 0;
const IN: usize = 1;

/// Which buffers may be sent away for a block.
#[derive(Clone, Copy, PartialEq)]
enum Victims {
    /// None, and the block may take the margin too.
    None,
    Leaving,
    Any,
}

impl State {
    pub fn measure_room(&mut self) {
        // If the driver fails, so will the moves.
        self.room.set_capacity(self.pool.capacity().unwrap_or(u64::MAX >> 2));
    }

    fn is_settled(&self) -> bool {
        self.script.period().is_some_and(|period| self.script.now() > 3 * period)
    }

    pub fn revise_plan(&mut self) {
        let (demand, room) = (self.demand(), self.room.for_planning());
        if self.plan.as_ref().is_some_and(|plan| !plan.is_stale(&mut self.script, demand, room)) {
            return;
        }
        self.plan = None;
        if self.script.period().is_some() {
            let standing = |(&id, buffer): (&Id, &mut Buffer)| {
                buffer.is_leaving = false;
                Standing { id, is_away: !buffer.is_on_device(), is_clean: buffer.is_away() || buffer.has_copy() }
            };
            let live: Vec<Standing> = self.buffers.iter_mut().map(standing).collect();
            self.plan = Plan::new(&self.script, &live, room);
            self.leaving.clear();
        }
    }

    pub fn send_due(&mut self) {
        while let Some(id) = self.plan.as_mut().and_then(|plan| plan.next_send(&self.script)) {
            if self.write_back(id) {
                self.change(id, |buffer| buffer.is_leaving = true);
                self.leaving.push_back(id);
            }
        }
        if self.plan.as_ref().is_some_and(|plan| plan.is_at_rest(&self.script)) {
            while self.evict_leaving() {}
        }
    }

    pub fn fetch_due(&mut self) {
        while let Some(id) = self.plan.as_mut().and_then(|plan| plan.due_fetch(&self.script)) {
            self.change(id, |buffer| buffer.is_leaving = false);
            let wanted = self.buffers.get_mut(&id).is_some_and(|buffer| !buffer.is_on_device() && buffer.can_move(0));
            // It is tried again at the next operation.
            if wanted && !self.fetch(id, Victims::Leaving) {
                return;
            }
            self.plan.iter_mut().for_each(Plan::skip_fetch);
        }
    }

    /// Brings the buffers that one operation has just claimed to the device, until there is no room, except those that
    /// it is to use in place.
    pub fn fetch_for_use(&mut self, claimed: &[Id], uses: &[Use]) {
        let mut is_away = |id: &&Id| self.buffers.get_mut(id).is_some_and(|it| it.is_away() && it.can_move(1));
        let mut away: Vec<Id> = claimed.iter().filter(&mut is_away).copied().collect();
        if away.is_empty() {
            return;
        }
        let bytes: u64 = claimed.iter().filter_map(|id| self.buffers.get(id)).map(|buffer| buffer.bytes).sum();
        let excess = Excess::of(self.rest() + bytes, self.room.for_planning());
        let in_place: BTreeSet<Id> = uses.iter().filter(|it| excess.leaves_away(it.writes)).map(|it| it.id).collect();
        let mut has_room = true;
        // All transfers start before the stream waits for any, so that the two directions overlap.
        away.retain(|&id| {
            self.buffers.get(&id).is_some_and(Buffer::has_copy)
                || !in_place.contains(&id) && {
                    has_room = has_room && self.fetch(id, Victims::Any);
                    has_room
                }
        });
        away.into_iter().for_each(|id| _ = self.swap(id));
    }

    /// The buffers in question that are away.
    fn away(&self, which: Recall) -> Vec<Id> {
        let ids = match which {
            Recall::All => 0..=Id::MAX,
            Recall::IfAllFits(id) | Recall::MakingRoom(id) => id..=id,
        };
        self.buffers.range(ids).filter(|(_, buffer)| buffer.is_away()).map(|(&id, _)| id).collect()
    }

    /// Returns whether all the buffers in question are on the device.
    pub fn bring_back(&mut self, which: Recall) -> bool {
        let victims = if matches!(which, Recall::MakingRoom(_)) { Victims::Any } else { Victims::None };
        let away = self.away(which);
        let mut is_back = |id| {
            let Some(buffer) = self.buffers.get_mut(&id) else { return true };
            if victims == Victims::Any {
                buffer.await_other_streams();
            }
            buffer.can_move(0) && (buffer.has_copy() || self.fetch(id, victims)) && self.swap(id)
        };
        away.into_iter().filter(|&id| !is_back(id)).count() == 0
    }

    pub fn recall(&mut self, which: Recall) {
        // With all, the wait is for earlier fetches too.
        let is_needed = matches!(which, Recall::All) || !self.away(which).is_empty();
        let makes_room = matches!(which, Recall::MakingRoom(_));
        if is_needed && self.notice_captures() && (makes_room || self.room.could_hold(self.demand())) {
            self.bring_back(which);
            // A device that cannot be waited for runs nothing more.
            let _ = self.streams.as_ref().map(|streams| streams[IN].synchronize());
        }
    }

    /// A block on the device for the operation itself, if moves can make room.
    pub fn place(&mut self, work: &Work, bytes: u64, stream: &Stream) -> Option<Block> {
        let may_move = work.may_move && self.notice_captures();
        may_move.then(|| self.alloc(bytes, stream, Victims::Any, false))?
    }

    /// Drops the second copies of the buffers that are `chosen`, and returns whether there were any.
    pub fn drop_copies(&mut self, chosen: impl Fn(&Buffer) -> bool) -> bool {
        let ids: Vec<Id> =
            self.buffers.iter().filter(|(_, it)| it.has_copy() && chosen(it)).map(|(&id, _)| id).collect();
        ids.iter().for_each(|&id| self.drop_copy(id));
        !ids.is_empty()
    }

    /// The only way in which a move frees a block.
    pub fn drop_copy(&mut self, id: Id) {
        let taken = self.change(id, |buffer| buffer.take_copy().map(|copy| (copy, buffer.link.stream.clone())));
        if let Some((_copy, stream)) = taken.flatten() {
            // A device that cannot be waited for runs nothing more.
            let _ = self.audience.wait_for_free(&stream).or_else(|_| stream.fence()?.wait());
        }
    }

    fn alloc(&mut self, bytes: u64, stream: &Stream, victims: Victims, is_copy: bool) -> Option<Block> {
        let mut unplanned = None;
        let mut evict = |this: &mut Self, is_pressed: bool| {
            victims != Victims::None && this.evict_leaving()
                || victims == Victims::Any && is_pressed && {
                    let ranked = unplanned.get_or_insert_with(|| this.rank_victims(bytes));
                    std::iter::from_fn(|| ranked.pop()).any(|id| this.evict(id))
                }
        };
        let wanted = |this: &Self| this.resident().saturating_add(bytes);
        while wanted(self) > self.room.for_planning() {
            match evict(self, wanted(self) > self.room.at_most()) {
                true => {}
                false if victims == Victims::Leaving => return None,
                false => break,
            }
        }
        let mut refused = None;
        loop {
            if let Some(block) = self.alloc_now(bytes, stream, is_copy).ok()? {
                // Until there is a plan, what is stranded says little of the steps to come.
                refused.filter(|_| self.is_settled()).inspect(|&refused| self.room.note_refusal(refused));
                return Some(block);
            }
            self.measure_room();
            refused = Some(wanted(self));
            if !self.room.is_worth_clearing(wanted(self), bytes) || !evict(self, true) {
                return None;
            }
        }
    }

    /// Allocates with no more moves.
    fn alloc_now(&mut self, bytes: u64, stream: &Stream, is_copy: bool) -> Result<Option<Block>> {
        if self.exchanges.is_due(self.script.now()) {
            self.exchanges.note(self.script.now(), self.pool.release_small_pages()?, bytes);
        }
        let before = self.pool.pages_remapped();
        let block = if is_copy {
            self.pool.alloc_copy(bytes, stream, false)
        } else {
            self.pool.alloc_on_device(bytes, stream)
        }?;
        let pages = self.pool.pages_remapped() - before;
        if pages > 0
            && let Some((plan, period)) = self.plan.as_ref().zip(self.script.period())
            && self.script.now() - self.last_short < period
            && self.exchanges.loses_patience(self.script.now(), period, plan.is_repeatable())
        {
            self.exchanges.note_gather(pages, bytes, self.pool.prefer_large_pages(true)?);
        }
        Ok(block)
    }

    /// The buffers that could give up their place, the first to go last. None do if all would not make room for `bytes`.
    fn rank_victims(&mut self, bytes: u64) -> Vec<Id> {
        let (mut ranked, mut left) = (Vec::new(), self.resident().saturating_add(bytes));
        // A lasting buffer would come back to another place, and the next step would find other holes.
        let spares_lasting = self.plan.as_ref().is_some_and(Plan::is_repeatable);
        for (&id, buffer) in &mut self.buffers {
            if buffer.is_on_device() && buffer.can_move(0) {
                let is_free_to_go = !(spares_lasting && self.script.is_lasting(id));
                ranked.push((
                    is_free_to_go,
                    self.script.time_to_next_use(id),
                    buffer.has_copy(),
                    std::cmp::Reverse(id),
                ));
                left = left.saturating_sub(buffer.bytes);
            }
        }
        ranked.retain(|_| self.room.could_hold(left));
        ranked.sort_unstable();
        ranked.into_iter().map(|(.., id)| id.0).collect()
    }

    fn evict_leaving(&mut self) -> bool {
        while let Some(id) = self.leaving.pop_front() {
            if self.buffers.get(&id).is_some_and(|buffer| buffer.is_leaving) && self.evict(id) {
                return true;
            }
        }
        false
    }

    /// Returns whether that freed its place on the device.
    fn evict(&mut self, id: Id) -> bool {
        if !self.write_back(id) {
            return false;
        }
        self.change(id, |buffer| buffer.is_leaving = false);
        if !self.buffers[&id].is_away() {
            return self.swap(id);
        }
        self.drop_copy(id);
        true
    }

    /// Returns whether the device has it, and the host has or is getting it too.
    fn write_back(&mut self, id: Id) -> bool {
        let Some(buffer) = self.buffers.get_mut(&id) else { return false };
        if !buffer.is_on_device() || !buffer.can_move(0) {
            return false;
        } else if buffer.has_copy() {
            return true;
        }
        let (bytes, stream) = (buffer.bytes, buffer.link.stream.clone());
        let on_host = |this: &Self| this.pool.alloc_copy(bytes, &stream, true).ok().flatten();
        // The host's memory is better spent on what has to leave than on what may have to.
        let is_idle = |buffer: &Buffer| !buffer.is_away() && !buffer.is_leaving;
        let copy = on_host(self).or_else(|| self.drop_copies(is_idle).then(|| on_host(self))?);
        let is_sent = copy.is_some_and(|copy| self.transfer(id, copy, OUT));
        self.moved.written_back += u64::from(is_sent) * bytes;
        is_sent
    }

    fn fetch(&mut self, id: Id, victims: Victims) -> bool {
        let Some((bytes, stream)) = self.buffers.get(&id).map(|it| (it.bytes, it.link.stream.clone())) else {
            return false;
        };
        let is_fetched = self.alloc(bytes, &stream, victims, true).is_some_and(|copy| self.transfer(id, copy, IN));
        self.moved.fetched += u64::from(is_fetched) * bytes;
        is_fetched
    }

    fn transfer_streams(&mut self) -> Result<[Stream; 2]> {
        let create = || self.pool.device().create_stream();
        let streams = self.streams.clone().map_or_else(|| Ok::<_, Error>([create()?, create()?]), Ok)?;
        Ok(self.streams.insert(streams).clone())
    }

    /// Has all later transfers wait for the work so far on a stream, if the audience cannot keep it.
    pub fn transfer_after_borrowed(&mut self, stream: &Stream) {
        let mut hold_back = |fence| self.transfer_streams()?.iter().try_for_each(|via| via.wait_for(&fence));
        if stream.is_borrowed() && stream.fence().and_then(&mut hold_back).is_err() {
            // A device that cannot be waited for runs nothing more.
            let _ = stream.synchronize();
        }
    }

    fn transfer(&mut self, id: Id, copy: Block, direction: usize) -> bool {
        let Ok(streams) = self.transfer_streams() else { return false };
        let via = &streams[direction];
        let is_ordered = self.buffers.get(&id).is_some_and(|buffer| self.audience.precede(buffer, via).is_ok());
        is_ordered && self.try_move(id, |buffer| buffer.transfer(copy, via))
    }

    /// The old block stays as the copy only if it is wholly on the host.
    fn swap(&mut self, id: Id) -> bool {
        let Some(buffer) = self.buffers.get(&id) else { return false };
        let keeps_copy = buffer.is_wholly_away();
        let is_swapped = self.audience.wait_for(buffer).is_ok() && self.try_move(id, Buffer::swap);
        if is_swapped && !keeps_copy {
            self.drop_copy(id);
        }
        is_swapped
    }

    fn try_move(&mut self, id: Id, action: impl FnOnce(&mut Buffer) -> Result<(), Refusal>) -> bool {
        let outcome = self.change(id, action);
        if outcome == Some(Err(Refusal::Exposed)) {
            self.keep(id);
        }
        outcome == Some(Ok(()))
    }
}
