//! The page's drawings. They stretch to any width, so their labels are HTML and not SVG.

use super::Report;
use super::html::Text;
use super::names::{self, capital, count, share};
use super::what_if::Point;
use crate::kinds::{Kind, Split};
use ebbflow::Bytes;
use ebbflow::trace::Segment;
use std::fmt::{Formatter, Result};

/// The height of a drawing, or the width of a segment, in its own units.
const SCALE: f64 = 1000.0;
const MOST_TOOLTIPS: usize = 125;
const MOST_SEGMENTS: usize = 16;

/// The gap between grid lines: a power of two that gives two to five of them.
fn grid_step(most: u64) -> u64 {
    (most / 5).max(1).next_power_of_two()
}

/// Each point is a level stretch, so that no peak is drawn lower than it was.
fn steps<T>(points: &[T], top: f64, value: impl Fn(&T) -> u64) -> String {
    let (mut path, mut last) = (format!("M0 {SCALE}"), None);
    for (x, point) in points.iter().enumerate() {
        let y = (SCALE * (1.0 - value(point) as f64 / top)).round();
        if last.replace(y) != Some(y) {
            path += &format!("H{x}V{y}");
        }
    }
    format!("{path}H{}", points.len())
}

/// For each point, what was live when the most was.
fn splits(report: &Report<'_>) -> Vec<Split> {
    let points = &report.forecast.points;
    let (mut splits, mut at) = (vec![Split::default(); points.len()], 0);
    report.kinds.follow(report.trace, |moment, live| {
        at += usize::from(points.get(at + 1).is_some_and(|next| next.moment <= moment));
        if live.total() > splits[at].total() {
            splits[at] = *live;
        }
    });
    splits
}

pub fn timeline(f: &mut Formatter<'_>, report: &Report<'_>) -> Result {
    let (trace, context, points) = (report.trace, report.trace.context(), &report.forecast.points[..]);
    let (splits, has_forecast) = (splits(report), !report.is_recording());
    let is_shown = |kind: &Kind| *kind != Kind::Rest && splits.iter().any(|split| split[*kind] > 0);
    let kinds: Vec<Kind> = Kind::ALL.into_iter().filter(is_shown).collect();
    let highest = |point: &Point| point.live.max(point.recorded).max(if has_forecast { point.held } else { 0 });
    let most = points.iter().map(highest).fold(1, u64::max);
    let (top, width, has_recorded) = (most as f64 * 1.1, points.len(), !context.held.is_empty());
    let recorded = format!("{} held", capital(names::allocator(trace)));
    let legend = [
        ("live", if kinds.is_empty() { "Live" } else { "The rest" }, true),
        ("recorded", &recorded, has_recorded),
        ("held", "ebbflow would hold", has_forecast),
        ("peak", "Peak", true),
        ("failure", "Out of memory", context.refused > 0),
    ];
    f.write_str("<p class=\"legend\">")?;
    for kind in &kinds {
        write!(f, "<span><i class=\"kind {}\"></i>{}</span> ", kind.key(), capital(kind.name()))?;
    }
    for (class, name, _) in legend.into_iter().filter(|entry| entry.2) {
        write!(f, "<span><i class=\"{class}\"></i>{name}</span> ")?;
    }
    write!(f, "</p><div class=\"chart\"><svg viewBox=\"0 0 {width} {SCALE}\" preserveAspectRatio=\"none\" ")?;
    f.write_str("role=\"img\" aria-label=\"Live and held memory over the run\">")?;
    write!(f, "<path class=\"live\" d=\"{}V{SCALE}Z\"/>", steps(points, top, |point| point.live))?;
    // Each is drawn from the axis, over those that are stacked on it.
    for (below, kind) in kinds.iter().enumerate().rev() {
        let path = steps(&splits, top, |split| split.of(&kinds[..=below]));
        write!(f, "<path class=\"kind {}\" d=\"{path}V{SCALE}Z\"/>", kind.key())?;
    }
    if has_recorded {
        write!(f, "<path class=\"recorded\" d=\"{}\"/>", steps(points, top, |point| point.recorded))?;
    }
    if has_forecast {
        write!(f, "<path class=\"held\" d=\"{}\"/>", steps(points, top, |point| point.held))?;
    }
    let failures = context.refusals.iter().map(|refusal| ("failure", refusal.moment));
    for (class, moment) in failures.chain([("peak", context.peak_moment)]) {
        let x = points.partition_point(|point| point.moment <= moment).max(1) as f64 - 0.5;
        write!(f, "<path class=\"{class}\" d=\"M{x} 0V{SCALE}\"/>")?;
    }
    let stride = width.div_ceil(MOST_TOOLTIPS);
    for (index, stretch) in points.chunks(stride).enumerate() {
        let most = |value: fn(&Point) -> u64| Bytes(stretch.iter().map(value).fold(0, u64::max));
        write!(f, "<rect x=\"{}\" width=\"{}\" height=\"{SCALE}\"><title>", index * stride, stretch.len())?;
        writeln!(f, "From {}\nLive: {}", names::moment(trace, stretch[0].moment), most(|point| point.live))?;
        let split = splits.iter().skip(index * stride).take(stride).max_by_key(|split| split.total());
        for (split, &kind) in split.into_iter().flat_map(|split| kinds.iter().map(move |kind| (split, kind))) {
            if split[kind] > 0 {
                writeln!(f, "  {}: {}", kind.name(), Bytes(split[kind]))?;
            }
        }
        if has_recorded {
            writeln!(f, "{recorded}: {}", most(|point| point.recorded))?;
        }
        if has_forecast {
            write!(f, "ebbflow would hold: {}", most(|point| point.held))?;
        }
        f.write_str("</title></rect>")?;
    }
    f.write_str("</svg>")?;
    for level in (1..=most / grid_step(most)).map(|line| line * grid_step(most)) {
        let label = Bytes(level).to_string().replace(".00", "");
        write!(f, "<span style=\"bottom:{:.1}%\">{label}</span>", 100.0 * level as f64 / top)?;
    }
    f.write_str("</div><p class=\"axis\">")?;
    let (first, len) = (context.inherited, trace.events().len() - context.inherited);
    for done in [0, len / 2, len] {
        let time = names::time(trace, first + done).unwrap_or_default();
        write!(f, "<span>{}<br>{time}</span>", count(done as u64, "event"))?;
    }
    f.write_str("</p>\n")
}

