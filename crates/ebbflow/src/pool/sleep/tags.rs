//! Names for the parts of a pool that sleep and wake together.

use crate::backend::stream::StreamKey;
use crate::pool::arena::WeakArena;
use crate::pool::heap::{ArenaId, ArenaState, MAIN_ARENA, Slot};
use crate::pool::state::State;
use crate::{Arena, Block, Error, Pool, Result};
use std::collections::BTreeMap;
use std::sync::Arc;

/// What sleep does with a tag's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Contents {
    /// They wait in pinned host memory.
    Keep,
    /// They are lost, and wake as zeros.
    Discard,
}

/// One tag's figures at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagStats {
    /// Its name, or [`Pool::UNTAGGED`].
    pub name: String,
    /// What sleep does with its bytes.
    pub contents: Contents,
    /// Whether any of it is asleep.
    pub is_asleep: bool,
    /// Physical bytes that it has from the driver.
    pub held_bytes: u64,
    /// Physical bytes that waking it takes, or fewer if blocks have been freed.
    pub asleep_bytes: u64,
    /// Bytes that wait on the host.
    pub saved_bytes: u64,
}

/// An arena's tag.
#[derive(Clone)]
pub(in crate::pool) struct Label {
    name: Arc<str>,
    contents: Contents,
    /// The tag's own arena. Those of graphs share the label.
    arena: WeakArena,
}

impl ArenaState {
    /// The name of its tag.
    pub(super) fn tag(&self) -> &str {
        self.label.as_ref().map_or(Pool::UNTAGGED, |label| &label.name)
    }

    pub fn tag_name(&self) -> Option<Arc<str>> {
        self.label.as_ref().map(|label| label.name.clone())
    }

    pub(super) fn contents(&self) -> Contents {
        self.label.as_ref().map_or(Contents::Keep, |label| label.contents)
    }
}

impl State {
    /// The arenas that have a handle or a block. The rest only wait to be forgotten, and keep no tag alive.
    fn arenas_in_use(&self) -> impl Iterator<Item = &ArenaState> {
        let has_blocks = |id| self.lanes.iter().any(|(_, lane)| lane.key.arena == id && lane.blocks > 0);
        self.arenas.iter().filter(move |&(id, arena)| !arena.is_closed() || has_blocks(id)).map(|(_, arena)| arena)
    }

    pub(super) fn tagged(&self, name: &str) -> impl Iterator<Item = &ArenaState> {
        self.arenas_in_use().filter(move |arena| arena.tag() == name)
    }

    /// Gives an arena that is still empty the tag that the calling thread, or `stream`, is routed to.
    pub fn inherit_tag(&mut self, id: ArenaId, stream: Option<StreamKey>) -> Result<()> {
        let (heir, routed) = (&self.arenas[id], &self.arenas[self.routes.arena_for(stream, None)]);
        if heir.label.is_some() || heir.slots().next().is_some() || self.is_frozen(id) || routed.label.is_none() {
            return Ok(());
        }
        if routed.pages_dropped {
            return Err(Error::PagesDropped);
        }
        self.arenas[id].label = routed.label.clone();
        Ok(())
    }
}

impl Pool {
    /// The tag of all memory that was given none. Its contents are kept.
    pub const UNTAGGED: &str = "untagged";

    /// The arena with this name, which is made if need be. Allocate in it, or [route](Arena::route_thread) a thread
    /// or a stream to it. An empty arena that is [frozen](Arena::freeze) under such a route joins the tag, so a graph
    /// that is captured there sleeps with it. The tag lasts for as long as any of its arenas or blocks.
    ///
    /// Fails if the tag exists with other `contents`. Does not block.
    pub fn tag(&self, name: &str, contents: Contents) -> Result<Arena> {
        let state = &mut *self.core()?.home.lock();
        if let Some(known) = state.tagged(name).map(ArenaState::contents).find(|&known| known != contents) {
            let verb = if known == Contents::Keep { "keeps" } else { "discards" };
            return Err(Error::InvalidArgument(format!("the tag {name:?} exists already, and {verb} its contents")));
        }
        if name == Self::UNTAGGED {
            return Ok(Arena::new(self.clone(), MAIN_ARENA));
        }
        if let Some(arena) = state.tagged(name).find_map(|arena| arena.label.as_ref()?.arena.upgrade()) {
            return Ok(arena);
        }
        let pages_dropped = state.tagged(name).any(|arena| arena.pages_dropped);
        let id = state.arenas.insert(ArenaState { pages_dropped, ..ArenaState::new(&mut state.fit) });
        let arena = Arena::new(self.clone(), id);
        state.arenas[id].label = Some(Label { name: name.into(), contents, arena: arena.downgrade() });
        Ok(arena)
    }

    /// Every tag's figures by name, [`Pool::UNTAGGED`] included. In a forked child there are none. Does not block.
    pub fn tags(&self) -> Vec<TagStats> {
        let Ok(core) = self.core() else { return Vec::new() };
        let (state, mut tags) = (core.home.lock(), BTreeMap::new());
        for arena in state.arenas_in_use() {
            let tag = tags.entry(arena.tag()).or_insert_with(|| TagStats {
                name: arena.tag().into(),
                contents: arena.contents(),
                is_asleep: false,
                held_bytes: 0,
                asleep_bytes: 0,
                saved_bytes: 0,
            });
            let sum = |bytes: fn(&Slot) -> u64| arena.slots().map(|(_, slot)| bytes(slot)).sum::<u64>();
            tag.is_asleep |= arena.pages_dropped;
            tag.held_bytes += arena.held();
            tag.asleep_bytes += sum(|slot| slot.len - slot.held());
            tag.saved_bytes += sum(|slot| slot.saved().map_or(0, |saved| saved.len()));
        }
        tags.into_values().collect()
    }
}

impl Block {
    /// The name of the block's [tag](Pool::tag), if it has one. Does not block.
    pub fn tag(&self) -> Option<Arc<str>> {
        self.ask_arena(ArenaState::tag_name)?
    }

    /// Whether the block is [asleep](Pool::sleep), or on its way there. Does not block.
    pub fn is_asleep(&self) -> bool {
        self.ask_arena(|arena| arena.pages_dropped).unwrap_or(false)
    }

    fn ask_arena<T>(&self, question: impl FnOnce(&ArenaState) -> T) -> Option<T> {
        let core = self.core().ok()??;
        let state = core.home.lock();
        Some(question(&state.arenas[state.lanes[self.lane()].key.arena]))
    }
}
