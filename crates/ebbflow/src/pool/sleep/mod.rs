//! Hands memory back to the driver while its blocks keep their addresses, and takes it again.

mod falling;
mod saved;
mod waking;

use super::books::ArenaId;
use super::engine::{ArenaPin, Engine};
use crate::{Result, Stream};

/// The arenas that a call is about.
pub(super) struct Chosen<'a> {
    engine: &'a Engine,
    arenas: Vec<ArenaPin<'a>>,
}

pub(super) enum Which<'a> {
    All,
    Tags(&'a [&'a str]),
    Arena(ArenaId),
}

impl<'a> Chosen<'a> {
    pub fn new(engine: &'a Engine, which: Which<'_>) -> Result<Self> {
        let mut books = engine.lock();
        let ids = match which {
            Which::All => books.arenas().map(|(id, _)| id).collect(),
            Which::Tags(names) => books.arenas_tagged(names)?,
            Which::Arena(id) => vec![id],
        };
        Ok(Self { engine, arenas: ids.into_iter().map(|id| ArenaPin::new(engine, &mut books, id)).collect() })
    }

    /// Those that are asleep, or those that are not. The answer holds while the remap gate is held.
    fn that_are(&self, asleep: bool) -> Vec<ArenaId> {
        let books = self.engine.lock();
        self.arenas.iter().map(ArenaPin::id).filter(|&id| books.arena(id).is_asleep() == asleep).collect()
    }
}

/// Runs `queue`, which puts work on `stream` and what that work uses into `memory`, and waits for the work. On
/// failure the memory is dropped, but not before the work is over.
fn finish_on<T: Send + 'static>(stream: &Stream, mut memory: T, queue: impl FnOnce(&mut T) -> Result<()>) -> Result<T> {
    let queued = queue(&mut memory);
    if let Err(error) = stream.synchronize() {
        stream.device().retire_when_idle(memory);
        return queued.and(Err(error));
    }
    queued.map(|()| memory)
}
