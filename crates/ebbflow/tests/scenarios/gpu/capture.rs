//! Real graphs.

use super::driver::{Graph, copy, fill, holds, open};
use crate::rig::{GIB, MIB, pool, refused, streams};

#[test]
#[ignore = "needs a GPU"]
fn a_graph_keeps_its_addresses_until_its_last_replay_ends() {
    let device = open();
    let (pool, [stream, replayer]) = (pool(&device, ""), streams(&device));
    let (arena, results) = (pool.arena().unwrap(), [0; 3].map(|_| pool.alloc_idle(16 * MIB).unwrap()));
    let capture = arena.begin_capture(Some(&stream)).unwrap();
    let graph = Graph::capture(&stream, || {
        let scratch = [0; 3].map(|_| pool.alloc(16 * MIB, &stream).unwrap());
        scratch.iter().zip(1..).for_each(|(block, byte)| fill(&stream, block, byte));
        scratch.iter().zip(&results).for_each(|(block, result)| copy(&stream, result, block));
    });
    drop(capture);

    let outside = pool.alloc(GIB, &stream).unwrap();
    fill(&stream, &outside, 9);
    pool.trim().unwrap();
    assert_eq!(arena.held_bytes(), 48 * MIB);
    (0..1000).for_each(|_| graph.launch(&replayer));
    graph.destroy();
    drop(arena);
    pool.trim().unwrap();

    assert!(results.iter().zip(1..).all(|(result, byte)| holds(result, byte)) && holds(&outside, 9));
    drop((results, outside));
    pool.trim().unwrap();
    assert_eq!((pool.stats().held_bytes, pool.stats().address_bytes), (0, 0));
}

#[test]
#[ignore = "needs a GPU"]
fn running_out_and_trimming_during_a_capture_do_not_ruin_it() {
    let device = open();
    for settings in ["limit=64MiB", "limit=64MiB,mode=chunks"] {
        let (pool, [stream, other]) = (pool(&device, settings), streams(&device));
        let (arena, everywhere) = (pool.arena().unwrap(), pool.alloc_idle(4 * MIB).unwrap());
        fill(&stream, &pool.alloc(16 * MIB, &stream).unwrap(), 1);
        let (capture, mut result) = (arena.begin_capture(Some(&stream)).unwrap(), None);
        let graph = Graph::capture(&stream, || {
            fill(&stream, result.insert(pool.alloc(16 * MIB, &stream).unwrap()), 2);
            drop(everywhere);
            refused(pool.alloc(46 * MIB, &stream));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    drop(pool.alloc(8 * MIB, &other).unwrap());
                    pool.trim().unwrap();
                });
            });
        });
        drop(capture);
        graph.launch(&stream);
        assert!(holds(&result.unwrap(), 2), "{settings}");
        graph.destroy();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_abandoned_capture_gives_everything_back() {
    let device = open();
    let (pool, [stream]) = (pool(&device, ""), streams(&device));
    let capture = pool.arena().unwrap().begin_capture(Some(&stream)).unwrap();
    Graph::capture(&stream, || fill(&stream, &pool.alloc(16 * MIB, &stream).unwrap(), 1)).destroy();
    drop(capture);
    pool.trim().unwrap();
    assert_eq!((pool.stats().held_bytes, pool.stats().address_bytes), (0, 0));
}
