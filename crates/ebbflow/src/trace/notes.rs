//! Reads the notes beside a recording, in step with its log. `docs/traces.md` gives the format.
//!
//! Nothing in them can stop a log from being read: notes that are damaged or belong to another run are left out.

use super::builder::Builder;
use super::input::{self, Lines};
use super::origins::clip;
use super::{Account, Event, Source};
use crate::Cause;
use std::collections::HashMap;
use std::io::{BufReader, Read};
use std::path::Path;

pub(super) const MAGIC: &str = "ebbflow-notes";
pub(super) const VERSION: &str = "1";
/// Tags and call sites are numbered from 1 to this. A number that is defined again has its new meaning from there on.
pub(super) const MOST_NUMBERS: u32 = 1 << 16;
pub(super) const CAUSES: [(Cause, &str); 4] = [
    (Cause::Limit, "limit"),
    (Cause::DeviceFull, "full"),
    (Cause::Fragmented, "fragmented"),
    (Cause::Withheld, "withheld"),
];
pub(super) const ESCAPES: [(char, char); 4] = [('\\', '\\'), ('\t', 't'), ('\n', 'n'), ('\r', 'r')];

fn unescape(field: &str) -> String {
    let (mut chars, mut text) = (field.chars(), String::new());
    while let Some(c) = chars.next() {
        let code = if c == '\\' { chars.next() } else { None };
        text.push(
            code.map_or(c, |code| ESCAPES.iter().find(|escape| escape.1 == code).map_or(code, |escape| escape.0)),
        );
    }
    text
}

enum Trouble {
    /// What came before still stands.
    Damaged(String),
    Stale,
}

impl From<String> for Trouble {
    fn from(cause: String) -> Self {
        Self::Damaged(cause)
    }
}

/// What the notes say about one row.
type Remarks = (u32, Option<Account>);

#[derive(Default)]
pub(super) struct Notes {
    name: String,
    /// `None` once there is no more to read.
    lines: Option<Lines<BufReader<Box<dyn Read>>>>,
    /// The current line is about this row, which the log has yet to reach.
    waiting_for: u64,
    /// From the file's numbers to the trace's.
    tags: HashMap<u32, u32>,
    stacks: HashMap<u32, u32>,
    trouble: Option<String>,
}

impl Notes {
    /// The notes of `log`, if it has any.
    pub fn beside(log: &Path) -> Self {
        let Some(path) = super::files::notes_of(log) else { return Self::default() };
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let opened = input::open(&path, None).map_err(|error| error.to_string()).and_then(|input| {
            let mut lines = Lines::new(input.bytes);
            lines.advance().map_err(|(_, cause)| cause)?;
            match String::from_utf8_lossy(&lines.line).split('\t').collect::<Vec<_>>()[..] {
                [MAGIC, VERSION, ..] => Ok(lines),
                [MAGIC, version, ..] => Err(format!("version {:?} needs a newer ebbflow", clip(version))),
                _ => Err("it is not a file of ebbflow's notes".into()),
            }
        });
        match opened {
            Ok(lines) => Self { name, lines: Some(lines), ..Self::default() },
            Err(cause) => Self { trouble: Some(format!("{name} is left out: {cause}")), ..Self::default() },
        }
    }

    /// Takes in the notes up to the log's request number `row`, and returns its origin and account.
    pub fn for_row(&mut self, row: u64, pointer: u64, bytes: u64, builder: &mut Builder) -> Remarks {
        let mut remarks = (0, None);
        if self.waiting_for > row {
            return remarks;
        }
        let Some(mut lines) = self.lines.take() else { return remarks };
        let outcome = loop {
            if std::mem::take(&mut self.waiting_for) == 0 {
                match lines.advance() {
                    Ok(_) if lines.complete => {}
                    Ok(_) => return remarks,
                    Err((_, cause)) => break Err(cause.into()),
                }
            }
            let line = String::from_utf8_lossy(&lines.line);
            let fields: Vec<&str> = line.split('\t').collect();
            let outcome = self.take_in(&fields, (row, pointer, bytes), builder, &mut remarks);
            if outcome.is_err() || self.waiting_for > 0 {
                break outcome;
            }
        };
        let name = &self.name;
        match outcome {
            Ok(()) => self.lines = Some(lines),
            Err(Trouble::Damaged(cause)) => {
                self.trouble = Some(format!("{name} is left out from line {} on: {cause}", lines.number));
            }
            Err(Trouble::Stale) => {
                self.trouble = Some(format!("{name} is left out: its line {} does not match the log", lines.number));
                forget(builder);
                return (0, None);
            }
        }
        remarks
    }