/// The segments with the most free bytes, to scale.
pub fn segments(f: &mut Formatter<'_>, mut shown: Vec<&Segment>) -> Result {
    shown.retain(|segment| !segment.holes.is_empty());
    shown.sort_by_cached_key(|segment| std::cmp::Reverse(segment.free_bytes()));
    let (others, rest) = (shown.len().saturating_sub(MOST_SEGMENTS), shown.iter().skip(MOST_SEGMENTS));
    let free_in_others = Bytes(rest.map(|segment| segment.free_bytes()).sum());
    shown.truncate(MOST_SEGMENTS);
    let Some(longest) = shown.iter().map(|segment| segment.len).max() else { return Ok(()) };
    f.write_str(
        "<p class=\"legend\"><span><i class=\"used\"></i>Live</span> <span><i class=\"hole\"></i>Hole between live blocks</span></p>",
    )?;
    f.write_str("<div class=\"segments\">")?;
    for segment in shown {
        let (free, len, stream) = (Bytes(segment.free_bytes()), Bytes(segment.len), names::stream(segment.stream));
        let pool = if segment.private { ", private pool" } else { "" };
        write!(f, "<span>{free} free of {len} <small>{}{pool}</small></span>", Text(&stream))?;
        write!(f, "<svg viewBox=\"0 0 {SCALE} 1\" preserveAspectRatio=\"none\" role=\"img\" ")?;
        write!(f, "aria-label=\"{free} free\" style=\"width:{:.1}%\">", share(segment.len, longest).max(1.0))?;
        let scaled = |bytes: u64| SCALE * bytes as f64 / segment.len as f64;
        for &(offset, len) in segment.holes.iter().filter(|&&(_, len)| scaled(len) >= 0.5) {
            let (x, width) = (scaled(offset), scaled(len));
            write!(f, "<rect x=\"{x:.1}\" width=\"{width:.1}\" height=\"1\"><title>{}</title></rect>", Bytes(len))?;
        }
        f.write_str("</svg>\n")?;
    }
    f.write_str("</div>")?;
    if others > 0 {
        write!(
            f,
            "<p class=\"aside\">{free_in_others} more is free in {}.</p>",
            count(others as u64, "other segment")
        )?;
    }
    Ok(())
}
