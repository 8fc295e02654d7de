//! Threads that race on the simulator, in schedules that shuttle chooses. `scripts/test-locks` runs them.
//!
//! A deadlock fails a test, and so does a driver call or another lock under a spin lock. Each race leaves enough
//! memory for all of its requests, so running out fails it too.

mod arrays;
mod blocks;
mod endings;
mod runtime;
mod watched;

use crate::sim::{Sim, SimConfig};
use crate::size::MIB;
use crate::sync::thread;
use crate::{Block, Config, Pool, Stream};
use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{FailurePersistence, Runner};

const SEED: u64 = 0x0ebb_f10e;
const PAGE: u64 = 2 * MIB;
/// Schedules of each kind. `EBBFLOW_SCHEDULES` asks for more.
const SCHEDULES: usize = 100;

#[derive(Clone)]
struct Rig {
    sim: Sim,
    pool: Pool,
}

/// Runs `test` on a fresh device, in schedules that switch threads at random and in ones that seldom switch.
fn explore_on(memory: u64, test: impl Fn(&Sim) + Clone + Send + Sync + 'static) {
    let count = std::env::var("EBBFLOW_SCHEDULES").map_or(SCHEDULES, |count| count.parse().unwrap());
    let run = move || {
        let sim = Sim::new(SimConfig { memory, ..SimConfig::default() });
        test(&sim);
        sim.run_all();
        assert_eq!(sim.faults(), []);
        let usage = sim.usage();
        assert_eq!((usage.memory, usage.addresses, usage.pinned, usage.streams), (0, 0, 0, 0), "something leaked");
    };
    let mut config = shuttle::Config::new();
    (config.stack_size, config.silence_warnings) = (MIB as usize / 4, true);
    config.failure_persistence = FailurePersistence::None;
    Runner::new(RandomScheduler::new_from_seed(SEED, count), config.clone()).run(run.clone());
    Runner::new(PctScheduler::new_from_seed(SEED, 4, 2 * count), config).run(run);
}

/// Explores `test` with a pool of each of these settings, and checks that all of its memory comes back.
fn explore(settings: &[&'static str], test: fn(&Rig)) {
    for &settings in settings {
        eprintln!("with {settings:?}");
        explore_on(1 << 30, move |sim| {
            let rig = Rig::new(sim, settings);
            test(&rig);
            assert_eq!(rig.pool.check().unwrap_or_default(), []);
            rig.pool.check_books();
            rig.pool.trim().unwrap();
            let stats = rig.pool.stats();
            assert_eq!((stats.live_bytes, stats.held_bytes), (0, 0));
            assert!(stats.peak_held_bytes <= stats.limit.unwrap_or(u64::MAX), "the limit was passed");
        });
    }
}

/// Runs each job on a thread of its own.
fn race(jobs: &[&(dyn Fn() + Sync)]) {
    thread::scope(|scope| jobs.iter().for_each(|job| drop(scope.spawn(job))));
}

/// A block and the byte that fills it.
struct Filled(Block, u8);

impl Rig {
    fn new(sim: &Sim, settings: &str) -> Self {
        let config: Config = settings.parse().unwrap();
        Self { sim: sim.clone(), pool: Pool::with_config(sim.device(), &config).unwrap() }
    }

    fn stream(&self) -> Stream {
        self.sim.device().create_stream().unwrap()
    }

    fn fill(&self, block: Block, stream: &Stream, byte: u8) -> Filled {
        self.sim.write(stream, block.address(), block.len(), byte);
        Filled(block, byte)
    }

    fn alloc(&self, bytes: u64, stream: &Stream, byte: u8) -> Filled {
        self.fill(self.pool.alloc(bytes, stream).unwrap(), stream, byte)
    }

    fn free(&self, Filled(block, byte): Filled, stream: &Stream) {
        self.sim.expect(stream, block.address(), block.len(), byte);
    }

    /// Has one block of each size in turn, on a new stream.
    fn churn(&self, sizes: &[u64], byte: u8) {
        let stream = self.stream();
        sizes.iter().for_each(|&bytes| self.free(self.alloc(bytes, &stream, byte), &stream));
    }
}
