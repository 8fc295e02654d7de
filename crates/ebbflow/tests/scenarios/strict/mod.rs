//! The rule that PyTorch's and CuPy's programs rely on: memory leaves its stream only after all streams.

mod programs;

use crate::rig::*;
use ebbflow::sim::{Call, Sim};
use ebbflow::{Config, HostPool, Pool, Stream};
use std::num::NonZeroU8;

fn library(number: u8) -> NonZeroU8 {
    NonZeroU8::new(number).unwrap()
}

fn strict_streams<const N: usize>(sim: &Sim) -> [Stream; N] {
    streams(sim.device()).map(|stream| stream.strict(library(1)))
}

/// Frees a block that `reader` has yet to read, with no mark. Returns its address.
fn free_under_a_reader(sim: &Sim, pool: &Pool, bytes: u64, owner: &Stream, reader: &Stream) -> u64 {
    let block = filled(sim, pool, bytes, owner, 1);
    owner.synchronize().unwrap();
    expect(sim, reader, &block, 1);
    block.address()
}

#[test]
fn another_stream_or_library_gets_a_block_only_once_every_stream_is_past_its_free() {
    for is_same_stream in [false, true] {
        on_sim(move |sim| {
            let (pool, [owner, other, reader]) = (pool(sim.device(), ""), strict_streams(sim));
            let taker = if is_same_stream { owner.strict(library(2)) } else { other };
            let stall = sim.stall(&reader);
            let address = free_under_a_reader(sim, &pool, 64 * MIB, &owner, &reader);
            let early = filled(sim, &pool, 64 * MIB, &taker, 2);
            assert_ne!(early.address(), address);
            drop(stall);
            sim.run_all();
            assert_eq!(filled(sim, &pool, 64 * MIB, &taker, 3).address(), address);
        });
    }
}

#[test]
fn a_block_is_served_where_the_idle_memory_that_would_top_up_its_streams_holes_is_longer_than_it() {
    on_sim_with(
        |config| config.memory = 80 * GIB,
        |sim| {
            let (pool, [stream, other]) = (pool(sim.device(), "reserve=256MiB"), strict_streams(sim));
            let [freed, _between] = [20 * MIB; 2].map(|bytes| filled(sim, &pool, bytes, &stream, 1));
            let _others = filled(sim, &pool, 20 * MIB, &other, 2);
            drop(freed);
            let _stall = sim.stall(&other);
            let block = filled(sim, &pool, 64 * MIB, &stream, 3);
            expect(sim, &stream, &block, 3);
            assert_eq!(pool.stats().held_bytes, 256 * MIB);
        },
    );
}

#[test]
fn a_hit_and_its_free_make_no_driver_call_even_near_the_limit() {
    on_sim(|sim| {
        let (pool, streams) = (pool(sim.device(), "limit=64MiB"), strict_streams::<2>(sim));
        drop(streams.each_ref().map(|stream| filled(sim, &pool, 30 * MIB, stream, 1)));
        let _kept = pool.alloc(MIB + 1, &streams[0]).unwrap();
        drop(streams.each_ref().map(|stream| filled(sim, &pool, 20 * MIB, stream, 1)));
        let before = sim.calls(None);
        (0..100).for_each(|round| drop(pool.alloc(20 * MIB, &streams[round % 2]).unwrap()));
        assert_eq!(sim.calls(None), before);
    });
}

/// The stalled stream stands for a collective that ends only once the others have gone on.
#[test]
fn nothing_waits_for_a_stalled_stream_while_the_device_has_room() {
    for (settings, has_fence) in [("", true), ("", false), ("mode=chunks", true), ("mode=chunks", false)] {
        on_sim_with(
            move |config| config.has_fence_on_all_streams = has_fence,
            move |sim| {
                let (pool, streams) = (pool(sim.device(), settings), strict_streams::<9>(sim));
                let _stall = sim.stall(&streams[8]);
                free_under_a_reader(sim, &pool, 8 * MIB, &streams[0], &streams[8]);
                for (turn, stream) in
                    streams[..8].iter().cycle().take(32).enumerate().skip(1).filter(|(turn, _)| turn % 8 > 0)
                {
                    let arena = pool.arena().unwrap();
                    drop((arena.alloc(4 * MIB, stream).unwrap(), arena));
                    drop(filled(sim, &pool, (64 + 4 * turn as u64) * MIB, stream, 2));
                    stream.synchronize().unwrap();
                }
                assert_eq!((pool.stats().stream_waits, sim.calls(Some(Call::FreeChunk))), (0, 0));
            },
        );
    }
}

