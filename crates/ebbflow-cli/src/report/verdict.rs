//! The report's answers, in words. They hold names from the trace, so whoever shows them escapes them.

use super::Report;
use super::census::Census;
use super::failures::Diagnosis;
use super::gains::Gains;
use super::names::{self, capital, count, share};
use crate::kinds::Kind;
use crate::remedies::{self, Need};
use ebbflow::trace::{Source, Trace};
use ebbflow::{Bytes, Cause};

/// How many kinds an answer names.
const MOST_KINDS: usize = 4;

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

pub fn limit(report: &Report<'_>) -> String {
    let least = &report.least_limit;
    match least.is_above {
        Some(low) => format!("{} to {}", Bytes(low), Bytes(least.fits)),
        None if least.is_sum || report.is_recording() && report.doubt.is_some() => {
            format!("{} or more", Bytes(least.fits))
        }
        None => Bytes(least.fits).to_string(),
    }
}

fn forecast(report: &Report<'_>) -> String {
    format!("{}{}", Bytes(report.forecast.peak_held), if report.doubt.is_some() { " or more" } else { "" })
}

/// Such as `By kind, as inferred: activations 3.00 GiB, weights 1.00 GiB.`
fn by_kind(census: &Census) -> String {
    let kinds = census.kinds.iter().take(MOST_KINDS).map(|group| format!("{} {}", group.name, Bytes(group.bytes)));
    match kinds.collect::<Vec<_>>().join(", ") {
        list if list.is_empty() => list,
        list => format!(" By kind, as inferred: {list}."),
    }
}

