//! Graphs, whose addresses must stay theirs.

use crate::rig::*;
use ebbflow::sim::{Graph, Sim};
use ebbflow::{Arena, Buffer, Error, Pool, Stream};

/// A graph that writes, checks and frees three blocks.
fn capture_scratch(sim: &Sim, pool: &Pool, arena: &Arena, stream: &Stream) -> Graph {
    let _capture = arena.begin_capture(Some(stream)).unwrap();
    sim.begin_capture(stream);
    for (block, byte) in [1, 2, 3].map(|byte| (filled(sim, pool, 16 * MIB, stream, byte), byte)) {
        expect(sim, stream, &block, byte);
    }
    sim.end_capture(stream)
}

#[test]
fn a_graph_keeps_its_addresses_until_its_last_replay_ends() {
    for settings in ["", "mode=chunks", "mode=off", "max_idle=0"] {
        on_sim(move |sim| {
            let (pool, [stream, replayer]) = (pool(sim.device(), settings), streams(sim.device()));
            let arena = pool.arena().unwrap();
            let graph = capture_scratch(sim, &pool, &arena, &stream);
            let outside = filled(sim, &pool, GIB, &stream, 9);
            pool.trim().unwrap();
            assert_eq!(arena.held_bytes(), 48 * MIB);

            (0..1000).for_each(|_| sim.launch(&graph, &replayer));
            expect(sim, &stream, &outside, 9);
            drop((outside, arena));
            filled(sim, &pool, 48 * MIB, &stream, 8);
            pool.trim().unwrap();
            assert_eq!((sim.usage().memory, sim.usage().addresses), (0, 0));
        });
    }
}

#[test]
fn graphs_that_share_an_arena_share_its_memory() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        for graph in [0; 3].map(|_| capture_scratch(sim, &pool, &arena, &stream)) {
            sim.launch(&graph, &stream);
        }
        assert_eq!(pool.stats().peak_held_bytes, 48 * MIB);
    });
}

#[test]
fn running_out_and_trimming_during_a_capture_do_not_ruin_it() {
    for settings in ["limit=64MiB", "limit=64MiB,mode=chunks"] {
        on_sim(move |sim| {
            let (pool, [stream, other]) = (pool(sim.device(), settings), streams(sim.device()));
            let (arena, everywhere) = (pool.arena().unwrap(), pool.alloc_idle(4 * MIB).unwrap());
            drop(filled(sim, &pool, 16 * MIB, &stream, 1));
            let capture = arena.begin_capture(Some(&stream)).unwrap();
            sim.begin_capture(&stream);

            let block = filled(sim, &pool, 16 * MIB, &stream, 2);
            drop(everywhere);
            refused(pool.alloc(46 * MIB, &stream));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    drop(filled(sim, &pool, 8 * MIB, &other, 3));
                    pool.trim().unwrap();
                });
            });
            assert!(matches!(sim.device().synchronize(), Err(Error::Capturing(_))));
            expect(sim, &stream, &block, 2);

            let graph = sim.end_capture(&stream);
            drop(capture);
            sim.launch(&graph, &stream);
        });
    }
}

#[test]
fn a_capture_at_the_limit_takes_the_memory_freed_before_it() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=48MiB"), streams(sim.device()));
        drop(filled(sim, &pool, 48 * MIB, &stream, 7));
        let arena = pool.arena().unwrap();
        sim.launch(&capture_scratch(sim, &pool, &arena, &stream), &stream);
        assert_eq!(arena.held_bytes(), 48 * MIB);
    });
}

#[test]
fn an_abandoned_capture_gives_everything_back() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        capture_scratch(sim, &pool, &pool.arena().unwrap(), &stream);
        assert_eq!((sim.usage().memory, sim.usage().addresses), (0, 0));
    });
}

