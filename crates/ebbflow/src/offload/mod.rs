//! Moves a framework's cold buffers to host pages while its pool is short of memory, and back ahead of their use.
//!
//! The framework reports its operations, and lets its buffers be pointed at other blocks. `spill` chooses what moves.
//! A buffer has valid contents at its address at every moment of its stream, so a wrong guess costs only time.

mod audience;
mod buffer;
mod moving;
mod state;

use crate::pool::Spares;
use crate::spill::Id;
use crate::sync::{Arc, Mutex, MutexGuard, TryLockError, Weak, lock};
use crate::{Block, Pool, Result, Stream};
use buffer::Link;
use state::State;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// The framework's side of a buffer. Its methods are called under the offloader's lock.
pub trait Holder: Send {
    /// Calls `action` on the buffer's block, and keeps the buffer from being freed meanwhile. If that changes the
    /// block, the buffer has the new address from then on. Returns false, and does nothing, if the buffer has been
    /// freed, or has been touched while it was watched.
    fn with_block(&mut self, action: &mut dyn FnMut(&mut Block)) -> bool;
    /// Starts to notice anybody taking the buffer's address, since no operation has it now. Returns whether it can.
    fn watch(&mut self) -> bool;
    /// Ends that, and returns whether nobody did.
    fn unwatch(&mut self) -> bool;
}

/// What an offloader has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Offloading {
    /// Whether it wants to be told of operations.
    pub is_armed: bool,
    /// Bytes copied to the host so far.
    pub written_back: u64,
    /// Bytes copied to the device so far.
    pub fetched: u64,
}

/// One pool's offloader. It is armed from an overflow until all has fitted for a few steps.
pub struct Offloader {
    pool: Pool,
    state: Mutex<State>,
    /// Buffers that were freed while the state was locked. A free never waits for that lock.
    freed: Mutex<Vec<Id>>,
    is_armed: AtomicBool,
}

/// Lies with the block of a buffer that has been followed, and is dropped just before it.
pub struct Ticket {
    id: Id,
    link: Arc<Link>,
    offloader: Arc<Offloader>,
}

/// A buffer that an operation is given.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Use {
    /// From [`Offloader::follow`].
    pub id: u64,
    /// Whether the operation may write to it.
    pub writes: bool,
}

/// What to bring back to the device. Each number is from [`Offloader::follow`].
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Recall {
    /// All buffers, if everything fits now.
    All,
    /// One, if everything fits now.
    IfAllFits(u64),
    /// One, for which others may have to leave.
    MakingRoom(u64),
}

/// Some work that the framework is queueing. Its buffers stay where they are until this is dropped.
pub struct Operation {
    offloader: Arc<Offloader>,
    work: state::Work,
}

impl Offloader {
    /// Makes no stream and no block until it needs them. Does not block.
    pub fn new(pool: &Pool) -> Result<Arc<Self>> {
        let (state, (freed, is_armed)) = (Mutex::new(State::new(pool)), Default::default());
        let offloader = Arc::new(Self { pool: pool.clone(), state, freed, is_armed });
        pool.set_spares(Arc::downgrade(&offloader) as Weak<dyn Spares>).map(|()| offloader)
    }

    /// Whether a new block shows that memory is short. Does not block.
    #[inline(always)]
    pub fn is_alarming(block: &Block) -> bool {
        block.on_host() > 0
    }

    /// Asks to be told of operations, if the pool's settings allow moves, and returns whether they do. Does not block.
    pub fn arm(&self) -> bool {
        let can = self.pool.can_offload();
        self.is_armed.fetch_or(can, Relaxed);
        can
    }

