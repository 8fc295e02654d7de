//! Works out which stream a handle is, and which arena its allocations go to.

use super::Core;
use super::heap::{ArenaId, MAIN_ARENA};
use super::lanes::Party;
use crate::backend::CaptureState;
use crate::backend::stream::StreamKey;
use crate::sync::thread::{self, ThreadId};
use crate::{Error, Result, Stream};

pub(super) enum Source {
    Stream(StreamKey),
    Thread(ThreadId),
    /// Every stream in the same capture as this one. With none, the caller names the arena each time.
    Capture(Option<Stream>),
}

/// Oldest first. The latest route that matches wins.
#[derive(Default)]
pub(super) struct Routes {
    routes: Vec<(u64, Source, ArenaId)>,
    last_id: u64,
}

impl Routes {
    pub fn is_empty(&self) -> bool {
        self.routes.is_empty()
    }

    pub fn add(&mut self, source: Source, arena: ArenaId) -> u64 {
        self.last_id += 1;
        self.routes.push((self.last_id, source, arena));
        self.last_id
    }

    /// The caller drops the result after unlocking.
    pub fn remove(&mut self, id: u64) -> Option<Source> {
        let index = self.routes.iter().position(|route| route.0 == id)?;
        Some(self.routes.remove(index).1)
    }

    /// The streams that captures began on, each with the id of its route.
    fn origins(&self) -> Vec<(u64, Stream)> {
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

impl Core {
    pub fn identify(&self, stream: &Stream) -> Result<Party> {
        self.inspect(stream, false).map(|(party, _)| party)
    }

    /// Asks the driver about a kept stream only if it `may_capture`, and about a borrowed one always.
    fn inspect(&self, stream: &Stream, may_capture: bool) -> Result<(Party, CaptureState)> {
        self.device.check_same(stream.device())?;
        let asks = may_capture || stream.is_borrowed();
        let state = if asks { stream.capture_state(&self.device)? } else { CaptureState::None };
        let party = match stream.is_borrowed() {
            true => Party { key: stream.ask_key(&self.device, state)?, stream: None },
            false => Party::kept(stream),
        };
        Ok((party, state))
    }

    /// Who is allocating, and in which arena: `named`, or else the one routed to. The caller becomes a visitor
    /// of any arena but the main one.
    pub fn route(&self, stream: Option<&Stream>, named: Option<ArenaId>) -> Result<(Option<Party>, ArenaId)> {
        let may_capture = self.device.is_capturing();
        let (party, capture) = match stream {
            Some(stream) => self.inspect(stream, may_capture).map(|(party, state)| (Some(party), state))?,
            None => (None, CaptureState::None),
        };
        let is_capturing = matches!(capture, CaptureState::Active(_));
        let mut origins = Vec::new();
        if is_capturing && named.is_none() {
            origins = self.home.lock().routes.origins();
        }
        let mut joined = None;
        for (id, origin) in &origins {
            if joined.is_none() && origin.capture_state(&self.device)? == capture {
                joined = Some(*id);
            }
        }
        let mut state = self.home.lock();
        let arena = named.unwrap_or_else(|| state.routes.arena_for(party.as_ref().map(|party| party.key), joined));
        if is_capturing && !state.is_frozen(arena) {
            return Err(Error::Capturing(
                "the stream's capture was not announced to this pool with Arena::begin_capture",
            ));
        }
        state.arenas[arena].visitors += usize::from(arena != MAIN_ARENA);
        Ok((party, arena))
    }
}
