//! What does not fit on the device goes to host pages.

use crate::rig::*;
use ebbflow::sim::{Call, Failure};
use ebbflow::{Contents, Device, Error, HostPool, Pool, Synced, Verdict};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const SMALL_CARD: &str = "limit=64MiB,overflow=128MiB";

fn on_host(pool: &Pool) -> u64 {
    pool.stats().overflow_bytes
}

#[test]
fn a_request_gets_host_pages_for_what_it_lacks_and_no_more() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), SMALL_CARD), streams(sim.device()));
        let kept = checkerboard(sim, &pool, 6, 8 * MIB, &stream);
        assert_eq!(pool.stats().overflow_held_bytes, 0);
        let large = filled(sim, &pool, 100 * MIB, &stream, 9);
        assert_eq!((on_host(&pool), pool.stats().peak_held_bytes), (60 * MIB, 64 * MIB));
        kept.iter().for_each(|(block, byte)| expect(sim, &stream, block, *byte));
        expect(sim, &stream, &large, 9);
        drop(large);
        assert_eq!((on_host(&pool), pool.stats().peak_overflow_bytes), (0, 60 * MIB));
    });
}

#[test]
fn a_spike_leaves_no_lasting_slowness_and_its_repeats_make_no_pages() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), SMALL_CARD), streams(sim.device()));
        let _weights = pool.alloc(20 * MIB, &stream).unwrap();
        let step = |bytes| {
            let _blocks = [bytes, 3 * MIB, bytes].map(|bytes| filled(sim, &pool, bytes, &stream, 1));
            on_host(&pool)
        };
        let spike = step(50 * MIB);
        let pages = (sim.calls(Some(Call::CreatePage)), sim.calls(Some(Call::Map)));
        for _ in 0..5 {
            assert_eq!((step(20 * MIB), step(50 * MIB)), (0, spike));
        }
        assert_eq!((sim.calls(Some(Call::CreatePage)), sim.calls(Some(Call::Map))), pages);
        pool.trim().unwrap();
        assert_eq!((pool.stats().overflow_held_bytes, sim.usage().on_host), (0, 0));
    });
}

#[test]
fn small_blocks_keep_a_place_on_the_device_and_so_does_the_driver() {
    for settings in ["limit=1GiB,overflow=4GiB", "overflow=4GiB"] {
        on_sim_with(
            |device| device.memory = 2 * GIB,
            move |sim| {
                let (pool, [stream]) = (pool(sim.device(), settings), streams(sim.device()));
                let _large: Vec<_> = (0..48).map(|_| pool.alloc(64 * MIB, &stream).unwrap()).collect();
                let before = on_host(&pool);
                let _small: Vec<_> = (0..1000).map(|_| pool.alloc(10 * KIB, &stream).unwrap()).collect();
                assert!(before > GIB && on_host(&pool) == before && sim.occupy(32 * MIB));
                assert!(pool.available_bytes().unwrap() < 32 * MIB);
            },
        );
    }
}

#[test]
fn every_other_remedy_comes_first() {
    on_sim(|sim| {
        let (pool, [one, other]) = (pool(sim.device(), SMALL_CARD), streams(sim.device()));
        let calls = Arc::new(AtomicUsize::new(0));
        let counter = calls.clone();
        let _hook = pool.on_out_of_memory(move |_| (counter.fetch_add(1, Relaxed), Verdict::Pass).1);
        drop(filled(sim, &pool, 60 * MIB, &one, 1));
        drop(filled(sim, &pool, 60 * MIB, &other, 2));
        let host = HostPool::pinned(sim.device(), &Default::default()).unwrap();
        let mut array = Synced::<u8>::new(&host, 8 << 20).unwrap();
        drop(array.write_on(.., &pool, &one).unwrap());
        let _block = filled(sim, &pool, 60 * MIB, &other, 3);
        assert_eq!((pool.stats().peak_overflow_bytes, calls.load(Relaxed)), (0, 0));
        filled(sim, &pool, 60 * MIB, &other, 4);
        assert_eq!((pool.stats().peak_overflow_bytes, calls.load(Relaxed)), (56 * MIB, 1));
        refused(pool.alloc(GIB, &other));
        assert_eq!(calls.load(Relaxed), 2);
    });
}

