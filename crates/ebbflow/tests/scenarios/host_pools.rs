//! Plain and pinned host memory.

use crate::rig::{GIB, KIB, MIB, on_sim, pool, refused, sim_with, streams};
use ebbflow::sim::{Call, Failure};
use ebbflow::{Amount, Buffer, Config, Device, Error, HostBuffer, HostPool};

pub fn pinned(device: &Device, settings: &str) -> HostPool {
    HostPool::pinned(device, &settings.parse().unwrap()).unwrap()
}

#[test]
fn pinned_sizes_are_not_rounded_to_powers_of_two() {
    on_sim(|sim| {
        for (count, bytes) in [(1, 259 * MIB / 2), (1, 41 * GIB / 40), (1, 8_000_000), (28, 259 * MIB / 2)] {
            let host = pinned(sim.device(), "");
            let blocks: Vec<_> = (0..count).map(|_| host.alloc(bytes).unwrap()).collect();
            assert!(blocks.iter().all(|block| block.len() == bytes && block.is_pinned()));
            assert!((count * bytes..=count * bytes * 102 / 100 + 2 * MIB).contains(&sim.usage().pinned));
            assert_eq!(host.stats().held_bytes, sim.usage().pinned);
        }
        assert_eq!(sim.usage().pinned, 0);
    });
}

#[test]
fn pinned_memory_stays_under_its_limit_and_trims_to_nothing() {
    on_sim(|sim| {
        let (host, [stream]) = (pinned(sim.device(), "limit=1GiB"), streams(sim.device()));
        for round in 0..2000 {
            let mut block = host.alloc((1 + round * 7919 % 200) * MIB).unwrap();
            stream.run_on_host(|| ()).unwrap();
            block.hold_until(stream.fence().unwrap());
            assert!(sim.usage().pinned <= GIB);
        }
        assert_eq!((host.stats().live_bytes, host.stats().out_of_memory), (0, 0));
        let kept = host.alloc(MIB).unwrap();
        host.set_limit(Some(Amount::Bytes(4 * MIB))).unwrap();
        assert!(sim.usage().pinned <= 4 * MIB);
        drop(kept);
        host.trim().unwrap();
        assert_eq!((sim.usage().pinned, host.stats().held_bytes), (0, 0));
    });
}

#[test]
fn a_failure_to_pin_is_an_error_or_a_visible_fallback() {
    on_sim(|sim| {
        let host = pinned(sim.device(), "limit=64MiB");
        sim.fail_after(Some(Call::Pin), 4, Failure::Error);
        let blocks: Vec<_> = (0..4).map(|_| host.alloc(4 * MIB).unwrap()).collect();
        assert!(matches!(host.alloc(4 * MIB), Err(Error::Driver(_))));
        assert_eq!((sim.usage().pinned, host.stats().held_bytes), (16 * MIB, 16 * MIB));
        assert_eq!(refused(host.alloc(60 * MIB)).limit, Some(64 * MIB));

        let lenient = host.clone().or_pageable();
        sim.fail_after(Some(Call::Pin), 0, Failure::Error);
        let more = [4 * MIB, 60 * MIB, 4 * MIB].map(|bytes| lenient.alloc(bytes).unwrap());
        assert_eq!(more.each_ref().map(|block| block.is_pinned()), [false, false, true]);
        drop((host, lenient, blocks, more));
        assert_eq!(sim.usage().pinned, 0);

        sim.fail_after(Some(Call::Pin), 0, Failure::Error);
        assert!(HostPool::pinned(sim.device(), &"reserve=64MiB".parse().unwrap()).is_err());
        assert_eq!(sim.usage().pinned, 0);
    });
}

#[test]
fn what_cannot_be_unpinned_stays_counted_and_is_tried_again() {
    on_sim(|sim| {
        let host = pinned(sim.device(), "");
        drop(host.alloc(4 * MIB).unwrap());
        sim.fail_after(Some(Call::Unpin), 0, Failure::Error);
        host.trim().unwrap();
        assert_eq!((sim.calls(Some(Call::Unpin)), sim.usage().pinned, host.stats().held_bytes), (2, 0, 0));

        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        drop(host.alloc(4 * MIB).unwrap());
        let capture = pool.arena().unwrap().begin_capture(Some(&stream)).unwrap();
        sim.begin_capture(&stream);
        host.trim().unwrap();
        assert_eq!(host.stats().held_bytes, 4 * MIB);
        drop(host);
        sim.end_capture(&stream);
        drop(capture);
        pool.trim().unwrap();
        assert_eq!(sim.usage().pinned, 0);
    });
}

#[test]
fn a_block_is_reused_only_after_all_its_fences() {
    on_sim(|sim| {
        let (host, [first, second]) = (pinned(sim.device(), ""), streams(sim.device()));
        let mut block = host.alloc(40 * KIB).unwrap();
        for _ in 0..1000 {
            for stream in [&first, &second] {
                stream.run_on_host(|| ()).unwrap();
                block.hold_until(stream.fence().unwrap());
            }
        }
        assert!(sim.usage().events <= 3);
        let start = block.as_ptr();
        drop(block);
        sim.run(&first, u64::MAX);
        sim.run(&second, 999);
        assert_ne!(host.alloc(40 * KIB).unwrap().as_ptr(), start);
        sim.run_all();
        assert_eq!(host.alloc(40 * KIB).unwrap().as_ptr(), start);
    });
}

