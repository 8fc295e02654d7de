//! Recomputes the books from scratch.

use super::Books;
use super::ids::{Class, HeapId};
use std::sync::Arc;

impl Books {
    /// Call this only while no other thread is in the pool.
    pub fn check(&self) {
        let fit = self.holes.fit();
        let spans = fit.checked_spans();
        let (mut counted, mut overflow) = (0, 0);
        for (id, arena) in self.arenas() {
            for id in HeapId::all(id) {
                let heap = self.arenas.heap(id);
                for hole in self.holes.all_in(id, 0) {
                    let backed = heap.slots_over(hole.start..hole.end);
                    let covered: u64 =
                        backed.map(|(at, slot)| hole.end.min(at + slot.len()) - hole.start.max(at)).sum();
                    assert_eq!(covered, hole.len(), "a hole is not wholly backed by its own heap");
                }
                for vacant in fit.holes(self.holes.vacant(id), 0) {
                    assert!(heap.slots_over(vacant.start..vacant.end).next().is_none());
                    counted += vacant.len();
                }
                assert_eq!(heap.len(), heap.slots().map(|(_, slot)| slot.len()).sum::<u64>());
                counted += heap.len();
            }
            let free_on_host: u64 = self.holes.all_in(HeapId::overflow(id), 0).map(|hole| hole.len()).sum();
            overflow += arena.heap(Class::Overflow).len() - free_on_host;
            assert!(arena.slots().all(|slot| (slot.held() == 0) == arena.is_asleep()), "an arena is half asleep");
            assert_eq!(
                arena.held(),
                if arena.is_asleep() { 0 } else { arena.len() - arena.heap(Class::Overflow).len() }
            );
            for pane in arena.views().iter().flat_map(|view| view.panes()) {
                let (_, home) = arena.heap_at(pane.home.start, Class::Large).slot_at(pane.home.start).unwrap();
                let page = pane.mapping.as_ref().map(|mapping| Arc::as_ptr(&mapping.page));
                assert_eq!(page, home.page().map(Arc::as_ptr), "a view shows a stale page");
            }
        }
        assert_eq!(spans.iter().map(|span| span.len()).sum::<u64>(), counted, "addresses are unaccounted for");
        assert_eq!(overflow, self.account.overflow());
        let (blocks, counts) = (self.holes.lanes().map(|(_, lane)| lane.blocks()).sum::<u64>(), self.account.counts());
        assert_eq!(blocks, counts.allocations - counts.frees);
        let in_use: u64 = spans.iter().filter(|span| span.list.is_none()).map(|span| span.len()).sum();
        assert!((self.account.live()..=self.account.live() + blocks * 8192).contains(&in_use), "bytes are lost");
        for (_, lane) in self.holes.lanes() {
            assert!(lane.key().streams().all(|stream| self.timelines.has(stream)));
            let mut holes = Class::ALL.into_iter().flat_map(|class| fit.holes(lane.list(class), 0));
            assert!(holes.all(|hole| hole.stamp <= lane.last_free()));
        }
    }
}
