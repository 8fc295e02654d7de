//! What is live at one moment, by kind, call site, tag, stream and size.

use super::infer::Kinds;
use super::names;
use super::sites::Site;
use crate::kinds::{Kind, Split};
use ebbflow::Bytes;
use ebbflow::trace::{Event, Source, Trace};
use std::cmp::Reverse;
use std::collections::HashMap;
use std::hash::Hash;

#[derive(Clone, Copy, Default)]
pub struct Block {
    pub bytes: u64,
    pub stream: u32,
    pub origin: u32,
    /// The index of its allocation.
    pub born: usize,
}

pub fn live_at(trace: &Trace, moment: usize) -> Vec<Block> {
    let mut slots = vec![Block::default(); trace.slots()];
    for (born, event) in trace.events()[..moment].iter().enumerate() {
        match *event {
            Event::Alloc { slot, stream, origin, bytes, .. } => {
                slots[slot as usize] = Block { bytes, stream, origin, born }
            }
            Event::Free { slot, .. } => slots[slot as usize].bytes = 0,
            _ => {}
        }
    }
    slots.retain(|block| block.bytes > 0);
    slots
}

pub struct Group {
    pub name: String,
    /// Whether it is the blocks that lack what the others are grouped by.
    pub is_rest: bool,
    pub bytes: u64,
    pub blocks: u64,
    /// That of its largest block.
    pub origin: u32,
}

/// Each list has the largest group first. `kinds`, `sites` and `tags` are empty if no block has one.
pub struct Census {
    pub bytes: u64,
    pub blocks: u64,
    pub split: Split,
    pub kinds: Vec<Group>,
    pub sites: Vec<Group>,
    pub tags: Vec<Group>,
    pub streams: Vec<Group>,
    pub sizes: Vec<Group>,
}

fn group<K: Eq + Hash>(
    blocks: &[Block],
    mut key: impl FnMut(&Block) -> Option<K>,
    name: impl Fn(K) -> String,
    rest: &str,
) -> Vec<Group> {
    let mut sums = HashMap::<Option<K>, (u64, u64, (u64, u32))>::new();
    for block in blocks {
        let (bytes, count, largest) = sums.entry(key(block)).or_default();
        (*bytes, *count, *largest) = (*bytes + block.bytes, *count + 1, (*largest).max((block.bytes, block.origin)));
    }
    if sums.keys().all(Option::is_none) {
        return Vec::new();
    }
    let named = |(key, (bytes, blocks, (_, origin))): (Option<K>, _)| Group {
        is_rest: key.is_none(),
        name: key.map_or_else(|| rest.into(), &name),
        bytes,
        blocks,
        origin,
    };
    let mut groups: Vec<Group> = sums.into_iter().map(named).collect();
    groups.sort_by(|a, b| (Reverse(a.bytes), &a.name, a.origin).cmp(&(Reverse(b.bytes), &b.name, b.origin)));
    groups
}

impl Census {
    pub fn at(trace: &Trace, kinds: &Kinds, moment: usize) -> Self {
        let (blocks, context, mut sites) = (live_at(trace, moment), trace.context(), HashMap::new());
        let site = |block: &Block| *sites.entry(block.origin).or_insert_with(|| Site::of(trace, block.origin));
        let kind = |block: &Block| Some(kinds.of(block.born)).filter(|&kind| kind != Kind::Rest);
        let no_site = match context.source {
            Source::Snapshot if context.inherited == 0 => "no call site, as in the backward pass",
            Source::Snapshot => "no call site, as in the backward pass or before the history",
            _ => "no call site",
        };
        let sizes =
            |power: u32| format!("blocks of {} to {}", Bytes(1 << power), Bytes(2 << power.min(62))).replace(".00", "");
        Self {
            bytes: blocks.iter().map(|block| block.bytes).sum(),
            blocks: blocks.len() as u64,
            split: blocks.iter().fold(Split::default(), |split, block| split.with(kinds.of(block.born), block.bytes)),
            kinds: group(&blocks, kind, |kind| kind.name().into(), Kind::Rest.name()),
            sites: group(&blocks, site, Site::name, no_site),
            tags: group(&blocks, |block| trace.origin(block.origin).tag, str::to_owned, "no tag"),
            streams: group(&blocks, |block| Some(context.stream_handles[block.stream as usize]), names::stream, ""),
            sizes: group(&blocks, |block| Some(block.bytes.ilog2()), sizes, ""),
        }
    }

    /// The bytes with no call site, or with no tag if those are fewer. Zero if no block has either.
    pub fn nameless(&self) -> u64 {
        let rest = |groups: &&Vec<Group>| groups.iter().find(|group| group.is_rest).map_or(0, |group| group.bytes);
        [&self.sites, &self.tags].iter().filter(|groups| !groups.is_empty()).map(rest).min().unwrap_or(0)
    }

    /// The name and bytes of the largest group that the user can look up.
    pub fn chief_holder(&self) -> Option<(String, u64)> {
        let [site, tag] = [&self.sites, &self.tags].map(|groups| groups.iter().find(|group| !group.is_rest));
        match (site, tag) {
            (_, Some(tag)) if site.is_none_or(|site| site.bytes <= tag.bytes) => {
                Some((format!("the tag “{}”", tag.name), tag.bytes))
            }
            _ => site.or(self.sizes.first()).map(|group| (group.name.clone(), group.bytes)),
        }
    }
}