#[test]
fn a_stalled_stream_does_not_keep_other_blocks_from_being_reused() {
    on_sim(|sim| {
        let (host, [stalled, running]) = (pinned(sim.device(), ""), streams(sim.device()));
        stalled.run_on_host(|| ()).unwrap();
        (0..20).for_each(|_| host.alloc(KIB).unwrap().hold_until(stalled.fence().unwrap()));
        (0..1000).for_each(|_| host.alloc(MIB).unwrap().hold_until(running.fence().unwrap()));
        assert!(host.stats().held_bytes <= 16 * MIB, "{:?}", host.stats());
        host.trim().unwrap();
    });
}

#[test]
fn a_lost_device_keeps_only_its_own_blocks() {
    let (sim, host) = (sim_with(|_| ()), HostPool::plain(&Config::default()).unwrap());
    let mut block = host.alloc(KIB).unwrap();
    block.hold_until(sim.device().default_stream().fence().unwrap());
    let start = block.as_ptr();
    drop(block);
    sim.fail_after(None, 0, Failure::Lost);
    assert_ne!(host.alloc(KIB).unwrap().as_ptr(), start);
    assert!(matches!(host.trim(), Err(Error::Driver(_))));
}

#[test]
fn plain_memory_needs_no_device() {
    let host = HostPool::plain(&Config::default()).unwrap();
    let buffer = HostBuffer::from_slice(&host, &[1u16, 2, 3]).unwrap();
    assert_eq!((buffer.as_slice().unwrap(), buffer.is_pinned()), (&[1, 2, 3][..], false));
    assert!(
        host.alloc(0).unwrap().is_empty()
            && HostBuffer::<u64>::zeroed(&host, 0).unwrap().as_slice().unwrap().is_empty()
    );
    assert!(matches!(host.alloc(u64::MAX), Err(Error::TooLarge { .. })));
    assert!(matches!(HostBuffer::<u64>::zeroed(&host, usize::MAX), Err(Error::TooLarge { .. })));
    refused(host.alloc(1 << 55));
}

#[test]
#[cfg(feature = "allocator-api2")]
fn collections_can_live_in_a_host_pool() {
    #[repr(align(4096))]
    struct Aligned(u8);

    let host = HostPool::plain(&"limit=8MiB".parse().unwrap()).unwrap();
    let mut values = allocator_api2::vec::Vec::new_in(host.clone());
    (0..100_000u64).for_each(|value| values.push(value));
    let boxed = allocator_api2::boxed::Box::new_in(Aligned(7), &host);
    assert_eq!((std::ptr::from_ref(&*boxed).addr() % 4096, boxed.0), (0, 7));
    assert!(values.try_reserve(1 << 20).is_err() && values.iter().copied().eq(0..100_000));
    assert_eq!(host.stats().live_bytes, values.capacity() as u64 * 8 + 4096);
    drop((values, boxed));
    assert_eq!(host.stats().live_bytes, 0);
}

#[test]
fn what_a_capture_keeps_from_being_unpinned_is_used_again() {
    on_sim(|sim| {
        let (host, pool) = (pinned(sim.device(), ""), pool(sim.device(), ""));
        let _capture = pool.arena().unwrap().begin_capture(None).unwrap();
        for _ in 0..5 {
            drop(host.alloc(4 * MIB).unwrap());
            assert_eq!(host.trim().unwrap(), 0);
        }
        assert_eq!(sim.usage().pinned, 4 * MIB);
    });
}

#[test]
fn an_unpin_that_failed_is_tried_again_before_more_is_pinned() {
    on_sim(|sim| {
        let host = pinned(sim.device(), "max_idle=0");
        for _ in 0..5 {
            let block = host.alloc(4 * MIB).unwrap();
            assert_eq!(sim.usage().pinned, 4 * MIB);
            sim.fail_after(Some(Call::Unpin), 0, Failure::Error);
            drop(block);
        }
        host.trim().unwrap();
    });
}

#[test]
fn a_simulator_that_ignores_waits_writes_under_no_slice() {
    let sim = sim_with(|_| {});
    sim.ignore_waits();
    let (pool, streams) = (pool(sim.device(), ""), streams::<3>(sim.device()));
    let mut buffers = [0, 1, 2].map(|at| Buffer::from_slice(&pool, &[at as u8; 100], &streams[at]).unwrap());
    let mut landing = HostBuffer::zeroed(&pinned(sim.device(), ""), 100).unwrap();
    buffers.iter_mut().for_each(|buffer| buffer.download(&mut landing).unwrap());
    let slice = landing.as_slice().unwrap();
    sim.run_all();
    assert_eq!(std::hint::black_box(slice), [2; 100]);
}
