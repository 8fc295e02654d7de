//! Nodes, and the edits of their links.
//!
//! These run on every allocation. They read and write single fields, because copying a node that was just
//! edited stalls the processor, and they work on a slice, so that its length stays in a register.

use super::bins::{Bins, bin_of};

/// Node 0 is a sentinel, always in use, at 0 and of length 0. Its links may be written but mean nothing.
pub(super) const NIL: u32 = 0;
pub(super) const IN_USE: u32 = u32::MAX;

/// Holes longer than this are kept in order of address within their bin, the highest first. Which of them is picked
/// then does not depend on the order of earlier frees, so a loop settles on one layout sooner.
const ORDERED_ABOVE: u64 = 1 << 20;
/// That order holds only this far into a bin, which keeps linking in constant time.
const FARTHEST_PLACE: usize = 16;

#[repr(align(64))]
pub(super) struct Node {
    pub start: u64,
    pub len: u64,
    pub stamp: u64,
    /// Neighbours by address.
    pub left: u32,
    pub right: u32,
    /// Neighbours in a bin. `next` also chains spare nodes.
    pub prev: u32,
    pub next: u32,
    pub list: u32,
    pub bin: u32,
}

pub(super) const BLANK: Node =
    Node { start: 0, len: 0, stamp: 0, left: NIL, right: NIL, prev: NIL, next: NIL, list: IN_USE, bin: 0 };

/// The first hole of the lowest bin where that is sure to have `len` bytes, and the bin.
#[inline(always)]
pub(super) fn find(nodes: &[Node], bins: &Bins, len: u64) -> Option<(u32, usize)> {
    let own = bin_of(len);
    let first = bins.head(own);
    if nodes[first as usize].len >= len {
        return Some((first, own));
    }
    let bin = bins.first_from(own + 1)?;
    Some((bins.head(bin), bin))
}

pub(super) struct Editor<'a> {
    pub all: &'a mut [Node],
    pub spare: &'a mut u32,
}

impl Editor<'_> {
    #[inline(always)]
    pub fn at(&mut self, id: u32) -> &mut Node {
        &mut self.all[id as usize]
    }

    /// There is a spare node.
    #[inline(always)]
    pub fn take_spare(&mut self) -> u32 {
        let id = *self.spare;
        *self.spare = self.at(id).next;
        id
    }

    #[inline(always)]
    pub fn recycle(&mut self, id: u32) {
        self.all[id as usize].next = std::mem::replace(self.spare, id);
    }

    /// Splits an unlinked node after `len` bytes, and returns the second part for the caller to give a list.
    #[inline(always)]
    pub fn cut(&mut self, id: u32, len: u64) -> u32 {
        let rest = self.take_spare();
        let first = self.at(id);
        debug_assert!(0 < len && len < first.len);
        let (start, whole, stamp, right) = (first.start, first.len, first.stamp, first.right);
        (first.len, first.right) = (len, rest);
        self.at(right).left = rest;
        let second = self.at(rest);
        (second.start, second.len, second.stamp) = (start + len, whole - len, stamp);
        (second.left, second.right) = (id, right);
        rest
    }

    /// Extends `left` over its unlinked neighbour `right`, and returns its new length.
    #[inline(always)]
    pub fn absorb(&mut self, left: u32, right: u32) -> u64 {
        let (more, beyond) = (self.at(right).len, self.at(right).right);
        self.at(beyond).left = left;
        self.recycle(right);
        let node = self.at(left);
        node.right = beyond;
        node.len += more;
        node.len
    }

    #[inline(always)]
    pub fn link(&mut self, id: u32, list: u32, bins: &mut Bins, len: u64) {
        let bin = bin_of(len);
        // A small hole ranks above all. Sizes come in no predictable order, so a mask stands in for a branch.
        let rank = self.at(id).start | (len.wrapping_sub(ORDERED_ABOVE + 1) as i64 >> 63) as u64;
        if self.at(bins.head(bin)).start > rank {
            return self.link_behind(id, list, bins.head(bin), bin);
        }
        let next = bins.push(bin, id);
        self.at(next).prev = id;
        let node = self.at(id);
        (node.prev, node.next, node.list, node.bin) = (NIL, next, list, bin as u32);
    }

    /// Links a node after `prev`, and after the next few holes that lie above it.
    fn link_behind(&mut self, id: u32, list: u32, mut prev: u32, bin: usize) {
        let start = self.at(id).start;
        for _ in 0..FARTHEST_PLACE {
            let next = self.at(prev).next;
            if self.at(next).start <= start {
                break;
            }
            prev = next;
        }
        let next = std::mem::replace(&mut self.at(prev).next, id);
        self.at(next).prev = id;
        let node = self.at(id);
        (node.prev, node.next, node.list, node.bin) = (prev, next, list, bin as u32);
    }

    #[inline(always)]
    pub fn unlink(&mut self, id: u32, bins: &mut Bins) {
        let node = self.at(id);
        let (prev, next, bin) = (node.prev, node.next, node.bin);
        self.at(next).prev = prev;
        if prev == NIL {
            bins.pop(bin as usize, next);
        } else {
            self.at(prev).next = next;
        }
    }
}