    fn take_in(
        &mut self,
        fields: &[&str],
        (row, pointer, bytes): (u64, u64, u64),
        builder: &mut Builder,
        remarks: &mut Remarks,
    ) -> Result<(), Trouble> {
        let text = |index: usize| fields.get(index).map(|field| unescape(field)).ok_or("a field is missing".to_owned());
        let maybe = |index: usize| fields.get(index).and_then(|field| field.parse::<u64>().ok());
        let number = |index: usize| maybe(index).ok_or_else(|| format!("field {} is not a number", index + 1));
        let id = |index: usize| match number(index)? {
            id if id <= MOST_NUMBERS.into() => Ok(id as u32),
            id => Err(format!("{id} is past the limit of {MOST_NUMBERS}")),
        };
        if matches!(fields[0], "row" | "held" | "account") && number(1)? > row {
            self.waiting_for = number(1)?;
            return Ok(());
        }
        let (origins, context) = (&mut builder.trace.origins, &mut builder.trace.context);
        match fields[0] {
            "device" => {
                context.device = Some(clip(&text(1)?).into());
                context.capacity = Some(number(2)?.min(maybe(3).unwrap_or(u64::MAX)));
            }
            "tag" => drop(self.tags.insert(id(1)?, origins.tag(&text(2)?)?)),
            "site" => {
                let frame = |at| origins.frame(&text(at)?, number(at + 1)?.try_into().unwrap_or(0), &text(at + 2)?);
                let frames = (2..fields.len()).step_by(3).map(frame).collect::<Result<_, _>>()?;
                self.stacks.insert(id(1)?, origins.stack(frames)?);
            }
            "row" if [number(1)?, number(2)?, number(3)?] != [row, pointer, bytes] => return Err(Trouble::Stale),
            "row" => {
                let known = |table: &HashMap<u32, u32>, id| table.get(&id).copied().unwrap_or(0);
                remarks.0 = origins.origin(known(&self.tags, id(4)?), known(&self.stacks, id(5)?))?;
                context.source = Source::Recording;
            }
            "held" => builder.hold(number(2)?),
            "account" => {
                let name = text(2)?;
                let (held, pending, withheld) = (number(3)?, number(7)?, number(8)?);
                let on_device = maybe(12).map(|free| free.saturating_sub(maybe(11).unwrap_or(0)));
                let under_limit = maybe(10).map(|limit| limit.saturating_sub(held));
                remarks.1 = Some(Account {
                    cause: CAUSES.iter().find(|cause| cause.1 == name).map_or(Cause::DeviceFull, |cause| cause.0),
                    held,
                    cached: number(6)?,
                    stranded: pending.saturating_add(withheld),
                    largest_hole: number(9)?,
                    room: on_device.into_iter().chain(under_limit).min().unwrap_or(0),
                });
            }
            // A later release may add kinds.
            _ => {}
        }
        Ok(())
    }

    pub fn finish(self, builder: &mut Builder) {
        if builder.trace.context.source != Source::Recording {
            forget(builder);
        }
        builder.trace.notes.extend(self.trouble);
    }
}

/// Takes back all that the notes have said.
fn forget(builder: &mut Builder) {
    let (trace, context) = (&mut builder.trace.events, &mut builder.trace.context);
    if std::mem::take(&mut context.source) == Source::Recording {
        for event in trace {
            if let Event::Alloc { origin, .. } = event {
                *origin = 0;
            }
        }
    }
    context.refusals.iter_mut().for_each(|refusal| (refusal.origin, refusal.account) = (0, None));
    (context.device, context.capacity, context.held) = (None, None, Vec::new());
}
