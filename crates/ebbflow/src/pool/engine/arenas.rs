//! Works out which stream a handle is and which arena its allocations go to, and takes arenas through their phases.

use super::Engine;
use super::cell::Locked;
use crate::backend::CaptureState;
use crate::backend::stream::StreamKey;
use crate::pool::books::{ArenaId, MAIN_ARENA, Scope, StreamRef};
use crate::{Error, Result, Stream};

/// Keeps an arena from being forgotten, so that its id stays its own. Never drop it under the lock.
pub(in crate::pool) struct ArenaPin<'a> {
    engine: &'a Engine,
    id: ArenaId,
}

impl<'a> ArenaPin<'a> {
    pub fn new(engine: &'a Engine, books: &mut Locked<'_>, id: ArenaId) -> Self {
        if id != MAIN_ARENA {
            books.pin_arena(id);
        }
        Self { engine, id }
    }

    pub fn id(&self) -> ArenaId {
        self.id
    }
}

impl Drop for ArenaPin<'_> {
    fn drop(&mut self) {
        if self.id != MAIN_ARENA {
            self.engine.lock().unpin_arena(self.id);
        }
    }
}

impl Engine {
    pub fn identify(&self, stream: &Stream) -> Result<StreamRef> {
        self.inspect(stream, false).map(|(known, _)| known)
    }

    /// Asks the driver about a kept stream only if it `may_capture`, and about a borrowed one always.
    fn inspect(&self, stream: &Stream, may_capture: bool) -> Result<(StreamRef, CaptureState)> {
        self.device.check_same(stream.device())?;
        let asks = may_capture || stream.is_borrowed();
        let state = if asks { stream.capture_state(&self.device)? } else { CaptureState::None };
        let known = match stream.is_borrowed() {
            true => StreamRef { key: stream.ask_key(&self.device, state)?, stream: None },
            false => StreamRef::kept(stream),
        };
        Ok((known, state))
    }

    /// Who is allocating, and in which arena: `named`, or else the one routed to.
    pub(super) fn route(
        &self,
        stream: Option<&Stream>,
        named: Option<ArenaId>,
    ) -> Result<(Option<StreamRef>, ArenaPin<'_>)> {
        let (known, capture) = match stream {
            Some(stream) => {
                self.inspect(stream, self.device.is_capturing()).map(|(known, state)| (Some(known), state))?
            }
            None => (None, CaptureState::None),
        };
        let is_capturing = matches!(capture, CaptureState::Active(_));
        let origins = if is_capturing && named.is_none() { self.lock().routes().origins() } else { Vec::new() };
        let mut joined = None;
        for (id, origin) in &origins {
            if joined.is_none() && origin.capture_state(&self.device)? == capture {
                joined = Some(*id);
            }
        }
        let mut books = self.lock();
        let arena = named.unwrap_or_else(|| books.routes().arena_for(known.as_ref().map(|known| known.key), joined));
        if is_capturing && !books.arena(arena).is_frozen() {
            return Err(Error::Capturing(
                "the stream's capture was not announced to this pool with Arena::begin_capture",
            ));
        }
        Ok((known, ArenaPin::new(self, &mut books, arena)))
    }

    /// The arena joins the tag that the calling thread, or `stream`, is routed to.
    pub fn freeze(&self, arena: ArenaId, stream: Option<StreamKey>) -> Result<()> {
        if arena == MAIN_ARENA {
            return Err(Error::InvalidArgument("the main arena cannot be frozen; make one with Pool::arena".into()));
        }
        let mut books = self.lock();
        books.inherit_tag(arena, stream)?;
        let must_wait = !books.arena(arena).is_frozen() && books.has_unfinished_frees(arena);
        drop(books);
        if must_wait {
            self.wait_for_frees()?;
        }
        self.lock().freeze_arena(arena);
        Ok(())
    }

    /// Any stream may join a capture, and its earlier frees cannot be fenced once it has.
    pub fn prepare_for_capture(&self) -> Result<()> {
        self.fence_outstanding(Scope::Everything, false).map(drop)
    }

    pub fn close_arena(&self, arena: ArenaId) {
        self.lock().close_arena(arena);
        // On failure the memory stays until a trim, which reports it.
        if self.poll(Scope::Everything).is_ok() {
            self.release_closed();
        }
    }
}
