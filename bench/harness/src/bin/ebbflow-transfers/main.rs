//! Times pinning, fills and copies beside the raw driver on GPU 0, and prints one line of JSON for each row.
//! Given any of `pinning`, `compaction`, `sweep` and `opencl`, it measures just those.
//!
//! A time is the host's, from the first call until the stream is done. Each side's result is checked.

mod driver;
mod pinning;
mod pressure;
mod synced;

use driver::Driver;
use ebbflow::{Buffer, Config, Device, HostBuffer, HostPool, Pool, Stream};
use serde_json::{Value, json};
use std::time::Instant;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// Every row after those on pinning, in the table's order.
const ROWS: &[fn(&Bench) -> Outcome<Value>] = &[
    synced::upload,
    synced::download,
    synced::partial_upload,
    pageable_upload,
    pageable_download,
    small_pinned_uploads,
    small_pageable_uploads,
    many_fills,
    |bench| large_fill(bench, "one 1 GiB fill", |buffer| buffer.fill(2)),
    |bench| large_fill(bench, "one 1 GiB range in `fill_many`", |buffer| Buffer::fill_many([buffer], 2)),
];

struct Bench {
    driver: Driver,
    pool: Pool,
    stream: Stream,
}

impl Bench {
    fn buffers(&self, count: usize, len: usize) -> Outcome<Vec<Buffer<u8>>> {
        Ok((0..count).map(|_| Buffer::zeroed(&self.pool, len, &self.stream)).collect::<Result<_, _>>()?)
    }

    fn pinned_pool(&self) -> Outcome<HostPool> {
        Ok(HostPool::pinned(self.pool.device(), &Config::default())?)
    }

