//! What a run that did not fail would gain on ebbflow. Holding less is one thing and fitting more another, because
//! PyTorch gives its cache back under pressure.

use super::Report;
use super::names::share;
use super::verdict::limit;
use ebbflow::Bytes;
use ebbflow::trace::{Event, Source, Trace};

/// A difference of less than this percentage is no reason to change allocator, and is within a forecast's error.
const WORTHWHILE: f64 = 5.0;

/// By how much `ours` is less, if that is worthwhile.
fn saving(theirs: u64, ours: u64) -> Option<u64> {
    Some(theirs.saturating_sub(ours)).filter(|&saved| share(saved, theirs) >= WORTHWHILE)
}

/// The peaks of all streams but the busiest, summed.
fn on_side_streams(trace: &Trace) -> u64 {
    let (mut slots, mut streams) = (vec![(0, 0); trace.slots()], vec![(0u64, 0); trace.streams()]);
    for event in trace.events() {
        match *event {
            Event::Alloc { slot, stream, bytes, .. } => {
                slots[slot as usize] = (stream as usize, bytes);
                let (live, peak) = &mut streams[stream as usize];
                (*live, *peak) = (*live + bytes, (*live + bytes).max(*peak));
            }
            Event::Free { slot, .. } => streams[slots[slot as usize].0].0 -= slots[slot as usize].1,
            _ => {}
        }
    }
    let peaks = || streams.iter().map(|&(_, peak)| peak);
    peaks().fold(0, u64::saturating_add) - peaks().max().unwrap_or(0)
}

/// Why a real run may hold well over the simulator's `held`, if it may.
pub fn doubt(trace: &Trace, held: u64) -> Option<String> {
    let context = trace.context();
    if context.source == Source::Recording {
        let more = saving(context.held.iter().map(|&(_, held)| held).max()?, held)?;
        let causes = "graphs, tags, busy streams or earlier blocks, which a recording does not show";
        return Some(format!("The recorded pool held {} more than the simulated one, for {causes}.", Bytes(more)));
    }
    if saving(context.first_held, held).is_some() {
        return Some(format!(
            "There is no firm forecast: PyTorch already held {} for work before the history, which ebbflow might \
             have cached too.",
            Bytes(context.first_held)
        ));
    }
    // Graphs are captured on a stream of their own, and their pools are simulated.
    let is_parallel = share(on_side_streams(trace).saturating_sub(context.peak_private), held) >= WORTHWHILE;
    is_parallel
        .then(|| "There is no firm forecast: with several streams, it depends on how their work overlaps.".into())
}

pub struct Gains {
    /// Completes the first sentence.
    pub ending: String,
    pub answer: String,
    pub is_any: bool,
}

impl Gains {
    /// Against PyTorch, which held `theirs`.
    pub fn of(report: &Report<'_>, theirs: u64) -> Self {
        let (context, ours) = (report.trace.context(), report.forecast.peak_held);
        let holds_less = saving(theirs, ours.max(context.first_held));
        let fits_more = saving(context.peak_stuck, report.least_limit.fits);
        let (theirs, stuck, least) = (Bytes(theirs), Bytes(context.peak_stuck), limit(report));
        let hold = match (holds_less.map(Bytes), &report.doubt) {
            (Some(less), None) => format!("It would hold {less} less: {} against PyTorch's {theirs}.", Bytes(ours)),
            (Some(less), Some(doubt)) => format!("It might hold up to {less} less than PyTorch's {theirs}. {doubt}"),
            (None, None) => format!("It would hold about as much or more: {} against PyTorch's {theirs}.", Bytes(ours)),
            (None, Some(doubt)) => format!("Nothing shows that it would hold less than PyTorch's {theirs}. {doubt}"),
        };
        let fit = match fits_more.map(Bytes) {
            Some(more) => format!(
                "It would fit up to {more} more: it needs {least}, and PyTorch had {stuck} that it could not give back."
            ),
            None => format!(
                "It would not fit more: it needs {least}, and under pressure PyTorch gives back all but {stuck}."
            ),
        };
        let private = match context.peak_private {
            0 => String::new(),
            bytes => format!(" Both keep private pools, such as graphs', which have {} here.", Bytes(bytes)),
        };
        let (ending, answer) = match (fits_more.map(Bytes), holds_less.map(Bytes)) {
            (Some(more), _) => (format!("ebbflow would fit up to {more} more"), format!("Yes. {fit} {hold}")),
            (None, Some(less)) => (
                format!("ebbflow would hold up to {less} less but fit no more"),
                format!("Only on a shared GPU. {hold} {fit}"),
            ),
            (None, None) => ("ebbflow would not have helped".into(), format!("No. {hold} {fit}")),
        };
        Self { ending, answer: answer + &private, is_any: fits_more.or(holds_less).is_some() }
    }
}
