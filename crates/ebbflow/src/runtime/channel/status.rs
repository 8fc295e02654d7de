//! A process's figures as JSON. `docs/command.md` has the fields. Reading them calls no driver.

use super::super::gpus::{Gpu, open_gpus};
use super::super::library::Library;
use super::super::retired::pinned_stats;
use std::fmt::{self, Write};

/// Shows as a JSON string.
pub(super) struct Json<'a>(pub &'a str);

impl fmt::Display for Json<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        self.0.chars().try_for_each(|c| match c {
            '"' | '\\' | ..' ' => write!(f, "\\u{:04x}", u32::from(c)),
            c => f.write_char(c),
        })?;
        f.write_char('"')
    }
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    parts.collect::<Vec<_>>().join(",")
}

fn device(gpu: &Gpu) -> String {
    let libraries = Library::ALL.into_iter().map(|(library, name)| (name, gpu.usage(library)));
    let libraries = libraries.filter(|(_, usage)| usage.allocations > 0);
    let libraries = joined(libraries.map(|(name, usage)| format!(r#""{name}":{{"live_bytes":{}}}"#, usage.live_bytes)));
    let tags = joined(gpu.pool.tags().into_iter().map(|tag| {
        let (name, live, held, asleep) = (Json(&tag.name), tag.live_bytes, tag.held_bytes, tag.is_asleep);
        let overflow = tag.overflow_bytes;
        format!(r#"{name}:{{"live_bytes":{live},"held_bytes":{held},"overflow_bytes":{overflow},"asleep":{asleep}}}"#)
    }));
    let (stats, name) = (gpu.stats(), Json(&gpu.pool.device().info().name));
    let (live, held, overflow) = (stats.live_bytes, stats.held_bytes, stats.overflow_bytes);
    let limit = stats.limit.map_or("null".into(), |limit| limit.to_string());
    let figures = format!(r#""live_bytes":{live},"held_bytes":{held},"overflow_bytes":{overflow},"limit":{limit}"#);
    format!(r#"{{"device":{name},{figures},"libraries":{{{libraries}}},"tags":{{{tags}}}}}"#)
}

/// Without the braces around them.
pub(super) fn fields() -> String {
    let (pinned, devices) = (pinned_stats().unwrap_or_default(), joined(open_gpus().map(device)));
    let (live, held) = (pinned.live_bytes, pinned.held_bytes);
    format!(r#""pinned_live_bytes":{live},"pinned_held_bytes":{held},"devices":[{devices}]"#)
}
