//! Free memory that exists only as separate holes.

use crate::rig::*;
use ebbflow::sim::Call;

#[test]
fn scattered_holes_serve_one_large_block_without_moving_live_data() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=1GiB"), streams(sim.device()));
        let kept = checkerboard(sim, &pool, 32, 32 * MIB, &stream);
        let large = filled(sim, &pool, 256 * MIB, &stream, 0xEE);
        let rest = filled(sim, &pool, 256 * MIB, &stream, 0xDD);

        kept.iter().for_each(|(block, tag)| expect(sim, &stream, block, *tag));
        expect(sim, &stream, &large, 0xEE);
        expect(sim, &stream, &rest, 0xDD);
        assert!(pool.stats().pages_remapped > 0);
        assert_eq!(pool.stats().peak_held_bytes, GIB);
        assert_eq!((sim.calls(Some(Call::Work)), sim.calls(Some(Call::WaitOnHost))), (0, 0), "no copy, no wait");
    });
}

#[test]
fn holes_that_end_inside_pages_are_gathered_around_their_neighbours() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=256MiB"), streams(sim.device()));
        let kept = checkerboard(sim, &pool, 12, 21 * MIB + 512, &stream);
        let large = filled(sim, &pool, 90 * MIB + 1, &stream, 0xEE);
        kept.iter().for_each(|(block, tag)| expect(sim, &stream, block, *tag));
        expect(sim, &stream, &large, 0xEE);
        assert!(pool.stats().pages_remapped > 0);
    });
}

#[test]
fn gathering_leaves_old_addresses_to_the_work_still_queued_on_them() {
    on_sim(|sim| {
        let (pool, [first, second]) = (pool(sim.device(), "limit=96MiB"), streams(sim.device()));
        let [a, b, c] = [1, 2, 3].map(|byte| filled(sim, &pool, 32 * MIB, &first, byte));
        let stall = sim.stall(&first);
        expect(sim, &first, &a, 1);
        expect(sim, &first, &c, 3);
        drop((a, c));

        let gathered = filled(sim, &pool, 64 * MIB, &second, 9);
        pool.trim_idle().unwrap();
        sim.run_all();
        assert!(!second.fence().unwrap().has_passed().unwrap(), "the fill waits for the reads");
        assert_eq!(sim.calls(Some(Call::Unmap)), 0);

        drop(stall);
        expect(sim, &second, &gathered, 9);
        expect(sim, &first, &b, 2);
    });
}

#[test]
fn a_repeated_gather_reuses_its_mapping() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=256MiB"), streams(sim.device()));
        let _kept = checkerboard(sim, &pool, 8, 32 * MIB, &stream);
        drop(filled(sim, &pool, 128 * MIB, &stream, 0));
        let (maps, addresses) = (sim.calls(Some(Call::Map)), pool.stats().address_bytes);
        for round in 0..50 {
            drop([0; 4].map(|_| filled(sim, &pool, 32 * MIB, &stream, round)));
            expect(sim, &stream, &filled(sim, &pool, 128 * MIB, &stream, round), round);
        }
        assert_eq!((sim.calls(Some(Call::Map)), pool.stats().address_bytes), (maps, addresses));
    });
}

#[test]
fn pages_freed_by_small_blocks_serve_a_large_one_and_back() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=32MiB"), streams(sim.device()));
        for _ in 0..3 {
            drop([0; 128].map(|_| filled(sim, &pool, 256 * KIB, &stream, 1)));
            drop(filled(sim, &pool, 32 * MIB, &stream, 2));
        }
        assert_eq!(pool.stats().peak_held_bytes, 32 * MIB);
    });
}
