//! An allocation.

use super::Engine;
use super::cell::{Locked, PoolCell};
use super::hooks::EventKind;
use super::requests::Note;
use crate::pool::books::{Arena, Class, LaneAndClass, LaneId, Location, MAIN_ARENA, StreamRef, ViewId};
use crate::sync::Arc;
use crate::{Error, Result, Stream};
use ebbflow_base::fit::NodeId;
use std::fmt;

/// What only some blocks have. A block without it is freed the quick way.
#[derive(Default)]
pub(super) struct Detail {
    /// The view that it is addressed through, and all its pieces.
    pub view: Option<(ViewId, Vec<NodeId>)>,
    /// Other streams that use it.
    pub marks: Vec<StreamRef>,
    pub note: Option<Box<Note>>,
}

/// A stream that a block can be marked with.
pub(crate) struct Mark(StreamRef);

impl Engine {
    pub fn mark_for(&self, stream: &Stream) -> Result<Mark> {
        self.identify(stream).map(Mark)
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
    pub(super) cell: Option<&'static PoolCell>,
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) node: NodeId,
    pub(super) at: LaneAndClass,
    pub(super) detail: Option<Box<Detail>>,
}

impl Block {
    pub(super) const EMPTY: Self = Self {
        cell: None,
        address: 0,
        len: 0,
        node: NodeId::NONE,
        at: LaneAndClass::new(0, Class::Small),
        detail: None,
    };

    #[inline(always)]
    pub(super) fn plain(cell: &'static PoolCell, address: u64, len: u64, node: NodeId, at: LaneAndClass) -> Self {
        Self { cell: Some(cell), address, len, node, at, detail: None }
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
        let (location, books) = (self.location(), self.books()?);
        let (base, len) = books.slots_under(&location).first().map(|(address, slot)| (*address, slot.len()))?;
        Some(Region { base, len, offset: self.address - base })
    }

    /// The name of the block's [tag](crate::Pool::tag), if it has one. Does not block.
    pub fn tag(&self) -> Option<Arc<str>> {
        self.ask_arena(Arena::tag_name)?
    }

    /// Whether the block is [asleep](crate::Pool::sleep), or on its way there. Does not block.
    pub fn is_asleep(&self) -> bool {
        self.ask_arena(Arena::is_asleep).unwrap_or(false)
    }

    /// Says that work on `stream` uses the block too, so that a free waits for what is queued there by then.
    /// Ordering that work after the allocation is up to the caller. Does not block.
    pub fn mark_used_on(&mut self, stream: &Stream) -> Result<()> {
        let Some(engine) = self.engine()? else { return Ok(()) };
        engine.mark_for(stream).map(|mark| self.add_mark(mark))
    }

    pub(crate) fn add_mark(&mut self, Mark(user): Mark) {
        let marks = &mut self.detail.get_or_insert_default().marks;
        if marks.iter().all(|mark| mark.key != user.key) {
            marks.push(user);
        }
    }

    /// Says that work on any stream may use the block, so that a free waits for them all. Does not block.
    pub fn mark_used_everywhere(&mut self) {
        if self.cell.is_some() {
            self.detail.get_or_insert_default().marks = vec![StreamRef::ALL];
        }
    }

    /// Frees the block after the work now on `stream` as well, and gives `stream` the first use of it. For a
    /// [borrowed](Stream::borrow) stream this is better than a drop, which has to wait for all streams.
    ///
    /// The block is freed even if this fails, and then waits for all streams. It blocks only as a drop would.
    pub fn free_on(mut self, stream: &Stream) -> Result<()> {
        let Some(engine) = self.engine()? else { return Ok(()) };
        let user = engine.identify(stream).inspect_err(|_| self.mark_used_everywhere())?;
        self.free_slowly(Some((user, stream)));
        Ok(())
    }

    /// Like [`Block::free_on`], for a `stream` that has been ordered after the work on the block's own, which the free
    /// then does not wait for.
    pub(crate) fn free_after(mut self, stream: &Stream) -> Result<()> {
        let Some(engine) = self.engine()? else { return Ok(()) };
        let user = engine.identify(stream).inspect_err(|_| self.mark_used_everywhere())?;
        self.at = engine.lock().rehome(self.at, &user);
        self.free_slowly(Some((user, stream)));
        Ok(())
    }

