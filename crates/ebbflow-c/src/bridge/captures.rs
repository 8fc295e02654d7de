//! Announcing a capture in steps, around the framework's own call that begins it.

use crate::lock;
use crate::status::invalid;
use ebbflow::runtime::{Announcement, Gpu};
use ebbflow::{Arena, Result, Stream};
use std::sync::Mutex;

/// The memory of a graph.
pub struct Graph {
    gpu: &'static Gpu,
    /// With the stream that the capture begins on.
    announcement: Mutex<Option<(Announcement, Stream)>>,
    arena: Arena,
}

impl Graph {
    pub fn new(device: u32) -> Result<Self> {
        let gpu = Gpu::for_allocating(device)?;
        Ok(Self { gpu, announcement: Mutex::new(None), arena: gpu.pool.arena()? })
    }

    /// # Safety
    /// `stream` is valid until [`Graph::follow`], which is its only use.
    pub unsafe fn announce(&self, stream: usize) -> Result<()> {
        // SAFETY: passed on to the caller.
        let stream = unsafe { self.gpu.stream(stream, false) };
        let announcement = Announcement::new(&self.gpu.pool, self.arena.clone())?;
        let _earlier = lock(&self.announcement).replace((announcement, stream));
        Ok(())
    }

    pub fn follow(&self) -> Result<()> {
        let taken = lock(&self.announcement).take();
        let (announcement, stream) = taken.ok_or_else(|| invalid("no capture was announced"))?;
        announcement.follow(&stream)
    }

    /// Takes back an announcement, unless its capture is followed.
    pub fn withdraw(&self) {
        let _taken = lock(&self.announcement).take();
    }
}
