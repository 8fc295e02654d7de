//! Arenas, the routes into them, and blocks at chosen addresses.

use crate::rig::*;
use ebbflow::Error;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[test]
fn arenas_share_no_page_and_give_theirs_back_when_dropped() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let (inside, outside) = (arena.alloc(100, &stream).unwrap(), pool.alloc(100, &stream).unwrap());
        assert_ne!(inside.region().unwrap().base, outside.region().unwrap().base);

        drop(arena);
        write(sim, &stream, &inside, 1);
        stream.synchronize().unwrap();
        assert_eq!(sim.usage().memory, 4 * MIB);
        drop(inside);
        assert_eq!(sim.usage().memory, 2 * MIB);
    });
}

#[test]
fn a_stream_route_applies_to_that_stream_while_it_lasts_and_the_latest_wins() {
    on_sim(|sim| {
        let (pool, [routed, other]) = (pool(sim.device(), ""), streams(sim.device()));
        let [outer, inner] = [0; 2].map(|_| pool.arena().unwrap());
        let alloc = |mebibytes, stream| pool.alloc(mebibytes * MIB, stream).unwrap();
        // A hole in the stream's own list must not get round the route.
        drop(alloc(2, &routed));

        let outer_route = outer.route_stream(&routed).unwrap();
        let mut blocks = vec![alloc(2, &routed), alloc(2, &other)];
        let inner_route = inner.route_stream(&routed).unwrap();
        blocks.push(alloc(4, &routed));
        drop(inner_route);
        blocks.push(alloc(8, &routed));
        drop(outer_route);
        blocks.push(alloc(16, &routed));
        assert_eq!((outer.held_bytes(), inner.held_bytes()), (10 * MIB, 4 * MIB));
    });
}

#[test]
fn a_thread_route_applies_to_that_thread_alone() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let _route = arena.route_thread().unwrap();
        let _routed = (pool.alloc(4 * MIB, &stream).unwrap(), pool.alloc_idle(2 * MIB).unwrap());
        let _named = pool.main_arena().alloc(8 * MIB, &stream).unwrap();
        let _other = std::thread::scope(|scope| scope.spawn(|| pool.alloc(16 * MIB, &stream).unwrap()).join().unwrap());
        assert_eq!((arena.held_bytes(), pool.main_arena().held_bytes()), (6 * MIB, 24 * MIB));
    });
}

#[test]
fn an_arena_can_be_dropped_while_another_thread_allocates_through_its_route() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let done = AtomicBool::new(false);
        let outcome = std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    drop(pool.arena().unwrap().route_stream(&stream).unwrap());
                }
            });
            let outcome = scope.spawn(|| (0..500_000).for_each(|_| drop(pool.alloc(KIB, &stream).unwrap()))).join();
            done.store(true, Relaxed);
            outcome
        });
        assert!(outcome.is_ok());
    });
}

#[test]
fn a_freed_block_comes_back_at_its_address() {
    on_sim(|sim| {
        let (pool, [stream, other]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        arena.freeze().unwrap();
        for bytes in [1000, 8 * MIB] {
            let [_before, block, _after] = [0; 3].map(|_| arena.alloc(bytes, &stream).unwrap());
            let address = block.address();
            write(sim, &stream, &block, 1);
            assert!(matches!(arena.alloc_at(address, bytes, &stream), Err(Error::InvalidArgument(_))), "it is live");
            drop(block);
            assert!(matches!(arena.alloc_at(address, 2 * bytes, &stream), Err(Error::InvalidArgument(_))));

            let again = arena.alloc_at(address, bytes, &other).unwrap();
            assert_eq!((again.address(), again.len()), (address, bytes));
            expect(sim, &other, &again, 1);
        }
    });
}

#[test]
fn a_gathered_block_comes_back_at_its_address() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=96MiB"), streams(sim.device()));
        let arena = pool.arena().unwrap();
        arena.freeze().unwrap();
        let [a, _b, c] = [0; 3].map(|_| arena.alloc(32 * MIB, &stream).unwrap());
        let home = a.address();
        drop((a, c));
        let address = arena.alloc(64 * MIB, &stream).unwrap().address();

        let again = arena.alloc_at(address, 64 * MIB, &stream).unwrap();
        assert_eq!(again.address(), address);
        assert!(arena.alloc_at(home, MIB, &stream).is_err(), "those bytes are live at another address");
    });
}

#[test]
fn addresses_cannot_be_chosen_outside_a_frozen_arena() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let address = arena.alloc(MIB, &stream).unwrap().address();
        let is_invalid =
            |address, bytes| matches!(arena.alloc_at(address, bytes, &stream), Err(Error::InvalidArgument(_)));
        assert!(is_invalid(address, MIB));
        arena.freeze().unwrap();
        assert!(is_invalid(address + 1, 1) && is_invalid(address, 0) && is_invalid(0, 1) && is_invalid(!511, MIB));
        assert!(!is_invalid(address, MIB));
        assert!(matches!(pool.main_arena().freeze(), Err(Error::InvalidArgument(_))));
    });
}
