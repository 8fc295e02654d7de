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
#[cfg(test)]
mod tests;

use bins::{Bins, bin_of};

/// A node. The id of a node in use stays valid until it is given back, fused or removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NodeId(u32);

impl NodeId {
    /// Stands for no node.
    pub const NONE: Self = Self(NIL);
}

/// A set of holes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListId(u32);

/// Which neighbouring holes of a list become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Merge {
    /// All of them. The result has the latest stamp.
    Always,
    /// Those with equal stamps, so that a new hole never makes an old one look new.
    SameStamp,
}

/// What a node covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Span {
    pub node: NodeId,
    pub start: u64,
    pub end: u64,
    /// The list of a hole, or `None` for a node in use.
    pub list: Option<ListId>,
    /// The number that a hole was given back with.
    pub stamp: u64,
}

impl Span {
    pub fn len(&self) -> u64 {
        self.end - self.start
    }
}

/// Node 0 is a sentinel, always in use and of length 0. Links to it may be written but mean nothing.
const NIL: u32 = 0;
const IN_USE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Node {
    start: u64,
    len: u64,
    stamp: u64,
    /// Neighbours by address.
    left: u32,
    right: u32,
    /// Neighbours in a bin. `next` also chains spare nodes.
    prev: u32,
    next: u32,
    list: u32,
    bin: u32,
}

const BLANK: Node =
    Node { start: 0, len: 0, stamp: 0, left: NIL, right: NIL, prev: NIL, next: NIL, list: IN_USE, bin: 0 };

struct List {
    merge: Merge,
    bins: Bins,
}

pub(crate) struct Fit {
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

    pub fn is_empty(&self, list: ListId) -> bool {
        self.lists[list.0 as usize].bins.is_empty()
    }

    pub fn always_merges(&self, list: ListId) -> bool {
        self.lists[list.0 as usize].merge == Merge::Always
    }

    /// Adds a range as one node in use. It never merges with another range, even an adjacent one.
    pub fn add_range(&mut self, start: u64, len: u64) -> NodeId {
        NodeId(self.new_node(Node { start, len, ..BLANK }))
    }

    /// Whether `node` covers the whole of its range.
    pub fn is_whole_range(&self, node: NodeId) -> bool {
        let node = &self.nodes[node.0 as usize];
        node.left == NIL && node.right == NIL
    }

    /// Forgets a range that is one node in use.
    pub fn remove_range(&mut self, node: NodeId) {
        debug_assert!(self.is_whole_range(node));
        self.recycle(node.0);
    }

    /// A hole of at least `len` bytes, close to the smallest such. It can overlook one that is less than
    /// 3% larger than `len`; [`Fit::holes`] does not. `len` is not zero.
    #[inline(always)]
    pub fn find(&self, list: ListId, len: u64) -> Option<NodeId> {
        let bins = &self.lists[list.0 as usize].bins;
        let bin = bin_of(len);
        let first = bins.head(bin);
        if self.nodes[first as usize].len >= len {
            return Some(NodeId(first));
        }
        Some(NodeId(bins.head(bins.above(bin)?)))
    }

    /// Takes `len` bytes from the front of the hole that [`Fit::find`] picks. Returns the node and its start.
    #[inline(always)]
    pub fn take(&mut self, list: ListId, len: u64) -> Option<(NodeId, u64)> {
        let hole = self.find(list, len)?.0;
        let Node { start, len: available, next, bin, .. } = self.nodes[hole as usize];
        self.lists[list.0 as usize].bins.pop(bin as usize, next);
        self.nodes[next as usize].prev = NIL;
        if available > len {
            let rest = self.cut(hole, len);
            self.link(rest, list.0, available - len);
        }
        self.nodes[hole as usize].list = IN_USE;
        Some((NodeId(hole), start))
    }

    /// Turns a node in use into a hole of `list`, merging it with its neighbours there.
    #[inline(always)]
    pub fn give(&mut self, node: NodeId, list: ListId, mut stamp: u64) {
        let always = self.lists[list.0 as usize].merge == Merge::Always;
        let mut id = node.0;
        let Node { left, right, list: state, .. } = self.nodes[id as usize];
        debug_assert!(id != NIL && state == IN_USE);
        let after = &self.nodes[right as usize];
        if after.list == list.0 && (always || after.stamp == stamp) {
            stamp = stamp.max(after.stamp);
            self.unlink(right);
            self.absorb(id, right);
        }
        let before = &self.nodes[left as usize];
        if before.list == list.0 && (always || before.stamp == stamp) {
            stamp = stamp.max(before.stamp);
            self.unlink(left);
            self.absorb(left, id);
            id = left;
        }
        let merged = &mut self.nodes[id as usize];
        merged.stamp = stamp;
        let len = merged.len;
        self.link(id, list.0, len);
    }