#[test]
fn only_streams_in_the_capture_allocate_in_its_arena() {
    on_sim(|sim| {
        let (pool, [origin, joined, outside]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let _capture = arena.begin_capture(Some(&origin)).unwrap();
        sim.begin_capture(&origin);
        sim.join_capture(&joined, &origin);
        drop(pool.alloc(8 * MIB, &origin).unwrap());
        // The two branches may run at once, so they cannot share.
        drop(pool.alloc(8 * MIB, &joined).unwrap());
        drop(pool.alloc(4 * MIB, &outside).unwrap());
        sim.end_capture(&origin);
        assert_eq!((arena.held_bytes(), pool.main_arena().held_bytes()), (16 * MIB, 4 * MIB));
    });
}

#[test]
fn calls_that_a_capture_cannot_hold_are_refused() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let buffer = Buffer::<u8>::zeroed(&pool, 16, &stream).unwrap();
        // SAFETY: `stream` outlives it.
        let borrowed = unsafe { Stream::borrow(sim.device(), stream.raw()) };
        sim.begin_capture(&stream);
        assert!(matches!(pool.alloc(MIB, &borrowed), Err(Error::Capturing(_))), "it was not announced");
        assert!(matches!(buffer.to_vec(), Err(Error::Capturing(_))));
        assert!(matches!(stream.synchronize(), Err(Error::Capturing(_))));
        assert!(matches!(stream.run_on_host(|| {}), Err(Error::Capturing(_))));
        sim.end_capture(&stream);
    });
}

#[test]
fn a_capturing_stream_refuses_to_wait_for_work_outside_its_graph() {
    on_sim(|sim| {
        let (pool, [stream, other]) = (pool(sim.device(), ""), streams(sim.device()));
        let [inside, mut outside] = [&stream, &other].map(|on| Buffer::from_slice(&pool, &[7u8], on).unwrap());
        sim.begin_capture(&stream);
        for result in [stream.wait_for(&other.fence().unwrap()), outside.move_to(&stream), outside.copy_from(&inside)] {
            assert!(matches!(result, Err(Error::Capturing(_))), "{result:?}");
        }
        sim.end_capture(&stream);
        assert_eq!(outside.to_vec().unwrap(), [7]);
    });
}

#[test]
fn chunks_whose_release_a_capture_put_off_serve_a_later_request() {
    on_sim_with(
        |config| config.memory = 64 * MIB,
        |sim| {
            let ([old, new], [stream]) = ([0; 2].map(|_| pool(sim.device(), "mode=chunks")), streams(sim.device()));
            drop(old.alloc(48 * MIB, &stream).unwrap());
            let capture = new.arena().unwrap().begin_capture(None).unwrap();
            drop((old, capture));
            filled(sim, &new, 48 * MIB, &stream, 1);
        },
    );
}

#[test]
fn a_capture_at_the_limit_waits_for_another_stream_to_finish_with_its_own_memory() {
    on_sim(|sim| {
        let (pool, [stream, other]) = (pool(sim.device(), "limit=48MiB"), streams(sim.device()));
        let arena = pool.arena().unwrap();
        arena.freeze().unwrap();
        let mut block = arena.alloc(48 * MIB, &stream).unwrap();
        write(sim, &other, &block, 7);
        block.mark_used_on(&other).unwrap();
        drop(block);
        sim.launch(&capture_scratch(sim, &pool, &arena, &stream), &stream);
    });
}

#[test]
fn a_pool_that_was_not_told_of_a_capture_refuses_to_allocate_in_it() {
    on_sim(|sim| {
        let (told, other, [stream, apart]) = (pool(sim.device(), ""), pool(sim.device(), ""), streams(sim.device()));
        drop(other.alloc(MIB, &stream).unwrap());
        let capture = told.arena().unwrap().begin_capture(Some(&stream)).unwrap();
        sim.begin_capture(&stream);
        for pool in [&other, &pool(sim.device(), "")] {
            assert!(matches!(pool.alloc(MIB, &stream), Err(ebbflow::Error::Capturing(_))));
        }
        drop(filled(sim, &other, MIB, &apart, 1));
        drop((sim.end_capture(&stream), capture));
        drop(filled(sim, &other, MIB, &stream, 2));
    });
}
