//! The buffers that are followed, and what each operation does to them.

use super::audience::Audience;
use super::buffer::{Buffer, Link};
use super::{Holder, Offloading, Recall, Use};
use crate::backend::CaptureState;
use crate::spill::{Exchanges, Id, Plan, Room, Script, Time};
use crate::sync::Arc;
use crate::{Block, Pool, Stream};
use std::collections::{BTreeMap, VecDeque};

pub(super) struct State {
    pub pool: Pool,
    pub buffers: BTreeMap<Id, Buffer>,
    last_id: Id,
    /// The sums of the buffers' bytes, and of their [`Buffer::device_bytes`].
    total: u64,
    on_device: [u64; 2],
    pub script: Script,
    pub plan: Option<Plan>,
    pub room: Room,
    pub exchanges: Exchanges,
    /// Those that have been written back, oldest first. Some may have been used since.
    pub leaving: VecDeque<Id>,
    /// For transfers to the host, and from it.
    pub streams: Option<[Stream; 2]>,
    pub audience: Audience,
    pub moved: Offloading,
    /// The last operation that did not fit.
    pub last_short: Time,
    captures: u64,
}

/// An operation that is under way.
pub(super) struct Work {
    stream: Stream,
    pub may_move: bool,
    is_captured: bool,
    /// Sorted.
    buffers: Vec<Id>,
}

impl Work {
    /// Returns whether it is new to the operation.
    fn add(&mut self, id: Id) -> bool {
        self.buffers.binary_search(&id).map_err(|at| self.buffers.insert(at, id)).is_err()
    }
}

impl State {
    pub fn new(pool: &Pool) -> Self {
        let (buffers, last_id, total, on_device, streams, moved, captures) = Default::default();
        let (script, plan, room, exchanges, leaving, audience, last_short) = Default::default();
        let pool = pool.clone();
        Self {
            pool,
            buffers,
            last_id,
            total,
            on_device,
            script,
            plan,
            room,
            exchanges,
            leaving,
            streams,
            audience,
            moved,
            last_short,
            captures,
        }
    }

    pub fn follows(&self, id: Id) -> bool {
        self.buffers.contains_key(&id)
    }

    /// The only way to change where a buffer is, so that the sums stay right.
    pub fn change<T>(&mut self, id: Id, action: impl FnOnce(&mut Buffer) -> T) -> Option<T> {
        let buffer = self.buffers.get_mut(&id)?;
        let (before, result, after) = (buffer.device_bytes(), action(buffer), buffer.device_bytes());
        self.recount(before, after);
        Some(result)
    }

    fn recount(&mut self, before: [u64; 2], after: [u64; 2]) {
        self.on_device = std::array::from_fn(|at| self.on_device[at] - before[at] + after[at]);
    }

    /// The device memory that is in use.
    pub fn resident(&self) -> u64 {
        self.pool.resident_bytes() + self.on_device[1]
    }

    /// The part of that which is in no buffer.
    pub fn rest(&self) -> u64 {
        self.pool.resident_bytes().saturating_sub(self.on_device[0])
    }

    /// What would be in use if nothing were away.
    pub fn demand(&self) -> u64 {
        self.rest() + self.total
    }

    fn enter(&mut self, buffer: Buffer) -> (Id, Arc<Link>) {
        let link = buffer.link.clone();
        self.last_id += 1;
        self.total += buffer.bytes;
        self.recount([0; 2], buffer.device_bytes());
        self.buffers.insert(self.last_id, buffer);
        (self.last_id, link)
    }

    /// Follows a buffer whose past is unknown: any stream may be using it, and any graph.
    pub fn discover(&mut self, block: &Block, stream: &Stream) -> Option<(Id, Arc<Link>)> {
        self.notice_captures();
        let device = self.pool.device();
        let has_graphs = || device.graphs_since(0).iter().any(|graph| graph.strong_count() > 0);
        if !block.is_replaceable() || stream.is_borrowed() || has_graphs() {
            return None;
        }
        let mut buffer = Buffer::new(block, stream);
        buffer.share_until(device.fence_all_streams().ok()??);
        Some(self.enter(buffer)).inspect(|(id, _)| self.script.note_known(*id, block.len()))
    }

    pub fn note_birth(&mut self, work: &mut Work, block: &Block, stream: &Stream) -> Option<(Id, Arc<Link>)> {
        if block.on_host() > 0 {
            self.last_short = self.script.now();
        }
        if work.is_captured || self.pool.device().is_capturing() || !block.is_replaceable() || stream.is_borrowed() {
            return None;
        }
        let mut buffer = Buffer::new(block, stream);
        buffer.users = 1;
        self.audience.earlier_work(self.pool.device()).ok()?.into_iter().for_each(|fence| buffer.share_until(fence));
        let (id, link) = self.enter(buffer);
        work.add(id);
        self.script.note_birth(id, block.len());
        self.note_demand();
        Some((id, link))
    }

    pub fn attach(&mut self, id: Id, holder: impl FnOnce() -> Box<dyn Holder>) {
        self.change(id, |buffer| _ = buffer.holder.get_or_insert_with(holder));
    }

