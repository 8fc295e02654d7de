//! Turns sizes into 64-bit offsets in constant time, with its metadata outside the memory.
//!
//! Ranges are cut into nodes, each linked to its neighbours by address. A node is either in use or a
//! hole in one *list*. Holes merge only within a list, so a list can stand for "freed on this stream",
//! "idle" or "not backed by memory" without this module knowing of any of them.
//!
//! ```text
//! by address   [ used ]-[ hole, list 0 ]-[ hole, list 1 ]-[ used ]-[ hole, list 0 ]
//! list 0       bin of 4 MiB ---^-----------------------------------------^
//! ```

mod bins;
mod check;
mod nodes;
#[cfg(test)]
mod tests;

use bins::{BINS, Bins, bin_of};
use nodes::{BLANK, Editor, IN_USE, NIL, Node};

/// A node. The id of a node in use stays valid until it is given back, fused or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    /// Stands for no node.
    pub const NONE: Self = Self(NIL);
}

/// A set of holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ListId(u32);

/// Which neighbouring holes of a list become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// All of them. The result has the latest stamp.
    Always,
    /// Those with equal stamps, so that a new hole never makes an old one look new.
    SameStamp,
}

/// What a node covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The node itself.
    pub node: NodeId,
    /// Its first address.
    pub start: u64,
    /// The address after its last.
    pub end: u64,
    /// The list of a hole, or `None` for a node in use.
    pub list: Option<ListId>,
    /// The number that a hole was given back with.
    pub stamp: u64,
}

impl Span {
    /// Its bytes, which are never none.
    #[inline]
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> u64 {
        self.end - self.start
    }
}

struct List {
    merge: Merge,
    bins: Bins,
}

/// Ranges of addresses, cut into nodes.
pub struct Fit {
    nodes: Vec<Node>,
    spare_node: u32,
    lists: Vec<List>,
    spare_lists: Vec<ListId>,
}

impl Default for Fit {
    fn default() -> Self {
        Self { nodes: vec![BLANK], spare_node: NIL, lists: Vec::new(), spare_lists: Vec::new() }
    }
}

impl Fit {
    /// A new, empty list.
    pub fn add_list(&mut self, merge: Merge) -> ListId {
        if let Some(list) = self.spare_lists.pop() {
            self.lists[list.0 as usize].merge = merge;
            return list;
        }
        self.lists.push(List { merge, bins: Bins::new() });
        ListId(self.lists.len() as u32 - 1)
    }

    /// Retires a list that has no holes.
    pub fn remove_list(&mut self, list: ListId) {
        debug_assert!(self.is_empty(list));
        self.spare_lists.push(list);
    }

    /// Whether the list has no holes.
    #[inline]
    pub fn is_empty(&self, list: ListId) -> bool {
        self.lists[list.0 as usize].bins.is_empty()
    }

    /// Whether the list was made with [`Merge::Always`].
    #[inline]
    pub fn always_merges(&self, list: ListId) -> bool {
        self.lists[list.0 as usize].merge == Merge::Always
    }

    /// Adds a range as one node in use. It never merges with another range, even an adjacent one.
    pub fn add_range(&mut self, start: u64, len: u64) -> NodeId {
        let mut nodes = self.edit_with_spare().0;
        let id = nodes.take_spare();
        *nodes.at(id) = Node { start, len, ..BLANK };
        NodeId(id)
    }

    /// Whether `node` covers the whole of its range.
    pub fn is_whole_range(&self, node: NodeId) -> bool {
        let node = &self.nodes[node.0 as usize];
        node.left == NIL && node.right == NIL
    }

    /// Forgets a range that is one node in use.
    pub fn remove_range(&mut self, node: NodeId) {
        debug_assert!(self.is_whole_range(node));
        self.edit().0.recycle(node.0);
    }

    /// Takes `len` bytes from the front of a hole that is close to the smallest that will do, and returns the node
    /// and its start. It can overlook a hole that is less than 3% larger than `len`; [`Fit::holes`] does not. `len` is
    /// not zero.
    #[inline(always)]
    pub fn take(&mut self, list: ListId, len: u64) -> Option<(NodeId, u64)> {
        let (mut nodes, lists) = self.edit_with_spare();
        let bins = &mut lists[list.0 as usize].bins;
        let (hole, bin) = nodes::find(nodes.all, bins, len)?;
        let node = nodes.at(hole);
        let (start, available, next) = (node.start, node.len, node.next);
        node.list = IN_USE;
        bins.pop(bin, next);
        nodes.at(next).prev = NIL;
        if available > len {
            let rest = nodes.cut(hole, len);
            nodes.link(rest, list.0, bins, available - len);
        }
        Some((NodeId(hole), start))
    }

