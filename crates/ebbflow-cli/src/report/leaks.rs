//! Blocks that pile up: never freed, alike, and allocated all through the history.
//!
//! Weights and optimiser state are never freed either, but they come in one burst.

use super::census::{Block, live_at};
use super::names;
use ebbflow::Bytes;
use ebbflow::trace::Trace;
use std::collections::BTreeMap;

/// The history is cut into this many parts, and a leak adds blocks in several of them.
const PARTS: usize = 16;
const FEWEST_PARTS: u32 = 4;
/// Blocks with only their stream in common must show more.
const FEWEST_PARTS_IF_UNLIKE: u32 = 12;

pub struct Leak {
    pub name: String,
    pub origin: u32,
    pub bytes: u64,
    pub blocks: u64,
    /// The moment of its first block.
    pub since: usize,
}

fn sort_by<K: Ord>(blocks: impl IntoIterator<Item = Block>, key: impl Fn(&Block) -> K) -> BTreeMap<K, Vec<Block>> {
    let mut groups = BTreeMap::<K, Vec<Block>>::new();
    blocks.into_iter().for_each(|block| groups.entry(key(&block)).or_default().push(block));
    groups
}

/// The largest first.
pub fn find(trace: &Trace) -> Vec<Leak> {
    let (start, end) = (trace.context().inherited, trace.events().len());
    let piles_up = |blocks: &[Block], fewest| {
        let parts =
            blocks.iter().fold(0u32, |parts, block| parts | 1 << ((block.born - start) * PARTS / (end - start)));
        let (first, last) = (parts.trailing_zeros() as usize, parts.max(1).ilog2() as usize);
        parts.count_ones() >= fewest && last - first >= PARTS / 3 && last >= PARTS * 2 / 3
    };
    let leak = |name, blocks: &[Block]| Leak {
        name,
        origin: blocks[0].origin,
        bytes: blocks.iter().map(|block| block.bytes).sum(),
        blocks: blocks.len() as u64,
        since: blocks.iter().map(|block| block.born + 1).min().unwrap_or(0),
    };
    let survivors = live_at(trace, end).into_iter().filter(|block| block.born >= start);
    let (mut leaks, mut unlike) = (Vec::new(), Vec::new());
    for ((origin, bytes), blocks) in sort_by(survivors, |it| (it.origin, if it.origin == 0 { it.bytes } else { 0 })) {
        if piles_up(&blocks, FEWEST_PARTS) {
            leaks.push(leak(names::origin(trace, origin).unwrap_or(format!("blocks of {}", Bytes(bytes))), &blocks));
        } else if origin == 0 {
            unlike.extend(blocks);
        }
    }
    for (stream, blocks) in sort_by(unlike, |block| trace.context().stream_handles[block.stream as usize]) {
        if piles_up(&blocks, FEWEST_PARTS_IF_UNLIKE) {
            leaks.push(leak(format!("blocks of various sizes on {}", names::stream(stream)), &blocks));
        }
    }
    leaks.sort_by_key(|leak| std::cmp::Reverse(leak.bytes));
    leaks
}
