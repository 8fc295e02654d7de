//! Naming devices on the command line, and listing them.

use crate::{BAD_INPUT, Failure};
use ebbflow::sim::{Sim, SimConfig};
use ebbflow::trace::Trace;
use ebbflow::{Bytes, Device};
use std::io::Write;

/// The simulator keeps a record of every page, in real memory.
pub const MOST_SIMULATED: u64 = 16 << 40;

#[derive(Clone, Copy, Debug)]
pub enum Choice {
    Auto,
    Cuda(u32),
    OpenCl(u32),
    Host,
    Sim,
}

impl std::str::FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cuda" => Some(Self::Cuda(0)),
            "host" => Some(Self::Host),
            "sim" => Some(Self::Sim),
            "opencl" => Some(Self::OpenCl(0)),
            other => match other.split_once(':') {
                Some(("cuda", number)) => number.parse().ok().map(Self::Cuda),
                Some(("opencl", number)) => number.parse().ok().map(Self::OpenCl),
                _ => None,
            },
        }
        .ok_or("expected auto, cuda, cuda:N, opencl, opencl:N, host or sim")
    }
}

impl Choice {
    /// The device, and its controls if it is simulated.
    pub fn open(self) -> Result<(Device, Option<Sim>), Failure> {
        Ok(match self {
            Self::Auto => (Device::auto(), None),
            Self::Cuda(ordinal) => (Device::cuda(ordinal)?, None),
            Self::OpenCl(ordinal) => (Device::opencl(ordinal)?, None),
            Self::Host => (Device::host(), None),
            Self::Sim => {
                let mut config = SimConfig::default();
                config.runs_at_once = true;
                let sim = Sim::new(config);
                (sim.device().clone(), Some(sim))
            }
        })
    }
}

pub fn check_can_simulate(trace: &Trace) -> Result<(), Failure> {
    if trace.context().peak_live > MOST_SIMULATED {
        let (peak, most) = (Bytes(trace.context().peak_live), Bytes(MOST_SIMULATED));
        return Err(Failure(BAD_INPUT, format!("{peak} is live at once, which is past the limit of {most}")));
    }
    Ok(())
}

pub fn list(out: &mut impl Write) -> Result<(), Failure> {
    let counts = [Device::cuda_count(), Device::opencl_count()];
    let [cuda, opencl] = counts.clone().map(|count| 0..count.unwrap_or(0));
    writeln!(out, "{:<8} {:>11}  {:<7} model", "device", "memory", "mode")?;
    for choice in cuda.map(Choice::Cuda).chain(opencl.map(Choice::OpenCl)).chain([Choice::Host, Choice::Sim]) {
        let (device, sim) = choice.open()?;
        let info = device.info();
        let memory = if sim.is_some() { "unlimited".into() } else { Bytes(info.total_memory).to_string() };
        let mode = if info.page_size.is_some() { "pages" } else { "chunks" };
        writeln!(out, "{:<8} {memory:>11}  {mode:<7} {}", info.name, info.model)?;
    }
    for reason in counts.into_iter().filter_map(Result::err) {
        writeln!(out, "\n{reason}")?;
    }
    Ok(())
}
