//! Sleeping and waking: a pool, its tags, or one arena.

use crate::rig::*;
use ebbflow::sim::{Call, Failure, Sim};
use ebbflow::{
    Amount, Arena, Block, Config, Contents, Device, Error, HostPool, Pool, Result, Stream, Synced, TagStats,
};

fn sleep(arena: &Arena) -> Result<()> {
    // SAFETY: the simulator reports a use of memory that is gone as a fault.
    unsafe { arena.drop_pages() }
}

/// With no names, the whole pool.
fn sleep_tags(pool: &Pool, names: &[&str]) -> Result<()> {
    // SAFETY: as above.
    unsafe { if names.is_empty() { pool.sleep() } else { pool.sleep_tags(names) } }
}

fn stats_of(pool: &Pool, name: &str) -> TagStats {
    pool.tags().into_iter().find(|tag| tag.name == name).unwrap()
}

/// Kept, discarded, gathered and small blocks, each with the byte that it holds after a wake. Needs a limit of 26 MiB.
fn mixture(sim: &Sim, pool: &Pool, stream: &Stream) -> Vec<(Block, u8)> {
    let mut blocks = vec![(filled(sim, pool, 1000, stream, 9), 9)];
    let _route = pool.tag("cache", Contents::Discard).unwrap().route_thread().unwrap();
    blocks.extend(checkerboard(sim, pool, 6, 4 * MIB, stream).into_iter().map(|(block, _)| (block, 0)));
    blocks.push((filled(sim, pool, 8 * MIB, stream, 8), 0));
    assert!(pool.stats().pages_remapped > 0);
    blocks
}

#[test]
fn sleep_and_wake_keep_track_of_state() {
    on_sim_with(
        |config| config.memory = 8 * GIB,
        |sim| {
            let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
            let in_tag = |name, contents, bytes| {
                let _route = pool.tag(name, contents).unwrap().route_stream(&stream).unwrap();
                [1, 2].map(|byte| filled(sim, &pool, bytes, &stream, byte))
            };
            // The simulator really copies what is kept, so that part is small.
            let [weights, spare] = in_tag("weights", Contents::Keep, 8 * MIB);
            let cache = in_tag("cache", Contents::Discard, 2 * GIB);
            assert_eq!(weights.tag().as_deref(), Some("weights"));

            (0..2).for_each(|_| sleep_tags(&pool, &[]).unwrap());
            assert_eq!((pool.stats().held_bytes, sim.usage().memory, sim.usage().pinned), (0, 0, 16 * MIB));
            assert!(pool.tags().iter().all(|tag| tag.is_asleep) && weights.is_asleep());
            assert_eq!(stats_of(&pool, "weights").saved_bytes, 16 * MIB);
            assert_eq!((stats_of(&pool, "cache").saved_bytes, stats_of(&pool, "cache").asleep_bytes), (0, 4 * GIB));
            assert!(matches!(pool.alloc(1, &stream), Err(Error::PagesDropped)));
            drop(spare);

            assert!(sim.occupy(7 * GIB));
            assert_eq!(refused(pool.wake()).requested, 4 * GIB + 8 * MIB);
            assert!(sim.usage().memory == 0 && weights.is_asleep() && sim.occupy(0));
            pool.wake().unwrap();
            let calls = sim.calls(None);
            pool.wake().unwrap();
            assert_eq!((sim.calls(None), sim.usage().memory, sim.usage().pinned), (calls, 4 * GIB + 8 * MIB, 0));
            expect(sim, &stream, &weights, 1);
            cache.iter().for_each(|block| expect(sim, &stream, block, 0));
        },
    );
}

#[test]
fn tags_sleep_and_wake_apart() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let tag = || pool.tag("weights", Contents::Keep).unwrap();
        let (first, second) = (tag(), tag());
        let blocks = [first.alloc(1000, &stream).unwrap(), second.alloc(1000, &stream).unwrap()];
        assert_eq!(pool.stats().held_bytes, 2 * MIB);
        blocks.iter().for_each(|block| write(sim, &stream, block, 1));
        drop((first, second));
        assert!(matches!(pool.tag("weights", Contents::Discard), Err(Error::InvalidArgument(_))));
        assert!(matches!(sleep_tags(&pool, &["weights", "wieghts"]), Err(Error::InvalidArgument(_))));

        sleep_tags(&pool, &["weights"]).unwrap();
        assert_eq!(stats_of(&pool, "weights").saved_bytes, 2048);
        assert!(matches!(tag().alloc(1, &stream), Err(Error::PagesDropped)));
        let plain = filled(sim, &pool, 1000, &stream, 2);
        sleep_tags(&pool, &[Pool::UNTAGGED]).unwrap();
        pool.wake_tags(&["weights"]).unwrap();
        assert!(plain.is_asleep() && plain.tag().is_none());
        blocks.iter().for_each(|block| expect(sim, &stream, block, 1));
        pool.wake().unwrap();
        expect(sim, &stream, &plain, 2);
    });
}

