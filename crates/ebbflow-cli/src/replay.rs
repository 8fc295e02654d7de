//! `ebbflow replay`

use crate::devices::{Choice, MOST_SIMULATED, check_can_simulate};
use crate::progress::Progress;
use crate::{BAD_INPUT, BROKEN, Failure, name_of, read_trace};
use ebbflow::trace::{Pass, Replay, Trace};
use ebbflow::{Amount, Bytes, Config, Mode, Overflow, Pool, Stats, Stream};
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
pub struct Options {
    /// RMM logs or PyTorch memory snapshots, plain or gzipped
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// auto, cuda[:N], opencl[:N], host or sim; auto takes a CUDA GPU if there is one, else host
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Which of a snapshot's GPUs [default: one that ran out of memory, else the busiest]
    #[arg(long, value_name = "N")]
    gpu: Option<u32>,
    /// The most memory the pool may hold, such as 12GiB or 80%
    #[arg(long, value_name = "SIZE")]
    limit: Option<Amount>,
    /// The most host memory to use for what does not fit, or auto
    #[arg(long, value_name = "SIZE")]
    overflow: Option<Overflow>,
    /// Run each trace this many times on one pool
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    passes: u32,
    /// Write a pattern into every block and check it before the free
    #[arg(long)]
    verify: bool,
    /// Print one line of JSON for each trace
    #[arg(long)]
    json: bool,
}

struct Outcome {
    device: String,
    mode: Mode,
    stats: Stats,
    last: Pass,
}

impl Outcome {
    fn ns_per_call(&self) -> f64 {
        self.last.elapsed.as_nanos() as f64 / self.last.calls.max(1) as f64
    }

    fn json(&self, path: &Path, options: &Options) -> serde_json::Value {
        serde_json::json!({
            "trace": path.to_string_lossy(),
            "device": self.device,
            "mode": self.mode.to_string(),
            "passes": options.passes,
            "verified": options.verify,
            "allocations": self.last.allocations,
            "peak_live_bytes": self.stats.peak_live_bytes,
            "peak_held_bytes": self.stats.peak_held_bytes,
            "overflow_bytes": self.last.overflow_bytes,
            "peak_overflow_bytes": self.stats.peak_overflow_bytes,
            "driver_calls": self.last.driver_calls,
            "pages_remapped": self.last.pages_remapped,
            "ns_per_call": (self.ns_per_call() * 10.0).round() / 10.0,
        })
    }

    fn cells(&self) -> [String; 8] {
        let (live, held) = (self.stats.peak_live_bytes, self.stats.peak_held_bytes);
        [
            self.device.clone(),
            self.last.allocations.to_string(),
            Bytes(live).to_string(),
            Bytes(held).to_string(),
            if live == 0 { "-".into() } else { format!("{:.3}", held as f64 / live as f64) },
            self.last.driver_calls.to_string(),
            self.last.pages_remapped.to_string(),
            format!("{:.0}", self.ns_per_call()),
        ]
    }
}

const HEADINGS: [&str; 8] =
    ["device", "allocations", "peak live", "peak held", "held/live", "driver calls", "remapped", "ns/call"];

fn write_row(out: &mut impl Write, name: &str, width: usize, cells: &[impl AsRef<str>; 8]) -> std::io::Result<()> {
    write!(out, "{name:<width$}")?;
    for (cell, column) in cells.iter().zip([6, 11, 10, 10, 9, 12, 8, 7]) {
        write!(out, "  {:>column$}", cell.as_ref())?;
    }
    writeln!(out)
}

fn replay(trace: &Trace, options: &Options, config: &Config, progress: &Progress) -> Result<Outcome, Failure> {
    let (device, sim) = options.device.open()?;
    // Under a limit that it can simulate, the pool refuses the rest and gives its account.
    let is_bounded = matches!(config.limit, Some(Amount::Bytes(..=MOST_SIMULATED))) && config.overflow.is_none();
    if sim.is_some() && !is_bounded {
        check_can_simulate(trace)?;
    }
    let pool = Pool::with_config(&device, config)?;
    let (mut replay, len) = (Replay::new(trace, &pool, options.verify)?, trace.events().len());
    let last = (0..options.passes as usize).try_fold(Pass::default(), |_, pass| {
        replay.pass_watched(|done, _: &[Stream]| {
            progress.count("replaying", pass * len + done, options.passes as usize * len);
            ControlFlow::Continue(())
        })
    })?;
    progress.clear();
    if let Some(fault) = sim.and_then(|sim| sim.faults().into_iter().next()) {
        return Err(Failure(BROKEN, format!("the simulator found a fault: {}", fault.detail)));
    }
    Ok(Outcome { device: device.info().name.clone(), mode: pool.mode(), stats: pool.stats(), last })
}

pub fn run(options: &Options, out: &mut impl Write) -> Result<(), Failure> {
    let mut config = Config::from_env()?;
    (config.limit, config.overflow) = (options.limit.or(config.limit), options.overflow.or(config.overflow));
    if matches!((options.device, config.limit), (Choice::Sim, Some(Amount::Percent(_)))) {
        return Err(Failure(BAD_INPUT, "sim has no size to take a percentage of: give the limit in bytes".into()));
    }
    if let Some(input) = Trace::find_input_among(&options.traces, config.recording_files()) {
        let cause = format!("EBBFLOW_CONF: the recording could replace {}, which is being replayed", input.display());
        return Err(Failure(BAD_INPUT, cause));
    }
    let width = options.traces.iter().map(|path| name_of(path).chars().count()).fold("trace".len(), usize::max);
    for (index, path) in options.traces.iter().enumerate() {
        let progress = Progress::new();
        let trace = read_trace(path, options.gpu, &progress)?;
        let outcome = replay(&trace, options, &config, &progress).map_err(|failure| failure.about(path))?;
        if options.json {
            writeln!(out, "{}", outcome.json(path, options))?;
            continue;
        }
        if index == 0 {
            write_row(out, "trace", width, &HEADINGS)?;
        }
        write_row(out, &name_of(path), width, &outcome.cells())?;
    }
    if options.verify && !options.json {
        writeln!(out, "Every block was checked: no wrong byte.")?;
    }
    Ok(())
}
