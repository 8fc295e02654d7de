//! The figures of pools and devices.

use crate::rig::*;

#[test]
fn a_pool_counts_requested_bytes_and_what_the_driver_gave() {
    on_sim(|sim| {
        let (pool, stream) = (pool(sim.device(), "limit=1GiB"), sim.device().default_stream());
        let _kept = pool.alloc(1001, &stream).unwrap();
        drop(pool.alloc(8 * MIB, &stream).unwrap());
        let stats = pool.stats();
        assert_eq!((stats.live_bytes, stats.peak_live_bytes), (1001, 8 * MIB + 1001));
        assert_eq!((stats.allocations, stats.frees), (2, 1));
        assert_eq!((stats.held_bytes, stats.driver_calls), (sim.usage().memory, sim.calls(None)));
        assert_eq!(pool.available_bytes().unwrap(), GIB - 1001);

        pool.trim().unwrap();
        assert_eq!((pool.stats().held_bytes, pool.stats().peak_held_bytes), (2 * MIB, 10 * MIB));
        pool.reset_peaks();
        assert_eq!((pool.stats().peak_live_bytes, pool.stats().peak_held_bytes), (1001, 2 * MIB));
    });
}

#[test]
fn a_device_adds_up_its_pools() {
    on_sim(|sim| {
        let ([one, two], [stream]) = ([0; 2].map(|_| pool(sim.device(), "")), streams(sim.device()));
        let _kept = one.alloc(4 * MIB - 1, &stream).unwrap();
        let block = two.alloc(8 * MIB, &stream).unwrap();
        assert_eq!((one.stats().held_bytes, two.stats().held_bytes), (4 * MIB, 8 * MIB));
        let stats = sim.device().stats();
        assert_eq!((stats.live_bytes, stats.held_bytes, stats.driver_calls), (12 * MIB - 1, 12 * MIB, sim.calls(None)));
        assert_eq!(one.stats().driver_calls + two.stats().driver_calls + 1, stats.driver_calls, "the stream is ours");

        drop((block, two));
        let stats = sim.device().stats();
        assert_eq!((stats.live_bytes, stats.held_bytes, stats.peak_held_bytes), (4 * MIB - 1, 4 * MIB, 12 * MIB));
    });
}

#[test]
fn after_a_trim_the_pool_does_not_grow_back_to_an_old_peak() {
    for resets in [false, true] {
        on_sim(move |sim| {
            let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
            drop(pool.alloc(8 * GIB, &stream).unwrap());
            pool.trim().unwrap();
            if resets {
                pool.reset_peaks();
            }
            let _kept = checkerboard(sim, &pool, 32, 32 * MIB, &stream);
            let _gathered = pool.alloc(512 * MIB, &stream).unwrap();
            assert!(pool.stats().held_bytes <= GIB + 64 * MIB, "{:?}", pool.stats());
            assert_eq!(pool.stats().peak_live_bytes, if resets { GIB } else { 8 * GIB });
        });
    }
}