    /// Puts a whole hole in use.
    pub fn claim(&mut self, hole: NodeId) {
        self.unlink(hole.0);
        self.nodes[hole.0 as usize].list = IN_USE;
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
            self.absorb(carved.0, part.0);
        }
        carved
    }

    fn carve_one(&mut self, hole: Span, start: u64, end: u64) -> NodeId {
        let list = self.nodes[hole.node.0 as usize].list;
        let mut id = hole.node.0;
        self.unlink(id);
        if start > hole.start {
            id = self.cut(hole.node.0, start - hole.start);
            self.link(hole.node.0, list, start - hole.start);
        }
        if end < hole.end {
            let rest = self.cut(id, end - start);
            self.link(rest, list, hole.end - end);
        }
        self.nodes[id as usize].list = IN_USE;
        NodeId(id)
    }

    /// Shortens a node in use to `len` bytes and returns the rest, also in use.
    pub fn split(&mut self, node: NodeId, len: u64) -> NodeId {
        NodeId(self.cut(node.0, len))
    }

    pub fn span(&self, node: NodeId) -> Span {
        let Node { start, len, stamp, list, .. } = self.nodes[node.0 as usize];
        Span { node, start, end: start + len, stamp, list: (list != IN_USE).then_some(ListId(list)) }
    }

    pub fn left(&self, node: NodeId) -> Option<Span> {
        self.neighbour(self.nodes[node.0 as usize].left)
    }

    pub fn right(&self, node: NodeId) -> Option<Span> {
        self.neighbour(self.nodes[node.0 as usize].right)
    }

    fn neighbour(&self, id: u32) -> Option<Span> {
        (id != NIL).then(|| self.span(NodeId(id)))
    }

    /// Every hole of `list` with at least `min_len` bytes, roughly from small to large.
    pub fn holes(&self, list: ListId, min_len: u64) -> impl Iterator<Item = Span> {
        let bins = &self.lists[list.0 as usize].bins;
        std::iter::successors(Some(bin_of(min_len)), |&bin| bins.above(bin))
            .flat_map(|bin| {
                std::iter::successors(self.neighbour(bins.head(bin)), |hole| {
                    self.neighbour(self.nodes[hole.node.0 as usize].next)
                })
            })
            .filter(move |hole| hole.len() >= min_len)
    }

    /// Splits an unlinked node after `len` bytes and returns the second part, a copy in all else.
    #[inline(always)]
    fn cut(&mut self, id: u32, len: u64) -> u32 {
        let whole = self.nodes[id as usize];
        debug_assert!(0 < len && len < whole.len);
        let rest = self.new_node(Node { start: whole.start + len, len: whole.len - len, left: id, ..whole });
        self.nodes[whole.right as usize].left = rest;
        let first = &mut self.nodes[id as usize];
        first.len = len;
        first.right = rest;
        rest
    }

    /// Extends `left` over its unlinked neighbour `right`.
    #[inline(always)]
    fn absorb(&mut self, left: u32, right: u32) {
        let Node { len, right: beyond, .. } = self.nodes[right as usize];
        let node = &mut self.nodes[left as usize];
        node.len += len;
        node.right = beyond;
        self.nodes[beyond as usize].left = left;
        self.recycle(right);
    }

    #[inline(always)]
    fn link(&mut self, id: u32, list: u32, len: u64) {
        let bin = bin_of(len);
        let next = self.lists[list as usize].bins.push(bin, id);
        self.nodes[next as usize].prev = id;
        let node = &mut self.nodes[id as usize];
        (node.prev, node.next, node.list, node.bin) = (NIL, next, list, bin as u32);
    }

    #[inline(always)]
    fn unlink(&mut self, id: u32) {
        let Node { prev, next, list, bin, .. } = self.nodes[id as usize];
        self.nodes[next as usize].prev = prev;
        if prev == NIL {
            self.lists[list as usize].bins.pop(bin as usize, next);
        } else {
            self.nodes[prev as usize].next = next;
        }
    }

    #[inline(always)]
    fn new_node(&mut self, node: Node) -> u32 {
        if self.spare_node == NIL {
            self.add_spare_node();
        }
        let id = self.spare_node;
        self.spare_node = std::mem::replace(&mut self.nodes[id as usize], node).next;
        id
    }

    #[cold]
    fn add_spare_node(&mut self) {
        self.spare_node = self.nodes.len() as u32;
        self.nodes.push(BLANK);
    }

    #[inline(always)]
    fn recycle(&mut self, id: u32) {
        self.nodes[id as usize].next = self.spare_node;
        self.spare_node = id;
    }
}
