//! The report's first screen, for a terminal.

use super::Report;
use super::names::share;
use super::verdict::Verdict;
use crate::kinds::Kind;
use crate::printable;
use ebbflow::Bytes;
use std::io::{Result, Write};

const MOST_GROUPS: usize = Kind::ALL.len();

pub fn write(out: &mut impl Write, report: &Report<'_>, verdict: &Verdict) -> Result<()> {
    writeln!(out, "{}\n", printable(&verdict.sentence))?;
    for (question, answer) in &verdict.answers {
        writeln!(out, "{question}\n  {}", printable(answer))?;
    }
    writeln!(out)?;
    for (name, value) in &verdict.figures {
        writeln!(out, "{name:<20}{value:>20}")?;
    }
    let (census, when) = (report.census(), if report.failures.is_empty() { "peak" } else { "failure" });
    let groupings = [("call site", &census.sites), ("tag", &census.tags), ("size", &census.sizes)];
    let holders = groupings.into_iter().find(|(_, groups)| !groups.is_empty());
    let kinds = Some(("kind (inferred)", &census.kinds)).filter(|(_, groups)| !groups.is_empty());
    for (by, groups) in kinds.into_iter().chain(holders) {
        writeln!(out, "\nLive at the {when}, by {by}:")?;
        for group in groups.iter().take(MOST_GROUPS) {
            let share = share(group.bytes, census.bytes);
            writeln!(out, "{:>13} {share:>4.0}%  {}", Bytes(group.bytes), printable(&group.name))?;
        }
    }
    Ok(())
}
