//! Short names for origins, streams, moments and counts.

use super::sites::Site;
use ebbflow::trace::{Source, Trace};

/// An origin's call site and tag, as far as it has them.
pub fn origin(trace: &Trace, origin: u32) -> Option<String> {
    match (Site::of(trace, origin).map(Site::name), trace.origin(origin).tag) {
        (Some(site), Some(tag)) => Some(format!("{site}, tagged “{tag}”")),
        (site, tag) => site.or(tag.map(|tag| format!("the tag “{tag}”"))),
    }
}

pub fn stream(handle: u64) -> String {
    if handle == 0 { "the default stream".into() } else { format!("stream {handle:#x}") }
}

/// Who served the recorded run.
pub fn allocator(trace: &Trace) -> &'static str {
    if trace.context().source == Source::Snapshot { "PyTorch" } else { "the recorded pool" }
}

pub fn capital(text: &str) -> String {
    let mut chars = text.chars();
    chars.next().map_or_else(String::new, |first| first.to_uppercase().chain(chars).collect())
}

pub fn digits(number: u64) -> String {
    number.to_string().as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect::<Vec<_>>().join(",")
}

pub fn count(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", digits(number), if number == 1 { "" } else { "s" })
}

pub fn share(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

/// The time since the start of the last reading of the clock up to `moment`.
pub fn time(trace: &Trace, moment: usize) -> Option<String> {
    let clock = &trace.context().clock;
    let (_, micros) = clock.get(clock.partition_point(|&(at, _)| at <= moment).saturating_sub(1))?;
    Some(format!("{:.*} s", if *micros < 100_000_000 { 2 } else { 0 }, *micros as f64 / 1e6))
}

/// Such as `event 120 (7.20 s)`.
pub fn moment(trace: &Trace, moment: usize) -> String {
    let number = digits(moment.saturating_sub(trace.context().inherited) as u64);
    time(trace, moment).map_or(format!("event {number}"), |time| format!("event {number} ({time})"))
}
