//! The report as one page, with no script and nothing to fetch.

use super::census::Census;
use super::html::{self, Text};
use super::names::{self, capital, count, digits};
use super::verdict::{self, Verdict};
use super::{Report, chart};
use ebbflow::Bytes;
use ebbflow::trace::{Segment, Source};
use std::fmt::{Display, Formatter, Result};

const HEAD: &str = r#"<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">"#;
const SIMULATED: &str = "ebbflow's figures come from its simulator, with the default settings. Work there completes \
    at once, so a run with several busy streams holds more unless a limit is set. The driver's own memory is not counted.";
const INFERRED: &str = "The file does not say what a block is for. Kinds are inferred from tags, call stacks, sizes and \
    lifetimes. Activations include the backward pass's temporaries, and logits the loss's copies.";

const MOST_ROWS: usize = 20;
const MOST_SIZES: usize = 4;

pub struct Page<'a> {
    pub report: &'a Report<'a>,
    pub verdict: &'a Verdict,
}

impl Page<'_> {
    fn first_screen(&self, f: &mut Formatter<'_>) -> Result {
        let (report, context) = (self.report, self.report.trace.context());
        let kind = match context.source {
            Source::Snapshot => "PyTorch snapshot",
            Source::Recording => "ebbflow recording",
            _ => "RMM log",
        };
        write!(f, "<p class=\"aside\">ebbflow report · {} · {kind}", Text(&report.name))?;
        context.device.iter().try_for_each(|device| write!(f, " of {}", Text(device)))?;
        write!(f, "</p>\n<h1>{}</h1>\n<div class=\"answers\">", Text(&self.verdict.sentence))?;
        for (question, answer) in &self.verdict.answers {
            writeln!(f, "<div><h3>{question}</h3><p>{}</p></div>", Text(answer))?;
        }
        f.write_str("</div><dl>")?;
        for (name, value) in &self.verdict.figures {
            writeln!(f, "<div><dt>{name}</dt><dd>{value}</dd></div>")?;
        }
        f.write_str("</dl>")?;
        if report.forecast.points.len() > 1 {
            f.write_str("<h2>Memory over time</h2>")?;
            chart::timeline(f, report)?;
        }
        Ok(())
    }

    fn census(&self, f: &mut Formatter<'_>, title: &str, census: &Census, moment: usize) -> Result {
        let (trace, blocks) = (self.report.trace, count(census.blocks, "block"));
        let when = names::moment(trace, moment);
        writeln!(f, "<h2>{title}</h2><p>{} bytes in {blocks}, after {when}.</p>", digits(census.bytes))?;
        html::groups(f, "Kind (inferred)", &census.kinds, MOST_ROWS, None)?;
        html::groups(f, "Call site", &census.sites, MOST_ROWS, Some(trace))?;
        html::groups(f, "Tag", &census.tags, MOST_ROWS, None)?;
        f.write_str("<div class=\"pair\">")?;
        html::groups(f, "Stream", &census.streams, MOST_ROWS, None)?;
        html::groups(f, "Size", &census.sizes, MOST_SIZES, None)?;
        f.write_str("</div>")
    }

    fn holes(&self, f: &mut Formatter<'_>) -> Result {
        let segments = &self.report.trace.context().segments;
        f.write_str("<h2>Holes at the peak</h2>")?;
        html::table(f, &["Allocator", "Held", "In holes", "Largest"])?;
        let (empty, used): (Vec<&Segment>, _) = segments.iter().partition(|it| it.free_bytes() == it.len);
        for (segments, kind) in
            [(&used, "with live blocks, which it cannot give back"), (&empty, "wholly free, which it keeps for reuse")]
        {
            let holes = segments.iter().flat_map(|segment| &segment.holes).map(|&(_, len)| len);
            if let held @ 1.. = segments.iter().map(|segment| segment.len).sum::<u64>() {
                write!(f, "<tr><td>PyTorch: {} {kind}", count(segments.len() as u64, "segment"))?;
                html::figures(f, &[&Bytes(held), &Bytes(holes.clone().sum()), &Bytes(holes.max().unwrap_or(0))])?;
            }
        }
        if let Some(it) = &self.report.forecast.at_peak {
            f.write_str("<tr><td>ebbflow, which can join the free pages of several holes")?;
            html::figures(
                f,
                &[&Bytes(it.held), &Bytes(it.cached + it.pending + it.withheld), &Bytes(it.largest_hole)],
            )?;
        }
        f.write_str("</table>")?;
        if segments.is_empty() {
            return f.write_str("<p class=\"aside\">The file does not show the recorded allocator's own holes.</p>");
        }
        chart::segments(f, used)
    }

    fn failures(&self, f: &mut Formatter<'_>) -> Result {
        let (trace, context, failures) = (self.report.trace, self.report.trace.context(), &self.report.failures);
        f.write_str("<h2>Out of memory</h2>")?;
        if failures.is_empty() {
            return f.write_str("<p>The trace has no failed request.</p>");
        }
        for failure in failures {
            let (refusal, request) = (failure.refusal, verdict::request(trace, failure));
            let stream = names::stream(context.stream_handles[refusal.stream as usize]);
            write!(f, "<div class=\"event\"><h3>{}</h3>", capital(&verdict::cause(failure)))?;
            let when = names::moment(trace, refusal.moment);
            html::with_stack(f, &format!("A {request}, on {stream}, after {when}."), trace, refusal.origin)?;
            let outcome = match failure.is_served {
                _ if context.source == Source::Recording => "",
                Some(true) => "ebbflow would have served it.",
                Some(false) => "ebbflow would not have served it.",
                None => "Add --memory SIZE to learn whether ebbflow would have served it.",
            };
            writeln!(f, "<p>{} {outcome}</p></div>", verdict::evidence(trace, failure))?;
        }
        match context.refused - failures.len() as u64 {
            0 => Ok(()),
            more => write!(f, "<p>Left out before the last: {}.</p>", count(more, "more failure")),
        }
    }

    fn leaks(&self, f: &mut Formatter<'_>) -> Result {
        let (trace, leaks) = (self.report.trace, &self.report.leaks);
        f.write_str("<h2>Likely leaks</h2>")?;
        if leaks.is_empty() {
            return f.write_str("<p>None: nothing grows from one repeat of the program to the next.</p>");
        }
        f.write_str("<p>These grow from one repeat of the program to the next. Results that are kept on purpose look the same.</p>")?;
        html::table(f, &["From", "Bytes", "Each repeat", "Blocks"])?;
        for leak in leaks.iter().take(MOST_ROWS) {
            f.write_str("<tr><td>")?;
            html::with_stack(
                f,
                &format!("{}, since {}", leak.name, names::moment(trace, leak.since)),
                trace,
                leak.origin,
            )?;
            html::figures(f, &[&Bytes(leak.bytes), &Bytes(leak.bytes / leak.repeats), &digits(leak.blocks)])?;
        }
        f.write_str("</table>")?;
        match leaks.len().saturating_sub(MOST_ROWS) {
            0 => Ok(()),
            more => write!(f, "<p>And {}.</p>", count(more as u64, "smaller one")),
        }
    }

    fn least_limit(&self, f: &mut Formatter<'_>) -> Result {
        let least = &self.report.least_limit;
        let with = if self.report.failures.is_empty() { "" } else { ", with the last request that failed," };
        write!(f, "<h2>Least limit</h2><p>The trace{with} ")?;
        if least.is_sum {
            return write!(f, "needs at least {}, which is too much to simulate.</p>", Bytes(least.fits));
        }
        write!(f, "fits under <code>EBBFLOW_CONF=limit={}MiB</code>", least.fits >> 20)?;
        match least.is_above {
            Some(low) => {
                write!(f, " and not under {}. The search stopped there, as the trace is long.</p>", Bytes(low))
            }
            None => f.write_str(", and not under 2 MiB less.</p>"),
        }
    }
}

impl Display for Page<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        let (report, context) = (self.report, self.report.trace.context());
        writeln!(f, "{HEAD}\n<title>{} · ebbflow report</title>", Text(&report.name))?;
        writeln!(f, "<style>\n{}</style></head><body>", include_str!("page.css"))?;
        self.first_screen(f)?;
        self.failures(f)?;
        if let (Some(census), Some(refusal)) = (&report.at_failure, context.refusals.last()) {
            self.census(f, "Live at the failure", census, refusal.moment)?;
        }
        if context.peak_live > 0 {
            self.census(f, "Live at the peak", &report.at_peak, context.peak_moment)?;
            self.holes(f)?;
            self.leaks(f)?;
            self.least_limit(f)?;
        }
        f.write_str("<h2>What was assumed</h2><ul>")?;
        for note in report.trace.notes() {
            writeln!(f, "<li>Reading: {}.</li>", Text(note))?;
        }
        if report.kinds.are_known() {
            writeln!(f, "<li>{INFERRED}</li>")?;
        }
        report.doubt.iter().try_for_each(|doubt| writeln!(f, "<li>{doubt}</li>"))?;
        writeln!(f, "<li>{SIMULATED}</li></ul></body></html>")
    }
}