#[test]
fn a_graph_joins_its_tag_and_finds_its_free_memory_as_it_left_it() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let _route = pool.tag("graphs", Contents::Keep).unwrap().route_stream(&stream).unwrap();
        let arena = pool.arena().unwrap();
        let capture = arena.begin_capture(Some(&stream)).unwrap();
        sim.begin_capture(&stream);
        let address = filled(sim, &pool, 4 * MIB, &stream, 5).address();
        let graph = sim.end_capture(&stream);
        assert!(matches!(sleep_tags(&pool, &[]), Err(Error::Capturing(_))));
        drop(capture);
        sim.launch(&graph, &stream);

        sleep_tags(&pool, &["graphs"]).unwrap();
        assert_eq!(sim.usage().memory, 0);
        assert!(matches!(pool.arena().unwrap().begin_capture(Some(&stream)), Err(Error::PagesDropped)));
        pool.trim().unwrap();
        pool.wake().unwrap();
        expect(sim, &stream, &arena.alloc_at(address, 4 * MIB, &stream).unwrap(), 5);
        sim.launch(&graph, &stream);
    });
}

#[test]
fn whichever_call_fails_a_sleep_or_a_wake_happens_whole_or_not_at_all() {
    for (failure, waking) in [Failure::Error, Failure::OutOfMemory].into_iter().flat_map(|f| [(f, false), (f, true)]) {
        on_sim(move |sim| {
            let mut refusals = 0;
            for skip in 0.. {
                let (pool, [stream]) = (pool(sim.device(), "limit=26MiB"), streams(sim.device()));
                let blocks = mixture(sim, &pool, &stream);
                if waking {
                    sleep_tags(&pool, &[]).unwrap();
                }
                sim.fail_after(None, skip, failure);
                let result = if waking { pool.wake() } else { sleep_tags(&pool, &[]) };
                let is_last = sim.cancel_failure();
                assert!(blocks.iter().all(|(block, _)| block.is_asleep() == (result.is_ok() != waking)));
                if result.is_err() {
                    refusals += 1;
                    if waking {
                        assert_eq!(sim.usage().memory, 0);
                    } else {
                        expect(sim, &stream, &blocks[4].0, 8);
                        sleep_tags(&pool, &[]).unwrap();
                    }
                }
                pool.wake().unwrap();
                blocks.iter().for_each(|(block, byte)| expect(sim, &stream, block, *byte));
                pool.trim().unwrap();
                assert_eq!(sim.usage().pinned, 0);
                if is_last {
                    break;
                }
            }
            assert!(refusals > 5 || failure == Failure::OutOfMemory);
        });
    }
}

#[test]
fn an_export_leaves_every_tag_awake() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=26MiB"), streams(sim.device()));
        let blocks = mixture(sim, &pool, &stream);
        let _export = blocks[1].0.export().unwrap();
        assert!(matches!(sleep_tags(&pool, &[]), Err(Error::Exported)));
        assert!(pool.tags().iter().all(|tag| !tag.is_asleep));
        expect(sim, &stream, &blocks[4].0, 8);
    });
}

#[test]
fn a_wake_keeps_to_the_limit_and_asks_other_pools_for_room() {
    on_sim_with(
        |config| config.memory = 256 * MIB,
        |sim| {
            let ([pool, other], [stream]) = (["", ""].map(|text| pool(sim.device(), text)), streams(sim.device()));
            let block = pool.tag("cache", Contents::Discard).unwrap().alloc(192 * MIB, &stream).unwrap();
            sleep_tags(&pool, &[]).unwrap();
            drop(filled(sim, &other, 192 * MIB, &stream, 1));
            pool.set_limit(Some(Amount::Bytes(128 * MIB))).unwrap();
            assert_eq!((refused(pool.wake()).limit, other.stats().held_bytes), (Some(128 * MIB), 192 * MIB));
            pool.set_limit(None).unwrap();
            pool.wake().unwrap();
            expect(sim, &stream, &block, 0);
        },
    );
}

