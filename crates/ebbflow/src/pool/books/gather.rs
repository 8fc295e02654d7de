//! Chooses holes whose pages, mapped one after another, make one contiguous block.
//!
//! Pages map whole, so the holes must meet at page edges. Only the first piece may begin inside a page, and
//! only the last may end inside one.
//!
//! ```text
//! home   |  ....|......|..  |      |   ...|......|....  |
//!             head                          tail
//! view   |  ....|......|......|....  |
//! ```

use super::arenas::Heap;
use super::holes::{Piece, Run};
use std::cmp::Reverse;
use std::ops::Range;

/// A run that reaches a page's edge, and so can be part of a view.
#[derive(Clone)]
pub(super) struct Candidate {
    pub run: Run,
    /// Its whole pages.
    pub whole: Range<u64>,
}

impl Candidate {
    /// Those among `runs`, with most in whole pages first.
    pub fn among(heap: &Heap, runs: &[Run]) -> Vec<Self> {
        let paged = runs.iter().filter(|run| heap.slot_at(run.start).is_some_and(|(_, slot)| !slot.is_chunk()));
        let mut candidates: Vec<Self> =
            paged.filter_map(|&run| Some(Self { run, whole: heap.edges_within(run.start..run.end)? })).collect();
        candidates.sort_by_key(|candidate| Reverse(candidate.whole_len()));
        candidates
    }

    pub fn whole_len(&self) -> u64 {
        self.whole.end - self.whole.start
    }

    pub fn front_scrap(&self) -> u64 {
        self.whole.start - self.run.start
    }

    fn back_scrap(&self) -> u64 {
        self.run.end - self.whole.end
    }
}

/// Pieces that add up to `len`, or else how many bytes of new pages would make that possible. No single run is
/// long enough.
pub(super) fn gather(heap: &Heap, runs: &[Run], len: u64) -> Result<Vec<Piece>, u64> {
    let mut rest = Candidate::among(heap, runs);
    let (Some(head), Some(tail)) = best_ends(&rest) else {
        return Err(len - rest.first().map_or(0, |only| only.whole.end - only.run.start));
    };
    let capacity =
        rest.iter().map(Candidate::whole_len).sum::<u64>() + rest[head].front_scrap() + rest[tail].back_scrap();
    if capacity < len {
        return Err(len - capacity);
    }
    let last_resort = rest[tail].run.start;
    let head = rest.remove(head);
    let mut pieces = vec![Piece::of(&head.run, head.run.start..head.whole.end)];
    let mut missing = len - (head.whole.end - head.run.start);
    loop {
        let as_tail = |candidate: &&Candidate| candidate.run.end - candidate.whole.start;
        if let Some(tail) = rest.iter().filter(|candidate| as_tail(candidate) >= missing).min_by_key(as_tail) {
            pieces.push(Piece::of(&tail.run, tail.whole.start..tail.whole.start + missing));
            pieces.retain(|piece| !piece.range.is_empty());
            return Ok(pieces);
        }
        let Some(next) = rest.iter().position(|candidate| candidate.run.start != last_resort) else {
            return Err(missing);
        };
        let middle = rest.remove(next);
        missing -= middle.whole_len();
        pieces.push(Piece::of(&middle.run, middle.whole));
    }
}

/// The head and the tail that put the most scrap to use. One candidate cannot be both, so it goes where it adds more.
pub(super) fn best_ends(candidates: &[Candidate]) -> (Option<usize>, Option<usize>) {
    let (front, back) = (|at: usize| candidates[at].front_scrap(), |at: usize| candidates[at].back_scrap());
    let best = |scrap: &dyn Fn(usize) -> u64, except: Option<usize>| {
        (0..candidates.len()).filter(|&at| Some(at) != except).min_by_key(|&at| Reverse(scrap(at)))
    };
    let (head, tail) = (best(&front, None), best(&back, None));
    std::cmp::max_by_key((best(&front, tail), tail), (head, best(&back, head)), |(head, tail)| {
        head.map_or(0, front) + tail.map_or(0, back)
    })
}