    /// The median seconds of `runs` runs after one to warm up. What `job` returns is dropped off the clock.
    fn time<T>(&self, runs: usize, mut job: impl FnMut() -> Outcome<T>) -> Outcome<f64> {
        let mut seconds = Vec::new();
        for _ in 0..=runs {
            self.stream.synchronize()?;
            let start = Instant::now();
            let _kept = job()?;
            self.stream.synchronize()?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        seconds[1..].sort_by(f64::total_cmp);
        Ok(seconds[1 + runs / 2])
    }

    /// Times a job that must leave cleared `buffers` holding `expected`, one after another.
    fn time_writing(
        &self,
        runs: usize,
        buffers: &mut [Buffer<u8>],
        expected: &[u8],
        mut job: impl FnMut(&mut [Buffer<u8>]) -> Outcome<()>,
    ) -> Outcome<f64> {
        buffers.iter_mut().try_for_each(|buffer| self.driver.fill(buffer, 0))?;
        let seconds = self.time(runs, || job(buffers))?;
        for (buffer, expected) in buffers.iter().zip(expected.chunks(buffers[0].len())) {
            ensure_same(&buffer.to_vec()?, expected)?;
        }
        Ok(seconds)
    }
}

fn ensure_same(found: &[u8], expected: &[u8]) -> Outcome<()> {
    if found == expected { Ok(()) } else { Err("wrong bytes".into()) }
}

/// Bytes in which a shift shows.
fn noise(len: usize) -> Vec<u8> {
    (0..len as u32).map(|at| (at.wrapping_mul(0x9E37_79B1) >> 24) as u8).collect()
}

fn row(name: &str, peer: &str, ours: f64, theirs: f64) -> Value {
    json!({ "name": name, "peer": peer, "seconds": ours, "peer_seconds": theirs })
}

fn pageable_upload(bench: &Bench) -> Outcome<Value> {
    let (bytes, mut buffers) = (noise(GIB), bench.buffers(1, GIB)?);
    let ours = bench.time_writing(5, &mut buffers, &bytes, |buffers| Ok(buffers[0].copy_from_slice(&bytes)?))?;
    // SAFETY: the source is as long as the buffer, and outlasts the timing unchanged.
    let peer = |buffers: &mut [_]| unsafe { bench.driver.upload(&mut buffers[0], bytes.as_ptr()) };
    Ok(row("1 GiB pageable upload", "the driver's", ours, bench.time_writing(5, &mut buffers, &bytes, peer)?))
}

fn pageable_download(bench: &Bench) -> Outcome<Value> {
    let (bytes, mut back) = (noise(GIB), vec![0; GIB]);
    let buffer = Buffer::from_slice(&bench.pool, &bytes, &bench.stream)?;
    let ours = bench.time(5, || Ok(buffer.copy_to_slice(&mut back)?))?;
    ensure_same(&back, &bytes)?;
    back.fill(0);
    // SAFETY: the target is as long as the buffer, and is not used during the timing.
    let theirs = bench.time(5, || unsafe { bench.driver.download(&buffer, back.as_mut_ptr()) })?;
    ensure_same(&back, &bytes)?;
    Ok(row("1 GiB pageable download", "the driver's", ours, theirs))
}

/// Times the driver's uploads of `source`, one for each buffer.
fn upload_loop(bench: &Bench, buffers: &mut [Buffer<u8>], source: &[u8]) -> Outcome<f64> {
    bench.time_writing(31, buffers, source, |buffers| {
        let mut pairs = source.chunks_exact(buffers[0].len()).zip(buffers);
        // SAFETY: each piece is as long as its buffer, and outlasts the timing unchanged.
        pairs.try_for_each(|(piece, buffer)| unsafe { bench.driver.upload(buffer, piece.as_ptr()) })
    })
}

fn small_pinned_uploads(bench: &Bench) -> Outcome<Value> {
    let (host, mut buffers) =
        (HostBuffer::from_slice(&bench.pinned_pool()?, &noise(4000 * KIB))?, bench.buffers(1000, 4 * KIB)?);
    let bytes = host.as_slice()?;
    let ours = bench.time_writing(31, &mut buffers, bytes, |buffers| {
        let pairs = buffers.iter().zip(bytes.chunks(4 * KIB));
        let copies: Vec<_> =
            pairs.map(|(buffer, piece)| (buffer.address(), piece.as_ptr(), piece.len() as u64)).collect();
        // SAFETY: each piece is as long as its buffer, and outlasts the timing unchanged.
        Ok(unsafe { bench.stream.upload_many(&copies) }?)
    })?;
    Ok(row("1,000 pinned uploads of 4 KiB", "a loop", ours, upload_loop(bench, &mut buffers, bytes)?))
}

fn small_pageable_uploads(bench: &Bench) -> Outcome<Value> {
    let (bytes, mut buffers) = (noise(4000 * KIB), bench.buffers(1000, 4 * KIB)?);
    let ours = bench.time_writing(31, &mut buffers, &bytes, |buffers| {
        Ok(Buffer::copy_many_from_slices(buffers.iter_mut().zip(bytes.chunks(4 * KIB)))?)
    })?;
    Ok(row("1,000 pageable uploads of 4 KiB", "a loop", ours, upload_loop(bench, &mut buffers, &bytes)?))
}

fn many_fills(bench: &Bench) -> Outcome<Value> {
    let (bytes, mut buffers) = (vec![2; 240 * 256 * KIB], bench.buffers(240, 256 * KIB)?);
    let ours = bench.time_writing(101, &mut buffers, &bytes, |buffers| Ok(Buffer::fill_many(buffers, 2)?))?;
    let peer = |buffers: &mut [_]| buffers.iter_mut().try_for_each(|buffer| bench.driver.fill(buffer, 2));
    Ok(row("`fill_many` of 240 × 256 KiB", "a memset loop", ours, bench.time_writing(101, &mut buffers, &bytes, peer)?))
}

fn large_fill(bench: &Bench, name: &str, fill: fn(&mut Buffer<u8>) -> ebbflow::Result<()>) -> Outcome<Value> {
    let (bytes, mut buffers) = (vec![2; GIB], bench.buffers(1, GIB)?);
    let ours = bench.time_writing(51, &mut buffers, &bytes, |buffers| Ok(fill(&mut buffers[0])?))?;
    let theirs = bench.time_writing(51, &mut buffers, &bytes, |buffers| bench.driver.fill(&mut buffers[0], 2))?;
    Ok(row(name, "the driver's", ours, theirs))
}

fn main() -> Outcome<()> {
    let device = Device::cuda(0)?;
    let (pool, stream) = (Pool::with_config(&device, &Config::default())?, device.create_stream()?);
    let bench = Bench { driver: Driver::open()?, pool, stream };
    let groups: Vec<String> = std::env::args().skip(1).collect();
    for group in groups.iter().map(String::as_str).chain(groups.is_empty().then_some("pinning")) {
        let rows = match group {
            "pinning" => pinning::rows(&bench)?,
            "compaction" => pressure::compaction(&bench)?,
            "sweep" => pressure::sweep(&bench)?,
            "opencl" => pressure::compaction_on_opencl()?,
            _ => return Err("usage: ebbflow-transfers [pinning] [compaction] [sweep] [opencl]".into()),
        };
        rows.iter().for_each(|row| println!("{row}"));
    }
    for measure in ROWS.iter().filter(|_| groups.is_empty()) {
        println!("{}", measure(&bench)?);
    }
    Ok(())
}
