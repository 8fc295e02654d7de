//! The rows for compaction and spilling.

use crate::{Bench, GIB, KIB, MIB, Outcome, ensure_same, row};
use ebbflow::{Buffer, Config, Device, HostPool, Pool, Stream, Synced};
use serde_json::{Value, json};
use std::time::Instant;

fn scramble(number: u64) -> u64 {
    let mixed = (number + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 24
}

/// A random half of 100,000 buffers of 1 to 256 KiB. Each holds its own stretch of one pattern.
struct Scattered {
    pool: Pool,
    stream: Stream,
    pattern: Vec<u8>,
    buffers: Vec<(usize, Synced<u8>)>,
}

impl Scattered {
    fn new(device: &Device) -> Outcome<Self> {
        let (pool, stream) = (Pool::with_config(device, &Config::default())?, device.create_stream()?);
        let (host, pattern) = (HostPool::pinned(device, &Config::default())?, crate::noise(MIB));
        let source = Buffer::from_slice(&Pool::with_config(device, &Config::default())?, &pattern, &stream)?;
        let mut buffers = Vec::new();
        for number in 0..100_000 {
            let mut data = Synced::new(&host, KIB + scramble(number as u64) as usize % (255 * KIB + 1))?;
            let guard = data.overwrite_on(.., &pool, &stream)?;
            // SAFETY: the source has that many bytes from there on, and the guard lends the target to the stream.
            unsafe { stream.copy(guard.address(), source.address() + number as u64, guard.len() as u64) }?;
            drop(guard);
            buffers.push((number, data));
        }
        buffers.sort_by_key(|(number, _)| scramble(!*number as u64 >> 1));
        buffers.truncate(50_000);
        stream.synchronize()?;
        Ok(Self { pool, stream, pattern, buffers })
    }

    fn addresses(&self) -> Outcome<Vec<u64>> {
        self.buffers.iter().map(|(_, data)| Ok(data.read_on(.., &self.pool, &self.stream)?.address())).collect()
    }

    /// Checks every byte on the device, and gives the row for what the pool holds.
    fn check(&self) -> Outcome<Value> {
        for group in self.buffers.chunks(5000) {
            let fetch = |(_, data): &(_, Synced<u8>)| data.prefetch_to_host(.., &self.stream);
            group.iter().try_for_each(fetch)?;
            for (number, data) in group {
                ensure_same(&data.read(..)?, &self.pattern[*number..][..data.len()])?;
            }
        }
        let (stats, device) = (self.pool.stats(), self.pool.device());
        let ratio = stats.held_bytes as f64 / stats.live_bytes as f64;
        Ok(json!({ "name": format!("held ÷ live after `compact` on {device:?}"), "ratio": ratio }))
    }
}

pub fn compaction(bench: &Bench) -> Outcome<Vec<Value>> {
    let scattered = Scattered::new(bench.pool.device())?;
    // Loading the copying kernel is paid once in a process.
    let scratch = bench.pool.alloc(16 * GIB as u64, &bench.stream)?;
    // SAFETY: both ranges are in the block, on its stream.
    unsafe { bench.stream.copy_many(&[(scratch.address(), scratch.address() + 512, 512)]) }?;
    let before = scattered.addresses()?;
    scattered.pool.device().synchronize()?;
    let start = Instant::now();
    let done = scattered.pool.compact(None)?;
    let whole = start.elapsed().as_secs_f64();

    let places = before.iter().zip(scattered.addresses()?).zip(&scattered.buffers);
    let mut next = scratch.address();
    let copies: Vec<_> = places
        .filter(|((before, after), _)| *before != after)
        .map(|(_, (_, data))| {
            let (from, len) = (next, data.len() as u64);
            next += len.next_multiple_of(512);
            (from + 8 * GIB as u64, from, len)
        })
        .collect();
    // SAFETY: the ranges are in the two halves of the block, on its stream.
    let batched = bench.time(3, || Ok(unsafe { bench.stream.copy_many(&copies) }?))?;
    // SAFETY: as above.
    let looped =
        bench.time(3, || copies.iter().try_for_each(|&copy| unsafe { bench.driver.copy(copy, &bench.stream) }))?;
    let peer = "one driver copy each";
    Ok(vec![
        scattered.check()?,
        row(&format!("its copying, of {} buffers", copies.len()), peer, done.copy_time.as_secs_f64(), looped),
        row("the same copies with nothing in between", peer, batched, looped),
        row("the whole call, with planning and releasing", peer, whole, looped),
    ])
}

pub fn compaction_on_opencl() -> Outcome<Vec<Value>> {
    let Ok(device) = Device::opencl(0).inspect_err(|error| eprintln!("skipping OpenCL: {error}")) else {
        return Ok(Vec::new());
    };
    let scattered = Scattered::new(&device)?;
    scattered.pool.compact(None)?;
    Ok(vec![scattered.check()?])
}

/// Reads 128 buffers of 32 MiB in turn under a limit of half that. Each read is a copy to a slot of `results`.
pub fn sweep(bench: &Bench) -> Outcome<Vec<Value>> {
    const LEN: usize = 32 * MIB;
    let (host, stream) = (bench.pinned_pool()?, &bench.stream);
    let (results, raw) = (bench.buffers(128, LEN)?, bench.driver.pin(8 * LEN)?);
    let target = &mut bench.buffers(1, 8 * LEN)?[0];
    // SAFETY: the source is as long as the buffer, and outlasts the timing unchanged.
    let seconds_per_byte = bench.time(5, || unsafe { bench.driver.upload(target, raw.start) })? / (8 * LEN) as f64;
    let mut rows = Vec::new();
    for (hints, name) in [(true, "with hints"), (false, "without hints")] {
        let pool = Pool::with_config(bench.pool.device(), &"limit=2GiB".parse()?)?;
        let byte = |at: usize| at as u8 + u8::from(hints);
        let fill = |at| -> Outcome<_> {
            let mut data = Synced::<u8>::new(&host, LEN)?;
            data.overwrite(..)?.fill(byte(at));
            Ok(data)
        };
        let all = (0..128).map(fill).collect::<Outcome<Vec<_>>>()?;
        let mut sweep = || {
            for (at, data) in all.iter().enumerate() {
                let guard = data.read_on(.., &pool, stream)?;
                // SAFETY: both are that long, and in use on this stream alone.
                unsafe { stream.copy(results[at].address(), guard.address(), LEN as u64) }?;
                drop(guard);
                if hints {
                    all[(at + 1) % all.len()].hint_needed_soon(&pool)?;
                    data.hint_not_needed()?;
                }
            }
            Ok(())
        };
        let moved = || all.iter().map(|data| data.stats()).map(|s| s.uploaded_bytes + s.downloaded_bytes).sum::<u64>();
        bench.time(1, &mut sweep)?;
        let before = moved();
        let seconds = bench.time(5, sweep)?;
        let bytes = (moved() - before) as f64 / 6.0;
        results.iter().enumerate().try_for_each(|(at, result)| ensure_same(&result.to_vec()?, &vec![byte(at); LEN]))?;
        let share = bytes / (all.len() * LEN) as f64;
        rows.push(json!({ "name": format!("share of the data that a sweep moves, {name}"), "ratio": share }));
        rows.push(row("that sweep", "a pinned copy of what it moves", seconds, seconds_per_byte * bytes));
    }
    Ok(rows)
}
