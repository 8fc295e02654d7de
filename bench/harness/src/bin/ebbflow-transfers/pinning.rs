//! What pinned memory costs: to get, to hold, and to fork with.

use crate::{Bench, GIB, MIB, Outcome, row};
use serde_json::{Value, json};
use std::time::Instant;

const PEER: &str = "`cuMemHostAlloc`";
const FORKED: usize = 2 * GIB;

pub fn rows(bench: &Bench) -> Outcome<Vec<Value>> {
    let small = |mebibytes| pinning(bench, &format!("pinning {mebibytes} MiB"), mebibytes * MIB, 9);
    Ok(vec![
        small(2)?,
        small(8)?,
        small(64)?,
        pinning(bench, "pinning 2 GiB", FORKED, 3)?,
        forking(bench)?,
        waste(bench)?,
    ])
}

fn pinning(bench: &Bench, name: &str, len: usize, runs: usize) -> Outcome<Value> {
    let ours = bench.time(runs, || Ok(bench.pinned_pool()?.alloc(len as u64)?))?;
    Ok(row(name, PEER, ours, bench.time(runs, || bench.driver.pin(len))?))
}

fn forking(bench: &Bench) -> Outcome<Value> {
    // SAFETY: each allocation is that long and unused, and outlasts the call.
    let (ours, theirs) = unsafe {
        let ours = time_fork(bench.pinned_pool()?.alloc(FORKED as u64)?.as_ptr())?;
        (ours, time_fork(bench.driver.pin(FORKED)?.start)?)
    };
    Ok(row("a fork with 2 GiB pinned", PEER, ours, theirs))
}

/// The median seconds until the parent goes on. Each child must find the bytes that the parent wrote.
///
/// # Safety
/// `start` is valid for [`FORKED`] bytes, which nothing else uses.
unsafe fn time_fork(start: *mut u8) -> Outcome<f64> {
    // SAFETY: passed on to the caller.
    let bytes = unsafe {
        start.write_bytes(7, FORKED);
        std::slice::from_raw_parts(start, FORKED)
    };
    let mut seconds = [0.0; 3];
    for seconds in &mut seconds {
        let (before, mut status) = (Instant::now(), -1);
        // SAFETY: the child only reads and exits.
        let child = unsafe { libc::fork() };
        if child == 0 {
            // SAFETY: takes no pointer.
            unsafe { libc::_exit(bytes.iter().step_by(MIB).any(|&byte| byte != 7).into()) };
        }
        *seconds = before.elapsed().as_secs_f64();
        // SAFETY: writes one integer.
        if child < 0 || unsafe { libc::waitpid(child, &mut status, 0) } != child || status != 0 {
            return Err("a forked child could not read the pinned bytes".into());
        }
    }
    seconds.sort_by(f64::total_cmp);
    Ok(seconds[1])
}

fn waste(bench: &Bench) -> Outcome<Value> {
    let host = bench.pinned_pool()?;
    let _blocks = (0..28).map(|_| host.alloc(259 * MIB as u64 / 2)).collect::<Result<Vec<_>, _>>()?;
    let stats = host.stats();
    Ok(
        json!({ "name": "pinned held ÷ live, 28 × 129.5 MiB", "ratio": stats.held_bytes as f64 / stats.live_bytes as f64 }),
    )
}
