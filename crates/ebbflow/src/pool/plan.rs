//! Decides, under the lock and without calling the driver, the next step towards serving a miss.

use super::gather::gather;
use super::heap::{ArenaId, Class, Heap, MAIN_ARENA};
use super::runs::{Debt, Piece, Run, Standing};
use super::state::State;
use super::views::ViewId;
use super::{Core, policy};
use ebbflow_base::fit::Span;

/// What is asked for, and what may be done to get it.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub arena: ArenaId,
    pub class: Class,
    /// Bytes asked for, and the same rounded up.
    pub bytes: u64,
    pub len: u64,
    /// Held bytes must not grow past this.
    pub cap: u64,
    pub paged: bool,
    pub may_gather: bool,
    /// Whether gathering may map a new view, or only use one that exists.
    pub may_remap: bool,
    /// Whether to grow by no more than is needed.
    pub frugal: bool,
    /// Whether a new chunk should outlast some growth of the request, since smaller ones cannot be given back now.
    pub generous: bool,
}

/// Where a block goes.
pub(super) enum Placement {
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

pub(super) enum Step {
    Place(Placement),
    Wait(Vec<Debt>),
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

fn total(pages: &[u64]) -> u64 {
    pages.iter().sum()
}

impl State {
    pub fn plan(&self, core: &Core, terms: &Terms, standing: &Standing) -> Step {
        let allowance = terms.cap.min(self.limit.unwrap_or(u64::MAX)).saturating_sub(core.tally.held());
        if !core.reuses() {
            return if terms.len <= allowance { Step::Chunk(terms.len) } else { Step::Short(terms.len - allowance) };
        }
        let usable = self.usable(terms.arena, terms.class, standing, false);
        let runs = self.runs(&usable, terms.len.min(core.granule));
        if let Some(run) = runs.iter().filter(|run| run.len() >= terms.len).min_by_key(|run| run.len()) {
            return self.settle(terms, standing, Placement::Home(Piece::of(run, run.start..run.start + terms.len)));
        }
        if !terms.paged {
            return self.plan_chunk(core, terms, allowance);
        }

        let arena = &self.arenas[terms.arena];
        let heap = arena.heap(terms.class);
        // Growing in place extends the run before a vacant range, and needs no second mapping.
        let in_place = self.fit.holes(heap.vacant, 0).filter_map(|vacant| {
            let before = self.fit.left(vacant.node).filter(|hole| usable.allows(hole));
            let missing = terms.len - before.map_or(0, |hole| self.run_around(hole, &usable).len());
            (missing <= vacant.len()).then_some((missing, vacant))
        });
        let in_place = in_place.min_by_key(|(missing, vacant)| (*missing, vacant.len()));
        let (missing, vacant) = in_place.map_or((terms.len, None), |(missing, vacant)| (missing, Some(vacant)));
        let pages = self.pages_for(core, terms, missing, allowance.min(vacant.map_or(u64::MAX, |v| v.len())));
        let within_budget = core.tally.held() + total(&pages) <= policy::budget(self.peak_with(terms.bytes));
        let gathers = terms.may_gather && terms.class == Class::Large;
        if !gathers || within_budget && total(&pages) <= allowance {
            return self.plan_growth(core, terms, vacant, pages, allowance);
        }

        if let Some((view, address, pieces)) = arena.views.find(&runs, terms.len, None) {
            return self.settle(terms, standing, Placement::InView { view, address, pieces });
        }
        if !terms.may_remap {
            return self.plan_growth(core, terms, vacant, pages, allowance);
        }
        match gather(heap, &runs, terms.len) {
            Ok(pieces) => self.settle(terms, standing, Placement::NewView(pieces)),
            Err(shortfall) => {
                let fewer = self.pages_for(core, terms, shortfall, allowance);
                if total(&fewer) >= total(&pages) {
                    return self.plan_growth(core, terms, vacant, pages, allowance);
                }
                let vacant = self.fit.holes(heap.vacant, total(&fewer)).next();
                self.plan_growth(core, terms, vacant, fewer, allowance)
            }
        }
    }

