//! A map from ranges of bytes to values.

use std::collections::BTreeMap;
use std::ops::Range;

pub(super) struct Spans<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Spans<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone + Default> Spans<T> {
    /// All of `range` in order, with the default value where nothing was set.
    pub fn get(&self, range: Range<u64>) -> Vec<(Range<u64>, T)> {
        let mut found = Vec::new();
        let mut at = range.start;
        let before = self.0.range(..range.start).next_back().filter(|(_, (end, _))| *end > range.start);
        for (&start, (end, value)) in before.into_iter().chain(self.0.range(range.clone())) {
            if start > at {
                found.push((at..start, T::default()));
            }
            at = range.end.min(*end);
            found.push((start.max(range.start)..at, value.clone()));
        }
        if at < range.end {
            found.push((at..range.end, T::default()));
        }
        found
    }

    pub fn set(&mut self, range: Range<u64>, value: T) {
        self.clear(range.clone());
        self.0.insert(range.start, (range.end, value));
    }

    pub fn clear(&mut self, range: Range<u64>) {
        self.cut(range.start);
        self.cut(range.end);
        while let Some((&start, _)) = self.0.range(range.clone()).next() {
            self.0.remove(&start);
        }
    }

    fn cut(&mut self, at: u64) {
        if let Some((_, (end, value))) = self.0.range_mut(..at).next_back()
            && *end > at
        {
            let tail = (std::mem::replace(end, at), value.clone());
            self.0.insert(at, tail);
        }
    }
}