#[test]
fn spilling_and_overflow_together_serve_what_neither_could() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=64MiB,overflow=32MiB"), streams(sim.device()));
        let _fixed = pool.alloc(30 * MIB, &stream).unwrap();
        let data = Synced::<u8>::new(&HostPool::plain(&Default::default()).unwrap(), 30 << 20).unwrap();
        drop(data.read_on(.., &pool, &stream).unwrap());
        refused(pool.alloc(80 * MIB, &stream));
        assert_eq!(data.stats().spills, 0);
        let _large = pool.alloc(48 * MIB, &stream).unwrap();
        assert!(data.stats().spills == 1 && on_host(&pool) < 16 * MIB);
    });
}

#[test]
fn host_pages_pass_between_streams_and_arenas_only_after_their_work() {
    on_sim(|sim| {
        let (pool, [one, other]) = (pool(sim.device(), SMALL_CARD), streams(sim.device()));
        let arena = pool.arena().unwrap();
        for byte in 0..3 {
            expect(sim, &one, &filled(sim, &pool, 190 * MIB, &one, byte), byte);
            write(sim, &other, &arena.alloc(190 * MIB, &other).unwrap(), 7);
        }
    });
}

#[test]
fn past_the_cap_or_the_hosts_memory_the_error_accounts_for_both_memories() {
    for (settings, host) in
        [(SMALL_CARD, GIB), ("limit=64MiB,overflow=auto", 146 * MIB), ("limit=64MiB,overflow=1TiB", 140 * MIB)]
    {
        on_sim_with(
            |device| device.host_memory = Some(host),
            move |sim| {
                let (pool, [stream]) = (pool(sim.device(), settings), streams(sim.device()));
                let _live = pool.alloc(164 * MIB, &stream).unwrap();
                let report = refused(pool.alloc(40 * MIB, &stream));
                assert_eq!((report.live, report.overflow_live), (64 * MIB, 100 * MIB));
                assert!(report.to_string().contains("with 100.00 MiB live"), "{report}");
                pool.alloc(20 * MIB, &stream).unwrap();
            },
        );
    }
}

#[test]
fn a_cap_beyond_the_hosts_memory_counts_as_all_of_it() {
    on_sim_with(
        |device| device.host_memory = Some(GIB),
        |sim| {
            let settings = format!("limit=64MiB,overflow={}", u64::MAX);
            let (pool, [stream]) = (pool(sim.device(), &settings), streams(sim.device()));
            let _live = pool.alloc(100 * MIB, &stream).unwrap();
            assert_eq!(on_host(&pool), 36 * MIB);
            assert_eq!(refused(pool.alloc(1 << 61, &stream)).overflow_limit, Some(GIB));
        },
    );
}

#[test]
fn a_request_with_too_few_addresses_for_both_memories_is_refused_and_does_not_hang() {
    on_sim_with(
        |device| device.largest_reservation = 32 * MIB,
        |sim| {
            let (pool, [stream]) = (pool(sim.device(), "limit=24MiB,overflow=20MiB"), streams(sim.device()));
            refused(pool.alloc(40 * MIB, &stream));
            pool.alloc(30 * MIB, &stream).unwrap();
        },
    );
}

#[test]
fn an_error_names_the_setting_only_where_it_would_help() {
    on_sim(|sim| {
        let [stream] = streams(sim.device());
        let names_it =
            |settings| refused(pool(sim.device(), settings).alloc(GIB, &stream)).to_string().contains("overflow=auto");
        assert!(names_it("limit=64MiB") && !names_it("limit=64MiB,mode=chunks"));
    });
}