    /// Where a block at exactly `address` would go, if those bytes are free.
    pub fn plan_at(&self, terms: &Terms, standing: &Standing, address: u64) -> Option<Step> {
        let runs = self.runs(&self.usable(terms.arena, terms.class, standing, true), 0);
        let end = address.checked_add(terms.len)?;
        let at_home = |run: &Run| Placement::Home(Piece::of(run, address..end));
        let placement = runs.iter().find(|run| run.start <= address && end <= run.end).map(at_home).or_else(|| {
            let (view, address, pieces) = self.arenas[terms.arena].views.find(&runs, terms.len, Some(address))?;
            Some(Placement::InView { view, address, pieces })
        })?;
        Some(self.settle(terms, standing, placement))
    }

    fn settle(&self, terms: &Terms, standing: &Standing, placement: Placement) -> Step {
        let debts = self.debts(terms.arena, terms.class, standing, placement.pieces());
        if debts.is_empty() { Step::Place(placement) } else { Step::Wait(debts) }
    }

    fn plan_chunk(&self, core: &Core, terms: &Terms, allowance: u64) -> Step {
        let least =
            if terms.class == Class::Large { policy::base_page(self.peak_with(terms.bytes), core.granule) } else { 0 };
        let wanted = if terms.generous { terms.len.next_power_of_two() } else { terms.len };
        let roomy = wanted.max(least).next_multiple_of(core.granule);
        let largest = allowance.min(core.device.info().largest_block);
        match terms.len.checked_sub(allowance) {
            Some(short) if short > 0 => Step::Short(short),
            _ if terms.frugal => Step::Chunk(terms.len),
            _ => Step::Chunk(roomy.min(largest - largest % core.alignment).max(terms.len)),
        }
    }

    /// Page sizes that cover `missing` bytes, going past that only as far as `allowance`, and not at all once the
    /// budget is spent.
    fn pages_for(&self, core: &Core, terms: &Terms, missing: u64, allowance: u64) -> Vec<u64> {
        let (granule, peak) = (core.granule, self.peak_with(terms.bytes));
        let (base, inner) = match terms.class {
            Class::Small => (granule, granule),
            Class::Large => (policy::base_page(peak, granule), policy::inner_page(terms.len, granule)),
        };
        let least = missing.next_multiple_of(granule);
        let is_past_budget = core.tally.held() + least > policy::budget(peak);
        let most = if terms.frugal || is_past_budget { least } else { least.max(allowance - allowance % granule) };
        let (mut pages, mut covered) = (Vec::new(), 0);
        while covered < least {
            let page = if inner > base && least - covered >= inner { inner } else { base.min(most - covered) };
            pages.push(page);
            covered += page;
        }
        pages
    }

    fn plan_growth(&self, core: &Core, terms: &Terms, vacant: Option<Span>, pages: Vec<u64>, allowance: u64) -> Step {
        let least = total(&pages);
        match vacant {
            _ if least > allowance => Step::Short(least - allowance),
            Some(vacant) => Step::Grow { vacant, pages },
            None => Step::Reserve {
                wanted: next_region(core, terms, self.arenas[terms.arena].heap(terms.class), least),
                least,
            },
        }
    }
}

fn next_region(core: &Core, terms: &Terms, heap: &Heap, least: u64) -> u64 {
    let total_memory = core.device.info().total_memory;
    let wanted = match (terms.arena, terms.class) {
        (MAIN_ARENA, Class::Large) => total_memory,
        _ => heap.regions.values().map(|region| region.len).sum::<u64>().max(policy::FIRST_REGION).max(4 * least),
    };
    wanted.min(total_memory).max(least).next_multiple_of(core.granule)
}
