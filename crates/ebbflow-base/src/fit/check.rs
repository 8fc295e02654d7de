//! Recomputes the links from scratch, for tests.

use super::*;
use std::collections::BTreeSet;

impl Fit {
    /// Checks every link and bitmap from scratch, and returns all nodes by address. Panics at a fault.
    pub fn checked_spans(&self) -> Vec<Span> {
        let first_spare = Some(self.spare_node).filter(|&id| id != NIL);
        let next_spare = |&id: &u32| Some(self.nodes[id as usize].next).filter(|&id| id != NIL);
        let spare: BTreeSet<u32> = std::iter::successors(first_spare, next_spare).collect();
        let ids = (1..self.nodes.len() as u32).filter(|id| !spare.contains(id));
        let mut spans: Vec<Span> = ids.map(|id| self.span(NodeId(id))).collect();
        spans.sort_by_key(|span| span.start);
        assert!(spans.windows(2).all(|pair| pair[0].end <= pair[1].start), "nodes overlap");
        for span in &spans {
            assert!(span.len() > 0);
            let Some(right) = self.right(span.node) else { continue };
            assert_eq!((right.start, self.left(right.node)), (span.end, Some(*span)));
            if let Some(list) = span.list.filter(|_| span.list == right.list) {
                let merge = self.lists[list.0 as usize].merge;
                assert!(merge == Merge::SameStamp && span.stamp != right.stamp, "unmerged holes");
            }
        }
        for list in (0..self.lists.len() as u32).map(ListId) {
            let mut binned: Vec<Span> = self.holes(list, 0).collect();
            let mut falling: Vec<Span> = self.largest_holes(list, 0).collect();
            assert!(falling.is_sorted_by_key(|hole| std::cmp::Reverse(bin_of(hole.len()))));
            [&mut binned, &mut falling].into_iter().for_each(|holes| holes.sort_by_key(|span| span.start));
            assert_eq!(binned, falling);
            assert!(binned.iter().eq(spans.iter().filter(|span| span.list == Some(list))));
            assert!(binned.iter().all(|hole| self.nodes[hole.node.0 as usize].bin as usize == bin_of(hole.len())));
            assert_eq!(self.is_empty(list), binned.is_empty());
        }
        assert!(spans.iter().all(|span| self.hole(span.node) == span.list.map(|_| *span)));
        assert!(spare.iter().all(|&id| self.hole(NodeId(id)).is_none()), "a spare node passes for a hole");
        spans
    }
}
