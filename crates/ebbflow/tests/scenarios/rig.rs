//! What the tests share: a checked simulator, and short ways to make pools and blocks.

use ebbflow::sim::{Sim, SimConfig};
use ebbflow::{Block, Device, Error, OutOfMemory, Pool, Result, Stream};
use std::fmt::Debug;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// Runs `test` on a simulator, and then checks that it saw no fault and got everything back.
pub fn on_sim(test: impl FnOnce(&Sim) + Send + 'static) {
    on_sim_with(|_| {}, test);
}

/// Like [`on_sim`], on a device that `adjust` describes.
pub fn on_sim_with(adjust: impl FnOnce(&mut SimConfig), test: impl FnOnce(&Sim) + Send + 'static) {
    let sim = sim_with(adjust);
    without_hanging(move || {
        test(&sim);
        sim.run_all();
        assert_eq!(sim.faults(), []);
        let left = sim.usage();
        assert_eq!((left.memory, left.addresses, left.pages, left.mappings, left.streams), (0, 0, 0, 0, 0), "{left:?}");
    });
}

pub fn sim_with(adjust: impl FnOnce(&mut SimConfig)) -> Sim {
    let mut config = SimConfig::default();
    adjust(&mut config);
    Sim::new(config)
}

/// Turns a deadlock, or a wait for a stream that stays stalled, into a failure.
pub fn without_hanging(test: impl FnOnce() + Send + 'static) {
    let (running, ended) = mpsc::channel::<()>();
    let thread = std::thread::spawn(move || {
        let _running = running;
        test();
    });
    assert_ne!(ended.recv_timeout(Duration::from_secs(120)), Err(RecvTimeoutError::Timeout), "the test hangs");
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

/// A pool that ignores the environment.
pub fn pool(device: &Device, settings: &str) -> Pool {
    Pool::with_config(device, &settings.parse().unwrap()).unwrap()
}

pub fn streams<const N: usize>(device: &Device) -> [Stream; N] {
    std::array::from_fn(|_| device.create_stream().unwrap())
}

pub fn write(sim: &Sim, stream: &Stream, block: &Block, byte: u8) {
    sim.write(stream, block.address(), block.len(), byte);
}

/// Queues a check whose failure is a fault, which [`on_sim`] reports.
pub fn expect(sim: &Sim, stream: &Stream, block: &Block, byte: u8) {
    sim.expect(stream, block.address(), block.len(), byte);
}

/// A new block with a write of `byte` queued on it.
#[track_caller]
pub fn filled(sim: &Sim, pool: &Pool, bytes: u64, stream: &Stream, byte: u8) -> Block {
    let block = pool.alloc(bytes, stream).unwrap();
    write(sim, stream, &block, byte);
    block
}

/// Allocates `count` blocks and frees every other one. The rest come with the byte that they hold.
pub fn checkerboard(sim: &Sim, pool: &Pool, count: usize, bytes: u64, stream: &Stream) -> Vec<(Block, u8)> {
    let all: Vec<_> = (0..count).map(|tag| (filled(sim, pool, bytes, stream, tag as u8), tag as u8)).collect();
    all.into_iter().skip(1).step_by(2).collect()
}

/// The account of a request that must have run out of memory, checked to add up.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T>) -> OutOfMemory {
    let Err(Error::OutOfMemory(report)) = result else { panic!("expected to run out of memory, got {result:?}") };
    assert_eq!(report.held, report.live + report.padding + report.cached + report.pending + report.withheld);
    assert!(report.largest_hole <= report.cached, "{report:?}");
    *report
}

#[track_caller]
pub fn assert_disjoint<'a>(blocks: impl IntoIterator<Item = &'a Block>) {
    let mut blocks: Vec<_> = blocks.into_iter().collect();
    blocks.sort_by_key(|block| block.address());
    for pair in blocks.windows(2) {
        assert!(pair[0].address() + pair[0].len() <= pair[1].address(), "{pair:?} overlap");
    }
}

pub fn borrowed(sim: &Sim, raw: usize) -> Stream {
    // SAFETY: the simulator reports the use of a dead handle as a fault.
    unsafe { Stream::borrow(sim.device(), raw) }
}
