//! Names for the parts of a pool that sleep and wake together.

use super::Books;
use super::arenas::{Arena, Label};
use super::ids::ArenaId;
use crate::backend::stream::StreamKey;
use crate::{Error, Result};
use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

pub const UNTAGGED: &str = "untagged";

/// The handle that keeps a tag's arena open. Never drop it under the lock.
pub type TagHandle = Arc<dyn Any + Send + Sync>;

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
    /// Its name, or [`Pool::UNTAGGED`](crate::Pool::UNTAGGED).
    pub name: String,
    /// What sleep does with its bytes.
    pub contents: Contents,
    /// Whether any of it is asleep.
    pub is_asleep: bool,
    /// Bytes in its blocks, awake or not.
    pub live_bytes: u64,
    /// Physical bytes that it has from the driver.
    pub held_bytes: u64,
    /// Physical bytes that waking it takes, or fewer if blocks have been freed.
    pub asleep_bytes: u64,
    /// Bytes that wait on the host.
    pub saved_bytes: u64,
    /// The part of its blocks that has [overflowed](crate::Config::overflow) to the host.
    pub overflow_bytes: u64,
}

fn tag_of(arena: &Arena) -> &str {
    arena.label().map_or(UNTAGGED, |label| &label.name)
}

fn contents_of(arena: &Arena) -> Contents {
    if arena.label().is_none_or(|label| label.keeps_contents) { Contents::Keep } else { Contents::Discard }
}

impl Books {
    /// The arenas that have a handle or a block. The rest only wait to be forgotten, and keep no tag alive.
    fn arenas_in_use(&self) -> impl Iterator<Item = (ArenaId, &Arena)> {
        let has_blocks = |id| self.holes.lanes_of(id).any(|lane| lane.blocks() > 0);
        self.arenas().filter(move |&(id, arena)| !arena.is_closed() || has_blocks(id))
    }

    fn tagged(&self, name: &str) -> impl Iterator<Item = &Arena> {
        self.arenas_in_use().map(|(_, arena)| arena).filter(move |arena| tag_of(arena) == name)
    }

    pub fn contents(&self, id: ArenaId) -> Contents {
        contents_of(&self.arenas[id])
    }

    /// All arenas with one of these tags, each of which must be in use.
    pub fn arenas_tagged(&self, names: &[&str]) -> Result<Vec<ArenaId>> {
        if let Some(name) = names.iter().find(|&&name| self.tagged(name).next().is_none()) {
            return Err(Error::InvalidArgument(format!("the pool has no tag {name:?}")));
        }
        Ok(self.arenas().filter(|(_, arena)| names.contains(&tag_of(arena))).map(|(id, _)| id).collect())
    }

    /// The handle of a tag's own arena, if it has one. Fails if the tag exists with other `contents`.
    pub fn find_tag(&self, name: &str, contents: Contents) -> Result<Option<TagHandle>> {
        if let Some(known) = self.tagged(name).map(contents_of).find(|&known| known != contents) {
            let verb = if known == Contents::Keep { "keeps" } else { "discards" };
            return Err(Error::InvalidArgument(format!("the tag {name:?} exists already, and {verb} its contents")));
        }
        Ok(self.tagged(name).find_map(|arena| arena.label()?.handle.upgrade()))
    }

    /// Makes a new arena the own one of a tag. It sleeps if the rest of the tag does.
    pub fn label(&mut self, id: ArenaId, name: &str, contents: Contents, handle: Weak<dyn Any + Send + Sync>) {
        let is_asleep = self.tagged(name).any(Arena::is_asleep);
        self.arenas.set_asleep(id, is_asleep);
        self.arenas[id].set_label(Some(Label {
            name: name.into(),
            keeps_contents: contents == Contents::Keep,
            handle,
        }));
    }

    /// Gives an arena that is still empty the tag that the calling thread, or `stream`, is routed to.
    pub fn inherit_tag(&mut self, id: ArenaId, stream: Option<StreamKey>) -> Result<()> {
        let (heir, routed) = (&self.arenas[id], &self.arenas[self.routes.arena_for(stream, None)]);
        if heir.label().is_some() || heir.len() > 0 || heir.is_frozen() || routed.label().is_none() {
            return Ok(());
        }
        if routed.is_asleep() {
            return Err(Error::PagesDropped);
        }
        let label = routed.label().cloned();
        self.arenas[id].set_label(label);
        Ok(())
    }

    /// By name.
    pub fn tag_stats(&self) -> Vec<TagStats> {
        let mut tags = BTreeMap::new();
        for (id, arena) in self.arenas_in_use() {
            let tag = tags.entry(tag_of(arena)).or_insert_with(|| TagStats {
                name: tag_of(arena).into(),
                contents: contents_of(arena),
                is_asleep: false,
                live_bytes: 0,
                held_bytes: 0,
                asleep_bytes: 0,
                saved_bytes: 0,
                overflow_bytes: 0,
            });
            tag.is_asleep |= arena.is_asleep();
            tag.live_bytes += self.arenas.live_in(id, self.account().live());
            tag.held_bytes += arena.held();
            tag.overflow_bytes += arena.overflow();
            if arena.is_asleep() {
                tag.asleep_bytes += arena.len() - arena.held();
                tag.saved_bytes += arena.slots().filter_map(|slot| slot.saved()).map(|saved| saved.len()).sum::<u64>();
            }
        }
        tags.into_values().collect()
    }
}