#[test]
fn a_pool_that_cannot_overflow_says_so_at_the_start() {
    let (usual, without) = (sim_with(|_| {}), sim_with(|device| device.host_memory = None));
    for (device, more) in [(usual.device(), "mode=chunks"), (without.device(), ""), (&Device::host(), "")] {
        let error = Pool::with_config(device, &format!("overflow=1GiB,{more}").parse().unwrap()).unwrap_err();
        assert!(matches!(error, Error::Setting { key, .. } if key == "overflow"));
    }
    HostPool::pinned(usual.device(), &SMALL_CARD.parse().unwrap()).unwrap();
}

#[test]
fn a_graph_keeps_its_host_pages() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), SMALL_CARD), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let capture = arena.begin_capture(Some(&stream)).unwrap();
        sim.begin_capture(&stream);
        expect(sim, &stream, &filled(sim, &pool, 100 * MIB, &stream, 1), 1);
        let graph = sim.end_capture(&stream);
        drop(capture);
        let other = filled(sim, &pool, 50 * MIB, &stream, 2);
        pool.trim().unwrap();
        sim.launch(&graph, &stream);
        expect(sim, &stream, &other, 2);
    });
}

#[test]
fn sleeping_and_exporting_refuse_a_block_on_the_host_by_name() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), SMALL_CARD), streams(sim.device()));
        let tag = pool.tag("weights", Contents::Discard).unwrap();
        let block = tag.alloc(100 * MIB, &stream).unwrap();
        assert!(pool.tags().iter().all(|tag| tag.asleep_bytes == 0), "{:?}", pool.tags());
        assert_eq!(pool.tags().iter().map(|tag| tag.overflow_bytes).collect::<Vec<_>>(), [0, 36 * MIB]);
        // SAFETY: no work uses the block.
        let sleep = || unsafe { pool.sleep_tags(&["weights"]) };
        for error in [sleep().unwrap_err(), block.export().map(drop).unwrap_err()] {
            assert!(error.to_string().contains("overflowed"), "{error}");
        }
        drop(block);
        sleep().unwrap();
        assert_eq!((sim.usage().memory, sim.usage().on_host), (0, 0));
    });
}

#[test]
fn debug_mode_guards_a_block_on_the_host() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=4MiB,overflow=8MiB,debug=true"), streams(sim.device()));
        let block = pool.alloc(6 * MIB, &stream).unwrap();
        sim.write(&stream, block.address() + block.len(), 1, 0);
        assert!(on_host(&pool) > 0 && pool.check().unwrap().len() == 1);
    });
}

#[test]
fn any_driver_call_may_fail_on_the_way() {
    for skip in 0..80 {
        on_sim(move |sim| {
            let (pool, [stream]) = (pool(sim.device(), "limit=16MiB,overflow=16MiB"), streams(sim.device()));
            sim.fail_after(None, skip, Failure::Error);
            drop(pool.alloc(24 * MIB, &stream));
            sim.cancel_failure();
            let block = filled(sim, &pool, 24 * MIB, &stream, 1);
            expect(sim, &stream, &block, 1);
            assert_eq!(on_host(&pool), 8 * MIB);
        });
    }
}

#[test]
fn at_the_cap_the_scraps_of_both_memories_count() {
    const FREE_THE_FIRST: u64 = 0;
    // Each ends with both memories full to the last byte.
    for sizes in [&[7, 5][..], &[3, 9], &[4, 4, 3, FREE_THE_FIRST, 5], &[3, 5, FREE_THE_FIRST, 7]] {
        on_sim(move |sim| {
            let (pool, [stream]) = (pool(sim.device(), "limit=8MiB,overflow=4MiB"), streams(sim.device()));
            let mut live = Vec::new();
            for (byte, &size) in (1..).zip(sizes) {
                match size {
                    FREE_THE_FIRST => drop(live.remove(0)),
                    _ => live.push((filled(sim, &pool, size * MIB, &stream, byte), byte)),
                }
            }
            live.iter().for_each(|(block, byte)| expect(sim, &stream, block, *byte));
            assert_eq!((pool.stats().live_bytes, on_host(&pool)), (12 * MIB, 4 * MIB), "{sizes:?}");
            refused(pool.alloc(1, &stream));
        });
    }
}
