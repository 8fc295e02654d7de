//! The one ladder for a shortage, which a miss, a wake and a host pool's request all climb.
//!
//! After each step that helps, the need is tried again, and the ladder starts again from its foot.

use super::Engine;
use super::hooks::ToSpill;
use crate::pool::books::{Heaps, Scope, Waiter};
use crate::{Cause, Error, OutOfMemory, Result, Stream};

/// Something that needs memory.
pub(in crate::pool) trait Need {
    type Met;

    fn attempt(&mut self, round: &mut Round) -> Result<Result<Self::Met, Shortage>>;
    /// The account of its failure, and the bytes that it would take up.
    fn explain(&self) -> (OutOfMemory, u64);
    /// The stream that spilled blocks can be handed to.
    fn heir(&self) -> Option<&Stream> {
        None
    }
    fn calls_handlers(&self) -> bool {
        false
    }
    /// Whether host pages would do.
    fn can_overflow(&self) -> bool {
        false
    }
}

/// Why an attempt failed.
#[derive(Clone, Copy)]
pub(in crate::pool) struct Shortage {
    pub bytes: u64,
    /// Where free memory is of use to it only by way of the driver.
    pub heaps: Heaps,
    pub waiter: Waiter,
    /// Whether it cannot fit beside the live blocks. It must not flush the cache or wait for streams in vain, then.
    pub is_hopeless: bool,
}

/// How far a need goes by itself.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    #[default]
    Calm,
    /// Releasing idle memory was not enough.
    Pressed,
    /// Nor was waiting.
    LastWord,
}

/// What has been learnt since blocks were last freed or moved for the need.
#[derive(Default)]
pub(in crate::pool) struct Round {
    /// The most that the device has turned out to let this pool hold.
    pub device_cap: Option<u64>,
    /// Whether the driver has refused some growth.
    pub(super) was_refused: bool,
    /// Times that addresses have run out, with none left to release.
    pub(super) address_shortages: u8,
    /// Whether chunks that it could have released had to stay.
    pub(super) chunks_stayed: bool,
    pub(super) urgency: Urgency,
    takes_no_relief: bool,
    /// Whether all else has failed, so that host pages may be used. Later rounds inherit that.
    pub(super) overflows: bool,
    /// The clock when it first polled. It waits for no later free, or other threads could keep it waiting for ever.
    polled_at: Option<u64>,
    gifts: usize,
}

impl Round {
    /// For a need that takes no relief.
    pub(super) fn only(device_cap: Option<u64>) -> Self {
        Self { device_cap, takes_no_relief: true, ..Self::default() }
    }

    /// Whether to look at every hole. A need with no other round does, so that equal holes lead to equal choices.
    pub(super) fn is_thorough(&self) -> bool {
        self.takes_no_relief || self.has_polled()
    }

    /// Whether every free has been fenced, if it can be.
    pub(super) fn has_polled(&self) -> bool {
        self.polled_at.is_some()
    }
}

/// The counts that keep the ladder from being climbed for ever.
#[derive(Default)]
struct Retries {
    handlers: usize,
    /// For changes that came too late for the last attempt.
    second_looks: usize,
    spills: u32,
    /// These three start again at each spill.
    compactions: u8,
    overtaken: usize,
    late_frees: usize,
}

/// Times that handlers may ask to retry one request, and that other pools may release memory for one round.
const MOST_RETRIES: usize = 16;
const MOST_SECOND_LOOKS: usize = 3;

/// What a step did.
#[derive(PartialEq)]
enum Outcome {
    Nothing,
    /// There may be more memory for the same blocks.
    Eased,
    /// Blocks have been freed or moved, so that the round's lessons no longer hold.
    Changed,
}

impl Outcome {
    fn eased_if(is_so: bool) -> Self {
        if is_so { Self::Eased } else { Self::Nothing }
    }

    fn changed_if(is_so: bool) -> Self {
        if is_so { Self::Changed } else { Self::Nothing }
    }
}

type Step<'a, N> = fn(&mut Relief<'a, N>, Shortage) -> Result<Outcome>;

struct Relief<'a, N> {
    engine: &'a Engine,
    need: &'a mut N,
    round: Round,
    retries: Retries,
    /// The circumstances and the count of moves when the round began.
    seen: ([u64; 3], u64),
    /// The account of the last attempt, once a step has needed it.
    report: Option<(OutOfMemory, u64)>,
}