#[test]
fn a_wake_waits_for_no_other_stream_and_skips_what_was_freed() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=26MiB"), streams(sim.device()));
        let mut blocks = mixture(sim, &pool, &stream);
        sleep_tags(&pool, &[]).unwrap();
        let _stall = sim.stall(&stream);
        blocks.truncate(1);
        pool.wake().unwrap();
        assert_eq!((sim.usage().memory, sim.usage().mappings), (2 * MIB, 1));
    });
}

#[test]
fn sleeping_data_stays_put_and_a_wake_spills_other_data() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=8MiB"), streams(sim.device()));
        let host = HostPool::plain(&Config::default()).unwrap();
        let on_device = |byte| {
            let mut data = Synced::<u8>::new(&host, 512 * KIB as usize).unwrap();
            sim.write(&stream, data.overwrite_on(.., &pool, &stream).unwrap().address(), 512 * KIB, byte);
            (data, byte)
        };
        let route = pool.tag("weights", Contents::Keep).unwrap().route_thread().unwrap();
        let all: Vec<_> = (0..8).map(on_device).collect();
        let mut all: Vec<_> = all.into_iter().step_by(2).collect();
        drop(route);
        sleep_tags(&pool, &["weights"]).unwrap();
        assert_eq!(pool.compact(None).unwrap().moved_blocks, 0);

        all.extend((8..28).map(on_device));
        assert!(all[..4].iter().all(|(data, _)| data.stats().spills == 0));
        pool.wake().unwrap();
        assert!(pool.stats().peak_held_bytes <= 8 * MIB);
        assert!(all.iter().all(|(data, byte)| data.read(..).unwrap().iter().all(|found| found == byte)));
    });
}

#[test]
fn discarded_data_comes_back_from_the_host_and_is_zero_where_only_the_device_had_it() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let mut data = Synced::<u8>::new(&HostPool::plain(&Config::default()).unwrap(), 3000).unwrap();
        data.write(..).unwrap().fill(7);
        let _route = pool.tag("cache", Contents::Discard).unwrap().route_thread().unwrap();
        drop(data.read_on(.., &pool, &stream).unwrap());
        sim.write(&stream, data.write_on(1000..2000, &pool, &stream).unwrap().address(), 1000, 8);
        let open = data.device_guard(ebbflow::Access::Write, 2000.., &pool, &stream).unwrap();
        sleep_tags(&pool, &[]).unwrap();
        pool.wake().unwrap();
        sim.write(&stream, open.address(), 1000, 9);
        drop(open);

        for (at, byte) in [(0, 7), (1000, 0), (2000, 9)] {
            sim.expect(&stream, data.read_on(at..at + 1000, &pool, &stream).unwrap().address(), 1000, byte);
            assert_eq!(data.read(at..at + 1000).unwrap()[..], [byte; 1000]);
        }
    });
}

#[test]
fn without_pages_only_an_empty_pool_sleeps() {
    let device = Device::host();
    let (pool, [stream]) = (pool(&device, ""), streams(&device));
    let block = pool.alloc(MIB, &stream).unwrap();
    let Err(Error::Unsupported(reason)) = sleep_tags(&pool, &[]) else { panic!("chunks in use cannot sleep") };
    assert!(reason.contains("host cannot map pages"), "{reason}");
    drop(block);
    sleep_tags(&pool, &[]).unwrap();
    assert_eq!(pool.stats().held_bytes, 0);
    assert!(matches!(pool.alloc(MIB, &stream), Err(Error::PagesDropped)));
    pool.wake().unwrap();
    pool.alloc(MIB, &stream).unwrap();
}

