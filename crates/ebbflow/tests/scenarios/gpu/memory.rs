//! Real pages: given back, shared, dropped and restored.

use super::driver::{fill, holds, open, range_holds};
use crate::rig::{GIB, MIB, pool, streams};
use ebbflow::Import;

/// The driver's own memory comes and goes too.
const SLACK: u64 = 64 * MIB;

#[test]
#[ignore = "needs a GPU"]
fn a_trim_returns_memory_to_the_driver() {
    let device = open();
    for settings in ["", "mode=chunks"] {
        let (pool, [stream]) = (pool(&device, settings), streams(&device));
        let (large, keeper) = (pool.alloc(GIB, &stream).unwrap(), pool.alloc(MIB, &stream).unwrap());
        fill(&stream, &large, 1);
        fill(&stream, &keeper, 2);
        drop(large);
        let before = device.free_memory().unwrap();
        assert_eq!(pool.trim().unwrap(), GIB);
        assert!(device.free_memory().unwrap() >= before + GIB - SLACK, "{settings}");
        assert!(holds(&keeper, 2));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn an_import_sees_the_exported_bytes_and_later_writes() {
    let device = open();
    let (pool, [stream]) = (pool(&device, ""), streams(&device));
    let blocks = [1000, 160_000, 3 * MIB, 21 * MIB].map(|bytes| pool.alloc(bytes, &stream).unwrap());
    for block in &blocks {
        fill(&stream, block, 1);
        let export = block.export().unwrap();
        let import = Import::open(&device, &export.pages().unwrap()).unwrap();
        let address = import.address() + export.offset();
        assert!(address != block.address() && range_holds(address, block.len(), 1));
        pool.trim().unwrap();
        fill(&stream, block, 2);
        assert!(range_holds(address, block.len(), 2));
    }
    assert!(blocks.iter().all(|block| holds(block, 2)));
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_keep_their_addresses_while_their_pages_are_away() {
    let device = open();
    let (pool, [stream]) = (pool(&device, "limit=194MiB"), streams(&device));
    let arena = pool.arena().unwrap();
    let [a, b, c] = [0; 3].map(|_| arena.alloc(64 * MIB, &stream).unwrap());
    drop((a, c));
    let blocks = [b, arena.alloc(128 * MIB, &stream).unwrap(), arena.alloc(1000, &stream).unwrap()];
    assert!(pool.stats().pages_remapped > 0);
    blocks.iter().for_each(|block| fill(&stream, block, 9));

    let before = device.free_memory().unwrap();
    // SAFETY: the blocks are next written, after the restore.
    unsafe { arena.drop_pages() }.unwrap();
    assert!(device.free_memory().unwrap() >= before + 194 * MIB - SLACK);
    arena.restore_pages().unwrap();
    blocks.iter().zip(1..).for_each(|(block, byte)| fill(&stream, block, byte));
    assert!(blocks.iter().zip(1..).all(|(block, byte)| holds(block, byte)));
}