impl<'a, N: Need> Relief<'a, N> {
    /// Steps that find free memory.
    const FINDING: [Step<'a, N>; 9] = [
        Self::poll,
        |this, _| Ok(Outcome::eased_if(this.engine.release_large_pages() > 0)),
        Self::release_idle,
        |this, _| Ok(this.raise(Urgency::Pressed)),
        |this, shortage| Ok(this.ask_neighbours(shortage, false)),
        Self::wait_for_a_stream,
        |this, shortage| Ok(this.ask_neighbours(shortage, true)),
        Self::release_on_host,
        Self::have_the_last_word,
    ];

    /// Steps that have blocks freed or moved, and the last resort.
    const FREEING: [Step<'a, N>; 5] =
        [Self::look_again, Self::free_held_blocks, Self::move_blocks, Self::call_handlers, Self::overflow];

    fn climb(mut self) -> Result<N::Met> {
        'attempts: loop {
            let shortage = match self.need.attempt(&mut self.round)? {
                Ok(met) => return Ok(met),
                Err(shortage) => shortage,
            };
            self.report = None;
            for step in Self::FINDING.iter().filter(|_| !shortage.is_hopeless).chain(&Self::FREEING) {
                match step(&mut self, shortage)? {
                    Outcome::Nothing => continue,
                    Outcome::Eased => {}
                    Outcome::Changed => {
                        self.round = Round { overflows: self.round.overflows, ..Round::default() };
                        self.seen = self.engine.circumstances();
                    }
                }
                continue 'attempts;
            }
            return Err(Error::OutOfMemory(Box::new(self.report().0)));
        }
    }

    fn report(&mut self) -> (OutOfMemory, u64) {
        self.report.get_or_insert_with(|| self.need.explain()).clone()
    }

    fn raise(&mut self, urgency: Urgency) -> Outcome {
        let rises = self.round.urgency < urgency;
        self.round.urgency = self.round.urgency.max(urgency);
        Outcome::eased_if(rises)
    }

    fn poll(&mut self, _: Shortage) -> Result<Outcome> {
        if self.round.has_polled() {
            return Ok(Outcome::Nothing);
        }
        self.engine.poll(Scope::Everything)?;
        self.round.polled_at = Some(self.engine.lock().timelines().now());
        Ok(Outcome::Eased)
    }

    fn release_idle(&mut self, shortage: Shortage) -> Result<Outcome> {
        Ok(Outcome::eased_if(self.engine.release(shortage.heaps, shortage.bytes) > 0))
    }

    /// Other arenas' host pages count against the same cap.
    fn release_on_host(&mut self, shortage: Shortage) -> Result<Outcome> {
        Ok(Outcome::eased_if(
            self.round.overflows && self.engine.release_on_host(shortage.waiter.arena, shortage.bytes) > 0,
        ))
    }

    /// Allows host pages, and if those run out too, has second copies of data dropped.
    fn overflow(&mut self, _: Shortage) -> Result<Outcome> {
        if self.round.overflows {
            return Ok(Outcome::changed_if(self.engine.hooks.let_go_of_spares()));
        }
        self.round.overflows = self.need.can_overflow() && self.engine.settings.overflows();
        Ok(Outcome::eased_if(self.round.overflows))
    }

    /// What they release may not be enough, if they have eaten into the headroom.
    fn ask_neighbours(&mut self, shortage: Shortage, wait: bool) -> Outcome {
        let most = self.engine.lock().account().most();
        let is_worth_asking = self.round.device_cap.is_some_and(|cap| cap < most) && self.round.gifts < MOST_RETRIES;
        let gave = is_worth_asking && self.engine.ask_neighbours(shortage.bytes, wait) > 0;
        if gave {
            (self.round.gifts, self.round.device_cap) = (self.round.gifts + 1, None);
        }
        Outcome::eased_if(gave)
    }

    fn wait_for_a_stream(&mut self, shortage: Shortage) -> Result<Outcome> {
        let until = self.round.polled_at.unwrap_or_default();
        self.engine.wait_for_one(until, shortage.bytes, shortage.waiter).map(Outcome::eased_if)
    }

