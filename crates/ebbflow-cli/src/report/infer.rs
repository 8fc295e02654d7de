//! Infers each block's kind from its tag, what the program was doing, its size and how long it lived.

use super::roles::{Role, Roles, allocations};
use crate::kinds::{Kind, Split};
use ebbflow::trace::{Event, Trace};
use std::collections::{HashMap, VecDeque};

const NEVER: u32 = u32::MAX;
/// The gradients of the logits are among this many first blocks of the backward pass.
const NEAR_THE_LOSS: usize = 8;
/// The model may copy its logits once before the loss sees them.
const LAST_OUTPUTS: usize = 2;
/// Smaller blocks have the loss's sizes by chance.
const SMALLEST_LOGITS: u64 = 1 << 20;
const TAG_WORDS: [(&str, Kind); 7] = [
    ("cache", Kind::Caches),
    ("optim", Kind::Optimizer),
    ("grad", Kind::Gradients),
    ("weight", Kind::Weights),
    ("param", Kind::Weights),
    ("activation", Kind::Activations),
    ("logit", Kind::Logits),
];

#[derive(Clone, Copy)]
struct Block {
    born: usize,
    died: usize,
    bytes: u64,
}

pub fn first_guess(role: Role) -> Kind {
    match role {
        Role::Loading => Kind::Weights,
        Role::Forward | Role::Backward => Kind::Activations,
        Role::Loss => Kind::Logits,
        Role::Caching => Kind::Caches,
        Role::MakingState | Role::Stepping => Kind::Optimizer,
        Role::Other | Role::Unknown => Kind::Rest,
    }
}

fn kind_of_tag(trace: &Trace, origin: u32) -> Option<Kind> {
    let tag = trace.origin(origin).tag?.to_lowercase();
    TAG_WORDS.iter().find(|(word, _)| tag.contains(word)).map(|&(_, kind)| kind)
}

/// For each allocation, the index of its free.
fn deaths(trace: &Trace) -> Vec<u32> {
    let (mut deaths, mut births) = (vec![NEVER; trace.events().len()], vec![0; trace.slots()]);
    for (index, event) in trace.events().iter().enumerate() {
        match *event {
            Event::Alloc { slot, .. } => births[slot as usize] = index,
            Event::Free { slot, .. } => deaths[births[slot as usize]] = index as u32,
            _ => {}
        }
    }
    deaths
}

/// Corrects first guesses as each pass ends.
#[derive(Default)]
struct Walk {
    kinds: Vec<Kind>,
    weights: Vec<Block>,
    gradients: Vec<Block>,
    /// The blocks of the backward pass and of the optimizer's step that are under way.
    backward: Vec<Block>,
    step: Vec<Block>,
    /// Where the last two backward passes ended.
    backward_ends: [usize; 2],
    /// The forward pass's latest blocks, and the largest block of the loss after them.
    latest: VecDeque<Block>,
    loss_bytes: u64,
}

impl Walk {
    /// Logits may have half the width of the loss's copy, or a token more.
    fn mark_if_logits(&mut self, block: Block) {
        let ratio = block.bytes as f64 / self.loss_bytes as f64;
        if self.loss_bytes >= SMALLEST_LOGITS && [0.5, 1.0].iter().any(|like| (0.97..1.07).contains(&(ratio / like))) {
            self.kinds[block.born] = Kind::Logits;
        }
    }

    /// Gradients are what a backward pass leaves behind: one for each weight, of its size.
    fn end_backward(&mut self, next: usize) {
        let mut left = std::mem::take(&mut self.backward);
        let Some(last) = left.last().map(|block| block.born) else { return };
        for blocks in [&mut left, &mut self.weights, &mut self.gradients] {
            blocks.retain(|block| block.died > last);
        }
        let mut wanted = HashMap::<u64, i64>::new();
        self.weights.iter().for_each(|block| *wanted.entry(block.bytes).or_default() += 1);
        self.gradients.iter().for_each(|block| *wanted.entry(block.bytes).or_default() -= 1);
        // Of one size, the likeliest outlives the pass, and does not last for ever as a workspace does.
        left.sort_by_key(|block| (block.died <= next, block.died.abs_diff(next)));
        let lasting = || left.iter().filter(|block| block.died > next);
        // Sizes say nothing if the weights are unknown, sharded or of another width.
        let matching = lasting().filter(|block| wanted.contains_key(&block.bytes)).count();
        let sizes_match = !self.weights.is_empty() && matching >= lasting().count() / 2;
        self.backward_ends = [self.backward_ends[1], last];
        let is_cut_short = next == self.kinds.len();
        for block in left {
            let is_wanted = wanted.get_mut(&block.bytes).is_some_and(|count| std::mem::replace(count, *count - 1) > 0);
            if is_wanted || !sizes_match && block.died > next && self.kinds[block.born] != Kind::Logits {
                self.kinds[block.born] = Kind::Gradients;
                self.gradients.push(block);
            } else if block.died > next && !is_cut_short {
                self.kinds[block.born] = Kind::Rest;
            }
        }
    }

