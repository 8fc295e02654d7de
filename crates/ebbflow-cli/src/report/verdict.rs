//! The report's answers, in words. They hold names from the trace, so whoever shows them escapes them.

use super::Report;
use super::census::Census;
use super::failures::Diagnosis;
use super::names::{self, capital, count, share};
use super::what_if::LeastLimit;
use ebbflow::trace::{Source, Trace};
use ebbflow::{Bytes, Cause};

/// A saving of less than this percentage is no reason to change allocator.
const WORTHWHILE: f64 = 5.0;

pub struct Verdict {
    pub sentence: String,
    /// Three questions, each with its answer.
    pub answers: [(&'static str, String); 3],
    /// A name and a value for each headline figure.
    pub figures: Vec<(String, String)>,
}

/// Completes "memory was".
pub fn cause(failure: &Diagnosis) -> String {
    let cause = match failure.cause {
        Cause::Fragmented => "fragmented",
        Cause::Withheld => "stranded on another stream or pool",
        Cause::Limit => "really full, up to a limit that was set",
        _ => "really full",
    };
    if failure.is_guess { format!("probably {cause}") } else { cause.into() }
}

/// Such as `request for 2.00 GiB from train.py:8`.
pub fn request(trace: &Trace, failure: &Diagnosis) -> String {
    let from = names::origin(trace, failure.refusal.origin).map_or(String::new(), |name| format!(" from {name}"));
    format!("request for {}{from}", Bytes(failure.refusal.bytes))
}

/// The figures behind the cause.
pub fn evidence(trace: &Trace, failure: &Diagnosis) -> String {
    let (live, needed) = (Bytes(failure.refusal.live), Bytes(failure.needed()));
    match (failure.refusal.account, failure.capacity) {
        (Some(it), _) => format!(
            "{} held {} with {live} live. {} was free for this stream, {} at most in one piece; {} was kept for \
             other streams or pools; and {} more could be had.",
            capital(names::allocator(trace)),
            Bytes(it.held),
            Bytes(it.cached),
            Bytes(it.largest_hole),
            Bytes(it.stranded),
            Bytes(it.room),
        ),
        (None, Some(capacity)) => format!("With {live} live it needed {needed}, and the run had {}.", Bytes(capacity)),
        (None, None) => format!(
            "With {live} live it needed {needed}, and the most that the run ever had live is {}.",
            Bytes(trace.context().peak_live)
        ),
    }
}

pub fn limit(least: &LeastLimit) -> String {
    match least.is_above {
        Some(low) => format!("{} to {}", Bytes(low), Bytes(least.fits)),
        None => Bytes(least.fits).to_string(),
    }
}

/// Such as `656 MiB was live, 40% of it from train.py:8`.
fn holding(census: &Census) -> String {
    let Some((name, bytes)) = census.chief_holder() else { return "nothing was live".into() };
    let link = if name.starts_with("blocks of") { "in" } else { "from" };
    let holder = format!("{} was live, {:.0}% of it {link} {name}", Bytes(census.bytes), share(bytes, census.bytes));
    match census.nameless() {
        more if more > bytes => format!("{holder} and {:.0}% from places unrecorded", share(more, census.bytes)),
        _ => holder,
    }
}

fn shrink(census: &Census) -> String {
    census.chief_holder().map_or(String::new(), |(name, bytes)| format!(", starting with {name} ({})", Bytes(bytes)))
}

fn switch(report: &Report<'_>) -> &'static str {
    match report.trace.context().source {
        Source::Snapshot => "Start the same program with “ebbflow run”.",
        _ => "Put the program on ebbflow's pool; for Python, start it with “ebbflow run”.",
    }
}

/// What PyTorch merely caches would not have made it run out, which is only fair to say.
fn releasable(trace: &Trace) -> String {
    match trace.context().segments.iter().filter(|it| it.free_bytes() == it.len).map(|it| it.len).sum() {
        0 => String::new(),
        bytes => format!(" At the peak PyTorch could have given back {} if pressed.", Bytes(bytes)),
    }
}

/// The sentence, what holds the memory, whether ebbflow would have helped, and what to change.
type Words = [String; 4];

fn after_failure(report: &Report<'_>, failure: &Diagnosis) -> Words {
    let (trace, census) = (report.trace, report.at_failure.as_ref().unwrap_or(&report.at_peak));
    let (request, needed, bytes) = (request(trace, failure), Bytes(failure.needed()), failure.refusal.bytes);
    let (ending, help) = match (failure.is_served, failure.capacity) {
        _ if trace.context().source == Source::Recording => {
            ("it ran on ebbflow already", format!("The run was on ebbflow already. {}", evidence(trace, failure)))
        }
        (Some(true), _) => (
            "ebbflow would have served it",
            format!("Yes. In the same memory, the simulated pool serves the request. {}", evidence(trace, failure)),
        ),
        (_, Some(capacity)) if failure.needed() > capacity => (
            "ebbflow would not have helped",
            format!("No. The request and the live blocks come to {needed}, and the run had {}.", Bytes(capacity)),
        ),
        (_, Some(capacity)) => (
            "ebbflow would not have helped",
            format!("No. {needed} of {} is too tight: the simulated pool runs out as well.", Bytes(capacity)),
        ),
        (Some(false), None) => ("ebbflow would not have helped", format!("No. {}", evidence(trace, failure))),
        (None, None) => (
            "ebbflow helps only if there was room for it",
            format!("Only if the run could use more than {needed}. The file does not say: add --memory SIZE."),
        ),
    };
    let change = match failure.capacity {
        _ if failure.is_served == Some(true) && trace.context().source != Source::Recording => switch(report).into(),
        _ if failure.cause == Cause::Limit => {
            format!("Raise the limit past {needed}, or keep less live{}.", shrink(census))
        }
        Some(capacity) if bytes > capacity => {
            format!("Shrink or split the {request}: it alone is more than the run had.")
        }
        Some(capacity) if failure.needed() > capacity => {
            format!("Ask for or keep at least {} less{}.", Bytes(failure.needed() - capacity), shrink(census))
        }
        _ if bytes > failure.refusal.live => {
            format!("Shrink or split the {request}: it is more than all that was live.")
        }
        _ => format!("Keep less live{}.", shrink(census)),
    };
    let mut holds = format!("At the failure {}.", holding(census));
    if census.bytes < report.at_peak.bytes {
        holds += &format!(" At the peak {}.", holding(&report.at_peak));
    }
    let reason = match failure.capacity {
        Some(capacity) if bytes > capacity && failure.cause != Cause::Limit => {
            format!("the run had only {}", Bytes(capacity))
        }
        _ => format!("memory was {}", cause(failure)),
    };
    let sentence = format!("A {request} failed because {reason}, and {ending}; {}.", holding(census));
    [sentence, holds, help, change]
}

fn without_failure(report: &Report<'_>) -> Words {
    let (census, context) = (&report.at_peak, report.trace.context());
    let (held, least) = (Bytes(report.forecast.peak_held), limit(&report.least_limit));
    let fits = format!("ebbflow would hold {held}, and fits under a limit of {least}");
    let keep_less = format!("To need less, keep less live{}.", shrink(census));
    let has_history = context.inherited < report.trace.events().len();
    let (ending, help, change) = match report.recorded_peak().map(Bytes) {
        _ if context.source == Source::Recording => {
            (format!("the run fits under a limit of {least}"), "The run was on ebbflow already.".into(), keep_less)
        }
        Some(theirs) if !has_history => (
            format!("PyTorch held {theirs}"),
            format!("Without a history there is no telling. PyTorch held {theirs}; for these blocks {fits}."),
            "Call torch.cuda.memory._record_memory_history() at the start, and take the snapshot again.".into(),
        ),
        Some(theirs) if share(theirs.0.saturating_sub(held.0), theirs.0) >= WORTHWHILE => (
            format!("PyTorch held {theirs} where ebbflow would hold {held}"),
            format!(
                "Yes, by {}. PyTorch held up to {theirs}; {fits}.{}",
                Bytes(theirs.0 - held.0),
                releasable(report.trace)
            ),
            format!("{} {keep_less}", switch(report)),
        ),
        Some(theirs) => (
            format!("ebbflow would save little or nothing on the {theirs} that PyTorch held"),
            format!("Hardly. PyTorch held up to {theirs}; {fits}."),
            keep_less,
        ),
        None => (
            format!("ebbflow would hold {held}"),
            format!("If the program took more than {held}. The file does not say; {fits}."),
            keep_less,
        ),
    };
    let (opening, when) =
        if has_history { ("No request failed", "at the peak") } else { ("There is no history", "at the end") };
    let holds = format!("{} {}. That is {} in all.", capital(when), holding(census), count(census.blocks, "block"));
    [format!("{opening}: {when} {}, and {ending}.", holding(census)), holds, help, change]
}

impl Verdict {
    pub fn of(report: &Report<'_>) -> Self {
        let context = report.trace.context();
        // Earlier failures were caught, since the program went on.
        let [sentence, holds, mut help, mut change] = match report.failures.last() {
            Some(failure) => after_failure(report, failure),
            None if context.peak_live == 0 => [
                "The trace has no allocations.",
                "Nothing.",
                "There is no telling.",
                "Record the part of the program that allocates.",
            ]
            .map(String::from),
            None => without_failure(report),
        };
        if let Some(theirs) =
            report.recorded_peak().filter(|_| context.refused > 0 && context.source == Source::Snapshot)
        {
            let ours = Bytes(report.forecast.peak_held);
            help += &format!(" For the rest, PyTorch held up to {} where ebbflow would hold {ours}.", Bytes(theirs));
        }
        if let Some(leak) = report.leaks.first() {
            let (blocks, bytes) = (count(leak.blocks, "block"), Bytes(leak.bytes));
            change += &format!(" Look for a leak in {}: {blocks} with {bytes} pile up and are never freed.", leak.name);
        }
        let mut figures = vec![("Peak live".into(), Bytes(context.peak_live).to_string())];
        let recorded = format!("{} held", capital(names::allocator(report.trace)));
        figures.extend(report.recorded_peak().map(|held| (recorded, Bytes(held).to_string())));
        figures.push(("ebbflow would hold".into(), Bytes(report.forecast.peak_held).to_string()));
        figures.push(("Least limit".into(), limit(&report.least_limit)));
        figures.push(("Failed requests".into(), names::digits(context.refused)));
        let answers =
            [("What holds the memory?", holds), ("Would ebbflow have helped?", help), ("What to change?", change)];
        Self { sentence, answers, figures }
    }
}
