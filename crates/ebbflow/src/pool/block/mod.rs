//! An allocation.

mod freeing;

pub(super) use freeing::after_free;

use super::Core;
use super::heap::Class;
use super::home::Home;
use super::lanes::{LaneId, Party};
use super::views::ViewId;
use super::watch::{Deed, Note};
use crate::{Error, Result, Stream};
use ebbflow_base::fit::NodeId;
use std::fmt;
use std::sync::Arc;

/// What only some blocks have. A block without it is freed the quick way.
#[derive(Default)]
pub(super) struct Detail {
    /// The view that it is addressed through, and all its pieces.
    pub view: Option<(ViewId, Vec<NodeId>)>,
    /// Other streams that use it.
    pub marks: Vec<Party>,
    pub note: Option<Box<Note>>,
}

/// A lane, and in the lowest bit a class.
#[derive(Clone, Copy)]
pub(super) struct Berth(u32);

impl Berth {
    #[inline(always)]
    pub fn new(lane: LaneId, class: Class) -> Self {
        Self((lane as u32) << 1 | class as u32)
    }

    #[inline(always)]
    pub fn lane(self) -> LaneId {
        self.0 as LaneId >> 1
    }

    #[inline(always)]
    pub fn class(self) -> Class {
        if self.0 & 1 == 0 { Class::Small } else { Class::Large }
    }
}

/// Where a block is, as the pool knows it.
pub(super) struct Seat {
    pub address: u64,
    pub bytes: u64,
    pub lane: LaneId,
    pub class: Class,
    pub node: NodeId,
    pub view: Option<(ViewId, Vec<NodeId>)>,
}

impl Seat {
    pub fn nodes(&self) -> &[NodeId] {
        self.view.as_ref().map_or(std::slice::from_ref(&self.node), |(_, nodes)| nodes)
    }
}

/// Where a block lies in the driver's allocation, for APIs that take a buffer and an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// The start of the chunk or page that the block begins in.
    pub base: u64,
    /// That chunk's or page's length.
    pub len: u64,
    /// Where the block starts in it.
    pub offset: u64,
}

/// Uninitialised device memory at a fixed address, usable in the order of the stream that it was allocated on.
///
/// Dropping it frees it, from any thread: the memory is reused only after the work queued by then on that
/// stream, and on any that were [marked](Block::mark_used_on). A block keeps its pool alive. Dropping blocks the
/// host only if it is the last of a dropped pool, or releases a chunk under an idle ceiling or with pooling off.
pub struct Block {
    /// `None` for an empty block.
    home: Option<&'static Home>,
    address: u64,
    len: u64,
    node: NodeId,
    berth: Berth,
    detail: Option<Box<Detail>>,
}

impl Block {
    pub(super) const EMPTY: Self =
        Self { home: None, address: 0, len: 0, node: NodeId::NONE, berth: Berth(0), detail: None };

    #[inline(always)]
    pub(super) fn new(
        home: &'static Home,
        address: u64,
        len: u64,
        node: NodeId,
        berth: Berth,
        detail: Option<Box<Detail>>,
    ) -> Self {
        Self { home: Some(home), address, len, node, berth, detail }
    }

    /// The address for kernels. It is 0 for an empty block.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The bytes that were asked for.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether no bytes were asked for.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The chunk or page that the block begins in, or `None` for an empty block. Does not block.
    pub fn region(&self) -> Option<Region> {
        let state = self.home.filter(|home| !home.is_inherited())?.lock();
        let (base, len) = state.panes_of(self).next().map(|(address, slot)| (address, slot.len))?;
        Some(Region { base, len, offset: self.address - base })
    }

    /// Says that work on `stream` uses the block too, so that a free waits for what is queued there by then.
    /// Ordering that work after the allocation is up to the caller. Does not block.
    pub fn mark_used_on(&mut self, stream: &Stream) -> Result<()> {
        let Some(core) = self.core()? else { return Ok(()) };
        let party = core.identify(stream)?;
        let marks = &mut self.detail.get_or_insert_default().marks;
        if marks.iter().all(|mark| mark.key != party.key) {
            marks.push(party);
        }
        Ok(())
    }

