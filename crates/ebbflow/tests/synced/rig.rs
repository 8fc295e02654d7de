//! A checked simulator with its pools and streams.

use crate::crowd::Tagged;
use ebbflow::sim::{Sim, SimConfig};
use ebbflow::{Config, DeviceGuard, HostPool, Pool, Stream, Synced};
use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

pub struct Rig {
    pub sim: Sim,
    pub pool: Pool,
    pub host: HostPool,
    pub a: Stream,
    pub b: Stream,
}

impl Rig {
    pub fn new(ordinal: u32) -> Self {
        Self::with(ordinal, "")
    }

    /// `settings` are the device pool's.
    pub fn with(ordinal: u32, settings: &str) -> Self {
        let mut config = SimConfig::default();
        config.ordinal = ordinal;
        let sim = Sim::new(config);
        let (device, config) = (sim.device(), Config::default());
        let (pool, host) = (
            Pool::with_config(device, &settings.parse().unwrap()).unwrap(),
            HostPool::pinned(device, &config).unwrap(),
        );
        Self { a: device.create_stream().unwrap(), b: device.create_stream().unwrap(), pool, host, sim }
    }

    /// A buffer that holds `byte` on the host.
    pub fn filled(&self, len: usize, byte: u8) -> Synced<u8> {
        let mut data = Synced::new(&self.host, len).unwrap();
        data.overwrite(..).unwrap().fill(byte);
        data
    }

    pub fn tagged(&self, bytes: usize, tag: u32) -> Tagged {
        Tagged::on_device(&self.host, &self.pool, &self.a, bytes, tag).unwrap()
    }

    pub fn write(&self, guard: &DeviceGuard<'_, u8>, byte: u8) {
        self.sim.write(guard.stream(), guard.address(), guard.len() as u64, byte);
    }

    /// Queues a check whose failure is a fault.
    pub fn expect(&self, guard: &DeviceGuard<'_, u8>, byte: u8) {
        self.sim.expect(guard.stream(), guard.address(), guard.len() as u64, byte);
    }

    /// Checks that there was no fault and that every block came back.
    pub fn finish(&self) {
        self.sim.run_all();
        assert_eq!(self.sim.faults(), []);
        self.host.trim().unwrap();
        assert_eq!((self.pool.stats().live_bytes, self.host.stats().live_bytes), (0, 0));
    }
}

/// Runs `test` on a rig, and turns a wait for a stream that stays stalled into a failure.
pub fn on_sim(test: impl FnOnce(&Rig) + Send + 'static) {
    on_sim_with("", test);
}

pub fn on_sim_with(settings: &str, test: impl FnOnce(&Rig) + Send + 'static) {
    let rig = Rig::with(0, settings);
    let (running, ended) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || {
        let _running = running;
        test(&rig);
        rig.finish();
    });
    assert_ne!(ended.recv_timeout(Duration::from_secs(60)), Err(RecvTimeoutError::Timeout), "the test hangs");
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

pub fn all(bytes: &[u8], byte: u8) -> bool {
    !bytes.is_empty() && bytes.iter().all(|&each| each == byte)
}

/// Runs `cases` seeded cases, unless `PROPTEST_CASES` asks for another number.
pub fn check_property<S: Strategy>(cases: u32, strategy: S, test: impl Fn(&S::Value)) {
    let mut config = ProptestConfig { failure_persistence: None, max_shrink_iters: 500, ..ProptestConfig::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = cases;
    }
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(&strategy, |value| {
        test(&value);
        Ok(())
    });
    result.unwrap();
}
