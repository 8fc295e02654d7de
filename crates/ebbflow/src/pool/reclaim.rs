//! Asks the layer that owns movable blocks to make room, when a request is about to fail.

use super::fencing::Scope;
use super::policy::SecondLooks;
use super::release::Heaps;
use super::{Core, Pool};
use crate::backend::lock;
use crate::sync::atomic::{AtomicU64, Ordering::Relaxed};
use crate::sync::{Arc, Mutex, MutexGuard, OnceLock};
use crate::{Cause, Error, OutOfMemory, Result, Stream};
use std::any::Any;

/// Bytes that a request lacks.
#[derive(Clone, Copy)]
pub(crate) struct Shortage {
    /// Freeing less cannot help.
    pub least: u64,
    pub wanted: u64,
}

/// The owner of a pool's movable blocks. Its methods queue work without waiting for it, skip what is guarded, and
/// say whether they did anything.
pub(crate) trait Reclaimer: Any + Send + Sync {
    /// Moves blocks together. Unless it is `thorough`, it leaves those with unfinished work.
    fn compact(&self, thorough: bool) -> Result<bool>;
    /// Frees blocks, for `asker` to use first.
    fn spill(&self, shortage: Shortage, asker: Option<&Stream>) -> Result<bool>;
    /// How many of its blocks have been freed so far.
    fn departures(&self) -> u64;
}

#[derive(Default)]
pub(super) struct Reclaiming {
    reclaimer: OnceLock<Arc<dyn Reclaimer>>,
    /// Reclaimers take turns, or each would skip what the other holds.
    turn: Mutex<()>,
    turns_ended: AtomicU64,
}

/// While this exists, no other thread moves or spills the pool's blocks.
pub(crate) struct Turn<'a> {
    ended: &'a AtomicU64,
    _held: MutexGuard<'a, ()>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.ended.fetch_add(1, Relaxed);
    }
}

impl Reclaiming {
    pub fn take_turn(&self) -> Turn<'_> {
        Turn { ended: &self.turns_ended, _held: lock(&self.turn) }
    }

    /// Says that blocks which a request could have reclaimed have been freed without a turn.
    pub fn note_room(&self) {
        self.turns_ended.fetch_add(1, Relaxed);
    }

    /// Changes whenever blocks may have been moved, spilled or freed in that way.
    pub fn turns_ended(&self) -> u64 {
        self.turns_ended.load(Relaxed) + self.reclaimer.get().map_or(0, |reclaimer| reclaimer.departures())
    }
}

/// What one request has tried: compacting idle blocks, compacting all, spilling, and round again.
#[derive(Default)]
pub(super) struct Effort {
    before_reclaiming: SecondLooks,
    compactions: u8,
    spills: u32,
    before_failing: SecondLooks,
}

impl Core {
    /// Returns whether the request for `len` bytes is worth trying again. `seen` is the count of turns from before
    /// it last tried.
    pub fn make_room(
        &self,
        effort: &mut Effort,
        report: &OutOfMemory,
        (len, asker): (u64, Option<&Stream>),
        seen: u64,
    ) -> Result<bool> {
        // Another thread's turn hid holes from this request, or room was made behind its back.
        let is_overtaken = || self.reclaiming.turns_ended() != seen;
        let Some(reclaimer) = self.reclaiming.reclaimer.get().filter(|_| !self.device.is_capturing()) else {
            return Ok(effort.before_failing.take(is_overtaken()));
        };
        let _turn = self.reclaiming.take_turn();
        if effort.before_reclaiming.take(is_overtaken()) {
            return Ok(true);
        }
        while effort.compactions < 2 && matches!(report.cause, Cause::Fragmented | Cause::Withheld) {
            effort.compactions += 1;
            if reclaimer.compact(effort.compactions == 2)? {
                return Ok(true);
            }
        }
        let needed = (report.live + report.padding).saturating_add(len);
        let least = needed.saturating_sub(report.ceiling());
        let lacking = needed.saturating_add(report.pending + report.withheld).saturating_sub(report.ceiling());
        // Doubling bounds the rounds where what is spilled leaves only scraps.
        let wanted = if lacking > 0 { lacking } else { len }.saturating_mul(1 << effort.spills.min(63));
        if self.spills && reclaimer.spill(Shortage { least, wanted }, asker)? {
            *effort = Effort { spills: effort.spills + 1, ..Effort::default() };
            return Ok(true);
        }
        Ok(effort.before_failing.take(is_overtaken()))
    }
}

impl Pool {
    /// The pool's reclaimer, which `make` gives if there is none yet.
    pub(crate) fn reclaimer<R: Reclaimer>(&self, make: impl FnOnce() -> R) -> Result<Arc<R>> {
        let reclaimer: Arc<dyn Any + Send + Sync> =
            self.core()?.reclaiming.reclaimer.get_or_init(|| Arc::new(make())).clone();
        reclaimer.downcast().map_err(|_| Error::Unsupported("a pool has one kind of reclaimer".into()))
    }

    pub(crate) fn take_turn(&self) -> Result<Turn<'_>> {
        Ok(self.core()?.reclaiming.take_turn())
    }

    /// Waits for the work on freed blocks, and releases what is then wholly free beyond the reserve.
    pub(crate) fn release_spare(&self) -> Result<u64> {
        let core = self.core()?;
        core.empty_quarantine()?;
        core.wait_for_frees()?;
        core.poll(Scope::Everything)?;
        let reserve = core.home.lock().reserve;
        let released = core.release(Heaps::All, core.tally.held().saturating_sub(reserve));
        core.device.retry_leftovers().map(|()| released)
    }
}
