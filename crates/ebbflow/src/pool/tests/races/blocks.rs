//! Hits, misses, frees, trims and handlers.

use super::{PAGE, Rig, explore, explore_on, race};
use crate::backend::lock;
use crate::sim::Call;
use crate::sync::{Arc, Mutex, thread};
use crate::{Amount, Verdict};

#[test]
fn requests_that_just_fit_the_limit_all_succeed() {
    explore(&["limit=12M", "limit=12M,max_idle=0"], |rig| {
        let (a, b, c) = ([PAGE, 3 * PAGE, 100], [2 * PAGE, PAGE, 2 * PAGE], [100, PAGE, PAGE]);
        race(&[&|| rig.churn(&a, 1), &|| rig.churn(&b, 2), &|| rig.churn(&c, 3)]);
    });
    explore(&["limit=4M,mode=chunks", "limit=4M,mode=off"], |rig| {
        race(&[&|| rig.churn(&[PAGE; 3], 1), &|| rig.churn(&[PAGE; 3], 2)]);
    });
}

#[test]
fn two_pools_share_a_full_device() {
    explore_on(4 * PAGE, |sim| {
        let (a, b) = (Rig::new(sim, ""), Rig::new(sim, ""));
        a.churn(&[4 * PAGE], 1);
        race(&[&|| a.churn(&[PAGE, 2 * PAGE], 2), &|| b.churn(&[PAGE, 2 * PAGE], 3)]);
    });
}

#[test]
fn blocks_are_freed_by_other_threads_on_other_streams() {
    explore(&["limit=8M"], |rig| {
        let maker = rig.stream();
        let blocks = Mutex::new(vec![rig.alloc(PAGE, &maker, 1), rig.alloc(PAGE, &maker, 2)]);
        let take_over = |is_marked| {
            let (mut filled, stream) = (lock(&blocks).pop().unwrap(), rig.stream());
            stream.wait_for(&maker.fence().unwrap()).unwrap();
            rig.sim.expect(&stream, filled.0.address(), PAGE, filled.1);
            if is_marked { filled.0.mark_used_on(&stream) } else { filled.0.free_on(&stream) }.unwrap();
        };
        let reuse = || (3..6).for_each(|byte| rig.free(rig.alloc(PAGE, &maker, byte), &maker));
        race(&[&|| take_over(true), &|| take_over(false), &reuse, &|| rig.churn(&[PAGE; 2], 6)]);
    });
}

#[test]
fn trims_and_limits_take_nothing_that_is_in_use() {
    explore(&["limit=8M", "mode=chunks"], |rig| {
        let trim = || rig.pool.trim().and(rig.pool.trim_idle()).map(drop).unwrap();
        let limit = || rig.pool.set_limit(rig.pool.stats().limit.map(Amount::Bytes)).unwrap();
        race(&[&|| rig.churn(&[2 * PAGE, 100, PAGE], 1), &|| rig.churn(&[PAGE, 2 * PAGE], 2), &trim, &limit]);
    });
}

#[test]
fn two_threads_gather_the_same_holes_during_a_trim() {
    explore(&["limit=16M"], |rig| {
        let stream = rig.stream();
        let mut kept: Vec<_> = (0..8).map(|byte| rig.alloc(PAGE, &stream, byte)).collect();
        kept.retain(|filled| filled.1 % 2 == 1);
        let gather = |byte| rig.churn(&[2 * PAGE; 2], byte);
        race(&[&|| gather(10), &|| gather(11), &|| assert!(rig.pool.trim_idle().is_ok())]);
        kept.into_iter().for_each(|filled| rig.free(filled, &stream));
    });
}

#[test]
fn arenas_come_and_go_beside_other_requests() {
    explore(&["limit=12M"], |rig| {
        let in_arena = |byte| {
            let (arena, stream) = (rig.pool.arena().unwrap(), rig.stream());
            let route = arena.route_thread().unwrap();
            let filled = rig.alloc(2 * PAGE, &stream, byte);
            drop((route, arena));
            rig.free(filled, &stream);
        };
        race(&[&|| (1..3).for_each(in_arena), &|| in_arena(3), &|| rig.churn(&[2 * PAGE, 100], 4)]);
    });
}

#[test]
fn handlers_free_and_allocate_on_two_threads() {
    explore(&["limit=10M"], |rig| {
        let (stream, inner) = (rig.stream(), rig.clone());
        let cache = Arc::new(Mutex::new(vec![rig.alloc(2 * PAGE, &stream, 1), rig.alloc(2 * PAGE, &stream, 2)]));
        let _hook = rig.pool.on_out_of_memory(move |_| {
            let oldest = lock(&cache).pop();
            oldest.into_iter().for_each(|filled| inner.free(filled, &stream));
            drop(inner.pool.alloc(100, &stream));
            Verdict::Retry
        });
        race(&[&|| rig.churn(&[2 * PAGE], 3), &|| rig.churn(&[2 * PAGE], 4)]);
    });
}

/// The stall ends only after the hits, so a hit that waited would be a deadlock.
#[test]
fn a_hit_does_not_wait_for_another_threads_driver_call() {
    explore(&["mode=chunks", ""], |rig| {
        let (ours, theirs) = (rig.stream(), rig.stream());
        let (spare, _neighbour) = (rig.alloc(100, &ours, 1), rig.alloc(100, &ours, 2));
        rig.free(spare, &ours);
        let stall = Mutex::new(Some(rig.sim.stall(&theirs)));
        rig.free(rig.alloc(PAGE, &theirs, 3), &theirs);
        let engine = rig.pool.engine().unwrap();
        let wait_with_every_other_lock = || {
            let _held = (engine.hooks().lock_moves(), engine.alone());
            engine.wait_for_frees().unwrap();
        };
        let hit = || {
            while rig.sim.calls(Some(Call::WaitOnHost)) == 0 {
                thread::yield_now();
            }
            (4..7).for_each(|byte| rig.free(rig.alloc(100, &ours, byte), &ours));
            drop(lock(&stall).take());
        };
        race(&[&wait_with_every_other_lock, &hit]);
    });
}

#[test]
fn chunks_that_a_capture_catches_on_their_way_out_are_used_again() {
    explore(&["mode=chunks"], |rig| {
        let (stream, capture) = (rig.pool.device().create_stream().unwrap(), std::sync::OnceLock::new());
        let fill = || drop([(); 4].map(|()| rig.pool.alloc(PAGE, &stream).unwrap()));
        fill();
        let announce = || drop(capture.set(rig.pool.arena().unwrap().begin_capture(None).unwrap()));
        race(&[&|| _ = rig.pool.trim().unwrap(), &announce]);
        fill();
        // One may have been caught at the driver's door.
        assert!(rig.pool.stats().held_bytes <= 5 * PAGE);
    });
}
