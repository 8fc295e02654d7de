//! What ebbflow would do with the trace, found by running it on the simulator with the default settings.

use super::failures::Diagnosis;
use crate::Failure;
use crate::devices::{Choice, MOST_SIMULATED, check_can_simulate};
use crate::progress::{Progress, STRIDE};
use ebbflow::trace::{Replay, ReplayError, Source, Trace};
use ebbflow::{Amount, Bytes, Config, Error, OutOfMemory, Pool, Stream};
use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

/// More than the simulated device has.
const IMPOSSIBLE: u64 = 1 << 60;
/// The smallest page, so a limit between two steps allows no more than the lower.
const STEP: u64 = 2 << 20;
const MOST_POINTS: usize = 1000;
/// The search for the least limit may take this long, or as long as this many runs with no limit.
const SEARCH_TIME: Duration = Duration::from_secs(20);
const SEARCH_RUNS: u32 = 5;

/// The highest figures over a stretch of the history.
#[derive(Clone, Copy, Default)]
pub struct Point {
    /// The first of the stretch.
    pub moment: usize,
    pub live: u64,
    pub held: u64,
    /// What the recorded allocator held.
    pub recorded: u64,
}

/// A run with no limit.
pub struct Forecast {
    /// Evenly spaced, from the start of the history.
    pub points: Vec<Point>,
    pub peak_held: u64,
    elapsed: Duration,
    /// The pool's books when the most is live.
    pub at_peak: Option<Box<OutOfMemory>>,
}

/// For the whole trace and the last request that failed.
pub struct LeastLimit {
    pub fits: u64,
    /// A limit that is too low, if the search stopped before it had closed in.
    pub is_above: Option<u64>,
    /// Whether `fits` is only what the blocks come to, because that is too much to simulate.
    pub is_sum: bool,
}

pub struct Simulator<'a> {
    trace: &'a Trace,
    progress: &'a Progress,
}

fn pool(limit: Option<u64>) -> Result<Pool, Failure> {
    let mut config = Config::default();
    config.limit = limit.map(Amount::Bytes);
    Ok(Pool::with_config(&Choice::Sim.open()?.0, &config)?)
}

impl<'a> Simulator<'a> {
    pub fn new(trace: &'a Trace, progress: &'a Progress) -> Result<Self, Failure> {
        check_can_simulate(trace)?;
        Ok(Self { trace, progress })
    }

    fn run(
        &self,
        pool: &Pool,
        doing: &str,
        mut watch: impl FnMut(usize, &[Stream]) -> ControlFlow<()>,
    ) -> Result<(), ReplayError> {
        let watch = |moment, streams: &[Stream]| {
            self.progress.count(doing, moment, self.trace.events().len());
            watch(moment, streams)
        };
        Replay::new(self.trace, pool, false)?.pass_watched(watch).map(drop)
    }

    pub fn forecast(&self) -> Result<Forecast, Failure> {
        let (pool, context, start) = (pool(None)?, self.trace.context(), Instant::now());
        let moments = self.trace.events().len() + 1 - context.inherited;
        let (mut points, mut at_peak) = (Vec::<Point>::new(), None);
        let (mut changes, mut recorded) = (context.held.iter().peekable(), 0);
        self.run(&pool, "simulating", |moment, streams| {
            // The pool gives its full account only with a refusal.
            if moment == context.peak_moment
                && let Some(Err(Error::OutOfMemory(account))) = streams.first().map(|on| pool.alloc(IMPOSSIBLE, on))
            {
                at_peak = Some(account);
            }
            let mut most_recorded = recorded;
            while let Some(&(_, held)) = changes.next_if(|&&(at, _)| at <= moment) {
                (recorded, most_recorded) = (held, held.max(most_recorded));
            }
            if let Some(done) = moment.checked_sub(context.inherited) {
                if points.len() <= done * MOST_POINTS.min(moments) / moments {
                    points.push(Point { moment, ..Point::default() });
                }
                let (stats, last) = (pool.stats(), points.len() - 1);
                let point = &mut points[last];
                (point.live, point.held) = (point.live.max(stats.live_bytes), point.held.max(stats.held_bytes));
                point.recorded = point.recorded.max(most_recorded);
            }
            Continue(())
        })?;
        Ok(Forecast { points, peak_held: pool.stats().peak_held_bytes, elapsed: start.elapsed(), at_peak })
    }

