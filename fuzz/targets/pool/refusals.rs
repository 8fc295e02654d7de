//! Judges a refusal from what the program and the simulator know, with no look at the pool's books.

use crate::World;
use crate::ops::MIB;
use ebbflow::Error;

/// Debug mode's guards, on both sides together.
const GUARDS: u64 = 1024;

impl World {
    /// At least as many bytes as live blocks and the graph keep from going back to the driver.
    fn kept(&self, is_neighbours: bool) -> u64 {
        let blocks = self.blocks.iter().filter(|live| live.is_neighbours == is_neighbours && !live.block.is_asleep());
        let spans = blocks.map(|live| {
            let (start, slack) =
                (live.block.address(), if self.is_debugged { GUARDS } else { 0 } + live.alignment - 512);
            start.saturating_sub(slack)..start + live.block.len() + slack
        });
        let graph = self.graph.as_ref().filter(|_| !is_neighbours).map_or(0, |(_, arena, _)| arena.held_bytes());
        self.sim.memory_under(spans) + graph
    }

    /// The last call, which asked for at most `bytes`, has failed.
    pub fn judge_refusal(&self, bytes: u64, is_neighbours: bool) {
        let Some(Error::OutOfMemory(report)) = &self.last_error else { return };
        let pool = if is_neighbours { &self.neighbour } else { &self.pool };
        let blocks = self.blocks.iter().filter(|live| live.is_neighbours == is_neighbours && !live.block.is_asleep());
        // Where an array is on the device, the program does not know which pages it has.
        if self.arrays.iter().any(|array| array.data.stats().device_bytes > 0) || self.lacks_addresses {
            return;
        }
        let needed = (bytes + GUARDS).next_multiple_of(2 * MIB);
        // What is on the host rounds to pages by itself, and a graph's part there is not counted below.
        if let Some(most) = report.overflow_limit.filter(|&most| most > 0) {
            return assert!(report.overflow_held + needed > most, "needless: {report}");
        }
        assert_eq!((report.held, report.live), (pool.stats().held_bytes, blocks.map(|live| live.block.len()).sum()));
        // Debug mode has a little memory outside both pools.
        let room = report.device_free.unwrap() + self.pool.stats().held_bytes + self.neighbour.stats().held_bytes;
        let is_full = self.kept(true) + self.kept(false) + needed + report.headroom > room;
        assert!(is_full || self.kept(is_neighbours) + needed > report.limit.unwrap_or(u64::MAX), "needless: {report}");
    }
}