    /// Stops following a buffer, which stays where it is.
    pub fn forget(&mut self, id: Id) {
        self.drop_copy(id);
        if let Some(buffer) = self.buffers.remove(&id) {
            self.total -= buffer.bytes;
            self.recount(buffer.device_bytes(), [0; 2]);
            self.script.note_death(id);
        }
    }

    /// The same, for good.
    pub fn keep(&mut self, id: Id) {
        self.buffers.get(&id).inspect(|buffer| buffer.link.keep());
        self.forget(id);
    }

    /// Blocks the host until their moves are done, since no stream will be ordered after those any more.
    fn forget_all(&mut self) {
        self.buffers.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.forget(id));
        self.audience.dismiss(self.streams.as_slice().as_flattened());
    }

    /// A graph keeps the address of whatever it may have used. Returns whether no capture is under way.
    pub fn notice_captures(&mut self) -> bool {
        let begun = self.pool.device().captures_begun();
        if std::mem::replace(&mut self.captures, begun) != begun {
            self.forget_all();
        }
        !self.pool.device().is_capturing()
    }

    pub fn prepare(&mut self, stream: &Stream, may_move: bool) -> Work {
        let is_captured = !matches!(stream.capture_state(self.pool.device()), Ok(CaptureState::None));
        let may_move = self.notice_captures() && may_move && !is_captured;
        if !is_captured && self.audience.admit(stream, self.streams.as_slice().as_flattened()).is_err() {
            self.forget_all();
        }
        Work { stream: stream.clone(), may_move, is_captured, buffers: Vec::new() }
    }

    /// Returns false if it has stood down instead.
    pub fn begin(&mut self, work: &mut Work, name: u64, inputs: &[Use]) -> bool {
        self.script.begin(name, &inputs.iter().map(|it| it.id).collect::<Vec<_>>(), self.rest());
        if Room::is_due(self.script.now()) {
            self.measure_room();
        }
        self.note_demand();
        if work.may_move && self.script.is_calm_since(self.last_short) && self.end_calm() {
            self.forget_all();
            (self.script, self.plan, self.room, self.exchanges, self.leaving, self.last_short) = Default::default();
            let _ = self.pool.prefer_large_pages(false);
            return false;
        }
        let new = self.claim(work, inputs);
        if work.may_move {
            self.revise_plan();
            self.send_due();
        }
        self.provide(work, &new, inputs);
        if work.may_move {
            self.fetch_due();
        }
        true
    }

    /// Returns whether all are back. If not, they are tried again after another calm.
    fn end_calm(&mut self) -> bool {
        self.last_short = self.script.now();
        self.bring_back(Recall::All)
    }

    pub fn add_uses(&mut self, work: &mut Work, uses: &[Use]) {
        work.may_move &= self.notice_captures();
        let new = self.claim(work, uses);
        // One that was not among its inputs is from other code within it, such as a hook, which may write to it unseen.
        for &id in &new {
            self.script.note_use(id, true);
        }
        self.provide(work, &new, uses);
        new.into_iter().for_each(|id| self.drop_copy(id));
    }

    fn note_demand(&mut self) {
        if !self.room.could_hold(self.demand()) {
            self.last_short = self.script.now();
        }
    }

    /// Keeps buffers from leaving, and returns those that the operation did not have yet.
    fn claim(&mut self, work: &mut Work, uses: &[Use]) -> Vec<Id> {
        let mut new = Vec::new();
        for &Use { id, writes } in uses {
            let Some(buffer) = self.buffers.get_mut(&id) else { continue };
            self.script.note_use(id, writes);
            if !work.add(id) {
                continue;
            }
            (buffer.users, buffer.is_leaving) = (buffer.users + 1, false);
            match buffer.holder.as_mut().is_some_and(|holder| holder.unwatch()) && !work.is_captured {
                true => new.push(id),
                false => self.keep(id),
            }
        }
        new
    }

    /// Brings the `new` buffers to the device as far as there is room, and makes all ready for their `uses`.
    fn provide(&mut self, work: &Work, new: &[Id], uses: &[Use]) {
        if work.may_move {
            self.fetch_for_use(new, uses);
        }
        for &id in new {
            let lend = |buffer: &Buffer| buffer.is_on(&work.stream) || buffer.lend_to(&work.stream).is_ok();
            if !self.buffers.get(&id).is_none_or(lend) {
                self.keep(id);
            }
        }
        uses.iter().filter(|it| it.writes).for_each(|it| self.drop_copy(it.id));
    }

    pub fn end(&mut self, work: &Work) {
        if !work.is_captured {
            self.transfer_after_borrowed(&work.stream);
        }
        let mut after_all = None;
        for &id in &work.buffers {
            let Some(buffer) = self.buffers.get_mut(&id) else { continue };
            buffer.users -= 1;
            // Waiting for another stream could deadlock a collective, so the buffer stays until that is done.
            let is_ordered = buffer.is_on(&work.stream) || {
                let fence = after_all.get_or_insert_with(|| self.pool.device().fence_all_streams().ok().flatten());
                fence.clone().map(|fence| buffer.share_until(fence)).is_some()
            };
            match buffer.holder.as_mut().map(|holder| is_ordered && (buffer.users > 0 || holder.watch())) {
                Some(true) => {}
                Some(false) => self.keep(id),
                None => self.forget(id),
            }
        }
    }
}
