//! Moving unguarded buffers together.

use crate::crowd::{Tagged, drop_alternate, random_half};
use crate::rig::{KIB, MIB, Rig, on_sim, on_sim_with};
use ebbflow::sim::{Call, Failure};
use ebbflow::{Access, Block, CallSite, Cause, Config, Device, Error, HostPool, Pool, Stats, Stream};
use std::cell::Cell;

fn is_tight(stats: Stats) -> bool {
    stats.held_bytes * 100 <= stats.live_bytes * 105
}

pub fn a_random_half_packs_tightly(device: &Device, settings: &str) {
    let (pool, stream) =
        (Pool::with_config(device, &settings.parse().unwrap()).unwrap(), device.create_stream().unwrap());
    let host = HostPool::plain(&Config::default()).unwrap();
    let kept = random_half(5000, |bytes, tag| Tagged::on_device(&host, &pool, &stream, bytes, tag));
    let before = pool.stats();
    assert!(before.held_bytes > before.live_bytes * 19 / 10);

    let done = pool.compact(None).unwrap();
    let after = pool.stats();
    assert!(is_tight(after), "{after:?}");
    assert_eq!(done.freed_bytes, before.held_bytes - after.held_bytes);
    assert!(done.moved_blocks <= 2500 && done.moved_bytes <= before.live_bytes, "{done:?}");
    assert_eq!((after.live_bytes, after.peak_live_bytes), (before.live_bytes, before.peak_live_bytes));
    assert!(pool.compact(None).unwrap().moved_bytes < after.live_bytes / 20);
    kept.iter().for_each(|each| each.check_on(&pool, &stream));
}

#[test]
fn a_random_half_packs_tightly_in_pages() {
    on_sim(|rig| a_random_half_packs_tightly(rig.sim.device(), ""));
}

#[test]
fn a_random_half_packs_tightly_in_chunks() {
    on_sim(|rig| a_random_half_packs_tightly(rig.sim.device(), "mode=chunks"));
}

#[test]
fn a_random_half_packs_tightly_on_the_host_device() {
    a_random_half_packs_tightly(&Device::host(), "");
}

#[test]
#[cfg(feature = "opencl")]
fn a_random_half_packs_tightly_on_opencl() {
    a_random_half_packs_tightly(&Device::opencl(0).unwrap(), "");
}

#[test]
#[ignore = "needs a GPU"]
fn a_random_half_packs_tightly_on_cuda() {
    a_random_half_packs_tightly(&Device::cuda(0).unwrap(), "");
}

#[test]
fn a_random_half_packs_tightly_in_a_host_pool() {
    let host = HostPool::plain(&Config::default()).unwrap();
    let kept = random_half(5000, |bytes, tag| Tagged::on_host(&host, bytes, tag));
    assert!(host.compact(None).unwrap().freed_bytes > 0 && is_tight(host.stats()), "{:?}", host.stats());
    kept.iter().for_each(Tagged::check);
}

/// `count` buffers of `bytes` on the device, with every other one dropped.
fn alternate(rig: &Rig, count: u32, bytes: usize) -> Vec<Tagged> {
    let mut all: Vec<_> = (0..count).map(|tag| rig.tagged(bytes, tag)).collect();
    drop_alternate(&mut all);
    all
}

#[test]
fn scraps_are_moved_together_before_running_out_and_guarded_memory_stays() {
    for settings in ["", "mode=chunks", "mode=chunks,reserve=1GiB"] {
        on_sim_with(&format!("limit=1GiB,spill=false,{settings}"), |rig| {
            let kept = alternate(rig, 4096, 256 * KIB);
            let locked = kept[700].data.device_guard(Access::Read, .., &rig.pool, &rig.b).unwrap();
            let lent = kept[900].data.read_on(.., &rig.pool, &rig.a).unwrap().keep_alive();
            kept[1100].data.set_anchored(true);
            let addresses = || [700, 900, 1100].map(|at| kept[at].address_on(&rig.pool, &rig.a));
            let before = addresses();

            let large = rig.pool.alloc(200 * MIB as u64, &rig.a).unwrap();
            rig.sim.write(&rig.a, large.address(), large.len(), 0xEE);
            assert_eq!(addresses(), before);
            assert!(rig.pool.stats().peak_held_bytes <= 1 << 30);
            drop((locked, lent));
            kept.iter().step_by(7).for_each(|each| each.check_on(&rig.pool, &rig.a));
        });
    }
}

#[test]
fn compaction_comes_before_spilling() {
    on_sim_with("limit=1GiB", |rig| {
        let kept = alternate(rig, 4096, 256 * KIB);
        rig.pool.alloc(256 * MIB as u64, &rig.a).unwrap();
        assert!(kept.iter().all(|each| each.data.stats().spills == 0));
    });
}

