//! Driver calls that fail.

use crate::rig::*;
use ebbflow::Error;
use ebbflow::sim::{Call, Failure, Sim};

/// Runs `test` with the first, then the second and so on of the calls failing, until there are no more. It arms
/// the failure itself, and says whether it came.
fn for_every_call(call: Option<Call>, failure: Failure, test: fn(&Sim, &dyn Fn()) -> bool) {
    for skip in 0.. {
        let (report, came) = std::sync::mpsc::channel();
        println!("{call:?} number {skip} fails with {failure:?}");
        on_sim(move |sim| report.send(test(sim, &|| sim.fail_after(call, skip, failure))).unwrap());
        if !came.recv().unwrap() {
            return assert!(skip > 0, "{call:?} is never called");
        }
    }
}

#[test]
fn any_failure_while_growing_leaves_the_pool_usable() {
    for failure in [Failure::OutOfMemory, Failure::Error] {
        for call in [Call::ReserveAddresses, Call::CreatePage, Call::Map, Call::GrantAccess] {
            for_every_call(Some(call), failure, |sim, arm| {
                let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
                arm();
                let result = pool.alloc(200 * MIB, &stream);
                let came = !sim.cancel_failure();
                assert!(matches!(result, Ok(_) | Err(Error::Driver(_) | Error::OutOfMemory(_))), "{result:?}");
                assert_eq!(pool.stats().held_bytes, sim.usage().memory);
                assert_eq!(sim.usage().pages, sim.usage().mappings);
                drop(result);
                assert_disjoint(&[MIB, 200 * MIB].map(|bytes| filled(sim, &pool, bytes, &stream, 1)));
                came
            });
        }
    }
}

#[test]
fn any_failure_while_gathering_from_another_stream_or_trimming_loses_nothing() {
    for failure in [Failure::OutOfMemory, Failure::Error] {
        for_every_call(None, failure, |sim, arm| {
            let (pool, [first, second]) = (pool(sim.device(), "limit=32MiB"), streams(sim.device()));
            let kept = checkerboard(sim, &pool, 4, 8 * MIB, &first);
            arm();
            if let Ok(block) = pool.alloc(16 * MIB, &second) {
                write(sim, &second, &block, 8);
            }
            drop(pool.trim());
            let came = !sim.cancel_failure();

            expect(sim, &second, &filled(sim, &pool, 16 * MIB, &second, 9), 9);
            kept.iter().for_each(|(block, tag)| expect(sim, &first, block, *tag));
            assert!(pool.stats().peak_held_bytes <= 32 * MIB);
            came
        });
    }
}

#[test]
fn what_the_driver_refused_to_take_back_is_tried_again_before_running_out() {
    for (mode, call) in [("pages", Call::Unmap), ("pages", Call::ReleasePage), ("chunks", Call::FreeChunk)] {
        on_sim(move |sim| {
            let (pool, [stream]) = (pool(sim.device(), &format!("limit=64MiB,mode={mode}")), streams(sim.device()));
            sim.fail_after(Some(call), 0, Failure::Error);
            drop(pool.arena().unwrap().alloc(64 * MIB, &stream).unwrap());
            assert!(!sim.cancel_failure() && pool.stats().held_bytes > 0);
            filled(sim, &pool, 64 * MIB, &stream, 1);
        });
    }
}

fn drop_everything_after(failure: Failure) -> (Error, u64) {
    let sim = sim_with(|_| {});
    let (pool, [stream, other]) = (pool(sim.device(), ""), streams(sim.device()));
    let mut blocks = [KIB, 64 * MIB].map(|bytes| filled(&sim, &pool, bytes, &stream, 1));
    blocks[0].mark_used_on(&other).unwrap();
    let arena = pool.arena().unwrap();
    let in_arena = arena.alloc(MIB, &stream).unwrap();

    sim.fail_after(None, 0, failure);
    let error = pool.alloc(GIB, &stream).unwrap_err();
    let calls = sim.calls(None);
    drop((blocks, in_arena, arena));
    assert!(pool.trim().is_err());
    assert_eq!(pool.stats().live_bytes, 0);
    drop((pool, stream, other));
    assert_eq!(sim.faults(), []);
    (error, sim.calls(None) - calls)
}

#[test]
fn everything_can_be_dropped_after_the_device_is_lost() {
    without_hanging(|| assert!(matches!(drop_everything_after(Failure::Lost), (Error::Driver(_), _))));
}

#[test]
fn the_driver_is_not_called_once_it_has_shut_down() {
    without_hanging(|| assert!(matches!(drop_everything_after(Failure::ShutDown), (Error::ShutDown, 0))));
}
