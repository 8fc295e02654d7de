//! The last drop of a pool, and sleep.
#![allow(unsafe_code)]

use super::{PAGE, Rig, explore, explore_on, race};
use crate::sync::thread;
use crate::{Contents, Error};

#[test]
fn whichever_thread_drops_last_frees_the_pool() {
    for settings in ["", "mode=chunks", "debug=true"] {
        eprintln!("with {settings:?}");
        explore_on(1 << 30, move |sim| {
            let rig = Rig::new(sim, settings);
            let (stream, arena) = (rig.stream(), rig.pool.arena().unwrap());
            let blocks = [rig.alloc(PAGE, &stream, 1), rig.fill(arena.alloc(100, &stream).unwrap(), &stream, 2)];
            thread::scope(|scope| {
                blocks.into_iter().for_each(|block| drop(scope.spawn(move || drop(block))));
                scope.spawn(move || drop((rig, arena)));
                // This looks at the pool as a neighbour does, and may move into its home.
                sim.device().stats();
                Rig::new(sim, "").churn(&[100], 3);
            });
        });
    }
}

#[test]
fn a_request_during_a_sleep_is_served_or_refused() {
    explore(&["limit=12M", "debug=true"], |rig| {
        let (tag, stream) = (rig.pool.tag("kept", Contents::Keep).unwrap(), rig.stream());
        let kept = rig.fill(tag.alloc(100, &stream).unwrap(), &stream, 1);
        let nap = || {
            // SAFETY: no work is queued on the tag's blocks meanwhile.
            unsafe { rig.pool.sleep_tags(&["kept"]) }.unwrap();
            rig.pool.wake().unwrap();
        };
        let ask = || {
            let stream = rig.stream();
            (0..3).for_each(|_| assert!(matches!(tag.alloc(100, &stream), Ok(_) | Err(Error::PagesDropped))));
        };
        race(&[&nap, &ask, &|| rig.churn(&[PAGE, 2 * PAGE], 2)]);
        rig.free(kept, &stream);
    });
}

#[test]
fn sleeps_wakes_frees_and_trims_overlap() {
    explore(&["limit=8M"], |rig| {
        let stream = rig.stream();
        let (kept, freed) = (rig.alloc(100, &stream, 1), rig.alloc(100, &stream, 2));
        thread::scope(|scope| {
            // SAFETY: no work is queued meanwhile.
            let nap = || unsafe { rig.pool.sleep() }.and_then(|()| rig.pool.wake()).unwrap();
            scope.spawn(nap);
            scope.spawn(nap);
            drop(freed);
            rig.pool.trim().unwrap();
        });
        rig.free(kept, &stream);
    });
}

#[test]
fn a_wake_makes_room_among_other_requests() {
    explore(&["limit=8M"], |rig| {
        let (tag, stream) = (rig.pool.tag("scratch", Contents::Discard).unwrap(), rig.stream());
        let block = tag.alloc(2 * PAGE, &stream).unwrap();
        // SAFETY: the block has no work.
        unsafe { tag.drop_pages() }.unwrap();
        rig.churn(&[4 * PAGE], 1);
        race(&[&|| rig.pool.wake().unwrap(), &|| rig.churn(&[PAGE; 2], 2), &|| rig.churn(&[PAGE; 2], 3)]);
        rig.sim.expect(&stream, block.address(), block.len(), 0);
    });
}