    /// Does not block.
    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Relaxed)
    }

    /// Waits for other threads' calls.
    pub fn stats(&self) -> Offloading {
        Offloading { is_armed: self.is_armed(), ..self.lock().moved }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.caught_up(lock(&self.state))
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        match self.state.try_lock() {
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Poisoned(state)) => Some(self.caught_up(state.into_inner())),
            Ok(state) => Some(self.caught_up(state)),
        }
    }

    fn caught_up<'a>(&self, mut state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let freed = std::mem::take(&mut *lock(&self.freed));
        freed.into_iter().for_each(|id| state.forget(id));
        state
    }

    /// The number of the buffer in `block`, which was allocated on `stream`, unless it has to stay put. `holder` is
    /// called if it has none yet. Blocks the host only on a driver that cannot fence all streams.
    pub fn follow(
        self: &Arc<Self>,
        ticket: &mut Option<Ticket>,
        block: &Block,
        stream: &Stream,
        holder: impl FnOnce() -> Box<dyn Holder>,
    ) -> Option<u64> {
        if !self.is_armed() || ticket.as_ref().is_some_and(|ticket| ticket.link.is_kept()) {
            return None;
        }
        let mut state = self.lock();
        if ticket.as_ref().is_none_or(|ticket| !state.follows(ticket.id)) {
            *ticket = Some(self.ticket(state.discover(block, stream)?));
        }
        ticket.as_ref().map(|ticket| ticket.id).inspect(|&id| state.attach(id, holder))
    }

    fn ticket(self: &Arc<Self>, (id, link): (Id, Arc<Link>)) -> Ticket {
        Ticket { id, link, offloader: self.clone() }
    }

    /// Brings back buffers that are about to be kept, which would else be left on the host for good. Blocks the host
    /// until any stream may use them.
    pub fn recall(&self, which: Recall) {
        self.lock().recall(which);
    }

    /// Says that the program works on `stream`, outside the operations that it reports. Blocks the host only after
    /// a capture, until the moves so far are done.
    pub fn notice_stream(&self, stream: &Stream) {
        if self.is_armed() {
            let mut state = self.lock();
            let work = state.prepare(stream, false);
            state.end(&work);
        }
    }

    /// Starts an operation on `stream`, and fetches its inputs. Equal `name`s stand for the same kind of work. Nothing
    /// changes its address during one that may not `move_buffers`.
    ///
    /// It queues copies and waits, and may stand the offloader down. It blocks the host only to make host pages.
    pub fn begin(self: &Arc<Self>, name: u64, stream: &Stream, inputs: &[Use], move_buffers: bool) -> Operation {
        let mut state = self.lock();
        let mut work = state.prepare(stream, move_buffers && self.pool.can_offload());
        if self.is_armed() && !state.begin(&mut work, name, inputs) {
            self.is_armed.store(false, Relaxed);
            work.may_move = false;
        }
        Operation { offloader: self.clone(), work }
    }
}

impl Operation {
    /// Adds buffers to those that it has. Blocks as [`Offloader::begin`] does.
    pub fn add(&mut self, uses: &[Use], move_buffers: bool) {
        self.work.may_move &= move_buffers;
        self.offloader.lock().add_uses(&mut self.work, uses);
    }

    /// Allocates as [`Pool::alloc`] does, after making room by moving other buffers.
    pub fn alloc(&mut self, bytes: u64, stream: &Stream) -> Result<(Block, Option<Ticket>)> {
        let offloader = &self.offloader;
        let placed = offloader.lock().place(&self.work, bytes, stream);
        // The pool's own remedies may call handlers, which must not find the state locked.
        let block = placed.map_or_else(|| offloader.pool.alloc(bytes, stream), Ok)?;
        let born = offloader.is_armed().then(|| offloader.lock().note_birth(&mut self.work, &block, stream)).flatten();
        Ok((block, born.map(|born| offloader.ticket(born))))
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        if self.offloader.pool.device().check_process().is_ok() {
            self.offloader.lock().end(&self.work);
        }
    }
}

impl Ticket {
    /// The number of its buffer. Does not block.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Leaves the buffer where it is for good, since its address is about to be known elsewhere. Blocks the host until
    /// its last move is done, so that any stream may use it.
    pub fn keep(&self) {
        if !self.link.is_kept() {
            self.offloader.lock().keep(self.id);
            self.link.keep();
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.offloader.pool.device().check_process().is_ok() {
            // If it can be waited for neither way, the device is lost, and so is the copy.
            let _ = self.link.finish_transfer();
            lock(&self.offloader.freed).push(self.id);
            drop(self.offloader.try_lock());
        }
    }
}

impl Spares for Offloader {
    fn let_go(&self) -> bool {
        self.try_lock().is_some_and(|mut state| state.drop_copies(|_| true))
    }
}