    /// Like [`Fit::take`], but starts in the hole on the left if that is one of `first`, and so takes less of `list`.
    #[inline(never)]
    pub fn take_beside(&mut self, list: ListId, first: Option<ListId>, len: u64) -> Option<(NodeId, u64)> {
        let hole = NodeId(nodes::find(&self.nodes, &self.lists[list.0 as usize].bins, len)?.0);
        match self.left(hole).filter(|left| first.is_some() && left.list == first) {
            Some(left) => Some((self.carve(left.node, left.start, left.start + len), left.start)),
            None => self.take(list, len),
        }
    }

    /// The length of the range that [`Fit::take`] would take from, if none of that range is in use.
    #[inline(never)]
    pub fn unused_range_for(&self, list: ListId, len: u64) -> Option<u64> {
        let hole = self.span(NodeId(nodes::find(&self.nodes, &self.lists[list.0 as usize].bins, len)?.0));
        let last = |next: fn(&Self, NodeId) -> Option<Span>| {
            std::iter::successors(Some(hole), |span| next(self, span.node)).try_fold(hole, |_, it| it.list.map(|_| it))
        };
        Some(last(Self::right)?.end - last(Self::left)?.start)
    }

    /// Whether nodes in use keep a hole, with the few holes beside it, to less than `len` bytes of its range.
    #[inline(never)]
    pub fn is_hemmed_in(&self, hole: NodeId, len: u64) -> bool {
        const FEW: usize = 4;
        let wall = |next: fn(&Self, NodeId) -> Option<Span>| {
            let row = std::iter::successors(Some(self.span(hole)), |span| next(self, span.node)).take(FEW);
            row.take_while(|span| span.list.is_some()).last().map(|last| (last, next(self, last.node)))
        };
        let (Some((first, left)), Some((last, right))) = (wall(Self::left), wall(Self::right)) else { return false };
        let mut walls = left.iter().chain(&right).peekable();
        walls.peek().is_some() && walls.all(|wall| wall.list.is_none()) && last.end - first.start < len
    }

    /// Turns a node in use into a hole of `list`, merging it with its neighbours there. Returns the hole.
    pub fn give(&mut self, node: NodeId, list: ListId, stamp: u64) -> NodeId {
        let always = self.always_merges(list);
        self.give_if(node, list, stamp, |other| (always || other == stamp).then_some(other))
    }

    /// A quicker [`Fit::give`], for a list that always merges and has no later stamp.
    #[inline(always)]
    pub fn give_latest(&mut self, node: NodeId, list: ListId, stamp: u64) -> NodeId {
        debug_assert!(self.always_merges(list));
        self.give_if(node, list, stamp, |_| Some(0))
    }

    /// `merges` is told a neighbour's stamp, and answers with the least that the merged hole must have.
    #[inline(always)]
    fn give_if(&mut self, node: NodeId, list: ListId, mut stamp: u64, merges: impl Fn(u64) -> Option<u64>) -> NodeId {
        let (mut nodes, lists) = self.edit();
        let bins = &mut lists[list.0 as usize].bins;
        let merges = |other: &Node| merges(other.stamp).filter(|_| other.list == list.0);
        let mut id = node.0;
        let freed = nodes.at(id);
        debug_assert!(id != NIL && freed.list == IN_USE);
        let (left, right, mut len) = (freed.left, freed.right, freed.len);
        if let Some(least) = merges(nodes.at(right)) {
            stamp = stamp.max(least);
            nodes.unlink(right, bins);
            len = nodes.absorb(id, right);
        }
        if let Some(least) = merges(nodes.at(left)) {
            stamp = stamp.max(least);
            nodes.unlink(left, bins);
            len = nodes.absorb(left, id);
            id = left;
        }
        nodes.at(id).stamp = stamp;
        nodes.link(id, list.0, bins, len);
        NodeId(id)
    }

    /// Puts a whole hole in use.
    pub fn claim(&mut self, hole: NodeId) {
        let (mut nodes, lists) = self.edit();
        let list = std::mem::replace(&mut nodes.at(hole.0).list, IN_USE);
        nodes.unlink(hole.0, &mut lists[list as usize].bins);
    }

