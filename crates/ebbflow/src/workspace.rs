//! Scratch memory for libraries that ask for it call by call.

use crate::{Block, Pool, Result, Stream};

/// Grow-only scratch memory for work on one stream, such as cuDNN's. Its contents are not kept when it grows.
///
/// Dropping it frees it as dropping a [`Block`] does.
#[derive(Debug)]
pub struct Workspace {
    pool: Pool,
    stream: Stream,
    block: Option<Block>,
}

impl Workspace {
    /// An empty workspace. A [borrowed](Stream::borrow) stream must be alive at every
    /// [`reserve`](Workspace::reserve), which passes it to the pool. Does not block.
    pub fn new(pool: &Pool, stream: &Stream) -> Result<Self> {
        pool.device().check_same(stream.device())?;
        Ok(Self { pool: pool.clone(), stream: stream.clone(), block: None })
    }

    /// Makes it at least `bytes` long, and returns its address. Work already queued can still use the old memory.
    /// If this fails, the workspace is as it was. Blocks only as [`Pool::alloc`] does.
    #[track_caller]
    pub fn reserve(&mut self, bytes: u64) -> Result<u64> {
        if bytes > self.len() {
            self.block = Some(self.pool.alloc(bytes, &self.stream)?);
        }
        Ok(self.address())
    }

    /// About the most that [`Workspace::reserve`] could give now, for choosing an algorithm. Rounding, fragmentation
    /// and other users can make it less. Growing needs room beside the present memory, so
    /// [`Workspace::release`] may raise it. Does not block.
    pub fn available_bytes(&self) -> Result<u64> {
        Ok(self.pool.available_bytes()?.min(self.pool.device().info().largest_block).max(self.len()))
    }

    /// Gives the memory back to the pool, in stream order. Blocks only as dropping a [`Block`] does.
    pub fn release(&mut self) {
        self.block = None;
    }

    /// The address for work on [`Workspace::stream`]. It is 0 while the workspace is empty.
    pub fn address(&self) -> u64 {
        self.block.as_ref().map_or(0, Block::address)
    }

    /// Its size in bytes.
    pub fn len(&self) -> u64 {
        self.block.as_ref().map_or(0, Block::len)
    }

    /// Whether it has no memory.
    pub fn is_empty(&self) -> bool {
        self.block.is_none()
    }

    /// The stream that it belongs to.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }
}