    fn have_the_last_word(&mut self, _: Shortage) -> Result<Outcome> {
        let outcome = self.raise(Urgency::LastWord);
        if outcome == Outcome::Eased {
            // What the driver still refuses to take back shows in the report as held.
            let _ = self.engine.device.retry_leftovers();
        }
        Ok(outcome)
    }

    /// Another thread's free may have come too late, or what was released may have opened a way that was shut.
    fn look_again(&mut self, _: Shortage) -> Result<Outcome> {
        Ok(Outcome::changed_if(spend(&mut self.retries.second_looks, self.engine.circumstances().0 != self.seen.0)))
    }

    fn free_held_blocks(&mut self, _: Shortage) -> Result<Outcome> {
        let hooks = &self.engine.hooks;
        let freed = hooks.inspector().map_or(Ok(false), |inspector| inspector.let_go(self.engine))?
            || hooks.holdback().map_or(Ok(false), |holdback| holdback.let_go(&self.report().0))?;
        Ok(Outcome::changed_if(freed))
    }

    /// Compacts idle blocks, then all, and then spills.
    fn move_blocks(&mut self, _: Shortage) -> Result<Outcome> {
        let (engine, (report, len)) = (self.engine, self.report());
        let reclaimer = engine.hooks.reclaimer().filter(|_| !engine.device.is_capturing());
        let _moving = reclaimer.map(|_| engine.hooks.lock_moves());
        // Another thread's moves hid holes from the last attempt, or memory was freed behind its back.
        let (seen, retries) = (self.seen.1, &mut self.retries);
        if spend(&mut retries.overtaken, engine.hooks.moves() != seen) {
            return Ok(Outcome::Changed);
        }
        let Some(reclaimer) = reclaimer else { return Ok(Outcome::Nothing) };
        while retries.compactions < 2 && matches!(report.cause, Cause::Fragmented | Cause::Withheld) {
            retries.compactions += 1;
            if reclaimer.compact(retries.compactions == 2)? {
                return Ok(Outcome::Changed);
            }
        }
        let needed = (report.live + report.padding).saturating_add(len);
        let on_host = report.overflow_limit.filter(|_| self.round.overflows).unwrap_or(0);
        let least =
            needed.saturating_sub(report.ceiling()).saturating_sub(on_host.saturating_sub(report.overflow_live));
        let lacking = needed.saturating_add(report.pending + report.withheld).saturating_sub(report.ceiling());
        // Doubling bounds the rounds where what is spilled leaves only scraps.
        let wanted = if lacking > 0 { lacking } else { len }.saturating_mul(1 << retries.spills.min(63));
        if engine.settings.spills && reclaimer.spill(ToSpill { least, wanted }, self.need.heir())? {
            *retries = Retries { spills: retries.spills + 1, compactions: 0, overtaken: 0, late_frees: 0, ..*retries };
            return Ok(Outcome::Changed);
        }
        // The owners of the blocks that it skipped may have freed them meanwhile.
        Ok(Outcome::changed_if(spend(&mut retries.late_frees, engine.hooks.moves() != seen)))
    }

    fn call_handlers(&mut self, _: Shortage) -> Result<Outcome> {
        self.retries = Retries {
            handlers: self.retries.handlers + 1,
            second_looks: self.retries.second_looks,
            ..Retries::default()
        };
        let may_call = self.need.calls_handlers() && !self.round.overflows && self.retries.handlers <= MOST_RETRIES;
        Ok(Outcome::changed_if(may_call && self.engine.hooks.call_handlers(&self.report().0)?))
    }
}

/// Counts one more look if it `is_worthwhile`, and returns whether one was left.
fn spend(looks: &mut usize, is_worthwhile: bool) -> bool {
    *looks += usize::from(is_worthwhile);
    is_worthwhile && *looks <= MOST_SECOND_LOOKS
}

impl Engine {
    /// Tries until the need is met, or nothing more can be done for it.
    pub fn meet<N: Need>(&self, need: &mut N) -> Result<N::Met> {
        let (round, retries) = Default::default();
        Relief { engine: self, need, round, retries, seen: self.circumstances(), report: None }.climb()
    }

    /// While these stay the same, so does the outcome of a request. The second is the count of moves.
    fn circumstances(&self) -> ([u64; 3], u64) {
        let frees = self.lock().account().counts().frees;
        ([frees, self.tally.held(), self.tally.addresses()], self.hooks.moves())
    }
}