#[test]
fn scraps_between_plain_blocks_are_named_as_the_cause() {
    on_sim_with("limit=64MiB", |rig| {
        let mut blocks: Vec<_> = (0..256).map(|_| rig.pool.alloc(256 * KIB as u64, &rig.a).unwrap()).collect();
        drop_alternate(&mut blocks);
        assert_eq!(rig.pool.compact(None).unwrap().moved_blocks, 0);
        let refusal = rig.pool.alloc(16 * MIB as u64, &rig.a);
        assert!(matches!(refusal, Err(Error::OutOfMemory(report)) if report.cause == Cause::Fragmented));
    });
}

#[test]
fn a_full_device_whose_holes_fit_no_block_is_compacted() {
    for mode in ["pages", "chunks"] {
        on_sim_with(&format!("limit=64MiB,spill=false,mode={mode}"), |rig| {
            let mut all: Vec<_> = (0..512).map(|tag| rig.tagged([64, 192][tag as usize % 2] * KIB, tag)).collect();
            assert_eq!(rig.pool.stats().held_bytes, 64 << 20);
            drop_alternate(&mut all);
            rig.pool.compact(None).unwrap();
            assert!(rig.pool.stats().held_bytes <= 52 << 20, "{:?}", rig.pool.stats());
            assert!(rig.host.stats().live_bytes <= MIB as u64, "much went by way of the host");
            all.iter().for_each(|each| each.check_on(&rig.pool, &rig.b));
        });
    }
}

#[test]
fn a_full_host_pool_compacts_itself_but_leaves_what_a_transfer_is_using() {
    on_sim(|rig| {
        let host = HostPool::pinned(rig.sim.device(), &"limit=16MiB".parse().unwrap()).unwrap();
        let sizes = (0..128).map(|tag| ([64, 192][tag as usize % 2] * KIB, tag));
        let mut all: Vec<_> = sizes.map(|(bytes, tag)| Tagged::on_host(&host, bytes, tag).unwrap()).collect();
        drop_alternate(&mut all);
        let stall = rig.sim.stall(&rig.a);
        let before = all[5].data.read(..).unwrap().as_ptr();
        all[5].data.prefetch_to_device(.., &rig.pool, &rig.a).unwrap();

        host.alloc(MIB as u64).unwrap();
        assert_eq!(all[5].data.read(..).unwrap().as_ptr(), before);
        drop(stall);
        all[5].check_on(&rig.pool, &rig.a);
        all.iter().for_each(Tagged::check);
    });
}

#[test]
fn a_budget_bounds_each_call_and_repeated_calls_finish_the_job() {
    on_sim(|rig| {
        let kept = alternate(rig, 2048, 200 * KIB);
        assert_eq!(rig.pool.compact(Some(0)).unwrap().moved_bytes, 0);
        for _ in 0..25 {
            assert!(rig.pool.compact(Some(10 << 20)).unwrap().moved_bytes <= 10 << 20);
        }
        assert!(is_tight(rig.pool.stats()), "{:?}", rig.pool.stats());
        kept.iter().step_by(9).for_each(|each| each.check_on(&rig.pool, &rig.a));
    });
}

#[test]
fn large_buffers_are_packed_too() {
    for settings in ["", "mode=chunks"] {
        on_sim_with(settings, |rig| {
            drop(rig.pool.alloc(600 * MIB as u64, &rig.a).unwrap());
            let kept = alternate(rig, 200, 3 * MIB - 4096);
            rig.pool.compact(None).unwrap();
            assert!(is_tight(rig.pool.stats()), "{:?}", rig.pool.stats());
            kept.iter().step_by(9).for_each(|each| each.check_on(&rig.pool, &rig.b));
        });
    }
}

#[test]
fn moves_follow_queued_work_and_a_stalled_buffer_does_not_hold_up_a_request() {
    on_sim_with("limit=32MiB,spill=false", |rig| {
        let mut kept = alternate(rig, 128, 256 * KIB);
        rig.sim.run_all();
        let stall = rig.sim.stall(&rig.b);
        kept[40].write_on(&rig.pool, &rig.b, 999).unwrap();
        drop(rig.pool.alloc(8 * MIB as u64, &rig.a).unwrap());
        drop(stall);

        kept.iter_mut().for_each(|each| each.write_on(&rig.pool, &rig.b, each.tag + 1000).unwrap());
        drop_alternate(&mut kept);
        assert!(rig.pool.compact(None).unwrap().moved_blocks > 0);
        kept.iter().for_each(|each| each.check_on(&rig.pool, &rig.a));
    });
}

