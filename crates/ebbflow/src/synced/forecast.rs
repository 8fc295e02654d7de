//! Guesses when a buffer will next be used on a device, so that the one needed last is spilled first.
//!
//! Spilling the least recently used would, in a loop over more than fits, always pick the one needed next.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// Counts the device guards taken in one pool. Other pools keep their own pace, which would blur its rhythm.
#[derive(Default)]
pub(super) struct Clock(Arc<AtomicU64>);

impl Clock {
    /// The time of the next use, which is never zero.
    pub fn now(&self) -> u64 {
        self.0.load(Relaxed) + 1
    }

    fn is(&self, other: &Weak<AtomicU64>) -> bool {
        Arc::as_ptr(&self.0) == other.as_ptr()
    }
}

/// What the caller has said since the last use. Later variants are spilled first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hint {
    Soon,
    #[default]
    None,
    Later,
}

#[derive(Default)]
pub(super) struct Forecast {
    pub hint: Hint,
    /// One for each pool that it has been used in, with that pool's clock.
    histories: Vec<(Weak<AtomicU64>, History)>,
}

impl Forecast {
    /// Adopted memory has no clock, and is never spilled.
    pub fn note_use(&mut self, clock: Option<&Clock>) {
        self.hint = Hint::None;
        let Some(clock) = clock else { return };
        let known = self.histories.iter().position(|(known, _)| clock.is(known));
        let index = known.unwrap_or_else(|| {
            self.histories.retain(|(known, _)| known.strong_count() > 0);
            self.histories.push((Arc::downgrade(&clock.0), History::default()));
            self.histories.len() - 1
        });
        self.histories[index].1.note_use(clock.0.fetch_add(1, Relaxed) + 1);
    }

    /// The greatest is spilled first. `now` is by `clock`.
    pub fn rank(&self, clock: &Clock, now: u64) -> (Hint, u64) {
        let known = self.histories.iter().find(|(known, _)| clock.is(known));
        (self.hint, known.map_or_else(History::default, |(_, history)| *history).time_to_next_use(now))
    }
}

#[derive(Clone, Copy, Default)]
struct History {
    /// Zero before the first use.
    last_use: u64,
    /// The latest clearly different times between uses, newest first. A buffer that is used in bursts has short
    /// ones and a long one. Zero stands for none.
    gaps: [u64; 6],
}

impl History {
    fn note_use(&mut self, now: u64) {
        if self.last_use > 0 {
            let gap = now.saturating_sub(self.last_use);
            let similar = self.gaps.iter().position(|&known| known.abs_diff(gap) <= known / 4);
            self.gaps[..=similar.unwrap_or(5)].rotate_right(1);
            self.gaps[0] = gap;
        }
        self.last_use = now;
    }

    fn time_to_next_use(&self, now: u64) -> u64 {
        let age = now.saturating_sub(self.last_use);
        // The grace keeps a use that is a little late from looking like one that will never come.
        let next = self.gaps.iter().filter(|&&gap| gap > 0 && age <= gap + gap / 4 + 1).min();
        next.map_or(age / 2, |gap| gap.saturating_sub(age))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The loads in the last of eight rounds of `order`, with room for `room` buffers.
    fn loads(order: &[usize], room: usize) -> usize {
        let mut forecasts: Vec<_> = order.iter().map(|_| History::default()).collect();
        let (mut resident, mut loads) = (Vec::<usize>::new(), 0);
        for (step, &buffer) in order.iter().cycle().take(8 * order.len()).enumerate() {
            let now = step as u64 + 1;
            if !resident.contains(&buffer) {
                if resident.len() == room {
                    resident.swap_remove(
                        (0..room).max_by_key(|&at| forecasts[resident[at]].time_to_next_use(now)).unwrap(),
                    );
                }
                resident.push(buffer);
                loads += usize::from(step >= 7 * order.len());
            }
            forecasts[buffer].note_use(now);
        }
        loads
    }

    #[test]
    fn a_loop_keeps_as_much_as_fits() {
        assert!(loads(&Vec::from_iter(0..64), 32) <= 34);
    }

    #[test]
    fn a_loop_with_bursts_and_a_hot_buffer_keeps_as_much() {
        let order: Vec<usize> = (1..=64).flat_map(|layer| [layer, 0, layer, layer, 0, layer]).collect();
        assert!(loads(&order, 33) <= 35);
    }

    #[test]
    fn a_forward_and_backward_pass_loads_under_a_third_more_than_the_least_possible() {
        let order: Vec<usize> = (0..64).chain((0..64).rev()).collect();
        assert!(loads(&order, 32) <= 64 * 4 / 3, "{}", loads(&order, 32));
    }

    #[test]
    fn a_buffer_that_has_fallen_out_of_use_goes_before_those_in_a_loop() {
        let (mut old, mut looping) = (History::default(), History::default());
        (1..10).for_each(|now| old.note_use(now));
        (1..10).for_each(|round| looping.note_use(100 * round));
        assert!(old.time_to_next_use(901) > looping.time_to_next_use(901));
    }
}
