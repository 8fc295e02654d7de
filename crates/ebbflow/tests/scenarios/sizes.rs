//! Sizes and alignments at the edges.

use crate::rig::*;
use ebbflow::{Buffer, Device, Error};

#[test]
fn impossible_requests_fail_without_flushing_the_cache() {
    for settings in ["", "mode=chunks"] {
        on_sim(move |sim| {
            let (pool, [stream]) = (pool(sim.device(), settings), streams(sim.device()));
            drop([KIB, 64 * MIB].map(|bytes| pool.alloc(bytes, &stream).unwrap()));
            let held = sim.usage().memory;

            for bytes in [u64::MAX - 3, u64::MAX, u64::MAX - 511, 1 << 63] {
                for result in
                    [pool.alloc(bytes, &stream), pool.alloc_idle(bytes), pool.alloc_aligned(bytes, MIB, &stream)]
                {
                    assert!(matches!(result, Err(Error::TooLarge { requested, .. }) if requested == bytes.into()));
                }
            }
            assert!(matches!(pool.alloc_aligned(1, 1 << 63, &stream), Err(Error::TooLarge { .. })));
            assert!(matches!(Buffer::<u64>::zeroed(&pool, usize::MAX / 8 + 2, &stream), Err(Error::TooLarge { .. })));
            for alignment in [0, 3, u64::MAX] {
                assert!(matches!(pool.alloc_aligned(1, alignment, &stream), Err(Error::InvalidArgument(_))));
            }
            refused(pool.alloc(1 << 60, &stream));
            assert_eq!((sim.usage().memory, pool.stats().allocations), (held, 2));
        });
    }
}

#[test]
fn zero_bytes_give_an_empty_block_that_costs_nothing() {
    on_sim(|sim| {
        let (pool, stream) = (pool(sim.device(), "limit=0"), sim.device().default_stream());
        let mut block = pool.alloc(0, &stream).unwrap();
        assert_eq!((block.is_empty(), block.address(), block.region()), (true, 0, None));
        block.mark_used_on(&stream).unwrap();
        block.free_on(&stream).unwrap();
        assert_eq!((sim.calls(None), pool.stats().allocations, pool.stats().frees), (0, 0, 0));
    });
}

fn check_alignment(device: &Device, settings: &str) {
    let (pool, streams) = (pool(device, settings), streams::<2>(device));
    let mut blocks = Vec::new();
    for (bytes, stream) in [1, 255, 1_000_001, 1_000_001, MIB + 1, 513].into_iter().zip(streams.iter().cycle()) {
        blocks.push(pool.alloc(bytes, stream).unwrap());
        for alignment in [1, 4 * KIB, 4 * MIB] {
            let block = pool.alloc_aligned(bytes, alignment, stream).unwrap();
            assert_eq!((block.address() % alignment, block.len()), (0, bytes));
            blocks.push(block);
        }
    }
    assert!(blocks.iter().all(|block| block.address().is_multiple_of(256)));
    assert_disjoint(&blocks);
}

#[test]
fn every_address_is_aligned_whatever_came_before() {
    for settings in ["", "mode=chunks", "mode=off", "reserve=1000001", "reserve=3000001,mode=chunks"] {
        on_sim(move |sim| check_alignment(sim.device(), settings));
        check_alignment(&Device::host(), settings);
    }
}