    /// Puts `start..end` in use as one node. It must be covered by holes, of any lists, that are `from` or
    /// lie to its right. What is left of `from` before `start` keeps its id.
    pub fn carve(&mut self, from: NodeId, start: u64, end: u64) -> NodeId {
        let mut span = self.span(from);
        while span.end <= start {
            span = self.span(NodeId(self.nodes[span.node.0 as usize].right));
        }
        let carved = self.carve_one(span, start, end);
        while self.span(carved).end < end {
            let next = self.span(NodeId(self.nodes[carved.0 as usize].right));
            let part = self.carve_one(next, next.start, end);
            self.edit().0.absorb(carved.0, part.0);
        }
        carved
    }

    fn carve_one(&mut self, hole: Span, start: u64, end: u64) -> NodeId {
        let list = self.nodes[hole.node.0 as usize].list;
        self.claim(hole.node);
        let mut carved = hole.node;
        if start > hole.start {
            carved = self.split(hole.node, start - hole.start);
            self.relink(hole.node, list, start - hole.start);
        }
        if end < hole.end {
            let rest = self.split(carved, end - start);
            self.relink(rest, list, hole.end - end);
        }
        carved
    }

    fn relink(&mut self, node: NodeId, list: u32, len: u64) {
        let (mut nodes, lists) = self.edit();
        nodes.link(node.0, list, &mut lists[list as usize].bins, len);
    }

    /// Shortens a node in use to `len` bytes and returns the rest, also in use.
    pub fn split(&mut self, node: NodeId, len: u64) -> NodeId {
        let mut nodes = self.edit_with_spare().0;
        let rest = nodes.cut(node.0, len);
        nodes.at(rest).list = IN_USE;
        NodeId(rest)
    }

    /// What a node covers.
    #[inline]
    pub fn span(&self, node: NodeId) -> Span {
        let Node { start, len, stamp, list, .. } = self.nodes[node.0 as usize];
        Span { node, start, end: start + len, stamp, list: (list != IN_USE).then_some(ListId(list)) }
    }

    /// The node before this one in its range.
    #[inline]
    pub fn left(&self, node: NodeId) -> Option<Span> {
        self.neighbour(self.nodes[node.0 as usize].left)
    }

    /// The node after this one in its range.
    #[inline]
    pub fn right(&self, node: NodeId) -> Option<Span> {
        self.neighbour(self.nodes[node.0 as usize].right)
    }

    #[inline]
    fn neighbour(&self, id: u32) -> Option<Span> {
        (id != NIL).then(|| self.span(NodeId(id)))
    }

    /// Every hole of `list` with at least `min_len` bytes, roughly from small to large.
    pub fn holes(&self, list: ListId, min_len: u64) -> impl Iterator<Item = Span> {
        let bins = &self.lists[list.0 as usize].bins;
        let rising = std::iter::successors(Some(bin_of(min_len)), |&bin| bins.first_from(bin + 1));
        rising.flat_map(|bin| self.holes_in(bins, bin)).filter(move |hole| hole.len() >= min_len)
    }

    /// The same holes, roughly from large to small.
    pub fn largest_holes(&self, list: ListId, min_len: u64) -> impl Iterator<Item = Span> {
        let bins = &self.lists[list.0 as usize].bins;
        let falling = std::iter::successors(bins.last_below(BINS), |&bin| bins.last_below(bin));
        let holes = falling.take_while(move |&bin| bin >= bin_of(min_len)).flat_map(|bin| self.holes_in(bins, bin));
        holes.filter(move |hole| hole.len() >= min_len)
    }

    fn holes_in(&self, bins: &Bins, bin: usize) -> impl Iterator<Item = Span> {
        let next = |hole: &Span| self.neighbour(self.nodes[hole.node.0 as usize].next);
        std::iter::successors(self.neighbour(bins.head(bin)), next)
    }

    /// What an id from earlier stands for now, if that is a hole. It may be another node by now.
    pub fn hole(&self, node: NodeId) -> Option<Span> {
        let Node { left, list, .. } = self.nodes[node.0 as usize];
        // A node that was merged away keeps its fields, but its neighbour has moved on.
        (list != IN_USE && (left == NIL || self.nodes[left as usize].right == node.0)).then(|| self.span(node))
    }

    #[inline(always)]
    fn edit(&mut self) -> (Editor<'_>, &mut [List]) {
        (Editor { all: &mut self.nodes, spare: &mut self.spare_node }, &mut self.lists)
    }

    #[inline(always)]
    fn edit_with_spare(&mut self) -> (Editor<'_>, &mut [List]) {
        if self.spare_node == NIL {
            self.add_spare_node();
        }
        self.edit()
    }

    #[cold]
    fn add_spare_node(&mut self) {
        self.spare_node = self.nodes.len() as u32;
        self.nodes.push(BLANK);
    }
}
