//! Keeps new blocks out of the chunks that a device reset has unpinned, where live blocks keep those from going back.

use crate::sync::{Mutex, lock};
use crate::{Pool, Result, Route, Stream};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

pub(super) struct Resets {
    seen: AtomicU32,
    /// To the arena that has only chunks of the present context.
    route: Mutex<Option<Route>>,
}

impl Resets {
    /// Call it before allocating on the pool's `stream`, with the pinning device's count of `resets`.
    pub fn notice(&self, resets: u32, pool: &Pool, stream: &Stream) -> Result<()> {
        if self.seen.load(SeqCst) == resets {
            return Ok(());
        }
        let mut route = lock(&self.route);
        if self.seen.load(SeqCst) != resets && pool.has_chunks() {
            *route = Some(pool.arena()?.route_stream(stream)?);
        }
        self.seen.store(resets, SeqCst);
        Ok(())
    }

    /// For a pool that is made after this many.
    pub fn after(resets: u32) -> Self {
        Self { seen: resets.into(), route: Mutex::default() }
    }
}
