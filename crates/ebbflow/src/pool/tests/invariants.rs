//! Recomputes the pool's books from scratch.

use crate::Pool;
use crate::pool::heap::{Class, Slot};

impl Pool {
    /// Call this only while no other thread is in the pool.
    pub(crate) fn check_books(&self) {
        let core = self.core().unwrap();
        let state = core.home.lock();
        let spans = state.fit.checked_spans();
        let mut counted = 0;
        for (id, arena) in &state.arenas {
            for class in Class::BOTH {
                let heap = arena.heap(class);
                for hole in state.free_lists(id, class).flat_map(|list| state.fit.holes(list, 0)) {
                    let backed = heap.slots_over(hole.start..hole.end);
                    let covered: u64 = backed.map(|(at, slot)| hole.end.min(at + slot.len) - hole.start.max(at)).sum();
                    assert_eq!(covered, hole.len(), "a hole is not wholly backed by its own heap");
                }
                for vacant in state.fit.holes(heap.vacant, 0) {
                    assert!(heap.slots_over(vacant.start..vacant.end).next().is_none());
                }
                let vacant: u64 = state.fit.holes(heap.vacant, 0).map(|hole| hole.len()).sum();
                counted += vacant + heap.slots.values().map(|slot| slot.len).sum::<u64>();
            }
            let gone = |(_, slot): (_, &Slot)| slot.held() == 0;
            assert!(arena.slots().all(|slot| gone(slot) == arena.pages_dropped), "an arena is half asleep");
            for pane in arena.views.iter().flat_map(|view| &view.panes) {
                let home = &arena.heap(Class::Large).slots[&pane.home.start];
                let page = pane.mapping.as_ref().map(|mapping| std::sync::Arc::as_ptr(&mapping.page));
                assert_eq!(page, home.page().map(std::sync::Arc::as_ptr), "a view shows a stale page");
            }
        }
        assert_eq!(spans.iter().map(|span| span.len()).sum::<u64>(), counted, "addresses are unaccounted for");
        let blocks: u64 = state.lanes.iter().map(|(_, lane)| lane.blocks).sum();
        assert_eq!(blocks, state.counts.allocations - state.counts.frees);
        let in_use: u64 = spans.iter().filter(|span| span.list.is_none()).map(|span| span.len()).sum();
        assert!((state.counts.live..=state.counts.live + blocks * 8192).contains(&in_use), "bytes are lost");
        for (_, lane) in &state.lanes {
            assert!(lane.key.streams().all(|stream| state.timelines.contains_key(&stream)));
            assert!(lane.lists.iter().flat_map(|&list| state.fit.holes(list, 0)).all(|h| h.stamp <= lane.last_free));
        }
    }
}
