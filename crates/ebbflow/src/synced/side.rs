//! One copy of the data, on the host or on a device.

use super::memory::Memory;
use super::ranges::{Ranges, Span};
use super::uses::{Frontier, Uses};
use crate::backend::captures::GraphLife;
use crate::{Device, Fence, Pool, Result, Stream};
use std::sync::Arc;

/// Where an access happens.
#[derive(Clone, Copy)]
pub(super) enum Place<'a> {
    Host,
    Device(&'a Pool, &'a Stream),
}

impl<'a> Place<'a> {
    pub fn stream(self) -> Option<&'a Stream> {
        match self {
            Self::Host => None,
            Self::Device(_, stream) => Some(stream),
        }
    }

    pub fn check(self) -> Result<()> {
        let Self::Device(pool, stream) = self else { return Ok(()) };
        pool.device().check_same(stream.device())?;
        check_runs(stream)
    }
}

/// A graph would repeat our copies, and its replays would go unrecorded.
pub(super) fn check_runs(stream: &Stream) -> Result<()> {
    stream.refuse_capture("using a synced buffer; take its guard before the capture")
}

pub(super) struct Side {
    pub memory: Arc<Memory>,
    /// On a device, a stream that stays alive, for copies that the caller names none for.
    pub stream: Option<Stream>,
    /// What is current here, once the writes in `uses` are done.
    pub fresh: Ranges,
    /// The bytes below this are initialised, even where they are stale.
    pub initialised: usize,
    pub uses: Uses,
    /// Graphs that were captured under one of its guards, and so may have its address.
    graphs: Vec<GraphLife>,
    /// Its memory's count at the last look.
    discards: u64,
}

impl Side {
    pub fn new(memory: Memory, stream: Option<&Stream>) -> Self {
        let ((fresh, uses, graphs), discards) = (Default::default(), memory.discards());
        let mut side = Self { memory: Arc::new(memory), stream: None, fresh, initialised: 0, uses, graphs, discards };
        side.prefer(stream);
        side
    }

    pub fn device(&self) -> Option<&Device> {
        self.stream.as_ref().map(Stream::device)
    }

    pub fn prefer(&mut self, stream: Option<&Stream>) {
        self.stream =
            stream.map(|stream| if stream.is_borrowed() { stream.device().default_stream() } else { stream.clone() });
    }

    pub fn note_graphs(&mut self, graphs: Vec<GraphLife>) {
        for graph in graphs {
            self.graphs.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&graph));
            self.graphs.push(graph);
            self.memory.note_lent();
        }
    }

    /// Whether a sleep has discarded its bytes since this was last asked.
    pub fn was_discarded(&mut self) -> bool {
        let discards = self.memory.discards();
        std::mem::replace(&mut self.discards, discards) != discards
    }

    /// Whether anything but a guard may point into it.
    pub fn is_pointed_to(&self) -> bool {
        Arc::strong_count(&self.memory) > 1
            || self.memory.may_be_a_childs()
            || self.graphs.iter().any(|graph| graph.strong_count() > 0)
    }

    /// Fences after all queued work that may touch it.
    pub fn last_uses(&mut self) -> Result<Vec<Fence>> {
        let mut fences = self.uses.fences()?;
        fences.extend(self.device().filter(|_| self.memory.was_lent()).map(Device::fence).transpose()?);
        Ok(fences)
    }

    /// Whether that work is known to be done. `passed` remembers what has been, to spare the driver.
    pub fn is_idle(&mut self, passed: &mut Frontier) -> bool {
        self.last_uses().is_ok_and(|fences| fences.into_iter().all(|fence| passed.admit_if_passed(fence)))
    }

    /// Stops counting on the bytes that are not current, which a move leaves behind.
    pub fn forget_stale(&mut self) {
        self.initialised = self.fresh.spans().first().filter(|span| span.start == 0).map_or(0, |span| span.end);
    }

    pub fn mark_fresh(&mut self, span: Span) {
        self.fresh.insert(span);
        if let Some(first) = self.fresh.spans().iter().find(|span| span.end > self.initialised)
            && first.start <= self.initialised
        {
            self.initialised = first.end;
        }
    }
}

impl Drop for Side {
    fn drop(&mut self) {
        if !self.memory.is_host_block() {
            return;
        }
        // One more try, since the alternative is to leak.
        match self.uses.fences().or_else(|_| self.uses.fences()) {
            Ok(fences) => fences.into_iter().for_each(|fence| self.memory.hold_until(fence)),
            // Nothing can tell when the transfers end, so the memory must never be reused.
            Err(_) => std::mem::forget(self.memory.clone()),
        }
    }
}
