//! What must level off, sampled over time.

use crate::Soak;
use crate::census::{ADDRESS_BYTES, EVENTS, HEAP_BLOCKS, HEAP_BYTES, MAPPINGS, PAGES};

const MIB: f64 = (1 << 20) as f64;

pub struct Gauge {
    pub name: &'static str,
    read: fn(&Soak) -> f64,
    /// The fraction and the amount by which the mean may rise from the middle third of a run to the last. A steady
    /// leak from nothing would raise it by two thirds.
    pub allowance: Option<(f64, f64)>,
}

pub const GAUGES: [Gauge; 12] = [
    Gauge { name: "live MiB", read: |soak| soak.pool.stats().live_bytes as f64 / MIB, allowance: None },
    Gauge { name: "held MiB", read: |soak| soak.pool.stats().held_bytes as f64 / MIB, allowance: None },
    Gauge { name: "address MiB", read: |_| ADDRESS_BYTES.now() as f64 / MIB, allowance: Some((0.05, 0.0)) },
    Gauge { name: "events", read: |_| EVENTS.now() as f64, allowance: Some((0.15, 32.0)) },
    Gauge { name: "page handles", read: |_| PAGES.now() as f64, allowance: Some((0.15, 16.0)) },
    Gauge { name: "mappings", read: |_| MAPPINGS.now() as f64, allowance: Some((0.25, 64.0)) },
    Gauge { name: "pinned live", read: |soak| soak.host.stats().live_bytes as f64 / MIB, allowance: None },
    Gauge { name: "pinned MiB", read: pinned, allowance: Some((0.15, 16.0)) },
    // A table that doubles adds a few MiB at once, so small leaks are left to the count of blocks.
    Gauge { name: "heap MiB", read: |_| HEAP_BYTES.now() as f64 / MIB, allowance: Some((0.0, 5.0)) },
    Gauge { name: "heap blocks", read: |_| HEAP_BLOCKS.now() as f64, allowance: Some((0.15, 0.0)) },
    Gauge { name: "RSS-pinned", read: |soak| resident() - pinned(soak), allowance: Some((0.05, 32.0)) },
    Gauge { name: "descriptors", read: |_| descriptors(), allowance: Some((0.0, 2.0)) },
];

pub type Sample = [f64; GAUGES.len()];

fn pinned(soak: &Soak) -> f64 {
    soak.host.stats().held_bytes as f64 / MIB
}

/// In MiB. Like [`descriptors`] it is NaN if it cannot be read, which fails the verdict.
fn resident() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim_end_matches("kB").trim().parse().ok());
    kib.unwrap_or(f64::NAN) / 1024.0
}

fn descriptors() -> f64 {
    std::fs::read_dir("/proc/self/fd").map_or(f64::NAN, |entries| entries.count() as f64)
}

pub fn sample(soak: &Soak) -> Sample {
    GAUGES.each_ref().map(|gauge| (gauge.read)(soak))
}

pub fn mean(samples: &[Sample]) -> Sample {
    std::array::from_fn(|at| samples.iter().map(|sample| sample[at]).sum::<f64>() / samples.len() as f64)
}

pub fn print_heading() {
    println!("{:>7}{:>12}{}", "seconds", "allocations", GAUGES.map(|gauge| format!("{:>13}", gauge.name)).concat());
}

pub fn print_row(seconds: f64, allocations: u64, sample: Sample) {
    println!("{seconds:7.1}{allocations:12}{}", sample.map(|value| format!("{value:13.1}")).concat());
}
