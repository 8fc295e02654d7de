//! Naming devices on the command line, and listing them.

use crate::Failure;
use ebbflow::sim::{Sim, SimConfig};
use ebbflow::{Bytes, Device};
use std::io::Write;

#[derive(Clone, Copy, Debug)]
pub enum Choice {
    Auto,
    Cuda(u32),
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
            other => other.strip_prefix("cuda:").and_then(|number| number.parse().ok()).map(Self::Cuda),
        }
        .ok_or("expected auto, cuda, cuda:N, host or sim")
    }
}

impl Choice {
    /// The device, and its controls if it is simulated.
    pub fn open(self) -> Result<(Device, Option<Sim>), Failure> {
        Ok(match self {
            Self::Auto => (Device::auto(), None),
            Self::Cuda(ordinal) => (Device::cuda(ordinal)?, None),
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

pub fn list(out: &mut impl Write) -> Result<(), Failure> {
    let gpus = Device::cuda_count();
    writeln!(out, "{:<8} {:>11}  {:<7} model", "device", "memory", "mode")?;
    for choice in (0..gpus.clone().unwrap_or(0)).map(Choice::Cuda).chain([Choice::Host, Choice::Sim]) {
        let (device, sim) = choice.open()?;
        let info = device.info();
        let memory = if sim.is_some() { "unlimited".into() } else { Bytes(info.total_memory).to_string() };
        let mode = if info.page_size.is_some() { "pages" } else { "chunks" };
        writeln!(out, "{:<8} {memory:>11}  {mode:<7} {}", info.name, info.model)?;
    }
    if let Err(reason) = gpus {
        writeln!(out, "\n{reason}")?;
    }
    Ok(())
}
