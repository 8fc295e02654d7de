//! Guards, streams and transfers never overtake each other.

use crate::rig::{KIB, MIB, Rig, all, on_sim};
use ebbflow::sim::{Call, FaultKind};
use ebbflow::{Access, DeviceGuard, Error, FenceFuture, HostGuard, KeepAlive, Stream, Synced, Workspace};

const _: () = {
    const fn crosses_threads<T: Send + Sync + 'static>() {}
    crosses_threads::<(Synced<f32>, HostGuard<f32>, DeviceGuard<'static, f32>, KeepAlive, Workspace, FenceFuture)>();
};

#[test]
fn a_host_write_waits_for_an_upload() {
    on_sim(|rig| {
        let (mut data, stall) = (rig.filled(40_000, 1), rig.sim.stall(&rig.a));
        rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 1);
        assert!(all(&data.try_read(..).unwrap(), 1));
        assert!(matches!(data.try_write(..), Err(Error::WouldBlock(_))));
        assert!(matches!(data.try_overwrite(..1), Err(Error::WouldBlock(_))));
        drop(stall);
        data.write(..).unwrap().fill(2);
    });
}

#[test]
fn dropping_during_an_upload_neither_blocks_nor_frees_early_even_with_a_leaked_guard() {
    for leaks in [false, true] {
        on_sim(move |rig| {
            let (data, _stall) = (rig.filled(40_000, 1), rig.sim.stall(&rig.a));
            let guard = data.read_on(.., &rig.pool, &rig.a).unwrap();
            rig.expect(&guard, 1);
            if leaks {
                std::mem::forget(guard)
            } else {
                drop(guard)
            }
            drop(data);
            rig.expect(&rig.filled(40_000, 3).read_on(.., &rig.pool, &rig.b).unwrap(), 3);
        });
    }
}

#[test]
fn a_slow_device_write_is_seen_by_the_host_and_by_other_streams_even_if_its_guard_leaks() {
    on_sim(|rig| {
        let (mut data, stall) = (rig.filled(MIB, 1), rig.sim.stall(&rig.a));
        let guard = data.write_on(.., &rig.pool, &rig.a).unwrap();
        rig.write(&guard, 2);
        std::mem::forget(guard);
        rig.expect(&data.read_on(.., &rig.pool, &rig.b).unwrap(), 2);
        assert!(matches!(data.try_read(..), Err(Error::WouldBlock(_))));
        drop(stall);
        assert!(all(&data.read(..).unwrap(), 2));
    });
}

fn read_twice_then_write(rig: &Rig) {
    let (mut data, third) = (rig.filled(KIB, 1), rig.sim.device().create_stream().unwrap());
    rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 1);
    rig.expect(&data.read_on(.., &rig.pool, &rig.b).unwrap(), 1);
    rig.write(&data.write_on(.., &rig.pool, &third).unwrap(), 2);
    assert_eq!(rig.sim.calls(Some(Call::WaitOnHost)), 0);
}

#[test]
fn a_writer_follows_readers_on_several_streams_and_the_race_check_would_notice_otherwise() {
    on_sim(read_twice_then_write);
    let rig = Rig::new(0);
    rig.sim.ignore_waits();
    read_twice_then_write(&rig);
    rig.sim.run_all();
    assert!(rig.sim.faults().iter().any(|fault| fault.kind == FaultKind::Race));
}

#[test]
fn a_borrowed_stream_may_die_before_its_guard() {
    on_sim(|rig| {
        let (mut data, raw) = (rig.filled(KIB, 1), rig.sim.create_raw_stream());
        // SAFETY: it is not passed to ebbflow after it is destroyed.
        let stream = unsafe { Stream::borrow(rig.sim.device(), raw) };
        let guard = data.write_on(.., &rig.pool, &stream).unwrap();
        rig.write(&guard, 2);
        rig.sim.destroy_raw_stream(raw);
        drop(guard);
        assert!(all(&data.read(..).unwrap(), 2));
    });
}

#[test]
fn owned_guards_clash_only_where_they_overlap_and_outlive_the_buffer() {
    on_sim(|rig| {
        let mut data = rig.filled(100, 1);
        let mut left = data.host_guard(Access::Write, ..50).unwrap();
        let right = data.device_guard(Access::Read, 50.., &rig.pool, &rig.a).unwrap();
        assert!(data.host_guard(Access::Read, 50..).unwrap().as_mut_slice().is_none());
        assert!(matches!(data.read(49..50), Err(Error::Guarded)));
        assert!(matches!(data.write(99..), Err(Error::Guarded)));
        assert!(matches!(data.prefetch_to_device(.., &rig.pool, &rig.a), Err(Error::Guarded)));
        assert!(matches!(data.resize(1), Err(Error::Guarded)));
        drop(data);
        rig.expect(&right, 1);
        assert!(std::thread::spawn(move || all(left.as_mut_slice().unwrap(), 1)).join().unwrap());
    });
}

#[test]
fn a_capturing_stream_is_refused_and_its_capture_survives() {
    on_sim(|rig| {
        let mut data = rig.filled(KIB, 1);
        let guard = data.write_on(.., &rig.pool, &rig.a).unwrap();
        rig.sim.begin_capture(&rig.a);
        rig.write(&guard, 2);
        let other = rig.filled(KIB, 1);
        assert!(matches!(other.read_on(.., &rig.pool, &rig.a), Err(Error::Capturing(_))));
        rig.sim.launch(&rig.sim.end_capture(&rig.a), &rig.a);
        drop(guard);
        assert!(all(&data.read(..).unwrap(), 2));
    });
}

#[test]
fn threads_share_a_buffer_by_range() {
    on_sim(|rig| {
        let data = rig.filled(2 * KIB, 0);
        std::thread::scope(|scope| {
            for (range, stream) in [(0..KIB, &rig.a), (KIB..2 * KIB, &rig.b)] {
                let data = &data;
                scope.spawn(move || {
                    for byte in 1..100 {
                        rig.write(&data.device_guard(Access::Write, range.clone(), &rig.pool, stream).unwrap(), byte);
                        assert!(all(&data.host_guard(Access::Write, range.clone()).unwrap(), byte));
                    }
                });
            }
        });
    });
}
