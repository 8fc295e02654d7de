//! Plain blocks, each filled with one byte.

use crate::ops::{Pick, Source};
use crate::{World, slot};
use ebbflow::Block;

pub struct Live {
    pub block: Block,
    /// The stream that wrote it, until that is replaced.
    pub writer: Option<usize>,
    pub byte: u8,
    pub alignment: u64,
    pub is_neighbours: bool,
}

impl World {
    pub fn alloc(&mut self, pick: Pick, bytes: u64, source: Source) {
        let (stream, is_undisturbed) = (self.stream(pick), self.failure.is_none());
        let alignment = if let Source::Aligned(pick) = source { pick.of([1024, 4096, 1 << 20, 1 << 23]) } else { 512 };
        // Dropping the last handle to a tag can release memory, so that waits until a refusal has been judged.
        let _tag = if let Source::Tag(tag) = source { Some(self.tag(tag)) } else { None };
        let alloc = |this: &mut Self| match source {
            Source::Pool => this.pool.alloc(bytes, &stream),
            Source::Aligned(_) => this.pool.alloc_aligned(bytes, alignment, &stream),
            Source::Idle => this.pool.alloc_idle(bytes),
            Source::Arena => this.arena.alloc(bytes, &stream),
            Source::Tag(tag) => this.tag(tag).0.alloc(bytes, &stream),
            Source::Neighbour => this.neighbour.alloc(bytes, &stream),
        };
        let Some(block) = self.risk(alloc) else {
            if is_undisturbed {
                self.judge_refusal(bytes + alignment, matches!(source, Source::Neighbour));
                assert!(alloc(self).is_err(), "a retry worked after {:?}", self.last_error);
            }
            return;
        };
        assert_eq!((block.address() % alignment, block.len()), (0, bytes));
        let byte = self.next_byte();
        self.sim.write(&stream, block.address(), bytes, byte);
        self.blocks.push(Live {
            block,
            writer: Some(slot(pick)),
            byte,
            alignment,
            is_neighbours: matches!(source, Source::Neighbour),
        });
    }

    pub fn expect(&self, Live { block, writer, byte, .. }: &Live) {
        if let Some(writer) = writer.filter(|_| !block.is_asleep()) {
            self.sim.expect(&self.streams[writer], block.address(), block.len(), *byte);
        }
    }

    pub fn free(&mut self, block: Pick, stream: Option<Pick>) {
        let Some(at) = block.among(self.blocks.len()) else { return };
        let live = self.blocks.remove(at);
        self.expect(&live);
        self.risk(|this| stream.map_or(Ok(()), move |stream| live.block.free_on(&this.stream(stream))));
    }

    /// Reads a block on another stream, and tells the pool which or only that there is one.
    pub fn read_on(&mut self, reader: Pick, block: Pick, is_named: bool) {
        let Some(at) = block.among(self.blocks.len()) else { return };
        let (reader, live) = (self.stream(reader), &mut self.blocks[at]);
        let Some(writer) = live.writer.filter(|_| !live.block.is_asleep()) else { return };
        reader.wait_for(&self.streams[writer].fence().unwrap()).unwrap();
        if is_named {
            live.block.mark_used_on(&reader).unwrap()
        } else {
            live.block.mark_used_everywhere()
        }
        self.sim.expect(&reader, live.block.address(), live.block.len(), live.byte);
    }
}
