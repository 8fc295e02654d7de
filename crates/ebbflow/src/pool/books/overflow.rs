//! Plans a block that the device has too little room for: as much as fits there, and host pages for the rest.
//!
//! ```text
//! view   |  ....|......|......|......|....  |
//!           `-- device -----'`-- host --'
//! ```

use super::gather::{Candidate, best_ends};
use super::holes::{Piece, Run};
use super::ids::{Class, HeapId};
use super::ordering::Reach;
use super::plan::{Placement, Planner, Step};
use std::cmp::Reverse;

fn total<'a>(pieces: impl IntoIterator<Item = &'a Piece>) -> u64 {
    pieces.into_iter().map(|piece| piece.range.end - piece.range.start).sum()
}

impl Planner<'_> {
    /// The same request, wholly on host pages.
    pub(super) fn on_host(&self) -> Self {
        let allowance = self.books.settings.overflow.unwrap_or(0).saturating_sub(self.books.account.held_on_host());
        Self { request: self.request.in_class(Class::Overflow), allowance, ..*self }
    }

    /// Plans for a request that the device alone cannot serve.
    pub(super) fn overflow(&self) -> Step {
        let on_host = self.on_host();
        if self.request.heap.class == Class::Small || !self.allowed.new_views {
            return on_host.plan();
        }
        let (device_runs, host_runs) = (self.candidates(self.request.heap), self.candidates(on_host.request.heap));
        match self.split(&on_host, &device_runs, &host_runs) {
            Step::Short(short) => {
                self.scrape(&on_host, [device_runs, host_runs].concat()).unwrap_or(Step::Short(short))
            }
            step => step,
        }
    }

    /// The bytes in whole pages that the heap may grow by.
    fn growth(&self) -> u64 {
        self.allowance - self.allowance % self.books.settings.granule
    }

    fn split(&self, on_host: &Planner<'_>, device_runs: &[Candidate], host_runs: &[Candidate]) -> Step {
        let (len, granule, growth) = (self.request.len, self.books.settings.granule, self.growth());
        let mut pieces = leading(device_runs);
        let Some(lacking) = len.checked_sub(total(&pieces) + growth).filter(|&lacking| lacking > 0) else {
            return on_host.plan();
        };
        let mut on_hand = 0;
        let host_part: Vec<Piece> = (host_runs.iter().filter(|it| !it.whole.is_empty()))
            .map_while(|Candidate { run, whole }| {
                let part = (whole.end - whole.start).min(lacking - on_hand);
                on_hand += part;
                (part > 0).then(|| Piece::of(run, whole.start..whole.start + part))
            })
            .collect();
        if len - lacking < granule {
            return on_host.plan();
        } else if on_hand < lacking {
            return on_host.grow_anywhere(on_host.pages_for(lacking - on_hand, on_host.allowance));
        } else if growth > 0 {
            return self.grow_anywhere(self.pages_for(growth, growth));
        }
        pieces.extend(host_part);
        let runs = device_runs.iter().chain(host_runs).map(|it| it.run).collect();
        Step::Place(self.old_view(runs, lacking).unwrap_or(Placement::NewView(pieces)))
    }

    /// For when the host's cap is reached: the longest scraps of either memory at both ends, and all pages in between.
    fn scrape(&self, on_host: &Planner<'_>, mut runs: Vec<Candidate>) -> Option<Step> {
        let last = best_ends(&runs).1.map(|at| runs.remove(at));
        let mut pieces = leading(&runs);
        pieces.extend(last.map(|Candidate { run, whole }| Piece::of(&run, whole.start..run.end)));

        let mut lacking = self.request.len;
        pieces.retain_mut(|piece| {
            let part = (piece.range.end - piece.range.start).min(lacking);
            (piece.range.end, lacking) = (piece.range.start + part, lacking - part);
            part > 0
        });
        match (lacking, self.growth()) {
            (0, _) => Some(Step::Place(Placement::NewView(pieces))),
            (_, growth) if lacking > growth + on_host.growth() => None,
            (_, 0) => Some(on_host.grow_anywhere(on_host.pages_for(lacking, on_host.allowance))),
            (_, growth) => Some(self.grow_anywhere(self.pages_for(lacking.min(growth), growth))),
        }
    }

    /// Of a heap's usable runs.
    fn candidates(&self, id: HeapId) -> Vec<Candidate> {
        let (books, heap) = (self.books, self.books.arenas.heap(id));
        let looks = books.settings.policy.looks(self.allowed.is_thorough);
        let (runs, _) = books.largest_runs(id, self.request.len, &books.usable(id, self.order, Reach::UpTo(0)), looks);
        Candidate::among(heap, &runs)
    }

    /// A place in a view that is mapped already, and puts little more than is `lacking` on the host.
    fn old_view(&self, mut runs: Vec<Run>, lacking: u64) -> Option<Placement> {
        let arena = &self.books.arenas[self.request.heap.arena];
        let is_on_host = |piece: &&Piece| arena.class_at(piece.range.start, Class::Large) == Class::Overflow;
        let on_host = |pieces: &[Piece]| total(pieces.iter().filter(is_on_host));
        runs.sort_unstable_by_key(|run| run.start);
        let mut windows = arena.views().windows(&runs, self.request.len, 0, |_| None);
        let (view, address, pieces) = windows.find(|(.., pieces)| on_host(pieces) <= lacking + lacking / 16)?;
        Some(Placement::InView { view, address, pieces })
    }
}

/// All that can come before another page in a view: the longest scrap that ends at a page's edge, and all whole pages.
fn leading(runs: &[Candidate]) -> Vec<Piece> {
    let Some(Candidate { run: head, whole }) = runs.iter().min_by_key(|it| Reverse(it.front_scrap())) else {
        return Vec::new();
    };
    let rest = runs.iter().filter(|it| it.run.start != head.start).map(|it| Piece::of(&it.run, it.whole.clone()));
    std::iter::once(Piece::of(head, head.start..whole.end)).chain(rest).filter(|it| !it.range.is_empty()).collect()
}
