//! `ebbflow-bench DEVICE ALLOCATOR JOB` times one job and prints a line of JSON.
//!
//! `DEVICE` is `cuda` or `sim`; `ALLOCATOR` is `ebbflow` or a peer's library; `JOB` is a trace, `holes` or
//! `threads`. Every allocator runs through the same loops.

mod allocators;

use allocators::{Allocator, Peer};
use ebbflow::sim::{Sim, SimConfig};
use ebbflow::trace::{Event, Trace};
use ebbflow::{Device, Pool, Stream};
use serde_json::{Value, json};
use std::time::Instant;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 256;
const PASSES: usize = 8;
/// Passes before this one do not count as warm.
const FIRST_WARM_PASS: usize = 3;

fn quantile(mut values: Vec<f64>, share: f64) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied()
}

fn nanoseconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64
}

fn new_stream(allocator: &impl Allocator, device: &Device) -> ebbflow::Result<Stream> {
    device.create_stream().inspect(|stream| allocator.register(stream))
}

/// Each block is freed on the stream that it was allocated on, which is all that some peers can do.
fn replay<A: Allocator>(allocator: &A, device: &Device, trace: &Trace) -> Outcome<Value> {
    let streams = (0..trace.streams()).map(|_| new_stream(allocator, device)).collect::<Result<Vec<_>, _>>()?;
    let mut slots: Vec<Option<(A::Block, &Stream)>> = (0..trace.slots()).map(|_| None).collect();
    let (mut pass_ns, mut warm_batches, mut first_held) = (Vec::new(), Vec::new(), 0);
    // A real program's pool is never empty.
    let _kept = streams.first().map(|stream| allocator.alloc(1, stream));
    for pass in 0..PASSES {
        let mut total = 0.0;
        for batch in trace.events().chunks(BATCH) {
            let elapsed = nanoseconds(|| {
                for event in batch {
                    match *event {
                        Event::Alloc { slot, stream, bytes, .. } => {
                            let stream = &streams[stream as usize];
                            slots[slot as usize] = Some((allocator.alloc(bytes, stream), stream));
                        }
                        Event::Free { slot, .. } => {
                            if let Some((block, stream)) = slots[slot as usize].take() {
                                allocator.free(block, stream);
                            }
                        }
                        _ => {}
                    }
                }
            });
            total += elapsed;
            if pass >= FIRST_WARM_PASS {
                warm_batches.push(elapsed / batch.len() as f64);
            }
        }
        pass_ns.push(total);
        first_held = if pass == 0 { allocator.peak_held() } else { first_held };
        slots.iter_mut().filter_map(Option::take).for_each(|(block, stream)| allocator.free(block, stream));
        device.synchronize()?;
    }
    let (warm, calls) = (&pass_ns[FIRST_WARM_PASS..], trace.events().len() as f64);
    Ok(json!({
        "held_ratio": first_held as f64 / trace.context().peak_live as f64,
        "first_pass_ms": pass_ns[0] / 1e6,
        "second_pass_ns": pass_ns[1] / calls,
        "warm_mean_ns": warm.iter().sum::<f64>() / warm.len() as f64 / calls,
        "warm_median_ns": quantile(warm_batches, 0.5),
    }))
}

/// Nanoseconds a call for each of `batches` batches of allocating and freeing `bytes`.
fn churn(allocator: &impl Allocator, stream: &Stream, bytes: u64, batches: usize) -> Vec<f64> {
    let batch = || (0..BATCH / 2).for_each(|_| allocator.free(allocator.alloc(bytes, stream), stream));
    (0..batches).map(|_| nanoseconds(batch) / BATCH as f64).collect()
}

/// One allocation and free, over and over, among few or many live blocks and as many holes.
fn holes<A: Allocator>(allocator: &A, device: &Device) -> Outcome<Value> {
    let stream = new_stream(allocator, device)?;
    let among = |count: usize| {
        let sized = |index: usize| allocator.alloc(512 * (1 + index as u64 * 7 % 13), &stream);
        let (kept, freed): (Vec<_>, Vec<_>) = (0..count).map(|index| (sized(index), sized(index + 5))).unzip();
        freed.into_iter().for_each(|block| allocator.free(block, &stream));
        let median = quantile(churn(allocator, &stream, 1024, 2000), 0.5);
        kept.into_iter().for_each(|block| allocator.free(block, &stream));
        median
    };
    Ok(json!({ "among_100_ns": among(100), "among_100000_ns": among(100_000) }))
}

/// Threads with a stream each, all allocating and freeing.
fn threads(allocator: &impl Allocator, device: &Device) -> Outcome<Value> {
    const THREADS: usize = 8;
    const BATCHES: usize = 300;
    let streams = (0..THREADS).map(|_| new_stream(allocator, device)).collect::<Result<Vec<_>, _>>()?;
    let round = || {
        std::thread::scope(|scope| {
            let workers: Vec<_> =
                streams.iter().map(|s| scope.spawn(|| churn(allocator, s, 4 << 20, BATCHES))).collect();
            workers.into_iter().flat_map(|worker| worker.join().unwrap_or_default()).collect::<Vec<f64>>()
        })
    };
    let mut batches = round();
    let elapsed = nanoseconds(|| batches = round());
    let calls = (THREADS * BATCHES * BATCH) as f64;
    Ok(json!({ "million_calls_per_s": calls / elapsed * 1e3, "p99_batch_ns": quantile(batches, 0.99) }))
}

fn measure(allocator: &impl Allocator, device: &Device, job: &str) -> Outcome<Value> {
    match job {
        "holes" => holes(allocator, device),
        "threads" => threads(allocator, device),
        path => replay(allocator, device, &Trace::read(path)?),
    }
}

fn main() -> Outcome<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [device, allocator, job] = &arguments[..] else {
        return Err("usage: ebbflow-bench cuda|sim ebbflow|PEER.so TRACE|holes|threads".into());
    };
    let mut simulated = SimConfig::default();
    simulated.runs_at_once = true;
    let device = if device == "sim" { Sim::new(simulated).device().clone() } else { Device::cuda(0)? };
    // Making the context is not part of anyone's first pass.
    device.synchronize()?;
    let figures = match allocator.as_str() {
        "ebbflow" => measure(&Pool::new(&device)?, &device, job)?,
        path => measure(&Peer::load(path)?, &device, job)?,
    };
    println!("{figures}");
    Ok(())
}
