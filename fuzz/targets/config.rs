//! The text of `EBBFLOW_CONF`, and a pool with those settings. The first byte chooses the device.
#![no_main]

use ebbflow::sim::{Sim, SimConfig};
use ebbflow::{Config, Error, Pool};
use ebbflow_fuzz::{assert_clean, scratch};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

fn device(choice: u8) -> Sim {
    let mut config = SimConfig::default();
    config.memory = [0, 3 << 20, 100_000_001, 1 << 30][usize::from(choice % 4)];
    config.page_size = config.page_size.filter(|_| choice & 4 == 0);
    config.largest_block = if choice & 8 == 0 { config.largest_block } else { 16 << 20 };
    config.address_space = if choice & 16 == 0 { config.address_space } else { 64 << 20 };
    Sim::new(config)
}

fn exercise(pool: &Pool, sim: &Sim) {
    let stream = sim.device().create_stream().unwrap();
    let mut last = None;
    for bytes in [1, 5 << 20, 70_000, 40 << 20] {
        match pool.alloc(bytes, &stream) {
            Ok(block) => sim.write(&stream, last.insert(block).address(), bytes, 1),
            Err(error @ (Error::OutOfMemory(_) | Error::TooLarge { .. })) => drop(error.to_string()),
            Err(error) => panic!("{error}"),
        }
    }
    pool.available_bytes().unwrap();
    let stats = pool.stats();
    assert!(stats.peak_held_bytes <= stats.limit.unwrap_or(u64::MAX));
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    static RECORDINGS: AtomicU64 = AtomicU64::new(0);
    let [choice, text @ ..] = bytes else { return };
    let mut config: Config = match String::from_utf8_lossy(text).parse() {
        Ok(config) => config,
        Err(error) => return assert!(matches!(error, Error::Setting { .. }), "{error}"),
    };
    // The fuzzer never names a file. Each recording also starts a thread, so only some runs have one.
    let number = config.record.take().map(|_| RECORDINGS.fetch_add(1, Relaxed)).filter(|number| number % 64 == 0);
    config.record = number.map(|number| scratch(&format!("{number}.csv")));
    // Its thread could outlive the run with the pool in hand.
    config.idle_after = None;

    let sim = device(*choice);
    match Pool::with_config(sim.device(), &config) {
        Ok(pool) => exercise(&pool, &sim),
        Err(Error::Setting { .. } | Error::Unsupported(_) | Error::OutOfMemory(_)) => {}
        Err(error) => panic!("{error}"),
    }
    assert_clean(&sim);
    if let Some(path) = config.record.filter(|path| path.exists()) {
        std::fs::remove_file(path.with_extension("csv.notes")).and(std::fs::remove_file(path)).unwrap();
    }
});
