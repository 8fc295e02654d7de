//! Decides, under the lock and without calling the driver, the next step towards serving a miss.

use super::Books;
use super::arenas::ViewId;
use super::gather::gather;
use super::holes::{OrderedAfter, Piece, Run};
use super::ids::{ArenaId, Class, HeapId, MAIN_ARENA};
use super::ordering::Reach;
use super::settings::{Mode, Settings};
use super::timelines::PendingWait;
use ebbflow_base::fit::Span;

#[derive(Clone, Copy)]
pub struct Request {
    pub heap: HeapId,
    /// Bytes asked for, and the same rounded up.
    pub bytes: u64,
    pub len: u64,
}

impl Request {
    pub fn new(arena: ArenaId, bytes: u64, len: u64) -> Self {
        Self { heap: HeapId { arena, class: Class::of(len) }, bytes, len }
    }

    pub fn in_class(self, class: Class) -> Self {
        Self { heap: HeapId { class, ..self.heap }, ..self }
    }
}

/// What may be done to serve a request.
#[derive(Clone, Copy)]
pub struct Allowed {
    /// Held bytes must not grow past this.
    pub cap: u64,
    /// Its stream may wait for the fences on frees up to this stamp.
    pub horizon: u64,
    /// Whether to grow by pages, and not by a chunk.
    pub pages: bool,
    pub old_views: bool,
    pub new_views: bool,
    /// Whether to grow by no more than is needed.
    pub is_frugal: bool,
    /// Whether a new chunk should outlast some growth of the request, since smaller ones cannot be released now.
    pub is_generous: bool,
}

/// Where a block goes.
pub enum Placement {
    Home(Piece),
    InView { view: ViewId, address: u64, pieces: Vec<Piece> },
    NewView(Vec<Piece>),
}

impl Placement {
    pub fn pieces(&self) -> &[Piece] {
        match self {
            Self::Home(piece) => std::slice::from_ref(piece),
            Self::InView { pieces, .. } | Self::NewView(pieces) => pieces,
        }
    }
}

pub enum Step {
    Place(Placement),
    Wait(Vec<PendingWait>),
    /// Create pages of these sizes at the start of a vacant range.
    Grow {
        vacant: Span,
        pages: Vec<u64>,
    },
    /// Reserve addresses: ideally `wanted`, and at least `least`.
    Reserve {
        wanted: u64,
        least: u64,
    },
    Chunk(u64),
    /// The cap is this many bytes too low.
    Short(u64),
}

/// How the free memory that an out-of-memory error reports is split.
#[derive(Default)]
pub struct FreeBytes {
    pub cached: u64,
    pub pending: u64,
    pub withheld: u64,
    pub largest_hole: u64,
}

fn total(pages: &[u64]) -> u64 {
    pages.iter().sum()
}

/// One request against the books as they are now.
struct Planner<'a> {
    books: &'a Books,
    request: &'a Request,
    order: &'a OrderedAfter,
    allowed: &'a Allowed,
    /// The bytes that the pool may still grow by.
    allowance: u64,
    peak_live: u64,
}

impl Books {
    pub fn plan(&self, request: &Request, order: &OrderedAfter, allowed: &Allowed) -> Step {
        let allowance = allowed.cap.min(self.account.most()).saturating_sub(self.account.held());
        let peak_live = self.account.peak_with(request.bytes);
        Planner { books: self, request, order, allowed, allowance, peak_live }.plan()
    }

    /// Where a block at exactly `address` would go, if those bytes are free.
    pub fn plan_at(&self, request: &Request, order: &OrderedAfter, address: u64) -> Option<Step> {
        let runs = self.holes.runs(&self.usable(request.heap, order, Reach::Anything), 0);
        let end = address.checked_add(request.len)?;
        let at_home = |run: &Run| Placement::Home(Piece::of(run, address..end));
        let placement = runs.iter().find(|run| run.start <= address && end <= run.end).map(at_home).or_else(|| {
            let (view, address, pieces) =
                self.arenas[request.heap.arena].views().find(&runs, request.len, Some(address))?;
            Some(Placement::InView { view, address, pieces })
        })?;
        Some(self.after_waits(request, order, placement))
    }

    fn after_waits(&self, request: &Request, order: &OrderedAfter, placement: Placement) -> Step {
        let waits = self.waits_for(request.heap, order, placement.pieces());
        if waits.is_empty() { Step::Place(placement) } else { Step::Wait(waits) }
    }

    /// The free memory as a request in `arena` sees it.
    pub fn free_bytes(&self, arena: ArenaId, order: &OrderedAfter) -> FreeBytes {
        let mut sums = FreeBytes::default();
        for heap in self.arenas().filter(|(_, arena)| !arena.is_asleep()).flat_map(|(id, _)| HeapId::both(id)) {
            let free: u64 = self.holes.all_in(heap, 0).map(|hole| hole.len()).sum();
            if heap.arena != arena {
                sums.withheld += free;
                continue;
            }
            let runs = self.holes.runs(&self.usable(heap, order, Reach::UpTo(0)), 0);
            let usable: u64 = runs.iter().map(Run::len).sum();
            sums.largest_hole = runs.iter().map(Run::len).fold(sums.largest_hole, u64::max);
            sums.cached += usable;
            sums.pending += free - usable;
        }
        sums
    }
}

