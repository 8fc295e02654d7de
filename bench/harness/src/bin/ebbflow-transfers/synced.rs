//! The rows for `Synced`. Each run makes a side stale with a guard, and then times bringing it up to date.

use crate::{Bench, GIB, MIB, Outcome, ensure_same, noise, row};
use ebbflow::Synced;
use serde_json::Value;
use std::ops::Range;

const RUNS: usize = 15;

fn on_host(bench: &Bench, bytes: &[u8]) -> Outcome<Synced<u8>> {
    let mut data = Synced::new(&bench.pinned_pool()?, bytes.len())?;
    data.overwrite(..)?.copy_from_slice(bytes);
    Ok(data)
}

/// Times uploading `ranges`, and checks both how much moved and what the device then has.
fn time_upload(bench: &Bench, data: &mut Synced<u8>, ranges: &[Range<usize>], bytes: &[u8]) -> Outcome<f64> {
    drop(data.read_on(.., &bench.pool, &bench.stream)?);
    let before = data.stats().uploaded_bytes;
    let seconds = bench.time(RUNS, || {
        ranges.iter().try_for_each(|range| data.write(range.clone()).map(drop))?;
        Ok(data.read_on(.., &bench.pool, &bench.stream).map(drop)?)
    })?;
    if (data.stats().uploaded_bytes - before) as usize != (RUNS + 1) * ranges.iter().map(Range::len).sum::<usize>() {
        return Err("the wrong amount was uploaded".into());
    }
    let copy = &bench.buffers(1, bytes.len())?[0];
    let guard = data.read_on(.., &bench.pool, &bench.stream)?;
    // SAFETY: both ranges are that long, and in use on this stream alone.
    unsafe { bench.stream.copy(copy.address(), guard.address(), bytes.len() as u64) }?;
    ensure_same(&copy.to_vec()?, bytes).map(|()| seconds)
}

fn time_raw_upload(bench: &Bench, bytes: &[u8]) -> Outcome<f64> {
    let raw = bench.driver.pin(bytes.len())?;
    // SAFETY: both are as long as the copy.
    unsafe { raw.start.copy_from(bytes.as_ptr(), bytes.len()) };
    // SAFETY: the source is as long as the buffer, and outlasts the timing unchanged.
    let upload = |buffers: &mut [_]| unsafe { bench.driver.upload(&mut buffers[0], raw.start) };
    bench.time_writing(RUNS, &mut bench.buffers(1, bytes.len())?, bytes, upload)
}

pub fn upload(bench: &Bench) -> Outcome<Value> {
    let (bytes, all) = (noise(256 * MIB), 0..256 * MIB);
    let ours = time_upload(bench, &mut on_host(bench, &bytes)?, &[all], &bytes)?;
    Ok(row("256 MiB `Synced` upload", "raw pinned copy", ours, time_raw_upload(bench, &bytes)?))
}

pub fn partial_upload(bench: &Bench) -> Outcome<Value> {
    let bytes = noise(GIB);
    let ranges: Vec<_> = (0..16).map(|index| index * GIB / 16..index * GIB / 16 + GIB / 1600).collect();
    let ours = time_upload(bench, &mut on_host(bench, &bytes)?, &ranges, &bytes)?;
    Ok(row("1% of a 1 GiB `Synced`, in 16 ranges", "a whole pinned copy", ours, time_raw_upload(bench, &bytes)?))
}

pub fn download(bench: &Bench) -> Outcome<Value> {
    const LEN: usize = 256 * MIB;
    let mut data = on_host(bench, &noise(LEN))?;
    let guard = data.overwrite_on(.., &bench.pool, &bench.stream)?;
    // SAFETY: the guard lends these bytes to the stream.
    unsafe { bench.stream.fill(guard.address(), LEN as u64, 7u8) }?;
    drop(guard);
    let ours = bench.time(RUNS, || {
        drop(data.write_on(.., &bench.pool, &bench.stream)?);
        Ok(data.read(..).map(drop)?)
    })?;
    ensure_same(&data.read(..)?, &vec![7; LEN])?;
    if data.stats().downloaded_bytes as usize != (RUNS + 1) * LEN {
        return Err("the wrong amount was downloaded".into());
    }
    let (raw, source) = (bench.driver.pin(LEN)?, &bench.buffers(1, LEN)?[0]);
    // SAFETY: the target is as long as the buffer, and is not used during the timing.
    let theirs = bench.time(RUNS, || unsafe { bench.driver.download(source, raw.start) })?;
    Ok(row("256 MiB `Synced` download", "raw pinned copy", ours, theirs))
}
