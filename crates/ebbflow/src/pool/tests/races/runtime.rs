//! The runtime's tables and settings.
#![allow(unsafe_code)]

use super::{PAGE, Rig, explore, explore_on, race};
use crate::runtime::{self, Gpu, Library, RawHostPool, RawPool, TagScope, UntrackedBlock};
use crate::{Config, HostPool, Pool, Stream};

/// Explores `test` on a process whose only GPU is simulated, and has not been used yet.
fn explore_process(test: fn()) {
    explore_on(0, move |_| {
        runtime::simulate(1, 1 << 30);
        test();
    });
}

fn churn(raw: &RawPool, stream: &Stream, marks: &[&Stream]) {
    // SAFETY: the streams outlive the calls, and are not unregistered during them.
    unsafe {
        let address = raw.alloc(PAGE, stream.raw()).unwrap();
        marks.iter().for_each(|mark| raw.mark_used_on(address, mark.raw()).unwrap());
        assert_eq!(raw.find(address + 1), Some(address..address + PAGE));
        raw.free(address, stream.raw()).unwrap();
    }
}

#[test]
fn no_call_uses_a_stream_once_it_is_unregistered() {
    explore(&["limit=4M", "debug=true"], |rig| {
        let (raw, other) = (RawPool::new(rig.pool.clone()), rig.stream());
        let come_and_go = || {
            let stream = rig.stream();
            // SAFETY: the stream is destroyed only once it is unregistered.
            unsafe { raw.register(stream.raw()) }.unwrap();
            churn(&raw, &stream, &[]);
            churn(&raw, &other, &[&stream]);
            // SAFETY: no other thread has the stream.
            unsafe { raw.unregister(stream.raw()) }.unwrap();
        };
        race(&[&come_and_go, &|| (0..2).for_each(|_| churn(&raw, &other, &[])), &|| assert!(raw.trim().is_ok())]);
    });
}

#[test]
fn no_neighbour_uses_a_stream_once_its_pool_is_dropped() {
    explore_on(2 * PAGE, |sim| {
        let rig = Rig::new(sim, "");
        let brief = || {
            let (stream, raw) =
                (rig.stream(), RawPool::new(Pool::with_config(sim.device(), &Config::default()).unwrap()));
            // SAFETY: the stream is dropped after the pool.
            unsafe { raw.register(stream.raw()) }.unwrap();
            // SAFETY: as above.
            let _ = unsafe { raw.alloc(PAGE, stream.raw()).map(|address| raw.free(address, stream.raw())) };
            drop(raw);
        };
        // Either may be refused, since the device cannot hold both.
        race(&[&brief, &|| drop(rig.pool.alloc(2 * PAGE, &rig.stream()))]);
    });
}

#[test]
fn marks_and_holds_call_the_driver_outside_the_tables() {
    explore(&[""], |rig| {
        let (raw, streams) = (RawPool::new(rig.pool.clone()), [rig.stream(), rig.stream()]);
        let host = RawHostPool::new(HostPool::pinned(rig.sim.device(), &Config::default()).unwrap());
        let address = host.alloc(100).unwrap();
        // Enough that the block polls them.
        let hold = || (0..10).for_each(|_| host.hold_until(address, rig.stream().fence().unwrap()).unwrap());
        race(&[&|| churn(&raw, &streams[0], &[&streams[1]]), &|| churn(&raw, &streams[1], &[]), &hold, &hold]);
        host.free(address).unwrap();
        assert!(host.pool().trim().unwrap() > 0);
    });
}

#[test]
fn the_lowest_cap_holds_whoever_opens_the_pool() {
    explore_process(|| {
        let cap = |source, pages: u64| runtime::set_cap(source, Some((pages * PAGE).into()), None).unwrap();
        let open = || assert!(std::ptr::eq(Gpu::get(0).unwrap(), Gpu::get(0).unwrap()));
        let charge = || assert!(runtime::charge(0, 1 << 30, PAGE).unwrap());
        race(&[&open, &open, &|| cap(None, 5), &|| cap(Some(Library::Cupy), 3), &charge]);
        let gpu = Gpu::get(0).unwrap();
        assert_eq!((gpu.stats().limit, gpu.pool.stats().limit), (Some(3 * PAGE), Some(2 * PAGE)));
    });
}

#[test]
fn each_thread_allocates_under_its_own_tag() {
    explore_process(|| {
        let under = |name, library, pages| {
            let (_scope, gpu) = (TagScope::new(name, None).unwrap(), Gpu::get(0).unwrap());
            let stream = gpu.pool.device().create_stream().unwrap();
            // SAFETY: the stream is alive.
            let address = unsafe { gpu.alloc_for(library, pages * PAGE, Some(stream.raw())) }.unwrap();
            let tag = gpu.pool.tags().into_iter().find(|tag| tag.name == name).unwrap();
            assert_eq!((tag.held_bytes, gpu.usage(library).live_bytes), (pages * PAGE, pages * PAGE));
            gpu.free_for(library, address).unwrap();
        };
        let pin = || (0..2).for_each(|_| drop(UntrackedBlock::new(100).unwrap()));
        let wake = || Gpu::get(0).unwrap().raw().wake(&[]).unwrap();
        race(&[&|| under("a", Library::Cupy, 1), &|| under("b", Library::Numba, 2), &pin, &wake]);
        assert!(runtime::trim_host().unwrap() > 0);
    });
}
