//! Resizing, anchoring, adopting and keeping alive.

use crate::rig::{KIB, MIB, all, on_sim};
use ebbflow::{Access, Amount, Buffer, Error, Synced, Verdict};
use std::sync::{Mutex, mpsc};

#[test]
fn a_shrunk_buffer_moves_only_what_is_left_and_can_give_the_rest_back() {
    on_sim(|rig| {
        let mut data = rig.filled(8 * MIB, 1);
        drop(data.read_on(.., &rig.pool, &rig.a).unwrap());
        data.resize(4 * KIB).unwrap();
        for byte in 0..100 {
            data.write(..).unwrap().fill(byte);
            rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), byte);
        }
        data.synchronize().unwrap();
        data.shrink_to_fit().unwrap();
        rig.host.trim().unwrap();
        assert_eq!((rig.pool.stats().live_bytes, rig.host.stats().live_bytes), (4096, 4096));
        rig.expect(&data.read_on(.., &rig.pool, &rig.b).unwrap(), 99);
        assert!(all(&data.read(..).unwrap(), 99));
        assert_eq!(data.stats().uploaded_bytes, (8 * MIB + 400 * KIB) as u64);
    });
}

#[test]
fn growing_keeps_values_and_adds_zeros() {
    on_sim(|rig| {
        let mut data = rig.filled(3, 1);
        rig.write(&data.write_on(1.., &rig.pool, &rig.a).unwrap(), 2);
        data.resize(2).unwrap();
        data.resize(5).unwrap();
        rig.expect(&data.read_on(2.., &rig.pool, &rig.b).unwrap(), 0);
        assert_eq!(data.read(..).unwrap()[..], [1, 2, 0, 0, 0]);
    });
}

#[test]
fn synchronizing_waits_for_work_on_a_side_that_has_been_replaced() {
    for way in ["growing", "shrinking", "emptying", "adopting"] {
        on_sim(move |rig| {
            let outside = Buffer::<u8>::zeroed(&rig.pool, KIB, &rig.a).unwrap();
            let (mut data, (done, is_done)) = (rig.filled(KIB, 1), mpsc::channel());
            drop(data.write_on(.., &rig.pool, &rig.a).unwrap());
            let guard = data.read_on(.., &rig.pool, &rig.b).unwrap();
            rig.b.run_on_host(move || done.send(()).unwrap()).unwrap();
            drop(guard);
            match way {
                "growing" => data.resize(MIB).and_then(|()| data.prefetch_to_device(.., &rig.pool, &rig.a)),
                "shrinking" => data.resize(1).and_then(|()| data.shrink_to_fit()),
                "emptying" => data.resize(0).and_then(|()| data.shrink_to_fit()),
                // SAFETY: it outlives the buffer and its work, and is left alone until then.
                _ => unsafe { data.adopt_device(outside.address(), KIB, &rig.a) },
            }
            .unwrap();
            data.synchronize().unwrap();
            assert!(is_done.try_recv().is_ok(), "after {way}");
        });
    }
}

#[test]
fn an_anchored_buffer_refuses_to_move() {
    on_sim(|rig| {
        let mut data = rig.filled(KIB, 1);
        data.set_anchored(true);
        let addresses = |data: &Synced<u8>| {
            (data.read(..).unwrap().as_ptr(), data.read_on(.., &rig.pool, &rig.a).unwrap().address())
        };
        let before = addresses(&data);
        assert!(matches!(data.resize(KIB + 1), Err(Error::Anchored)));
        data.resize(1).unwrap();
        assert!(matches!(data.shrink_to_fit(), Err(Error::Anchored)));
        data.resize(KIB).unwrap();
        assert_eq!(addresses(&data), before);
        data.set_anchored(false);
        data.resize(MIB).unwrap();
    });
}

#[test]
fn adopted_memory_is_used_in_place_and_never_freed_and_too_little_is_refused() {
    on_sim(|rig| {
        let (mut data, mut short, mut own) = (rig.filled(MIB, 1), vec![0; KIB], vec![7; MIB]);
        let mut outside = Buffer::<u8>::zeroed(&rig.pool, MIB, &rig.b).unwrap();
        outside.fill_bytes(8).unwrap();
        // SAFETY: all three outlive the buffer and its work, and are left alone until then.
        unsafe {
            assert!(matches!(data.adopt_host(short.as_mut_ptr(), KIB), Err(Error::InvalidArgument(_))));
            assert!(matches!(data.adopt_host(std::ptr::null_mut(), MIB), Err(Error::InvalidArgument(_))));
            assert!(matches!(data.adopt_device(outside.address(), KIB, &rig.b), Err(Error::InvalidArgument(_))));
            assert!(all(&data.read(..).unwrap(), 1));
            data.adopt_host(own.as_mut_ptr(), MIB).unwrap();
            rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 7);
            data.adopt_device(outside.address(), MIB, &rig.b).unwrap();
        }
        rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 8);
        assert!(matches!(data.resize(MIB + 1), Err(Error::Anchored)));
        data.prefetch_to_host(.., &rig.a).unwrap();
        data.synchronize().unwrap();
        drop(data);
        assert!(all(&own, 8) && all(&outside.to_vec().unwrap(), 8));
    });
}

#[test]
fn a_keep_alive_outlasts_the_guard_and_the_buffer() {
    on_sim(|rig| {
        let data = rig.filled(KIB, 1);
        let on_host = data.host_guard(Access::Read, ..).unwrap().keep_alive();
        let guard = data.read_on(.., &rig.pool, &rig.a).unwrap();
        let (address, on_device) = (guard.address(), guard.keep_alive());
        drop(guard);
        drop(data);
        rig.a.synchronize().unwrap();
        rig.host.trim().unwrap();
        assert_eq!((rig.pool.stats().live_bytes, rig.host.stats().live_bytes), (1024, 1024));
        // The free must also wait for a stream that the buffer never heard of.
        rig.sim.expect(&rig.b, address, 1024, 1);
        drop((on_host, on_device));
        drop(Buffer::<u8>::zeroed(&rig.pool, KIB, &rig.a).unwrap());
    });
}

#[test]
fn running_out_of_memory_loses_nothing_and_a_handler_may_drop_a_guard_of_the_same_buffer() {
    on_sim(|rig| {
        rig.pool.set_limit(Some(Amount::Bytes(8 << 20))).unwrap();
        let (data, filler) = (rig.filled(4 * MIB, 1), rig.pool.alloc(8 << 20, &rig.a).unwrap());
        assert!(matches!(data.read_on(.., &rig.pool, &rig.a), Err(Error::OutOfMemory(_))));
        let garbage = Mutex::new(Some((filler, data.host_guard(Access::Read, ..).unwrap())));
        let _hook = rig.pool.on_out_of_memory(move |_| {
            garbage.lock().unwrap().take();
            Verdict::Retry
        });
        rig.expect(&data.read_on(.., &rig.pool, &rig.a).unwrap(), 1);
    });
}
