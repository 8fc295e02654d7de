//! Leaks: blocks that are alike, and of which each repeat of the program leaves more than the one before.
//!
//! Activations and gradients pile up too, but within one repeat. Weights and optimizer state come once.

use super::census::{Block, live_at};
use super::names;
use super::repeats::Repeats;
use super::roles::{Role, Roles, allocations};
use ebbflow::Bytes;
use ebbflow::trace::{Event, Trace};
use std::collections::{BTreeMap, HashMap};

const FEWEST_REPEATS: usize = 4;
/// Blocks with only their stream in common must show more.
const FEWEST_REPEATS_IF_UNLIKE: usize = 12;
/// Growth of less than one part in this many of live memory changes nothing.
const NEGLIGIBLE: u64 = 1000;

pub struct Leak {
    pub name: String,
    pub origin: u32,
    pub bytes: u64,
    pub blocks: u64,
    /// How many repeats it has been growing for.
    pub repeats: u64,
    /// The moment of its first block.
    pub since: usize,
}

/// What a group's blocks have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Likeness {
    Origin(u32),
    Size(u64),
    Stream(u32),
}

impl Likeness {
    fn of(origin: u32, bytes: u64) -> Self {
        if origin == 0 { Self::Size(bytes) } else { Self::Origin(origin) }
    }
}

/// The moment to judge at. An exception frees blocks as it unwinds, and so does the end of a program.
fn last_working_moment(trace: &Trace) -> usize {
    let after = |moment| allocations(trace).rev().take_while(|&(born, ..)| born >= moment).count();
    let history = after(trace.context().inherited);
    let fatal = trace.context().refusals.last().map(|it| it.moment).filter(|&moment| after(moment) <= history / 2);
    fatal.unwrap_or_else(|| allocations(trace).next_back().map_or(0, |(born, ..)| born + 1))
}

/// The first and last of the repeats that left these blocks, if those are many and go on to the end.
fn span(blocks: &[Block], repeats: &Repeats, fewest: usize) -> Option<(usize, usize)> {
    let mut numbers: Vec<usize> = blocks.iter().map(|block| repeats.number_of(block.born)).collect();
    numbers.sort_unstable();
    numbers.dedup();
    let (first, last, all) = (*numbers.first()?, *numbers.last()?, repeats.starts.len());
    let goes_on = last * 3 >= all * 2 && (last - first >= all / 3 || last + 1 >= all);
    (numbers.len() >= fewest && goes_on).then_some((first, last))
}

/// Of each group's blocks, the bytes that were freed after outliving their repeat and the next. A window over the
/// last few steps has those, and so have activations if layers were taken for repeats.
fn let_go_late(trace: &Trace, repeats: &Repeats, end: usize) -> HashMap<Likeness, u64> {
    let (mut slots, mut sums) = (vec![Block::default(); trace.slots()], HashMap::<Likeness, u64>::new());
    for (index, event) in trace.events()[..end].iter().enumerate() {
        match *event {
            Event::Alloc { slot, stream, origin, bytes, .. } => {
                slots[slot as usize] = Block { bytes, stream, origin, born: index }
            }
            Event::Free { slot, .. } => {
                let block = slots[slot as usize];
                if repeats.number_of(index) > repeats.number_of(block.born) + 1 {
                    for likeness in [Likeness::of(block.origin, block.bytes), Likeness::Stream(block.stream)] {
                        sums.entry(likeness)
                            .and_modify(|sum| *sum = sum.saturating_add(block.bytes))
                            .or_insert(block.bytes);
                    }
                }
            }
            _ => {}
        }
    }
    sums
}

fn bytes_of(blocks: &[Block]) -> u64 {
    blocks.iter().map(|block| block.bytes).sum()
}

/// The largest first.
pub fn find(trace: &Trace, roles: &Roles) -> Vec<Leak> {
    let (context, end) = (trace.context(), last_working_moment(trace));
    let (repeats, live) = (Repeats::find(trace, roles, end), live_at(trace, end));
    let (let_go, least) = (let_go_late(trace, &repeats, end), bytes_of(&live) / NEGLIGIBLE);
    let leak = |likeness, blocks: &[Block], fewest| {
        let ((first, last), bytes) = (span(blocks, &repeats, fewest)?, bytes_of(blocks));
        let count = (last - first + 1) as u64;
        // With no stacks, layers look like repeats too. But a layer keeps more than it frees, and a step less.
        let may_be_layers = blocks[0].origin == 0 && repeats.swing.is_some_and(|swing| bytes / count > swing);
        if may_be_layers || bytes < least || let_go.get(&likeness).is_some_and(|&freed| freed > bytes / 2) {
            return None;
        }
        let name = match likeness {
            Likeness::Origin(origin) => names::origin(trace, origin).unwrap_or("an unnamed call".into()),
            Likeness::Size(bytes) => format!("blocks of {}", Bytes(bytes)),
            Likeness::Stream(stream) => {
                format!("blocks of various sizes on {}", names::stream(context.stream_handles[stream as usize]))
            }
        };
        let since = blocks.iter().map(|block| block.born + 1).min()?;
        Some(Leak { name, origin: blocks[0].origin, bytes, blocks: blocks.len() as u64, repeats: count, since })
    };
    let (mut alike, mut unlike) = (BTreeMap::<_, Vec<Block>>::new(), BTreeMap::<_, Vec<Block>>::new());
    // A cache is meant to grow, and a model that loads layer by layer has no repeats yet.
    let is_meant = |block: &Block| match roles.at(block.born, block.origin) {
        Role::Caching => true,
        Role::Loading | Role::MakingState => repeats.swing.is_some(),
        _ => false,
    };
    for block in live.into_iter().filter(|block| block.born >= context.inherited && !is_meant(block)) {
        alike.entry(Likeness::of(block.origin, block.bytes)).or_default().push(block);
    }
    let mut leaks = Vec::new();
    for (likeness, blocks) in alike {
        match (leak(likeness, &blocks, FEWEST_REPEATS), likeness) {
            (None, Likeness::Size(_)) => {
                blocks.into_iter().for_each(|it| unlike.entry(Likeness::Stream(it.stream)).or_default().push(it));
            }
            (found, _) => leaks.extend(found),
        }
    }
    leaks.extend(unlike.iter().filter_map(|(&likeness, blocks)| leak(likeness, blocks, FEWEST_REPEATS_IF_UNLIKE)));
    leaks.sort_by_key(|leak| std::cmp::Reverse(leak.bytes));
    leaks
}