/// For the first sentence: the largest kind, or else the largest holder.
fn mostly(census: &Census) -> String {
    match census.kinds.first().filter(|group| !group.is_rest) {
        Some(kind) => {
            format!("{} was live, {:.0}% of it {}", Bytes(census.bytes), share(kind.bytes, census.bytes), kind.name)
        }
        None => holding(census),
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

/// Changes to the program, for a run that lacked `short` bytes at its last failure, or else for its peak.
fn changes(report: &Report<'_>, short: Option<u64>) -> String {
    let (census, failed) = (report.census(), report.failures.last().map(|failure| failure.refusal));
    let split = census.split.with(report.kinds.failed, failed.map_or(0, |it| it.bytes));
    let mut without_activations = split.total().saturating_sub(split[Kind::Activations]);
    report.kinds.follow(report.trace, |_, live| {
        without_activations = without_activations.max(live.total() - live[Kind::Activations]);
    });
    let mut sentences = Need { split, without_activations, short }.remedies();
    if sentences.is_empty() || split.largest_first().first() == Some(&Kind::Rest) {
        let holder = census.chief_holder().map(|(name, bytes)| format!(", starting with {name} ({})", Bytes(bytes)));
        let amount = short.map_or(String::new(), |short| format!("at least {} ", Bytes(short)));
        sentences.push(format!("Keep {amount}less live{}.", holder.unwrap_or_default()));
    }
    sentences.join(" ")
}

/// What to do about a failure that ebbflow alone would not have prevented.
fn remedies(report: &Report<'_>, failure: &Diagnosis) -> String {
    let (least, bytes) = (report.least_limit.fits, failure.refusal.bytes);
    let short = failure.capacity.map(|capacity| least.saturating_sub(capacity)).filter(|&short| short > 0);
    let request = request(report.trace, failure);
    let in_program = match failure.capacity {
        Some(capacity) if bytes > capacity && report.kinds.failed == Kind::Rest => {
            format!("Shrink or split the {request}: it alone is more than the run had.")
        }
        _ if bytes > failure.refusal.live && report.kinds.failed == Kind::Rest => {
            format!("Shrink or split the {request}: it is more than all that was live.")
        }
        _ => changes(report, short),
    };
    match short {
        _ if failure.cause == Cause::Limit => format!("Raise the limit to {}. {in_program}", limit(report)),
        Some(short) => format!("{in_program} {}: “ebbflow run --overflow auto”.", remedies::overflow(short)),
        None => in_program,
    }
}

fn switch(report: &Report<'_>) -> &'static str {
    match report.trace.context().source {
        Source::Snapshot => "Start the same program with “ebbflow run”.",
        _ => "Put the program on ebbflow's pool; for Python, start it with “ebbflow run”.",
    }
}

/// The sentence, what holds the memory, whether ebbflow would have helped, and what to change.
type Words = [String; 4];

fn after_failure(report: &Report<'_>, failure: &Diagnosis) -> Words {
    let (trace, census) = (report.trace, report.census());
    let (request, needed, bytes) = (request(trace, failure), Bytes(failure.needed()), failure.refusal.bytes);
    let (ending, help) = match (failure.is_served, failure.capacity) {
        _ if report.is_recording() => {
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
    let is_enough = failure.is_served == Some(true) && !report.is_recording();
    let change = if is_enough { switch(report).into() } else { remedies(report, failure) };
    let mut holds = format!("At the failure {}.{}", holding(census), by_kind(census));
    if census.bytes < report.at_peak.bytes {
        holds += &format!(" At the peak {}.", holding(&report.at_peak));
    }
    let reason = match failure.capacity {
        Some(capacity) if bytes > capacity && failure.cause != Cause::Limit => {
            format!("the run had only {}", Bytes(capacity))
        }
        _ => format!("memory was {}", cause(failure)),
    };
    let sentence = format!("A {request} failed because {reason}, and {ending}; {}.", mostly(census));
    [sentence, holds, help, change]
}

fn without_failure(report: &Report<'_>) -> Words {
    let (census, context) = (&report.at_peak, report.trace.context());
    let (held, least) = (forecast(report), limit(report));
    let fits = format!("ebbflow would hold {held}, and fits under a limit of {least}");
    let keep_less = changes(report, None);
    let has_history = context.inherited < report.trace.events().len();
    let doubt = report.doubt.as_ref().map_or(String::new(), |doubt| format!(" {doubt}"));
    let (ending, help, change) = match report.recorded_peak().map(Bytes) {
        _ if report.is_recording() => {
            (format!("the run needs a limit of {least}"), format!("The run was on ebbflow already.{doubt}"), keep_less)
        }
        Some(theirs) if !has_history => (
            format!("PyTorch held {theirs}"),
            format!("Without a history there is no telling. PyTorch held {theirs}; these blocks need {least}."),
            "Call torch.cuda.memory._record_memory_history() at the start, and take the snapshot again.".into(),
        ),
        Some(theirs) => {
            let Gains { ending, answer, is_any } = Gains::of(report, theirs.0);
            (ending, answer, if is_any { format!("{} {keep_less}", switch(report)) } else { keep_less })
        }
        None => (
            format!("ebbflow would hold {held}"),
            format!("If the program took more than {held}. The file does not say; {fits}.{doubt}"),
            keep_less,
        ),
    };
    let (opening, when) =
        if has_history { ("No request failed", "at the peak") } else { ("There is no history", "at the end") };
    let holds = format!("{} {}.{}", capital(when), holding(census), by_kind(census));
    [format!("{opening}: {when} {}, and {ending}.", mostly(census)), holds, help, change]
}

impl Verdict {
    pub fn of(report: &Report<'_>) -> Self {
        let context = report.trace.context();
        // Earlier failures were caught, since the program went on.
        let [sentence, holds, help, mut change] = match report.failures.last() {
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
        if let Some(leak) = report.leaks.first() {
            let (each, repeats) = (Bytes(leak.bytes / leak.repeats), count(leak.repeats, "repeat"));
            let growth = format!("it grows by {each} a repeat, to {} after {repeats}", Bytes(leak.bytes));
            change = format!("Look for a leak in {}: {growth}. {change}", leak.name);
        }
        let mut figures = vec![("Peak live".into(), Bytes(context.peak_live).to_string())];
        let recorded = format!("{} held", capital(names::allocator(report.trace)));
        figures.extend(report.recorded_peak().map(|held| (recorded, Bytes(held).to_string())));
        figures.extend((!report.is_recording()).then(|| ("ebbflow would hold".into(), forecast(report))));
        figures.push(("Least limit".into(), limit(report)));
        figures.push(("Failed requests".into(), names::digits(context.refused)));
        let answers =
            [("What holds the memory?", holds), ("Would ebbflow have helped?", help), ("What to change?", change)];
        Self { sentence, answers, figures }
    }
}
