//! Plays the script's window forward: how much memory each operation will need, and when each buffer will lie unused.

use super::room::Excess;
use super::script::{Id, Life, Script, Time};
use rustc_hash::FxHashMap;

/// A buffer that a plan speaks of.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Live(Id),
    /// The one that will be born where this one was.
    After(Id),
}

/// A live buffer, as the one who moves it sees it.
#[derive(Clone, Copy)]
pub struct Standing {
    pub id: Id,
    pub is_away: bool,
    /// Whether the host has its present contents.
    pub is_clean: bool,
}

/// Operations of the window, by their index, that do not use a buffer.
#[derive(Clone, Copy)]
pub(super) struct Gap {
    pub subject: Subject,
    pub bytes: u64,
    pub from: usize,
    pub until: usize,
    /// Whether a use ends it, and not a free or the end of the window.
    pub ends_in_use: bool,
    /// With the parts that lie before and after the window.
    pub length: u64,
    pub is_away: bool,
    /// Whether it can leave with no write-back.
    pub is_clean: bool,
    /// Whether the buffer lasts from step to step, and whether besides nothing writes it.
    pub is_lasting: bool,
    pub is_frozen: bool,
}

pub(super) struct Outlook {
    /// For each operation, the bytes that it needs on the device if nothing is away.
    pub demand: Vec<u64>,
    /// For each, the bytes that those before it touch. This stands in for time.
    pub work: Vec<u64>,
    pub gaps: Vec<Gap>,
}

struct Part {
    /// The gap that it is in.
    gap: Gap,
    first_use: Option<usize>,
    is_written: bool,
    is_over: bool,
}

impl Part {
    fn new(subject: Subject, bytes: u64, from: usize) -> Self {
        let (ends_in_use, is_away, is_clean, is_lasting, is_frozen) = Default::default();
        let gap =
            Gap { subject, bytes, from, until: from, ends_in_use, length: 0, is_away, is_clean, is_lasting, is_frozen };
        Self { gap, first_use: None, is_written: false, is_over: false }
    }

    fn end(&mut self, until: usize) -> Option<Gap> {
        let was_over = std::mem::replace(&mut self.is_over, true);
        self.end_gap(until, false).filter(|_| !was_over)
    }

    fn end_gap(&mut self, until: usize, ends_in_use: bool) -> Option<Gap> {
        let length = self.gap.length + until.saturating_sub(self.gap.from) as u64;
        let ended = Gap { until, ends_in_use, length, ..self.gap };
        self.gap = Gap { from: until + 1, length: 0, is_away: false, is_clean: false, ..self.gap };
        (ended.from < until).then_some(ended)
    }
}

/// Drops the uses that an operation will make on the host: those that its `excess` leaves away, and then those of the
/// buffers that have lain unused for longest, which would only push out the others.
fn leave_in_place(uses: &mut Vec<(usize, bool)>, parts: &[Part], excess: Excess) {
    let Excess(mut left @ 1..) = excess else { return };
    let stays_away = |&(at, writes): &(usize, bool)| parts[at].gap.is_away && excess.leaves_away(writes);
    uses.sort_by_key(|it| (stays_away(it), parts[it.0].gap.length as i64 - parts[it.0].gap.from as i64));
    while let Some((at, _)) = uses.pop_if(|it| left > 0 || stays_away(it)) {
        left = left.saturating_sub(parts[at].gap.bytes);
    }
}

impl Outlook {
    /// The present operation is the first. `live` is in the order of the ids.
    pub fn new(script: &Script, echo: Time, live: &[Standing], room: u64) -> Self {
        let (mut parts, mut played_by) = (Vec::new(), FxHashMap::default());
        let unknown = Life::default();
        for (standing, life) in live.iter().map(|standing| (standing, script.life(standing.id).unwrap_or(&unknown))) {
            let (mut part, model) =
                (Part::new(Subject::Live(standing.id), life.bytes, 0), script.model_of(standing.id));
            let last_use = life.uses.back().copied().unwrap_or(life.born);
            (part.gap.is_away, part.gap.is_clean) = (standing.is_away, standing.is_clean);
            (part.gap.length, part.gap.is_lasting) = (script.now() - last_use, model == Some(standing.id));
            played_by.extend(model.map(|model| (model, parts.len())));
            parts.push(part);
        }
        let part_of = |id| live.binary_search_by_key(&id, |standing| standing.id).ok();
        let rest_at = |time| script.operation(time).map_or(0, |operation| operation.rest);
        let (mut level, growth) = (parts.iter().map(|part| part.gap.bytes).sum::<u64>(), script.growth());
        let (mut demand, mut work, mut gaps, mut done) = (Vec::new(), Vec::new(), Vec::new(), 0);
        let mut uses = Vec::new();
        for (index, operation) in (echo..script.now()).filter_map(|time| script.operation(time)).enumerate() {
            work.push(done);
            for (id, life) in operation.births.iter().filter_map(|&id| Some((id, script.life(id)?))) {
                let bytes = (life.bytes as f64 * growth) as u64;
                // One with no model either lasts, and is not born again, or has been freed by then.
                if script.model_of(id).is_none()
                    && let Some(at) = part_of(id)
                {
                    gaps.extend(parts[at].end(index).map(|gap| (at, gap)));
                    level -= parts[at].gap.bytes;
                }
                played_by.insert(id, parts.len());
                parts.push(Part::new(Subject::After(id), bytes, index + 1));
                (level, done) = (level + bytes, done + bytes);
            }
            let rest = (operation.rest + rest_at(script.now())).saturating_sub(rest_at(echo));
            uses.clear();
            uses.extend(operation.uses.iter().filter_map(|&(id, writes)| Some((*played_by.get(&id)?, writes))));
            for &(at, writes) in &uses {
                parts[at].is_written |= writes;
                done += parts[at].gap.bytes;
            }
            leave_in_place(&mut uses, &parts, Excess::of(rest + done - work[index], room));
            for &(at, _) in &uses {
                gaps.extend(parts[at].end_gap(index, true).map(|gap| (at, gap)));
                parts[at].first_use.get_or_insert(index);
            }
            demand.push(level + rest);
            for at in operation.deaths.iter().filter_map(|id| played_by.remove(id)) {
                gaps.extend(parts[at].end(index + 1).map(|gap| (at, gap)));
                level -= parts[at].gap.bytes;
            }
        }
        work.push(done);

        // What outlives the window is then where its live namesake is now.
        let period = demand.len();
        for at in 0..parts.len() {
            let (Subject::Live(id) | Subject::After(id)) = parts[at].gap.subject;
            let beyond = part_of(id).and_then(|namesake| parts[namesake].first_use);
            let is_known = script.model_of(id).is_some();
            parts[at].gap.length += beyond.unwrap_or(if is_known { period } else { 0 }) as u64;
            gaps.extend(parts[at].end(period).map(|gap| (at, gap)));
        }
        let finish = |(at, gap): (usize, Gap)| {
            let is_frozen = gap.is_lasting && !parts[at].is_written;
            Gap { is_frozen, is_clean: gap.is_clean || is_frozen && gap.from > 0, ..gap }
        };
        Self { demand, work, gaps: gaps.into_iter().map(finish).collect() }
    }
}