#[test]
fn blocks_keep_their_addresses_while_their_pages_are_away() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=260MiB"), streams(sim.device()));
        let (arena, awake) = (pool.arena().unwrap(), filled(sim, &pool, MIB, &stream, 0xEE));
        let route = arena.route_thread().unwrap();
        let mut blocks = checkerboard(sim, &pool, 8, 32 * MIB, &stream);
        blocks.extend([(96 * MIB, 100), (1000, 101)].map(|(bytes, tag)| (filled(sim, &pool, bytes, &stream, 0), tag)));
        assert!(pool.stats().pages_remapped > 0);
        drop(route);

        (0..2).for_each(|_| sleep(&arena).unwrap());
        assert_eq!((arena.held_bytes(), pool.stats().held_bytes, sim.usage().memory), (0, 2 * MIB, 2 * MIB));
        assert!(matches!(arena.alloc(1, &stream), Err(Error::PagesDropped)));
        drop(blocks.remove(0));

        (0..2).for_each(|_| arena.restore_pages().unwrap());
        blocks.iter().for_each(|(block, tag)| write(sim, &stream, block, *tag));
        blocks.iter().for_each(|(block, tag)| expect(sim, &stream, block, *tag));
        expect(sim, &stream, &awake, 0xEE);
    });
}

#[test]
fn a_failed_restore_changes_nothing_and_can_be_tried_again() {
    on_sim_with(
        |config| config.memory = 256 * MIB,
        |sim| {
            let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
            let (arena, block) = (pool.main_arena(), filled(sim, &pool, 128 * MIB, &stream, 1));
            sleep(&arena).unwrap();

            assert!(sim.occupy(192 * MIB));
            assert_eq!(refused(arena.restore_pages()).requested, 128 * MIB);
            assert!(sim.occupy(0));
            for call in [Call::CreatePage, Call::Map, Call::GrantAccess] {
                sim.fail_after(Some(call), 3, Failure::Error);
                assert!(matches!(arena.restore_pages(), Err(Error::Driver(_))));
                assert_eq!((sim.usage().memory, sim.usage().mappings), (0, 0));
            }
            arena.restore_pages().unwrap();
            write(sim, &stream, &block, 2);
        },
    );
}

#[test]
fn the_memory_of_dropped_pages_serves_other_arenas() {
    on_sim_with(
        |config| config.memory = 256 * MIB,
        |sim| {
            let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
            let arena = pool.arena().unwrap();
            let asleep = arena.alloc(192 * MIB, &stream).unwrap();
            sleep(&arena).unwrap();
            drop(filled(sim, &pool, 192 * MIB, &stream, 1));
            assert_eq!(pool.available_bytes().unwrap(), 256 * MIB);

            arena.restore_pages().unwrap();
            write(sim, &stream, &asleep, 2);
        },
    );
}

#[test]
fn an_arena_that_is_dropped_without_its_pages_gives_back_its_addresses() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let block = arena.alloc(8 * MIB, &stream).unwrap();
        sleep(&arena).unwrap();
        drop((block, arena));
        assert_eq!(pool.trim().unwrap(), 0);
        assert_eq!(sim.usage().addresses, 0);
    });
}

#[test]
fn chunks_cannot_be_dropped() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "mode=chunks"), streams(sim.device()));
        let block = filled(sim, &pool, MIB, &stream, 1);
        assert!(matches!(sleep(&pool.main_arena()), Err(Error::Unsupported(_))));
        expect(sim, &stream, &block, 1);
    });
}

#[test]
fn a_tag_ends_with_its_last_block_even_if_the_work_on_that_is_unfinished() {
    for (mode, sleeps) in [("mode=pages", false), ("mode=pages", true), ("mode=chunks", true)] {
        on_sim(move |sim| {
            let (pool, [stream]) = (pool(sim.device(), mode), streams(sim.device()));
            let block = pool.tag("old", Contents::Keep).unwrap().alloc(MIB, &stream).unwrap();
            sim.write(&stream, block.address(), MIB, 1);
            drop(block);
            if sleeps {
                sleep_tags(&pool, &[]).unwrap();
            }
            assert!(pool.tags().iter().all(|tag| tag.name != "old"));
            assert!(!pool.tag("old", Contents::Discard).unwrap().alloc(MIB, &stream).unwrap().is_asleep());
        });
    }
}

#[test]
fn sleeping_blocks_do_not_raise_the_idle_ceiling() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "max_idle=8MiB"), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let _asleep = arena.alloc(GIB, &stream).unwrap();
        sleep(&arena).unwrap();
        drop(pool.alloc(256 * MIB, &stream).unwrap());
        assert!(pool.stats().held_bytes <= 8 * MIB, "{:?}", pool.stats());
    });
}
