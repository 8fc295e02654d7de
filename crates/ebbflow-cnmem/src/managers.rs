//! The books of one device: a list of holes for the null stream, which is the root, and one for each other stream.

use crate::{Result, Status, Stream};
use ebbflow_base::fit::{Fit, ListId, Merge, NodeId, Span};
use rustc_hash::FxHashMap;

const ROOT: Stream = 0;

/// Whose queued work may still be using a new block.
#[derive(Clone, Copy)]
pub enum Source {
    /// Only the stream that asked.
    Own,
    /// The null stream.
    Root,
    /// Any stream. Waiting for them all also settles this many strays.
    Anywhere { strays: u64 },
}

struct Manager {
    holes: ListId,
    /// Bytes in its live blocks.
    used: u64,
}

struct Block {
    node: NodeId,
    len: u64,
    stream: Stream,
}

pub struct Managers {
    fit: Fit,
    managers: FxHashMap<Stream, Manager>,
    blocks: FxHashMap<u64, Block>,
    held: u64,
    /// Blocks that went to the root while another stream may have been using them.
    strays: u64,
    /// How many of those are known to be idle.
    settled: u64,
}

impl Default for Managers {
    fn default() -> Self {
        let (fit, managers, blocks) = Default::default();
        let mut books = Self { fit, managers, blocks, held: 0, strays: 0, settled: 0 };
        books.register(ROOT);
        books
    }
}

impl Managers {
    pub fn register(&mut self, stream: Stream) {
        self.managers.entry(stream).or_insert_with(|| Manager { holes: self.fit.add_list(Merge::Always), used: 0 });
    }

    #[inline(always)]
    fn holes_of(&self, stream: Stream) -> Result<ListId> {
        self.managers.get(&stream).map(|manager| manager.holes).ok_or(Status::InvalidArgument)
    }

    pub fn add_chunk(&mut self, address: u64, len: u64) {
        let node = self.fit.add_range(address, len);
        self.fit.give(node, self.managers[&ROOT].holes, 0);
        self.held += len;
    }

    #[inline(always)]
    fn take(&mut self, holes: ListId, len: u64) -> Option<(NodeId, u64)> {
        // The quick search can overlook a hole that only just fits.
        self.fit.take(holes, len).or_else(|| {
            let hole = self.fit.holes(holes, len).next()?;
            Some((self.fit.carve(hole.node, hole.start, hole.start + len), hole.start))
        })
    }

    #[inline(always)]
    fn lend(&mut self, (node, address): (NodeId, u64), len: u64, stream: Stream, source: Source) -> (u64, Source) {
        self.managers.entry(stream).and_modify(|manager| manager.used += len);
        self.blocks.insert(address, Block { node, len, stream });
        (address, source)
    }

    /// Moves `len` bytes from the root to a stream, if the root has them.
    pub fn reserve(&mut self, stream: Stream, len: u64) -> Result<bool> {
        let (from, to) = (self.holes_of(ROOT)?, self.holes_of(stream)?);
        Ok(self.take(from, len).map(|(node, _)| self.fit.give(node, to, 0)).is_some())
    }

    #[inline(always)]
    pub fn take_own(&mut self, len: u64, stream: Stream) -> Result<Option<(u64, Source)>> {
        if stream == ROOT {
            return self.take_from_root(len, stream);
        }
        Ok(self.take(self.holes_of(stream)?, len).map(|found| self.lend(found, len, stream, Source::Own)))
    }

    pub fn take_from_root(&mut self, len: u64, stream: Stream) -> Result<Option<(u64, Source)>> {
        let source = match stream {
            _ if self.strays > self.settled => Source::Anywhere { strays: self.strays },
            ROOT => Source::Own,
            _ => Source::Root,
        };
        Ok(self.take(self.holes_of(ROOT)?, len).map(|found| self.lend(found, len, stream, source)))
    }

    /// Takes the smallest hole of any stream that fits, or else adjacent holes of several managers.
    pub fn steal(&mut self, len: u64, stream: Stream) -> Result<Option<(u64, Source)>> {
        let fit = &self.fit;
        let holes = |min_len| self.managers.values().flat_map(move |manager| fit.holes(manager.holes, min_len));
        let is_hole = |span: &Span| span.list.is_some();
        let starts_a_run = |hole: &Span| {
            let run = std::iter::successors(Some(*hole), |span| self.fit.right(span.node).filter(is_hole));
            self.fit.left(hole.node).filter(is_hole).is_none() && run.map(|span| span.len()).sum::<u64>() >= len
        };
        let single = holes(len).min_by_key(|hole| (hole.len(), hole.start));
        let Some(first) = single.or_else(|| holes(0).find(starts_a_run)) else { return Ok(None) };
        let node = self.fit.carve(first.node, first.start, first.start + len);
        Ok(Some(self.lend((node, first.start), len, stream, Source::Anywhere { strays: self.strays })))
    }

    pub fn settle(&mut self, strays: u64) {
        self.settled = self.settled.max(strays);
    }

    #[inline(always)]
    pub fn free(&mut self, address: u64, stream: Stream) -> Result<()> {
        match self.blocks.get(&address).map(|block| block.stream) {
            Some(owner) if owner == stream => self.put_back(address, stream),
            Some(_) if stream == ROOT => self.give_to_root(address),
            _ => return Err(Status::InvalidArgument),
        }
        Ok(())
    }

    /// Frees a block that any stream may still be using.
    pub fn give_to_root(&mut self, address: u64) {
        self.put_back(address, ROOT);
        self.strays += 1;
    }

    #[inline(always)]
    fn put_back(&mut self, address: u64, to: Stream) {
        if let Some(block) = self.blocks.remove(&address) {
            self.managers.entry(block.stream).and_modify(|manager| manager.used -= block.len);
            self.fit.give(block.node, self.managers[&to].holes, 0);
        }
    }

    /// A manager's free bytes and its total.
    pub fn figures(&self, stream: Stream) -> Result<(u64, u64)> {
        let free = self.fit.holes(self.holes_of(stream)?, 0).map(|hole| hole.len()).sum();
        Ok((free, if stream == ROOT { self.held } else { free + self.managers[&stream].used }))
    }

    /// The blocks and holes of a stream's manager, and then of the root.
    pub fn describe(&self, device: i32, stream: Stream) -> Result<String> {
        let (free, total) = self.figures(stream)?;
        let (kind, used) = (if stream == ROOT { "root" } else { "child" }, total - free);
        let mut text = format!(">> [{kind}] device={device}, stream={stream:#018x}, used={used}B, free={free}B\n");
        let blocks = self.blocks.iter().filter(|(_, block)| block.stream == stream).map(|(&at, block)| (at, block.len));
        let holes = self.fit.holes(self.holes_of(stream)?, 0).map(|hole| (hole.start, hole.len()));
        for (name, bytes, mut ranges) in [("used", used, blocks.collect::<Vec<_>>()), ("free", free, holes.collect())] {
            ranges.sort_unstable();
            text += &format!("| list=\"{name}\", size={bytes}\n");
            text.extend(ranges.iter().map(|(address, len)| format!("| | data={address:#018x}, size={len}\n")));
        }
        text.push('\n');
        if stream != ROOT {
            text += &self.describe(device, ROOT)?;
        }
        Ok(text)
    }
}
