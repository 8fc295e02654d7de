//! Order between real streams.

use super::driver::{copy, fill, holds, open, stall, with_raw_stream};
use crate::rig::{MIB, pool, refused, streams};
use ebbflow::Stream;

#[test]
#[ignore = "needs a GPU"]
fn a_failed_request_leaves_the_order_between_other_streams_intact() {
    let device = open();
    let (pool, [first, second, third]) = (pool(&device, "limit=64MiB"), streams(&device));
    let block = pool.alloc(64 * MIB, &first).unwrap();
    stall(&first);
    fill(&first, &block, 0xAA);
    drop(block);
    refused(pool.alloc(65 * MIB, &second));
    let block = pool.alloc(64 * MIB, &third).unwrap();
    fill(&third, &block, 0xBB);
    assert!(holds(&block, 0xBB));
}

#[test]
#[ignore = "needs a GPU"]
fn a_new_stream_is_ordered_after_the_work_of_a_destroyed_one() {
    let device = open();
    let pool = pool(&device, "limit=8MiB");
    with_raw_stream(&device, |stream| {
        let block = pool.alloc(8 * MIB, stream).unwrap();
        stall(stream);
        fill(stream, &block, 1);
    });
    with_raw_stream(&device, |stream| {
        let block = pool.alloc(8 * MIB, stream).unwrap();
        fill(stream, &block, 2);
        assert!(holds(&block, 2));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn short_lived_streams_leave_nothing_behind() {
    let device = open();
    let pool = pool(&device, "");
    for round in 0..2000 {
        with_raw_stream(&device, |stream| {
            let block = pool.alloc(8 * MIB, stream).unwrap();
            fill(stream, &block, round as u8);
            assert!(round % 500 != 499 || holds(&block, round as u8));
        });
    }
    assert!(pool.stats().peak_held_bytes <= 48 * MIB, "{:?}", pool.stats());
}

#[test]
#[ignore = "needs a GPU"]
fn the_per_thread_handle_is_one_stream_on_each_thread() {
    let device = open();
    // SAFETY: the per-thread handle is always valid.
    let (pool, stream) = (pool(&device, "limit=8MiB"), unsafe { Stream::borrow(&device, 2) });
    let block = pool.alloc(8 * MIB, &stream).unwrap();
    stall(&stream);
    fill(&stream, &block, 1);
    drop(block);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            open();
            let block = pool.alloc(8 * MIB, &stream).unwrap();
            fill(&stream, &block, 2);
            assert!(holds(&block, 2));
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn gathering_leaves_old_addresses_to_the_work_still_queued_on_them() {
    let device = open();
    let (outside, pool, [first, second]) = (pool(&device, ""), pool(&device, "limit=96MiB"), streams(&device));
    let [seen_a, seen_c] = [0; 2].map(|_| outside.alloc(32 * MIB, &first).unwrap());
    let [a, b, c] = [1, 2, 3].map(|byte| {
        let block = pool.alloc(32 * MIB, &first).unwrap();
        fill(&first, &block, byte);
        block
    });
    stall(&first);
    copy(&first, &seen_a, &a);
    copy(&first, &seen_c, &c);
    drop((a, c));

    let gathered = pool.alloc(64 * MIB, &second).unwrap();
    fill(&second, &gathered, 9);
    pool.trim_idle().unwrap();
    assert!(pool.stats().pages_remapped > 0);
    assert_eq!([holds(&seen_a, 1), holds(&b, 2), holds(&seen_c, 3), holds(&gathered, 9)], [true; 4]);
}