#[test]
fn memory_that_a_graph_may_use_stays() {
    on_sim(|rig| {
        let arena = rig.pool.arena().unwrap();
        let route = arena.route_thread().unwrap();
        let _kept = alternate(rig, 64, 256 * KIB);
        drop(route);
        let capture = arena.begin_capture(None).unwrap();
        assert!(matches!(rig.pool.compact(None), Err(Error::Capturing(_))));
        drop(capture);
        assert_eq!(rig.pool.compact(None).unwrap().moved_blocks, 0);
    });
}

#[test]
fn small_moves_share_driver_calls() {
    on_sim(|rig| {
        let _kept = alternate(rig, 4096, 4 * KIB);
        let before = (rig.pool.device().stats().driver_calls, rig.sim.calls(Some(Call::Record)));
        assert!(rig.pool.compact(None).unwrap().moved_blocks >= 2000);
        assert!(rig.pool.device().stats().driver_calls - before.0 < 100);
        assert!(rig.sim.calls(Some(Call::Record)) - before.1 < 5);
    });
}

#[test]
fn nothing_is_lost_whichever_call_fails() {
    for mode in ["pages", "chunks"] {
        on_sim_with(&format!("mode={mode}"), |rig| {
            for skip in 0.. {
                let mut all: Vec<_> = (0..24).map(|tag| rig.tagged([40, 300][tag as usize % 2] * KIB, tag)).collect();
                drop_alternate(&mut all);
                rig.sim.fail_after(None, skip, Failure::Error);
                let _ = rig.pool.compact(None);
                let was_spared = rig.sim.cancel_failure();
                all.iter().for_each(|each| each.check_on(&rig.pool, &rig.b));
                drop(all);
                rig.pool.trim().unwrap();
                assert_eq!(rig.pool.stats().held_bytes, 0);
                if was_spared {
                    return assert!(skip > 20);
                }
            }
        });
    }
}

#[test]
fn a_neighbour_may_be_freed_while_a_block_slides() {
    thread_local!(static NEIGHBOUR: Cell<Option<(Block, Pool, Stream)>> = const { Cell::new(None) });
    // A host pool in debug mode asks for call sites, which stands in for another thread at just that moment.
    CallSite::set_source(|| {
        if let Some((block, pool, stream)) = NEIGHBOUR.take() {
            drop(block);
            for _ in 0..2 {
                stream.synchronize().and_then(|()| pool.trim_idle()).unwrap();
            }
        }
        Vec::new()
    });
    on_sim_with("mode=chunks", |rig| {
        let host = HostPool::pinned(rig.sim.device(), &"debug=true".parse().unwrap()).unwrap();
        let [neighbour, gap] = [64 << 10, 128 << 10].map(|bytes| rig.pool.alloc(bytes, &rig.a).unwrap());
        let sliding = Tagged::on_device(&host, &rig.pool, &rig.a, 512 * KIB, 7).unwrap();
        drop(gap);
        NEIGHBOUR.set(Some((neighbour, rig.pool.clone(), rig.a.clone())));
        assert!(rig.pool.compact(None).unwrap().moved_blocks == 1 && NEIGHBOUR.take().is_none());
        let _others: Vec<_> = (0..20).map(|tag| rig.tagged(64 * KIB, tag)).collect();
        sliding.check_on(&rig.pool, &rig.a);
    });
}

#[test]
fn a_buffer_that_was_captured_under_its_guard_stays_until_the_graph_is_gone() {
    on_sim_with("limit=2MiB", |rig| {
        let (first, data) = (rig.filled(512 * KIB, 1), rig.filled(512 * KIB, 2));
        drop(first.read_on(.., &rig.pool, &rig.a).unwrap());
        let (guard, arena) = (data.read_on(.., &rig.pool, &rig.a).unwrap(), rig.pool.arena().unwrap());
        let capture = arena.begin_capture(Some(&rig.a)).unwrap();
        rig.sim.begin_capture(&rig.a);
        rig.expect(&guard, 2);
        let graph = rig.sim.end_capture(&rig.a);
        drop((capture, guard));
        drop(first);

        assert_eq!(rig.pool.compact(None).unwrap().moved_blocks, 0);
        assert!(rig.pool.alloc(2 << 20, &rig.b).is_err());
        rig.sim.launch(&graph, &rig.a);
        drop(arena);
        let block = rig.pool.alloc(2 << 20, &rig.b).unwrap();
        rig.sim.write(&rig.b, block.address(), block.len(), 9);
    });
}