#[test]
fn at_the_limit_the_host_waits_for_every_stream() {
    for has_fence in [true, false] {
        on_sim_with(
            move |config| config.has_fence_on_all_streams = has_fence,
            |sim| {
                let (pool, [owner, other, reader]) = (pool(sim.device(), "limit=64MiB"), strict_streams(sim));
                free_under_a_reader(sim, &pool, 64 * MIB, &owner, &reader);
                let block = pool.alloc(64 * MIB, &other).unwrap();
                // Nothing orders this stream after the one that allocated.
                write(sim, &owner, &block, 2);
            },
        );
    }
}

#[test]
fn a_peers_streams_count_too() {
    on_sim(|sim| {
        let (pool, [owner, other]) = (pool(sim.device(), ""), strict_streams(sim));
        let peer = sim_with(|config| config.ordinal = 1);
        let [reader] = streams(peer.device());
        pool.grant_peer_access(peer.device()).unwrap();
        let stall = peer.stall(&reader);
        reader.run_on_host(|| ()).unwrap();
        let address = pool.alloc(64 * MIB, &owner).unwrap().address();
        let early = pool.alloc(64 * MIB, &other).unwrap();
        assert_ne!(early.address(), address);
        drop(stall);
        peer.run_all();
        assert_eq!(pool.alloc(64 * MIB, &other).unwrap().address(), address);
    });
}

#[test]
fn a_capture_that_another_library_begins_on_a_strict_stream_is_not_ruined() {
    on_sim(|sim| {
        let (pool, [first, second, captured]) = (pool(sim.device(), ""), strict_streams(sim));
        drop(filled(sim, &pool, 64 * MIB, &first, 1));
        sim.begin_capture(&captured);
        drop(filled(sim, &pool, 64 * MIB, &second, 2));
        sim.end_capture(&captured);
    });
}

#[test]
fn pinned_memory_changes_library_only_once_the_device_is_past_its_free() {
    on_sim(|sim| {
        let (pool, [reader]) = (HostPool::pinned(sim.device(), &Config::default()).unwrap(), streams(sim.device()));
        let [first, second] = [1, 2].map(|number| pool.strict(library(number)));
        let stall = sim.stall(&reader);
        reader.run_on_host(|| ()).unwrap();
        let address = first.alloc(8 * MIB).unwrap().as_ptr();
        assert_eq!(first.alloc(8 * MIB).unwrap().as_ptr(), address);
        let early = [second.alloc(8 * MIB).unwrap(), pool.alloc(8 * MIB).unwrap()];
        assert!(early.iter().all(|block| block.as_ptr() != address));
        drop(stall);
        sim.run_all();
        assert_eq!(second.alloc(8 * MIB).unwrap().as_ptr(), address);
    });
}

/// Unpinning waits for the device.
#[test]
fn ever_larger_pinned_blocks_stay_bounded_with_no_unpinning_while_the_device_is_busy() {
    on_sim(|sim| {
        let (pool, [busy]) = (HostPool::pinned(sim.device(), &Config::default()).unwrap(), streams(sim.device()));
        let (pool, stall) = (pool.strict(library(1)), sim.stall(&busy));
        busy.run_on_host(|| ()).unwrap();
        (1..=100).for_each(|step| drop(pool.alloc(step * 2 * MIB).unwrap()));
        assert_eq!(sim.calls(Some(Call::Unpin)), 0);
        assert!(pool.stats().held_bytes <= 3 * 200 * MIB, "{:?}", pool.stats());
        drop(stall);
        sim.run_all();
        let _largest = pool.alloc(600 * MIB).unwrap();
        assert!(pool.stats().held_bytes <= 610 * MIB, "{:?}", pool.stats());
    });
}
