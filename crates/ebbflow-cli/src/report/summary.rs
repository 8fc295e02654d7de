//! The report's first screen, for a terminal.

use super::Report;
use super::names::share;
use super::verdict::Verdict;
use crate::printable;
use ebbflow::Bytes;
use std::io::{Result, Write};

const MOST_GROUPS: usize = 5;

pub fn write(out: &mut impl Write, report: &Report<'_>, verdict: &Verdict) -> Result<()> {
    writeln!(out, "{}\n", printable(&verdict.sentence))?;
    for (question, answer) in &verdict.answers {
        writeln!(out, "{question}\n  {}", printable(answer))?;
    }
    writeln!(out)?;
    for (name, value) in &verdict.figures {
        writeln!(out, "{name:<24}{value:>12}")?;
    }
    let census = &report.at_peak;
    let groupings = [("call site", &census.sites), ("tag", &census.tags), ("size", &census.sizes)];
    for (by, groups) in groupings.into_iter().filter(|(_, groups)| !groups.is_empty()).take(1) {
        writeln!(out, "\nLive at the peak, by {by}:")?;
        for group in groups.iter().take(MOST_GROUPS) {
            let share = share(group.bytes, census.bytes);
            writeln!(out, "{:>13} {share:>4.0}%  {}", Bytes(group.bytes), printable(&group.name))?;
        }
    }
    Ok(())
}
