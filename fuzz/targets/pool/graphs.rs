//! Graphs, tags and sleep.

use crate::World;
use crate::ops::{MIB, Pick, Size};
use ebbflow::{Arena, Contents, Pool, Stream};

const SCRATCH: &str = "scratch";
/// The simulator copies what a sleep keeps, so larger sleeps are left out.
const MOST_KEPT: u64 = 6 * MIB;

impl World {
    pub fn tag(&self, pick: Pick) -> (Arena, &'static str) {
        let (name, contents) =
            pick.of([(SCRATCH, Contents::Discard), ("kept", Contents::Keep), (Pool::UNTAGGED, Contents::Keep)]);
        (self.pool.tag(name, contents).unwrap(), name)
    }

    pub fn is_asleep(&self, name: &str) -> bool {
        self.pool.tags().iter().any(|tag| tag.name == name && tag.is_asleep)
    }

    pub fn capture(&mut self, stream: &Stream, sizes: [Size; 3], tag: Option<Pick>) {
        let (arena, tag) = (self.pool.arena().unwrap(), tag.map(|tag| self.tag(tag)));
        let _route = tag.as_ref().map(|(arena, _)| arena.route_thread().unwrap());
        let Some(capture) = self.risk(|_| arena.begin_capture(Some(stream))) else { return };
        self.sim.begin_capture(stream);
        let mut previous = None;
        for bytes in sizes.map(Size::bytes) {
            let Some(block) = self.risk(|this| this.pool.alloc(bytes, stream)) else { continue };
            self.sim.write(stream, block.address(), bytes, bytes as u8);
            if let Some(block) = previous.replace(block) {
                self.sim.expect(stream, block.address(), block.len(), block.len() as u8);
            }
        }
        drop(previous);
        self.graph = Some((self.sim.end_capture(stream), arena, tag.map_or(Pool::UNTAGGED, |(_, name)| name)));
        drop(capture);
    }

    pub fn launch(&self, stream: &Stream) {
        let Some((graph, ..)) = self.graph.as_ref().filter(|(.., tag)| !self.is_asleep(tag)) else { return };
        // A graph must not overlap its own last launch.
        stream.wait_for(&self.sim.device().fence().unwrap()).unwrap();
        self.sim.launch(graph, stream);
    }

    pub fn sleep(&mut self, tag: Option<Pick>) {
        let tag = tag.map(|tag| self.tag(tag));
        let is_kept = |name: &str| name != SCRATCH && tag.as_ref().is_none_or(|(_, chosen)| name == *chosen);
        let kept: u64 = self.pool.tags().iter().filter(|tag| is_kept(&tag.name)).map(|tag| tag.held_bytes).sum();
        if kept > MOST_KEPT {
            return;
        }
        self.arrays.iter_mut().for_each(|array| array.guard = None);
        // SAFETY: the program leaves sleeping blocks, arrays and graphs alone.
        self.risk(|this| unsafe { tag.map_or_else(|| this.pool.sleep(), |(_, name)| this.pool.sleep_tags(&[name])) });
        for live in self.blocks.iter_mut().filter(|live| live.block.is_asleep()) {
            live.byte = if live.block.tag().as_deref() == Some(SCRATCH) { 0 } else { live.byte };
        }
    }

    pub fn wake(&mut self, tag: Option<Pick>) {
        let tag = tag.map(|tag| self.tag(tag));
        self.risk(|this| tag.as_ref().map_or_else(|| this.pool.wake(), |(_, name)| this.pool.wake_tags(&[name])));
    }
}
