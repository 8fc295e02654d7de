//! Sleep and wake at full size.

use super::driver::{Graph, copy, fill, holds, open};
use crate::rig::{GIB, MIB, pool, refused, streams};
use ebbflow::Contents;

#[test]
#[ignore = "needs a GPU"]
fn a_wake_that_finds_the_device_full_can_be_tried_again_and_graphs_still_replay() {
    let device = open();
    let ([pool, other], [stream]) = (["", ""].map(|settings| pool(&device, settings)), streams(&device));
    let in_tag = |name, contents, bytes| {
        let blocks = [0; 2].map(|_| pool.tag(name, contents).unwrap().alloc(bytes, &stream).unwrap());
        blocks.iter().zip(1..).for_each(|(block, byte)| fill(&stream, block, byte));
        blocks
    };
    let ([weights, spare], cache) =
        (in_tag("weights", Contents::Keep, GIB), in_tag("cache", Contents::Discard, 2 * GIB));
    let (arena, result) = (pool.arena().unwrap(), pool.alloc(GIB, &stream).unwrap());
    let capture = arena.begin_capture(Some(&stream)).unwrap();
    let graph = Graph::capture(&stream, || {
        let scratch = pool.alloc(GIB, &stream).unwrap();
        copy(&stream, &scratch, &weights);
        copy(&stream, &result, &scratch);
    });
    drop(capture);

    let before = device.free_memory().unwrap();
    // SAFETY: the blocks are next used after the wake.
    (0..2).for_each(|_| unsafe { pool.sleep() }.unwrap());
    assert_eq!(pool.stats().held_bytes, 0);
    assert!(device.free_memory().unwrap() >= before + 8 * GIB - 64 * MIB);
    drop(spare);

    let rival = other.alloc(device.free_memory().unwrap() - GIB, &stream).unwrap();
    assert_eq!(refused(pool.wake()).requested, 7 * GIB);
    assert_eq!(pool.stats().held_bytes, 0);
    drop(rival);
    (0..2).for_each(|_| pool.wake().unwrap());
    graph.launch(&stream);
    assert!(holds(&weights, 1) && holds(&result, 1) && cache.iter().all(|block| holds(block, 0)));
    graph.destroy();
}
