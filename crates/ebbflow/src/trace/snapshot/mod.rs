//! PyTorch's memory snapshot: the segments at its end, and a history that may start at any point before.

mod books;
mod entries;
mod page;
mod pickle;
mod stuck;

use super::builder::{Builder, MOST_REFUSALS};
use super::{PoolChange, Source, Trace};
use crate::Bytes;
use books::{Books, Span};
use entries::{Action, Entry, Gpu};
use pickle::Pickle;
use std::collections::{HashMap, HashSet};
use std::io::BufRead;
use stuck::Stuck;

pub(super) use page::{is_page, pickle_in};

fn span_of(entry: &Entry, expandable: bool) -> Span {
    let (start, end) = (entry.address, entry.address.saturating_add(entry.bytes));
    Span { start, end, stream: entry.stream, pool: entry.pool, expandable }
}

/// The segments before the history: those at the end, with the history undone. Most versions of PyTorch name a
/// segment's pool only at the end, so this passes it on to the entry that made the segment.
fn first_books(gpu: &mut Gpu) -> Books {
    let mut books = Books::default();
    gpu.spans.iter().for_each(|&span| books.add(span));
    for entry in gpu.history.iter_mut().rev() {
        match entry.action {
            Action::Grow { expandable } => {
                entry.pool = entry.pool.max(books.pool_at(entry.address));
                books.remove(span_of(entry, expandable));
            }
            Action::Shrink { expandable } => books.add(span_of(entry, expandable)),
            _ => {}
        }
    }
    books
}

/// The blocks that were live before the history: those that it frees first, and those that it never mentions.
fn inherited(gpu: &Gpu) -> Vec<Entry> {
    let of_blocks =
        |entry: &&Entry| matches!(entry.action, Action::Alloc | Action::FreeRequested | Action::FreeCompleted);
    let mut seen = HashSet::new();
    let firsts = gpu.history.iter().filter(of_blocks).filter(|entry| seen.insert(entry.address));
    let mut blocks: Vec<Entry> = firsts.filter(|entry| entry.action != Action::Alloc).copied().collect();
    blocks.extend(gpu.blocks.iter().filter(|block| seen.insert(block.address)));
    blocks.sort_by_key(|block| block.address);
    blocks.into_iter().map(|block| Entry { action: Action::Alloc, time: None, ..block }).collect()
}

struct Walk {
    books: Books,
    builder: Builder,
    stuck: Stuck,
    /// The private pool of the last block, or 0.
    pool: u32,
    /// Without them, a block is free as soon as the program drops it.
    has_completions: bool,
    /// For each pending block, the moment when it was dropped.
    dropped_at: HashMap<u64, usize>,
    most_held: u64,
    refusals_left: usize,
    late_frees: u64,
    lost_frees: u64,
}

impl Walk {
    fn new(gpu: &Gpu, books: Books) -> Self {
        let mut builder = Builder::default();
        (builder.trace.context.first_held, builder.trace.context.peak_private) = (books.held, books.private_held);
        builder.hold(books.held);
        let has_completions = gpu.history.iter().any(|entry| entry.action == Action::FreeCompleted);
        let refusals_left =
            gpu.history.iter().filter(|entry| matches!(entry.action, Action::OutOfMemory { .. })).count();
        let (most_held, dropped_at) = (books.held, HashMap::new());
        Self {
            books,
            builder,
            stuck: Stuck::default(),
            pool: 0,
            has_completions,
            dropped_at,
            most_held,
            refusals_left,
            late_frees: 0,
            lost_frees: 0,
        }
    }

    fn free(&mut self, entry: &Entry) -> Result<(), String> {
        self.books.blocks.remove(&entry.address);
        self.books.pending.remove(&entry.address);
        self.stuck.free(entry.address);
        let dropped_at = self.dropped_at.remove(&entry.address);
        self.late_frees += u64::from(dropped_at.is_some_and(|moment| moment < self.builder.moment()));
        self.builder.free(entry.address, self.builder.size_at(entry.address).unwrap_or(entry.bytes), entry.stream)
    }

    fn change_pools(&mut self, change: PoolChange) {
        let moment = self.builder.moment();
        self.builder.trace.pool_changes.push((moment, change));
    }

