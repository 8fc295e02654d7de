//! Pools that map no pages.

use crate::rig::*;
use ebbflow::sim::Call;
use ebbflow::{Amount, Cause, Mode};

#[test]
fn chunks_are_split_merged_and_released_without_mapping() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "mode=chunks"), streams(sim.device()));
        let whole = pool.alloc(64 * MIB, &stream).unwrap().address();
        let parts = [0; 4].map(|_| filled(sim, &pool, 16 * MIB, &stream, 1));
        assert_disjoint(&parts);
        let region = parts[1].region().unwrap();
        assert_eq!((region.base, region.len, region.base + region.offset), (whole, 64 * MIB, parts[1].address()));
        drop(parts);
        assert_eq!(pool.alloc(64 * MIB, &stream).unwrap().address(), whole);
        assert_eq!(sim.calls(Some(Call::AllocChunk)), 1);

        pool.set_limit(Some(Amount::Bytes(96 * MIB))).unwrap();
        filled(sim, &pool, 96 * MIB, &stream, 2);
        assert_eq!((pool.mode(), pool.stats().peak_held_bytes), (Mode::Chunks, 96 * MIB));
        assert_eq!(sim.calls(Some(Call::ReserveAddresses)), 0);
    });
}

#[test]
fn holes_in_a_chunk_cannot_be_gathered_and_the_error_says_why() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "mode=chunks,limit=64MiB,reserve=64MiB"), streams(sim.device()));
        let _kept = checkerboard(sim, &pool, 4, 16 * MIB, &stream);
        let report = refused(pool.alloc(32 * MIB, &stream));
        assert_eq!((report.cause, report.largest_hole), (Cause::Fragmented, 16 * MIB));
    });
}

#[test]
fn with_pooling_off_each_block_is_one_allocation_of_its_exact_size() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "mode=off"), streams(sim.device()));
        for (round, bytes) in (1..).zip([1, 1000, 1000, 3 * MIB + 1]) {
            let block = filled(sim, &pool, bytes, &stream, 1);
            assert_eq!((sim.usage().memory, sim.calls(Some(Call::AllocChunk))), (bytes, round));
            stream.synchronize().unwrap();
            drop(block);
            assert_eq!(sim.usage().memory, 0);
        }
    });
}

#[test]
fn with_pooling_off_a_block_outlasts_the_work_queued_on_it() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "mode=off,limit=8MiB"), streams(sim.device()));
        for byte in 0..10 {
            expect(sim, &stream, &filled(sim, &pool, 8 * MIB, &stream, byte), byte);
            assert_eq!(sim.usage().memory, 8 * MIB);
        }
    });
}
