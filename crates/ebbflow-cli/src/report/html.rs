//! The pieces that the page is made of. All text from a trace goes through [`Text`].

use super::census::Group;
use super::names::{count, digits, share};
use crate::printable;
use ebbflow::Bytes;
use ebbflow::trace::Trace;
use std::fmt::{Display, Formatter, Result, Write};

const MOST_FRAMES: usize = 30;

/// Shows as text, in an element or a quoted attribute, whatever it holds.
pub struct Text<'a>(pub &'a str);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> Result {
        printable(self.0).chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            c => f.write_char(c),
        })
    }
}

/// A name that opens to show the stack of `origin`, if it has one.
pub fn with_stack(f: &mut Formatter<'_>, name: &str, trace: &Trace, origin: u32) -> Result {
    let stack = trace.origin(origin).stack;
    if stack.is_empty() {
        return Text(name).fmt(f);
    }
    write!(f, "<details><summary>{}</summary><ol>", Text(name))?;
    for frame in stack.iter().take(MOST_FRAMES) {
        write!(f, "<li>{}:{} in {}</li>", Text(&frame.file), frame.line, Text(&frame.function))?;
    }
    if stack.len() > MOST_FRAMES {
        write!(f, "<li>and {}</li>", count((stack.len() - MOST_FRAMES) as u64, "outer call"))?;
    }
    f.write_str("</ol></details>")
}

/// Opens a table whose columns after the first hold figures.
pub fn table(f: &mut Formatter<'_>, headings: &[&str]) -> Result {
    f.write_str("<table><tr>")?;
    headings.iter().try_for_each(|heading| write!(f, "<th>{heading}</th>"))?;
    f.write_str("</tr>")
}

/// Ends a row whose first cell is open.
pub fn figures(f: &mut Formatter<'_>, cells: &[&dyn Display]) -> Result {
    cells.iter().try_for_each(|cell| write!(f, "</td><td>{cell}"))?;
    f.write_str("</td></tr>\n")
}

/// With a `trace`, each name opens to show the stack of the group's largest block.
pub fn groups(f: &mut Formatter<'_>, by: &str, groups: &[Group], most: usize, trace: Option<&Trace>) -> Result {
    if groups.is_empty() {
        return Ok(());
    }
    let (total, (shown, rest)) = (groups.iter().map(|it| it.bytes).sum(), groups.split_at(groups.len().min(most)));
    let (bytes, blocks) = rest.iter().fold((0, 0), |sum, group| (sum.0 + group.bytes, sum.1 + group.blocks));
    let rest = Group { name: count(rest.len() as u64, "other"), is_rest: true, bytes, blocks, origin: 0 };
    table(f, &[by, "Bytes", "Share", "Blocks"])?;
    for group in shown.iter().chain((blocks > 0).then_some(&rest)) {
        let share = share(group.bytes, total);
        write!(f, "<tr><td class=\"share\" style=\"--share:{share:.1}%\">")?;
        match trace {
            Some(trace) => with_stack(f, &group.name, trace, group.origin)?,
            None => Text(&group.name).fmt(f)?,
        }
        figures(f, &[&Bytes(group.bytes), &format!("{share:.0}%"), &digits(group.blocks)])?;
    }
    f.write_str("</table>\n")
}