    fn take(&mut self, entry: &Entry) -> Result<(), String> {
        if entry.time.is_some() {
            self.builder.tick(|_| entry.time);
        }
        match entry.action {
            Action::Alloc => {
                if self.builder.size_at(entry.address).is_some() {
                    self.lost_frees += 1;
                    self.free(entry)?;
                }
                self.books.blocks.insert(entry.address, entry.bytes);
                self.stuck.alloc(&self.books, entry.address, entry.bytes);
                let pool = self.books.pool_at(entry.address);
                if std::mem::replace(&mut self.pool, pool) != pool {
                    self.change_pools(PoolChange::Use(pool));
                }
                return self.builder.alloc(entry.address, entry.bytes, entry.stream, entry.origin);
            }
            Action::FreeRequested if self.has_completions => {
                self.books.pending.insert(entry.address, entry.bytes);
                self.dropped_at.insert(entry.address, self.builder.moment());
                return Ok(());
            }
            Action::FreeRequested | Action::FreeCompleted => return self.free(entry),
            Action::OutOfMemory { device_free } => {
                // An account walks all the blocks, so only refusals that will be kept get one.
                self.refusals_left -= 1;
                let is_kept = self.refusals_left == 0 || self.builder.trace.context.refusals.len() < MOST_REFUSALS;
                let account = device_free
                    .filter(|_| is_kept)
                    .map(|free| self.books.account(entry.bytes, entry.stream, free, self.most_held));
                return self.builder.refuse(entry.bytes, entry.stream, entry.origin, account);
            }
            Action::Grow { expandable } => self.books.add(span_of(entry, expandable)),
            Action::Shrink { expandable } => {
                let pool = self.books.pool_at(entry.address);
                self.books.remove(span_of(entry, expandable));
                self.stuck.forget_segment(entry.address);
                if pool > 0 && !self.books.has_pool(pool) {
                    self.change_pools(PoolChange::Drop(pool));
                    self.change_pools(PoolChange::Use(0));
                    self.pool = 0;
                }
            }
        }
        let peak_private = &mut self.builder.trace.context.peak_private;
        *peak_private = self.books.private_held.max(*peak_private);
        self.most_held = self.most_held.max(self.books.held);
        self.builder.hold(self.books.held);
        Ok(())
    }

    fn assumptions(&self, gpu: &Gpu, inherited: &[Entry]) -> impl Iterator<Item = String> + use<> {
        let (count, bytes) = (inherited.len(), Bytes(inherited.iter().map(|it| it.bytes).fold(0, u64::saturating_add)));
        let is_expandable = |entry: &Entry| entry.action == Action::Grow { expandable: true };
        let notes = [
            (
                gpu.all.len() > 1,
                format!("the snapshot has {}; this is GPU {} (choose with --gpu)", gpu.listing(), gpu.number),
            ),
            (
                gpu.history.is_empty(),
                "the snapshot has no history, so the blocks live when it was taken stand for the peak; \
                 call torch.cuda.memory._record_memory_history() at the start to record one"
                    .into(),
            ),
            (
                !gpu.history.is_empty() && count > 0,
                format!(
                    "the history starts mid-run; blocks that it frees without an allocation, or never mentions, \
                     count as live from its start: {count}, with {bytes}"
                ),
            ),
            (
                gpu.spans.iter().any(|span| span.expandable) || gpu.history.iter().any(is_expandable),
                "segments are expandable; only their mapped parts count as held".into(),
            ),
            (
                self.late_frees > 0,
                format!(
                    "blocks that another stream still used count as live until their free completed: {}",
                    self.late_frees
                ),
            ),
            (
                self.lost_frees > 0,
                format!("blocks with no free count as freed when their address is used again: {}", self.lost_frees),
            ),
            (gpu.unknown_actions > 0, format!("entries with unknown actions are skipped: {}", gpu.unknown_actions)),
        ];
        notes.into_iter().filter_map(|(applies, note)| applies.then_some(note))
    }
}

pub(super) fn read(input: impl BufRead, wanted: Option<u32>) -> Result<Trace, String> {
    let mut gpu = Gpu::read(Pickle::read(input)?.root(), wanted)?;
    let (books, inherited) = (first_books(&mut gpu), inherited(&gpu));
    let entries = || inherited.iter().chain(&gpu.history);
    let mut walk = Walk::new(&gpu, books.clone());
    inherited.iter().try_for_each(|entry| walk.take(entry))?;
    walk.stuck.begin_history(&walk.books);
    gpu.history.iter().try_for_each(|entry| walk.take(entry))?;
    walk.builder.trace.context.peak_stuck = walk.stuck.most;
    let assumptions = walk.assumptions(&gpu, &inherited);
    walk.builder.trace.notes.extend(assumptions);
    let mut trace = walk.builder.finish();

    // Only now is it known when the peak was.
    let (mut again, context) = (Walk::new(&gpu, books), &mut trace.context);
    for entry in entries().filter(|entry| !matches!(entry.action, Action::OutOfMemory { .. })) {
        if again.builder.moment() == context.peak_moment {
            break;
        }
        again.take(entry)?;
    }
    context.segments = again.books.segments();
    context.inherited = inherited.iter().filter(|block| block.bytes > 0).count();
    (context.source, context.device) = (Source::Snapshot, Some(format!("cuda:{}", gpu.number)));
    context
        .refusals
        .iter_mut()
        .for_each(|refusal| refusal.account = refusal.account.filter(|it| it.held >= refusal.live));
    if context.held.iter().all(|&(_, held)| held < context.peak_live) {
        (context.held, context.segments, context.peak_stuck) = (Vec::new(), Vec::new(), 0);
        trace.notes.push("the segments do not cover the blocks, so what PyTorch held is unknown".into());
    }
    trace.origins = gpu.origins;
    Ok(trace)
}
