//! Freed blocks that are kept from reuse for a while, and the checks on them and on live ones.

use super::probe::Probe;
use super::{Debug, Entry};
use crate::backend::lock;
use crate::pool::engine::{Block, Engine};
use crate::size::MIB;
use crate::{Error, Fence, Result};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MOST_BLOCKS: usize = 1024;
const MOST_BYTES: u64 = 256 * MIB;
/// Blocks that one request finds still in use before it stops looking.
const PATIENCE: usize = 4;
/// How long an exiting process waits for the work on freed blocks.
const EXIT_GRACE: Duration = Duration::from_secs(1);

pub(super) struct Held {
    block: Block,
    entry: Entry,
    is_poisoned: bool,
    /// After this, nothing should touch the block.
    done: Option<Fence>,
}

impl Held {
    pub fn new(mut block: Block, entry: Entry, poisoned: Option<Fence>) -> Self {
        block.let_go_of_marks();
        if poisoned.is_none() {
            block.mark_used_everywhere();
        }
        Self { block, entry, is_poisoned: poisoned.is_some(), done: poisoned }
    }
}

#[derive(Default)]
pub(super) struct Quarantine {
    probe: Option<Probe>,
    /// Their work may be unfinished.
    pending: VecDeque<Held>,
    /// Their guards have been checked. Oldest first.
    resting: VecDeque<Held>,
    resting_bytes: u64,
}

impl Debug {
    /// Runs `check` and reports its faults, unless a sleep may have taken the entry's bytes away. Fails if one is
    /// under way and it may not `wait`.
    fn look<F: IntoIterator<Item = (super::Misuse, i64)>>(
        &self,
        (engine, wait): (&Engine, bool),
        (probe, entry): (&mut Option<Probe>, &Entry),
        check: impl FnOnce(&Probe) -> Result<F>,
    ) -> Result<()> {
        let _awake = if wait { engine.remapping() } else { engine.try_remapping().ok_or(Error::PagesDropped)? };
        if engine.lock().account().counts().sleeps != entry.sleeps {
            return Ok(());
        }
        let probe = match probe {
            Some(probe) => probe,
            None => probe.insert(Probe::new(&self.device)?),
        };
        check(probe).map(|faults| self.report(entry, faults))
    }

    /// Checks the guards of the blocks whose work is done, and frees the oldest after checking their poison. If
    /// `all` is set, it waits for that work and frees every block. Returns whether it freed any.
    pub(super) fn inspect(&self, engine: &Engine, all: bool) -> Result<bool> {
        let quarantine = if all { Some(lock(&self.quarantine)) } else { self.quarantine.try_lock().ok() };
        let Some(mut quarantine) = quarantine.filter(|_| !self.device.is_capturing()) else { return Ok(false) };
        self.check_guards(engine, &mut quarantine, all)?;
        self.free_oldest(engine, &mut quarantine, all)
    }

    fn check_guards(&self, engine: &Engine, quarantine: &mut Quarantine, wait: bool) -> Result<()> {
        let Quarantine { probe, pending, resting, resting_bytes } = quarantine;
        pending.extend(std::mem::take(&mut lock(&self.ledger).freed));
        let mut patience = PATIENCE.min(pending.len());
        while let Some(held) = pending.front_mut().filter(|_| patience > 0) {
            let done = held.done.clone().map_or_else(|| self.device.fence(), Ok)?;
            held.done = Some(done.clone());
            if wait {
                done.wait()?;
            } else if !done.has_passed()? {
                pending.rotate_left(1);
                patience -= 1;
                continue;
            }
            // SAFETY: the block is still ours, and the fence came after its guards.
            self.look((engine, wait), (probe, &held.entry), |probe| unsafe { probe.check_guards(held.entry.range) })?;
            *resting_bytes += held.entry.range.bytes;
            resting.extend(pending.pop_front());
        }
        Ok(())
    }

    fn free_oldest(&self, engine: &Engine, quarantine: &mut Quarantine, all: bool) -> Result<bool> {
        let Quarantine { probe, resting, resting_bytes, .. } = quarantine;
        let before = resting.len();
        // The newest stays however large it is.
        while (all || resting.len() > MOST_BLOCKS || resting.len() > 1 && *resting_bytes > MOST_BYTES)
            && let Some(held) = resting.front_mut()
        {
            if held.is_poisoned {
                // SAFETY: the block is still ours, and its fence came after the poison.
                let looked = self
                    .look((engine, all), (probe, &held.entry), |probe| unsafe { probe.check_poison(held.entry.range) });
                // A check that failed halfway may still be reading.
                looked.inspect_err(|_| held.block.mark_used_everywhere())?;
            }
            // Its own streams are done with it, and may have been destroyed since.
            probe.iter().for_each(|probe| held.block.hand_over(probe.stream()));
            *resting_bytes -= held.entry.range.bytes;
            resting.pop_front();
            engine.hooks().note_move();
        }
        Ok(resting.len() < before)
    }

    /// Holding the quarantine keeps blocks that are freed meanwhile from being reused.
    pub(super) fn inspect_live(&self, engine: &Engine, quarantine: &mut Quarantine) -> Result<()> {
        let live: Vec<Entry> = lock(&self.ledger).live.iter().map(|(_, entry)| entry.clone()).collect();
        for entry in live {
            if entry.ready.as_ref().map_or(Ok(false), Fence::has_passed)? {
                // SAFETY: the guards are in place. Writing them anew reports each fault once.
                let check = |probe: &Probe| unsafe { probe.check_and_mend_guards(entry.range) };
                self.look((engine, true), (&mut quarantine.probe, &entry), check)?;
            }
        }
        Ok(())
    }

    /// Never waits for long: a stream may be stuck, or another thread stopped in the quarantine.
    pub(super) fn inspect_at_exit(&self, engine: &Engine) -> Result<()> {
        let Some(mut quarantine) = self.quarantine.try_lock().ok().filter(|_| !self.device.is_capturing()) else {
            return Ok(());
        };
        let (start, end) = (Instant::now(), self.device.fence()?);
        while !end.has_passed()? && start.elapsed() < EXIT_GRACE {
            std::thread::sleep(Duration::from_millis(1));
        }
        self.check_guards(engine, &mut quarantine, end.has_passed()?)?;
        self.free_oldest(engine, &mut quarantine, true)?;
        self.inspect_live(engine, &mut quarantine)
    }

    /// Empties the quarantine of a pool that has no handle left, since its blocks would keep it alive.
    pub(super) fn empty(&self, engine: &Engine) {
        let _ = self.inspect(engine, true);
        let mut quarantine = lock(&self.quarantine);
        let mut rest = std::mem::take(&mut lock(&self.ledger).freed);
        rest.extend(quarantine.pending.drain(..));
        rest.extend(quarantine.resting.drain(..));
        quarantine.resting_bytes = 0;
        drop(quarantine);
        rest.iter_mut().for_each(|held| held.block.mark_used_everywhere());
    }
}
