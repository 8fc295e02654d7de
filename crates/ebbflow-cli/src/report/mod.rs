//! `ebbflow report`. `census`, `infer`, `leaks`, `failures` and `what_if` work things out, `verdict` and `gains` put
//! them in words, and `page` and `summary` show them.

mod census;
mod chart;
mod failures;
pub mod first_failure;
mod gains;
mod html;
mod infer;
mod leaks;
mod names;
mod page;
mod repeats;
mod roles;
mod sites;
mod summary;
mod verdict;
mod what_if;

use crate::progress::Progress;
use crate::{BAD_INPUT, Failure, name_of, printable, read_trace};
use census::Census;
use ebbflow::trace::{Source, Trace};
use ebbflow::{Amount, Bytes};
use failures::Diagnosis;
use infer::Kinds;
use leaks::Leak;
use roles::Roles;
use std::io::Write;
use std::path::{Path, PathBuf};
use what_if::{Forecast, LeastLimit, Simulator};

#[derive(clap::Args)]
pub struct Options {
    /// An RMM log or a PyTorch memory snapshot (a pickle or its HTML page), plain or gzipped
    trace: PathBuf,
    /// Also write the whole report, as one page that works offline
    #[arg(short, long, value_name = "FILE.html")]
    output: Option<PathBuf>,
    /// Which of a snapshot's GPUs [default: one that ran out of memory, else the busiest]
    #[arg(long, value_name = "N")]
    gpu: Option<u32>,
    /// The memory that the run could use, such as 24GiB, if the trace does not say
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<u64>,
}

fn size(text: &str) -> Result<u64, String> {
    match text.parse().map_err(|error: ebbflow::Error| error.to_string())? {
        Amount::Bytes(bytes) => Ok(bytes),
        _ => Err("give it in bytes, such as 24GiB".into()),
    }
}

/// All that is known about a trace.
struct Report<'a> {
    name: String,
    trace: &'a Trace,
    kinds: Kinds,
    at_peak: Census,
    /// At the last of `failures`, unless that is the peak.
    at_failure: Option<Census>,
    failures: Vec<Diagnosis>,
    leaks: Vec<Leak>,
    forecast: Forecast,
    /// Why the forecast is only a lower bound, if it is.
    doubt: Option<String>,
    least_limit: LeastLimit,
}

impl<'a> Report<'a> {
    fn new(trace: &'a Trace, options: &Options, progress: &Progress) -> Result<Self, Failure> {
        let context = trace.context();
        if let Some(memory) = options.memory.filter(|&memory| memory < context.peak_live) {
            let (memory, peak) = (Bytes(memory), Bytes(context.peak_live));
            return Err(Failure(BAD_INPUT, format!("--memory is {memory}, but the run had {peak} live")));
        }
        let simulator = Simulator::new(trace, progress)?;
        let forecast = simulator.forecast()?;
        let mut failures = failures::diagnose(trace, options.memory.or(context.capacity));
        simulator.retry(&mut failures)?;
        let last_failure = context.refusals.last().filter(|refusal| refusal.moment != context.peak_moment);
        let roles = Roles::of(trace);
        let kinds = Kinds::infer(trace, &roles);
        Ok(Self {
            name: name_of(&options.trace),
            trace,
            at_peak: Census::at(trace, &kinds, context.peak_moment),
            at_failure: last_failure.map(|refusal| Census::at(trace, &kinds, refusal.moment)),
            failures,
            leaks: leaks::find(trace, &roles),
            kinds,
            doubt: gains::doubt(trace, forecast.peak_held),
            least_limit: simulator.least_limit(&forecast)?,
            forecast,
        })
    }

    /// What was live when it mattered: at the last failure, or else at the peak.
    fn census(&self) -> &Census {
        self.at_failure.as_ref().unwrap_or(&self.at_peak)
    }

    /// A recording has the pool's real figures, and needs no forecast.
    fn is_recording(&self) -> bool {
        self.trace.context().source == Source::Recording
    }

    /// The most that the recorded allocator held, if the file says.
    fn recorded_peak(&self) -> Option<u64> {
        self.trace.context().held.iter().map(|&(_, held)| held).max()
    }
}

/// Finds what it can before the long work, and not after.
fn check_output(output: &Path, trace: &Path) -> Result<(), Failure> {
    let folder = output.parent().filter(|folder| !folder.as_os_str().is_empty());
    let cause = match () {
        () if folder.is_some_and(|folder| !folder.is_dir()) => "its folder does not exist",
        () if Trace::find_input_among(&[trace], [output.into()]).is_some() => "it is the trace itself, or its notes",
        () => return Ok(()),
    };
    Err(Failure(BAD_INPUT, format!("cannot write {}: {cause}", output.display())))
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<(), Failure> {
    options.output.iter().try_for_each(|output| check_output(output, &options.trace))?;
    let progress = Progress::new();
    let trace = read_trace(&options.trace, options.gpu, &progress)?;
    let report = Report::new(&trace, options, &progress).map_err(|failure| failure.about(&options.trace))?;
    progress.clear();
    let verdict = verdict::Verdict::of(&report);
    if let Some(output) = &options.output {
        std::fs::write(output, page::Page { report: &report, verdict: &verdict }.to_string())
            .map_err(|error| Failure(BAD_INPUT, format!("cannot write {}: {error}", output.display())))?;
    }
    summary::write(out, &report, &verdict)?;
    match &options.output {
        Some(output) => writeln!(out, "\nThe whole report is in {}.", printable(&output.to_string_lossy()))?,
        None => writeln!(out, "\nAdd -o report.html for the whole report.")?,
    }
    Ok(())
}
