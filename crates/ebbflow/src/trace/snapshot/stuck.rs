//! What PyTorch could not give back under pressure: private pools, and segments with a live block.

use super::books::{Books, Span};
use std::collections::{HashMap, HashSet};

#[derive(Default)]
pub(super) struct Stuck {
    /// For each live block, the start of the stretch that it keeps.
    blocks: HashMap<u64, u64>,
    /// By start: the bytes, and how many blocks keep them.
    stretches: HashMap<u64, (u64, u64)>,
    bytes: u64,
    /// Segments that earlier work left wholly free. Their size says nothing about this history.
    stale: HashSet<u64>,
    pub most: u64,
}

impl Stuck {
    /// Call it when the blocks from before the history are in place.
    pub fn begin_history(&mut self, books: &Books) {
        self.stale = books.starts().filter(|start| !self.stretches.contains_key(start)).collect();
    }

    pub fn forget_segment(&mut self, start: u64) {
        self.stale.remove(&start);
    }

    pub fn alloc(&mut self, books: &Books, address: u64, bytes: u64) {
        let kept = match books.span_at(address) {
            Some(Span { pool: 1.., .. }) => None,
            Some(Span { start, end, expandable: false, .. }) if !self.stale.contains(&start) => {
                Some((start, end - start))
            }
            // An expandable segment gives its free pages back.
            _ => Some((address, bytes)),
        };
        if let Some((start, len)) = kept {
            let (len, blocks) = self.stretches.entry(start).or_insert((len, 0));
            self.bytes = self.bytes.saturating_add(if *blocks == 0 { *len } else { 0 });
            *blocks += 1;
            self.blocks.insert(address, start);
        }
        self.most = self.most.max(self.bytes.saturating_add(books.private_held));
    }

    pub fn free(&mut self, address: u64) {
        let Some(start) = self.blocks.remove(&address) else { return };
        match self.stretches.get_mut(&start) {
            Some((_, blocks @ 2..)) => *blocks -= 1,
            _ => self.bytes = self.bytes.saturating_sub(self.stretches.remove(&start).map_or(0, |(len, _)| len)),
        }
    }
}