    /// What does not outlive the step is no state.
    fn end_step(&mut self, next: usize) {
        for block in self.step.drain(..).filter(|block| block.died < next) {
            self.kinds[block.born] = Kind::Rest;
        }
    }

    fn take(&mut self, block: Block, role: Role) {
        self.kinds[block.born] = first_guess(role);
        match role {
            Role::Loading => self.weights.push(block),
            Role::Forward => {
                self.end_backward(block.born);
                self.end_step(block.born);
                self.latest.push_front(block);
                self.latest.truncate(LAST_OUTPUTS);
            }
            Role::Loss => self.see_loss(block.bytes),
            Role::Backward => {
                self.end_step(block.born);
                self.latest.clear();
                self.backward.push(block);
                if self.backward.len() <= NEAR_THE_LOSS {
                    self.mark_if_logits(block);
                }
            }
            Role::Stepping | Role::MakingState => {
                self.end_backward(block.born);
                self.step.extend((role == Role::Stepping).then_some(block));
            }
            Role::Caching | Role::Other | Role::Unknown => {}
        }
    }

    fn see_loss(&mut self, bytes: u64) {
        if bytes >= SMALLEST_LOGITS {
            self.loss_bytes = bytes;
            let output = std::mem::take(&mut self.latest);
            output.into_iter().for_each(|block| self.mark_if_logits(block));
        }
    }
}

pub struct Kinds {
    /// For each event that allocates. Empty if nothing is known.
    by_event: Vec<Kind>,
    /// That of the last request that failed.
    pub failed: Kind,
}

impl Kinds {
    pub fn infer(trace: &Trace, roles: &Roles) -> Self {
        let refusal = trace.context().refusals.last();
        let failed = refusal.map_or(Kind::Rest, |it| {
            kind_of_tag(trace, it.origin).unwrap_or(first_guess(roles.at(it.moment, it.origin)))
        });
        if allocations(trace).all(|(_, origin, _)| origin == 0) {
            return Self { by_event: Vec::new(), failed };
        }
        let (deaths, end) = (deaths(trace), trace.events().len());
        let mut walk = Walk { kinds: vec![Kind::Rest; end], ..Walk::default() };
        for (born, origin, bytes) in allocations(trace) {
            match roles.at(born, origin) {
                // The order of blocks from before the history is unknown.
                role if born < trace.context().inherited && role != Role::Loading => {
                    walk.kinds[born] = if role == Role::Backward { Kind::Gradients } else { first_guess(role) };
                }
                role => walk.take(Block { born, died: deaths[born] as usize, bytes }, role),
            }
        }
        refusal.filter(|it| roles.at(it.moment, it.origin) == Role::Loss).inspect(|it| walk.see_loss(it.bytes));
        walk.end_backward(end);
        walk.end_step(end);
        let last = allocations(trace).next_back().map_or(0, |(born, ..)| born);
        let (mut by_event, mut tagged) = (walk.kinds, HashMap::new());
        for (born, origin, _) in allocations(trace) {
            // A workspace or a leak, which no backward pass frees.
            let is_left = born < walk.backward_ends[0] && deaths[born] as usize > last;
            if is_left && matches!(by_event[born], Kind::Activations | Kind::Logits) {
                by_event[born] = Kind::Rest;
            }
            by_event[born] =
                tagged.entry(origin).or_insert_with(|| kind_of_tag(trace, origin)).unwrap_or(by_event[born]);
        }
        if by_event.iter().all(|&kind| kind == Kind::Rest) {
            by_event.clear();
        }
        Self { by_event, failed }
    }

    pub fn are_known(&self) -> bool {
        !self.by_event.is_empty()
    }

    pub fn of(&self, born: usize) -> Kind {
        self.by_event.get(born).copied().unwrap_or(Kind::Rest)
    }

    /// Shows `see` what is live after each event, with the moment. Does nothing unless kinds are known.
    pub fn follow(&self, trace: &Trace, mut see: impl FnMut(usize, &Split)) {
        let (mut split, mut slots) = (Split::default(), vec![(Kind::Rest, 0); trace.slots()]);
        for (index, (event, &kind)) in trace.events().iter().zip(&self.by_event).enumerate() {
            match *event {
                Event::Alloc { slot, bytes, .. } => {
                    slots[slot as usize] = (kind, bytes);
                    split[kind] += bytes;
                }
                Event::Free { slot, .. } => split[slots[slot as usize].0] -= slots[slot as usize].1,
                _ => {}
            }
            see(index + 1, &split);
        }
    }
}
