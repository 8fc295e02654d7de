//! Dropping an arena's pages and restoring them.

use crate::rig::*;
use ebbflow::sim::{Call, Failure};
use ebbflow::{Arena, Error, Result};

fn sleep(arena: &Arena) -> Result<()> {
    // SAFETY: the simulator reports a use of memory that is gone as a fault.
    unsafe { arena.drop_pages() }
}

#[test]
fn blocks_keep_their_addresses_while_their_pages_are_away() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=260MiB"), streams(sim.device()));
        let (arena, awake) = (pool.arena().unwrap(), filled(sim, &pool, MIB, &stream, 0xEE));
        let route = arena.route_thread().unwrap();
        let mut blocks = checkerboard(sim, &pool, 8, 32 * MIB, &stream);
        blocks.extend([(96 * MIB, 100), (1000, 101)].map(|(bytes, tag)| (filled(sim, &pool, bytes, &stream, 0), tag)));
        assert!(pool.stats().pages_remapped > 0);
        drop(route);

        (0..2).for_each(|_| sleep(&arena).unwrap());
        assert_eq!((arena.held_bytes(), pool.stats().held_bytes, sim.usage().memory), (0, 2 * MIB, 2 * MIB));
        assert!(matches!(arena.alloc(1, &stream), Err(Error::PagesDropped)));
        drop(blocks.remove(0));

        (0..2).for_each(|_| arena.restore_pages().unwrap());
        blocks.iter().for_each(|(block, tag)| write(sim, &stream, block, *tag));
        blocks.iter().for_each(|(block, tag)| expect(sim, &stream, block, *tag));
        expect(sim, &stream, &awake, 0xEE);
    });
}

#[test]
fn a_failed_restore_changes_nothing_and_can_be_tried_again() {
    on_sim_with(
        |config| config.memory = 256 * MIB,
        |sim| {
            let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
            let (arena, block) = (pool.main_arena(), filled(sim, &pool, 128 * MIB, &stream, 1));
            sleep(&arena).unwrap();

            assert!(sim.occupy(192 * MIB));
            assert_eq!(refused(arena.restore_pages()).requested, 128 * MIB);
            assert!(sim.occupy(0));
            for call in [Call::CreatePage, Call::Map, Call::GrantAccess] {
                sim.fail_after(Some(call), 3, Failure::Error);
                assert!(matches!(arena.restore_pages(), Err(Error::Driver(_))));
                assert_eq!((sim.usage().memory, sim.usage().mappings), (0, 0));
            }
            arena.restore_pages().unwrap();
            write(sim, &stream, &block, 2);
        },
    );
}

#[test]
fn the_memory_of_dropped_pages_serves_other_arenas() {
    on_sim_with(
        |config| config.memory = 256 * MIB,
        |sim| {
            let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
            let arena = pool.arena().unwrap();
            let asleep = arena.alloc(192 * MIB, &stream).unwrap();
            sleep(&arena).unwrap();
            drop(filled(sim, &pool, 192 * MIB, &stream, 1));
            assert_eq!(pool.available_bytes().unwrap(), 256 * MIB);

            arena.restore_pages().unwrap();
            write(sim, &stream, &asleep, 2);
        },
    );
}

#[test]
fn an_arena_that_is_dropped_without_its_pages_gives_back_its_addresses() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let block = arena.alloc(8 * MIB, &stream).unwrap();
        sleep(&arena).unwrap();
        drop((block, arena));
        assert_eq!(pool.trim().unwrap(), 0);
        assert_eq!(sim.usage().addresses, 0);
    });
}

#[test]
fn chunks_cannot_be_dropped() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "mode=chunks"), streams(sim.device()));
        let block = filled(sim, &pool, MIB, &stream, 1);
        assert!(matches!(sleep(&pool.main_arena()), Err(Error::Unsupported(_))));
        expect(sim, &stream, &block, 1);
    });
}