    /// Says that work on any stream may use the block, so that a free waits for them all. Does not block.
    pub fn mark_used_everywhere(&mut self) {
        if self.home.is_some() {
            self.detail.get_or_insert_default().marks = vec![Party::ALL];
        }
    }

    /// Frees the block after the work now on `stream` as well, and gives `stream` the first use of it. For a
    /// [borrowed](Stream::borrow) stream this is better than a drop, which has to wait for all streams.
    ///
    /// The block is freed even if this fails, and then waits for all streams. It blocks only as a drop would.
    pub fn free_on(mut self, stream: &Stream) -> Result<()> {
        let Some(core) = self.core()? else { return Ok(()) };
        let party = core.identify(stream).inspect_err(|_| self.mark_used_everywhere())?;
        self.free_slowly(Some((party, stream)));
        Ok(())
    }

    pub(super) fn core(&self) -> Result<Option<Arc<Core>>> {
        match self.home {
            Some(home) if home.is_inherited() => Err(Error::Forked),
            home => Ok(home.and_then(|home| home.lock().core.clone())),
        }
    }

    /// Moves the address past a `guard` and up to a multiple of `alignment`, within the padding allocated for that.
    pub(super) fn align_past(mut self, guard: u64, alignment: u64) -> Self {
        self.address = (self.address + guard).next_multiple_of(alignment);
        self
    }

    pub(super) fn with_note(mut self, note: Note) -> Self {
        self.detail.get_or_insert_default().note = Some(Box::new(note));
        self
    }

    pub(super) fn is_marked(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| !detail.marks.is_empty())
    }

    /// Leaves an empty block behind. The result still has the memory, but its bytes no longer count as live.
    pub(super) fn take_as_freed(&mut self) -> Self {
        let mut freed = std::mem::replace(self, Self::EMPTY);
        if let Some(home) = freed.home {
            home.lock().counts.live -= std::mem::take(&mut freed.len);
        }
        freed
    }

    #[inline(always)]
    pub(super) fn repack(mut self) -> Self {
        Self { home: self.home.take(), detail: self.detail.take(), ..self }
    }

    pub(super) fn lane(&self) -> LaneId {
        self.berth.lane()
    }

    pub(super) fn class(&self) -> Class {
        self.berth.class()
    }

    pub(super) fn view(&self) -> Option<ViewId> {
        self.detail.as_ref()?.view.as_ref().map(|(view, _)| *view)
    }

    pub(super) fn seat(&self) -> Seat {
        let view = self.detail.as_ref().and_then(|detail| detail.view.clone());
        Seat { address: self.address, bytes: self.len, lane: self.lane(), class: self.class(), node: self.node, view }
    }

    /// Follows a move within its heap.
    pub(super) fn reseat(&mut self, core: &Core, node: NodeId, address: u64) {
        if let Some(note) = self.detail.as_ref().and_then(|detail| detail.note.as_ref()) {
            note.tell(core, Deed::Freed, (self.address, self.len), None);
            note.tell(core, Deed::Allocated, (address, self.len), None);
        }
        (self.node, self.address) = (node, address);
        if let Some(detail) = &mut self.detail {
            detail.view = None;
        }
    }

    /// Whether its memory is there, and no graph counts on it.
    pub(crate) fn can_move(&self) -> bool {
        let state = self.home.filter(|home| !home.is_inherited()).map(Home::lock);
        state.is_some_and(|state| state.arenas[state.lanes[self.lane()].key.arena].can_move())
    }

    /// Makes `stream`, which is kept alive and has been ordered after every use so far, the block's only user.
    pub(crate) fn hand_over(&mut self, stream: &Stream) {
        let Some(mut state) = self.home.filter(|home| !home.is_inherited()).map(Home::lock) else { return };
        let (party, old) = (Party::kept(stream), self.lane());
        let arena = state.lanes[old].key.arena;
        let lane = state.lane_of(arena, Some(&party));
        state.lanes[old].blocks -= 1;
        state.lanes[lane].blocks += 1;
        drop(state);
        self.berth = Berth::new(lane, self.class());
        if let Some(detail) = &mut self.detail {
            // Debug mode would poison an unmarked block on the stream that it was allocated on.
            detail.marks = detail.note.iter().map(|_| party.clone()).collect();
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:#x})", self.len, self.address)
    }
}
