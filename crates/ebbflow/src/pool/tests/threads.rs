//! Many threads on one pool near its limit, under the simulator's race check.

use crate::sim::{Sim, SimConfig};
use crate::size::MIB;
use crate::{Amount, Block, Config, Contents, Error, Mode, Pool};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

const THREADS: u64 = 6;
const BLOCKS: usize = 4;
const LARGEST: u64 = 24 * MIB;

fn churn(sim: &Sim, pool: &Pool, thread: u8) {
    let mut random = TestRng::from_seed(RngAlgorithm::ChaCha, &[thread; 32]);
    let stream = sim.device().create_stream().unwrap();
    let mut blocks: [Option<Block>; BLOCKS] = Default::default();
    for round in 0..1500 {
        let slot = &mut blocks[random.next_u32() as usize % BLOCKS];
        if let Some(block) = slot.take() {
            sim.expect(&stream, block.address(), block.len(), thread);
        }
        let bytes = 1 + random.next_u64() % if round % 3 == 0 { MIB } else { LARGEST };
        let block = slot.insert(pool.alloc(bytes, &stream).unwrap());
        sim.write(&stream, block.address(), bytes, thread);
        match random.next_u32() % 100 {
            0 => assert!(pool.trim().is_ok()),
            1..30 => sim.run(&stream, 8),
            _ => {}
        }
    }
}

#[test]
fn threads_share_a_tight_pool_without_races_or_false_failures() {
    for (mode, slack) in [(Mode::Pages, 64 * MIB), (Mode::Chunks, 1024 * MIB)] {
        let sim = Sim::new(SimConfig::default());
        let limit = THREADS * BLOCKS as u64 * LARGEST * 3 / 4 + slack;
        let config = Config { limit: Some(Amount::Bytes(limit)), mode: Some(mode), ..Config::default() };
        let pool = Pool::with_config(sim.device(), &config).unwrap();
        std::thread::scope(|scope| {
            for thread in 0..THREADS as u8 {
                let (sim, pool) = (&sim, &pool);
                scope.spawn(move || churn(sim, pool, thread));
            }
        });
        pool.check_books();
        assert!(pool.stats().peak_held_bytes <= limit);
        drop(pool);
        assert_eq!((sim.faults(), sim.usage().memory), (vec![], 0));
    }
}

#[test]
fn threads_allocate_and_free_while_others_sleep_and_wake() {
    let sim = Sim::new(SimConfig::default());
    let pool = Pool::with_config(sim.device(), &Config::default()).unwrap();
    let (scratch, stream) = (pool.tag("scratch", Contents::Discard).unwrap(), sim.device().create_stream().unwrap());
    let kept = pool.alloc(1000, &stream).unwrap();
    sim.write(&stream, kept.address(), kept.len(), 7);
    let allocate = || {
        let (stream, mut blocks) = (sim.device().create_stream().unwrap(), [const { None }; BLOCKS]);
        for round in 0..2000 {
            let (large, small) = (|| scratch.alloc((1 + round % 7) * 3 * MIB, &stream), || pool.alloc(512, &stream));
            match if round % 3 == 0 { small() } else { large() } {
                Ok(block) => blocks[round as usize % BLOCKS] = Some(block),
                Err(Error::PagesDropped) => std::thread::yield_now(),
                Err(error) => panic!("{error}"),
            }
        }
    };
    #[allow(unsafe_code)]
    // SAFETY: no block is used until the threads have ended.
    let nap = || (0..40).for_each(|_| unsafe { pool.sleep() }.and_then(|()| pool.wake()).unwrap());
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(allocate);
            scope.spawn(nap);
        }
    });
    pool.check_books();
    sim.expect(&stream, kept.address(), kept.len(), 7);
    drop((kept, scratch, pool));
    assert_eq!((sim.faults(), sim.usage().memory, sim.usage().pinned), (vec![], 0, 0));
}