    /// The books of its pool, unless it is empty or inherited.
    fn books(&self) -> Option<Locked<'static>> {
        self.cell.filter(|cell| !cell.is_inherited()).map(PoolCell::lock)
    }

    pub(in crate::pool) fn ask_arena<T>(&self, question: impl FnOnce(&Arena) -> T) -> Option<T> {
        self.books().map(|books| question(books.arena(books.arena_of(self.lane()))))
    }

    pub(in crate::pool) fn engine(&self) -> Result<Option<Arc<Engine>>> {
        match self.cell {
            Some(cell) if cell.is_inherited() => Err(Error::Forked),
            _ => Ok(self.books().and_then(|books| books.engine())),
        }
    }

    /// Moves the address past a `guard` and up to a multiple of `alignment`, within the padding allocated for that.
    pub(super) fn align_past(mut self, guard: u64, alignment: u64) -> Self {
        self.address = (self.address + guard).next_multiple_of(alignment);
        self
    }

    /// For a freed block that is kept for a while: it lets go of the streams that it is marked on, and waits for all.
    pub(crate) fn let_go_of_marks(&mut self) {
        if self.is_marked() {
            self.mark_used_everywhere();
        }
    }

    pub(in crate::pool) fn is_marked(&self) -> bool {
        self.detail.as_ref().is_some_and(|detail| !detail.marks.is_empty())
    }

    /// Leaves an empty block behind. The result still has the memory, but its bytes no longer count as live.
    pub(in crate::pool) fn take_as_freed(&mut self) -> Self {
        let mut freed = std::mem::replace(self, Self::EMPTY);
        freed.recount(0);
        freed
    }

    /// Changes the bytes that it counts as, to those that it was allocated with or to none.
    pub(crate) fn recount(&mut self, bytes: u64) {
        let (location, Some(mut books)) = (self.location(), self.books()) else { return };
        books.recount(&location, bytes);
        self.len = bytes;
        let (overflow, engine) = (books.account().overflow(), books.engine());
        drop(books);
        engine.filter(|_| overflow > 0).inspect(|engine| engine.overflow_notice.note(overflow));
    }

    /// How much of it is on host pages, after rounding.
    #[inline(always)]
    pub(crate) fn on_host(&self) -> u64 {
        if self.detail.is_none() { 0 } else { self.ask_on_host() }
    }

    fn ask_on_host(&self) -> u64 {
        let location = self.location();
        self.books().map_or(0, |books| books.overflow_of(&location))
    }

    /// Whether another block could take its place: it is large, awake, in the main arena, and watched by no hook.
    pub(crate) fn is_replaceable(&self) -> bool {
        let is_plain = self.detail.as_ref().is_none_or(|detail| detail.note.is_none() && detail.marks.is_empty());
        let is_main =
            |books: Locked<'_>| books.arena_of(self.lane()) == MAIN_ARENA && books.arena(MAIN_ARENA).can_move();
        is_plain && self.at.class() == Class::Large && self.books().is_some_and(is_main)
    }

    /// The same block, built anew, so that a hit's block need not share this one's place in memory.
    #[inline(always)]
    pub(in crate::pool) fn repack(mut self) -> Self {
        Self { cell: self.cell.take(), detail: self.detail.take(), ..self }
    }

    pub(in crate::pool) fn lane(&self) -> LaneId {
        self.at.lane()
    }

    pub(in crate::pool) fn location(&self) -> Location {
        let view = self.detail.as_ref().and_then(|detail| detail.view.clone());
        Location { address: self.address, bytes: self.len, at: self.at, node: self.node, view }
    }

    /// Follows a move within its heap.
    pub(in crate::pool) fn relocate(&mut self, engine: &Engine, node: NodeId, address: u64) {
        if let Some(note) = self.detail.as_ref().and_then(|detail| detail.note.as_ref()) {
            note.tell(engine, EventKind::Freed, (self.address, self.len), None);
            note.tell(engine, EventKind::Allocated, (address, self.len), None);
        }
        (self.node, self.address) = (node, address);
        if let Some(detail) = &mut self.detail {
            detail.view = None;
        }
    }

    /// Whether its memory is there, and no graph counts on it.
    pub(crate) fn can_move(&self) -> bool {
        self.ask_arena(Arena::can_move).unwrap_or(false)
    }

    /// How often a sleep has discarded the contents of its arena.
    pub(crate) fn discards(&self) -> u64 {
        self.ask_arena(Arena::discards).unwrap_or(0)
    }

    /// Makes `stream`, which is kept alive and has been ordered after every use so far, the block's only user.
    pub(crate) fn hand_over(&mut self, stream: &Stream) {
        let owner = StreamRef::kept(stream);
        let Some(at) = self.books().map(|mut books| books.rehome(self.at, &owner)) else { return };
        self.at = at;
        if let Some(detail) = &mut self.detail {
            // Debug mode would poison an unmarked block on the stream that it was allocated on.
            detail.marks = detail.note.iter().map(|_| owner.clone()).collect();
        }
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} bytes at {:#x})", self.len, self.address)
    }
}