impl Planner<'_> {
    fn plan(&self) -> Step {
        let Self { books, allowed, allowance, .. } = *self;
        let Request { heap, len, .. } = *self.request;
        if books.settings.mode == Mode::Off {
            return if len <= allowance { Step::Chunk(len) } else { Step::Short(len - allowance) };
        }
        let (holes, usable) = (&books.holes, books.usable(heap, self.order, Reach::UpTo(allowed.horizon)));
        let runs = holes.runs(&usable, len.min(books.settings.granule));
        if let Some(run) = runs.iter().filter(|run| run.len() >= len).min_by_key(|run| run.len()) {
            return self.place(Placement::Home(Piece::of(run, run.start..run.start + len)));
        }
        if !allowed.pages {
            return self.chunk();
        }

        // Growing in place extends the run before a vacant range, and needs no second mapping.
        let in_place = holes.fit().holes(holes.vacant(heap), 0).filter_map(|vacant| {
            let before = holes.fit().left(vacant.node).filter(|hole| usable.allows(hole));
            let missing = len - before.map_or(0, |hole| holes.run_around(hole, &usable).len());
            (missing <= vacant.len()).then_some((missing, vacant))
        });
        let in_place = in_place.min_by_key(|(missing, vacant)| (*missing, vacant.len()));
        let (missing, vacant) = in_place.map_or((len, None), |(missing, vacant)| (missing, Some(vacant)));
        let pages = self.pages_for(missing, allowance.min(vacant.map_or(u64::MAX, |vacant| vacant.len())));
        let gathers = allowed.old_views && heap.class == Class::Large;
        if !gathers || self.is_within_budget(total(&pages)) && total(&pages) <= allowance {
            return self.grow(vacant, pages);
        }

        if let Some((view, address, pieces)) = books.arenas[heap.arena].views().find(&runs, len, None) {
            return self.place(Placement::InView { view, address, pieces });
        }
        if !allowed.new_views {
            return self.grow(vacant, pages);
        }
        match gather(books.arenas.heap(heap), &runs, len) {
            Ok(pieces) => self.place(Placement::NewView(pieces)),
            Err(shortfall) => match self.pages_for(shortfall, allowance) {
                fewer if total(&fewer) >= total(&pages) => self.grow(vacant, pages),
                fewer => self.grow(holes.fit().holes(holes.vacant(heap), total(&fewer)).next(), fewer),
            },
        }
    }

    fn place(&self, placement: Placement) -> Step {
        match self.allowed.horizon {
            0 => Step::Place(placement),
            _ => self.books.after_waits(self.request, self.order, placement),
        }
    }

    fn is_within_budget(&self, more: u64) -> bool {
        self.books.account.held() + more <= self.books.settings.policy.gather_above(self.peak_live)
    }

    fn chunk(&self) -> Step {
        let Settings { granule, alignment, largest_block, policy, .. } = self.books.settings;
        let Request { heap, len, .. } = *self.request;
        let least = if heap.class == Class::Large { policy.base_page(self.peak_live, granule) } else { 0 };
        let wanted = if self.allowed.is_generous { len.next_power_of_two() } else { len };
        let largest = self.allowance.min(largest_block);
        match len.checked_sub(self.allowance) {
            Some(short) if short > 0 => Step::Short(short),
            _ if self.allowed.is_frugal => Step::Chunk(len),
            _ => Step::Chunk(wanted.max(least).next_multiple_of(granule).min(largest - largest % alignment).max(len)),
        }
    }

    /// Page sizes that cover `missing` bytes, going past that only as far as `allowance`, and not at all once the
    /// budget is spent.
    fn pages_for(&self, missing: u64, allowance: u64) -> Vec<u64> {
        let Settings { granule, policy, .. } = self.books.settings;
        let (base, inner) = match self.request.heap.class {
            Class::Small => (granule, granule),
            Class::Large => (policy.base_page(self.peak_live, granule), policy.inner_page(self.request.len, granule)),
        };
        let least = missing.next_multiple_of(granule);
        let is_exact = self.allowed.is_frugal || !self.is_within_budget(least);
        let most = if is_exact { least } else { least.max(allowance - allowance % granule) };
        let (mut pages, mut covered) = (Vec::new(), 0);
        while covered < least {
            let page = if inner > base && least - covered >= inner { inner } else { base.min(most - covered) };
            pages.push(page);
            covered += page;
        }
        pages
    }

    fn grow(&self, vacant: Option<Span>, pages: Vec<u64>) -> Step {
        let least = total(&pages);
        match vacant {
            _ if least > self.allowance => Step::Short(least - self.allowance),
            Some(vacant) => Step::Grow { vacant, pages },
            None => Step::Reserve { wanted: self.next_region(least), least },
        }
    }

    fn next_region(&self, least: u64) -> u64 {
        let Settings { granule, total_memory, policy, .. } = self.books.settings;
        let wanted = match self.request.heap {
            HeapId { arena: MAIN_ARENA, class: Class::Large } => total_memory,
            heap => self.books.arenas.heap(heap).reserved().max(policy.first_region).max(4 * least),
        };
        wanted.min(total_memory).max(least).next_multiple_of(granule)
    }
}
