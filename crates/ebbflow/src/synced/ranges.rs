//! Sets of byte ranges.

use std::ops::Range;

pub(super) type Span = Range<usize>;

pub(super) fn overlap(a: &Span, b: &Span) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

pub(super) fn hull(a: &Span, b: &Span) -> Span {
    a.start.min(b.start)..a.end.max(b.end)
}

/// Sorted spans, none of them empty and no two touching.
#[derive(Clone, Debug, Default)]
pub(super) struct Ranges(Vec<Span>);

impl Ranges {
    pub fn of(span: Span) -> Self {
        Self(if span.is_empty() { Vec::new() } else { vec![span] })
    }

    pub fn spans(&self) -> &[Span] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The least span that covers them all, if there are any.
    pub fn hull(&self) -> Option<Span> {
        Some(self.0.first()?.start..self.0.last()?.end)
    }

    pub fn covers(&self, span: &Span) -> bool {
        span.is_empty() || matches!(&self.0[self.meeting(span)], [one] if hull(one, span) == *one)
    }

    pub fn meets(&self, span: &Span) -> bool {
        !self.meeting(span).is_empty()
    }

    pub fn insert(&mut self, span: Span) {
        if span.is_empty() {
            return;
        }
        let touching = self.meeting(&(span.start.saturating_sub(1)..span.end.saturating_add(1)));
        let merged = self.0[touching.clone()].iter().fold(span, |merged, next| hull(&merged, next));
        self.0.splice(touching, [merged]);
    }

    pub fn remove(&mut self, span: &Span) {
        let met = self.meeting(span);
        if !met.is_empty() {
            let rest = [self.0[met.start].start..span.start, span.end..self.0[met.end - 1].end];
            self.0.splice(met, rest.into_iter().filter(|rest| !rest.is_empty()));
        }
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        let near = self.hull().map_or(0..0, |hull| other.meeting(&hull));
        other.0[near].iter().for_each(|span| rest.remove(span));
        rest
    }

    pub fn within(&self, other: &Self) -> Self {
        self.without(&self.without(other))
    }

    /// The indices of the spans that share a byte with `span`.
    fn meeting(&self, span: &Span) -> Range<usize> {
        if span.is_empty() {
            return 0..0;
        }
        self.0.partition_point(|own| own.end <= span.start)..self.0.partition_point(|own| own.start < span.end)
    }
}
