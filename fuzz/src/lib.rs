//! Shared by the fuzz targets.

use ebbflow::sim::{Sim, SimConfig};
use ebbflow::trace::{Event, ReadOptions, Replay, ReplayError, Trace};
use ebbflow::{Config, Error, Pool};
use std::path::PathBuf;

/// A path in the folder that `scripts/fuzz` makes for one run and removes afterwards.
pub fn scratch(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("EBBFLOW_FUZZ_SCRATCH").expect("run this through scripts/fuzz")).join(name)
}

/// Checks that nothing went wrong on `sim`, and that it has all its memory back.
pub fn assert_clean(sim: &Sim) {
    sim.run_all();
    assert_eq!(sim.faults(), []);
    let usage = sim.usage();
    assert_eq!((usage.memory, usage.pages, usage.mappings, usage.addresses), (0, 0, 0, 0));
}

/// Reads `bytes` as the file `trace`. They are refused with a message, or else hold together and replay.
pub fn read_trace(bytes: &[u8], gpu: Option<u32>) {
    std::fs::write(scratch("trace"), bytes).unwrap();
    let mut options = ReadOptions::default();
    options.gpu = gpu;
    match Trace::read_with(scratch("trace"), options) {
        Ok(trace) => {
            assert_events_sound(&trace);
            assert_context_sound(&trace);
            replay(&trace);
        }
        Err(error) => assert!(!error.cause.is_empty()),
    }
}

fn assert_events_sound(trace: &Trace) {
    let (mut sizes, mut live, mut peak) = (vec![0; trace.slots()], 0, 0);
    for event in trace.events() {
        let (slot, stream, bytes) = match *event {
            Event::Alloc { slot, stream, bytes, origin, .. } => {
                drop(trace.origin(origin));
                (slot, stream, bytes)
            }
            Event::Free { slot, stream, .. } => (slot, stream, 0),
            _ => unreachable!(),
        };
        let before = std::mem::replace(&mut sizes[slot as usize], bytes);
        assert!((before == 0) != (bytes == 0) && (stream as usize) < trace.streams());
        live = live - before + bytes;
        peak = live.max(peak);
    }
    assert_eq!(peak, trace.context().peak_live);
}

fn assert_context_sound(trace: &Trace) {
    let (context, end) = (trace.context(), trace.events().len());
    assert_eq!(context.stream_handles.len(), trace.streams());
    assert!(context.peak_moment <= end && context.inherited <= end);
    assert!(context.refusals.iter().all(|each| each.moment <= end && (each.stream as usize) < trace.streams()));
    for series in [&context.held, &context.clock] {
        assert!(series.is_sorted_by_key(|(moment, _)| moment) && series.iter().all(|&(moment, _)| moment <= end));
    }
    for segment in &context.segments {
        assert!(segment.holes.iter().all(|(at, len)| at + len <= segment.len) && segment.free_bytes() <= segment.len);
    }
}

fn replay(trace: &Trace) {
    let mut device = SimConfig::default();
    device.memory = 256 << 20;
    let sim = Sim::new(device);
    let pool = Pool::with_config(sim.device(), &Config::default()).unwrap();
    match Replay::new(trace, &pool, false).and_then(|mut replay| replay.pass()) {
        Ok(_) | Err(ReplayError::Pool(Error::OutOfMemory(_) | Error::TooLarge { .. })) => {}
        Err(error) => panic!("{error}"),
    }
    drop(pool);
    assert_clean(&sim);
}