    /// Makes each failed request again, in the memory that the run had. Where that is unknown it had at least its peak.
    pub fn retry(&self, failures: &mut [Diagnosis]) -> Result<(), Failure> {
        let limit = |failure: &Diagnosis| failure.capacity.unwrap_or(self.trace.context().peak_live);
        failures
            .iter_mut()
            .for_each(|failure| failure.is_served = failure.capacity.map(|_| false).or(failure.is_served));
        let mut hopeful = failures.iter_mut().filter(|it| it.needed() <= limit(it).min(MOST_SIMULATED)).peekable();
        let pool = pool(None)?;
        let serves = |bytes, limit, stream: &Stream| {
            let is_served = pool.set_limit(Some(Amount::Bytes(limit))).and_then(|()| pool.alloc(bytes, stream)).is_ok();
            let is_within = pool.stats().held_bytes <= limit;
            pool.set_limit(None).is_ok() && is_served && is_within
        };
        Ok(self.run(&pool, "retrying what failed", |moment, streams| {
            while let Some(failure) = hopeful.next_if(|failure| failure.refusal.moment == moment) {
                if serves(failure.refusal.bytes, limit(failure), &streams[failure.refusal.stream as usize]) {
                    failure.is_served = Some(true);
                }
            }
            if hopeful.peek().is_some() { Continue(()) } else { Break(()) }
        })?)
    }

    /// Whether the trace fits under `limit`, or `None` if the `deadline` came first.
    fn fits(&self, limit: u64, deadline: Instant) -> Result<Option<bool>, Failure> {
        let (pool, failed) = (pool(Some(limit))?, self.trace.context().refusals.last());
        let (mut reached, mut retried) = (0, Ok(()));
        let outcome = self.run(&pool, &format!("trying a limit of {}", Bytes(limit)), |moment, streams| {
            reached = moment;
            if let Some(failed) = failed.filter(|failed| failed.moment == moment) {
                retried = pool.alloc(failed.bytes, &streams[failed.stream as usize]).map(drop);
            }
            let is_late = moment.is_multiple_of(STRIDE) && Instant::now() > deadline;
            if retried.is_err() || is_late { Break(()) } else { Continue(()) }
        });
        match outcome.and(retried.map_err(ReplayError::Pool)) {
            Ok(()) => Ok((reached == self.trace.events().len()).then_some(true)),
            Err(ReplayError::Pool(Error::OutOfMemory(_))) => Ok(Some(false)),
            Err(error) => Err(error.into()),
        }
    }

    /// Bisects between the most that is needed at once and what the pool holds with no limit.
    pub fn least_limit(&self, forecast: &Forecast) -> Result<LeastLimit, Failure> {
        let (context, failed) = (self.trace.context(), self.trace.context().refusals.last());
        // A recording does not show graphs' pools, but its account of a failure does.
        let withheld = failed.and_then(|it| it.account).filter(|_| context.source == Source::Recording);
        let at_failure = failed.map_or(0, |it| it.live.saturating_add(it.bytes));
        let needed = at_failure.saturating_add(withheld.map_or(0, |it| it.stranded)).max(context.peak_live);
        if needed > MOST_SIMULATED {
            return Ok(LeastLimit { fits: needed, is_above: None, is_sum: true });
        }
        // In steps. All below `low` are too few, and `high` is enough once it has been tried.
        let slack = forecast.peak_held.saturating_sub(context.peak_live);
        let (mut low, mut high) = (needed.div_ceil(STEP), (needed + slack).div_ceil(STEP));
        let (deadline, mut is_tried) = (Instant::now() + SEARCH_TIME.max(forecast.elapsed * SEARCH_RUNS), false);
        while low < high || !is_tried {
            let middle = low.midpoint(high);
            match self.fits(middle * STEP, deadline)? {
                Some(true) => (high, is_tried) = (middle, true),
                // A limit changes where blocks go, so even what was enough without one may not be.
                Some(false) if middle == high => (low, high) = (high + 1, high + 1 + high / 64),
                Some(false) => low = middle + 1,
                None => break,
            }
        }
        let is_above = (low < high).then(|| low.saturating_sub(1) * STEP);
        Ok(LeastLimit { fits: high * STEP, is_above, is_sum: false })
    }
}
