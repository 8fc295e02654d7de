//! Which arena a stream's or a thread's allocations go to.

use super::ids::{ArenaId, MAIN_ARENA};
use crate::Stream;
use crate::backend::stream::StreamKey;
use crate::sync::thread::{self, ThreadId};

pub enum Source {
    Stream(StreamKey),
    Thread(ThreadId),
    /// Every stream in the same capture as this one. With none, the caller names the arena each time.
    Capture(Option<Stream>),
}

/// Oldest first. The latest route that matches wins.
#[derive(Default)]
pub struct Routes {
    routes: Vec<(u64, Source, ArenaId)>,
    last_id: u64,
}

impl Routes {
    pub(super) fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    pub fn add(&mut self, source: Source, arena: ArenaId) -> u64 {
        self.last_id += 1;
        self.routes.push((self.last_id, source, arena));
        self.last_id
    }

    #[must_use = "drop it after unlocking"]
    pub fn remove(&mut self, id: u64) -> Option<Source> {
        let index = self.routes.iter().position(|route| route.0 == id)?;
        Some(self.routes.remove(index).1)
    }

    /// The streams that captures began on, latest first, each with the id of its route.
    pub fn origins(&self) -> Vec<(u64, Stream)> {
        let origin = |(id, source, _): &(u64, Source, ArenaId)| match source {
            Source::Capture(Some(stream)) => Some((*id, stream.clone())),
            _ => None,
        };
        self.routes.iter().rev().filter_map(origin).collect()
    }

    /// A capture that the stream has `joined` comes before any other route.
    pub fn arena_for(&self, stream: Option<StreamKey>, joined: Option<u64>) -> ArenaId {
        let matches = |(id, source, _): &&(u64, Source, ArenaId)| match source {
            _ if joined.is_some() => joined == Some(*id),
            Source::Stream(key) => stream.map(StreamKey::plain) == Some(key.plain()),
            Source::Thread(thread) => *thread == thread::current().id(),
            Source::Capture(_) => false,
        };
        self.routes.iter().rev().find(matches).map_or(MAIN_ARENA, |route| route.2)
    }
}
