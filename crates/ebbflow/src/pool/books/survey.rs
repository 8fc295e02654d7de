//! Decides which blocks of a heap are worth moving, and in which order.

use super::arenas::Heap;
use super::blocks::Location;
use super::policy::Policy;
use ebbflow_base::fit::{Fit, ListId, NodeId, Span};
use std::collections::BTreeMap;
use std::ops::Range;

/// A block that may move.
pub struct Item {
    /// Its place among the blocks that were offered.
    pub index: usize,
    pub location: Location,
    /// The bytes that it takes up.
    pub len: u64,
}

/// A page or chunk, and how its bytes were used when packing began.
struct PageUse {
    range: Range<u64>,
    is_chunk: bool,
    free: u64,
    movable: u64,
}

impl PageUse {
    fn len(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Whether something in it stays, so that it cannot be released.
    fn is_pinned(&self) -> bool {
        self.free + self.movable < self.len()
    }
}

/// By address.
struct PageUses(Vec<PageUse>);

impl PageUses {
    fn first_after(&self, address: u64) -> usize {
        self.0.partition_point(|page| page.range.end <= address)
    }

    fn under(&self, item: &Item, fit: &Fit) -> impl Iterator<Item = &PageUse> {
        item.location.nodes().iter().map(|&node| fit.span(node)).flat_map(|span| {
            self.0[self.first_after(span.start)..].iter().take_while(move |page| page.range.start < span.end)
        })
    }

    fn count(&mut self, span: Span, total: fn(&mut PageUse) -> &mut u64) {
        let first = self.first_after(span.start);
        for page in self.0[first..].iter_mut().take_while(|page| page.range.start < span.end) {
            *total(page) += page.range.end.min(span.end) - page.range.start.max(span.start);
        }
    }
}

pub struct Survey {
    /// In the order of their visits.
    pub items: Vec<Item>,
    /// The items' first nodes when packing began, sorted.
    nodes: Vec<NodeId>,
    pages: PageUses,
}

impl Survey {
    /// Also returns the holes of the lists in `free` that no visit will come upon.
    pub(super) fn new(
        fit: &Fit,
        heap: &Heap,
        free: [ListId; 2],
        mut items: Vec<Item>,
        policy: &Policy,
    ) -> (Self, Vec<Span>) {
        let mut pages = PageUses(Vec::new());
        for (start, slot) in heap.slots() {
            pages.0.push(PageUse { range: start..start + slot.len(), is_chunk: slot.is_chunk(), free: 0, movable: 0 });
        }
        let mut holes: Vec<Span> = free.iter().flat_map(|&list| fit.holes(list, 0)).collect();
        holes.iter().for_each(|&hole| pages.count(hole, |page| &mut page.free));

        items.retain(|item| {
            let sums = |(free, len), page: &PageUse| (free + page.free, len + page.len());
            let (free, len) = pages.under(item, fit).fold((0, 0), sums);
            policy.is_loose(free, len)
        });
        for &node in items.iter().flat_map(|item| item.location.nodes()) {
            pages.count(fit.span(node), |page| &mut page.movable);
        }
        // Within a chunk that stays, merging holes still helps. Between pages, gathering does that.
        items.retain(|item| pages.under(item, fit).any(|page| page.is_chunk || !page.is_pinned()));
        // The last chunks are the ones that end up empty, so those are the largest that can be released.
        items.sort_by_cached_key(|item| {
            let start = fit.span(item.location.node).start;
            let chunk = pages.0.get(pages.first_after(start)).filter(|page| page.is_chunk);
            (chunk.map(|chunk| (!chunk.is_pinned(), chunk.len())), start)
        });

        let mut nodes: Vec<NodeId> = items.iter().flat_map(|item| item.location.nodes()).copied().collect();
        nodes.sort_unstable();
        let survey = Self { items, nodes, pages };
        holes.retain(|hole| {
            let neighbours = [fit.left(hole.node), fit.right(hole.node)];
            !fit.is_whole_range(hole.node) && !neighbours.iter().flatten().any(|near| survey.has(near.node))
        });
        (survey, holes)
    }

    /// Whether `node` belonged to an item when packing began.
    pub fn has(&self, node: NodeId) -> bool {
        self.nodes.binary_search(&node).is_ok()
    }

    /// The length of each chunk that holds nothing but items, and those items.
    pub fn unpinned_chunks(&self) -> Vec<(u64, Vec<usize>)> {
        let mut chunks = BTreeMap::<usize, Vec<usize>>::new();
        for (at, item) in self.items.iter().enumerate().filter(|_| self.pages.0.iter().take(1).any(|t| t.is_chunk)) {
            chunks.entry(self.pages.first_after(item.location.address)).or_default().push(at);
        }
        let unpinned = |(page, items): (usize, _)| {
            let chunk = self.pages.0.get(page).filter(|page| page.is_chunk && !page.is_pinned())?;
            Some((chunk.len(), items))
        };
        chunks.into_iter().filter_map(unpinned).collect()
    }
}
