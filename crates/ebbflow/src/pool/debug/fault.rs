//! What debug mode reports.

use crate::backend::notice::warn;
use crate::pool::engine::{CallSite, Origin};
use crate::size::Bytes;
use std::fmt;

/// Calls of a stack that are printed.
const CALLS_SHOWN: usize = 6;

/// What a program did wrong with a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Misuse {
    /// It wrote past the end.
    Overrun,
    /// It wrote before the start.
    Underrun,
    /// It wrote to the block after freeing it.
    WriteAfterFree,
    /// It has not freed the block.
    Leak,
}

/// A fault that debug mode has found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What happened.
    pub misuse: Misuse,
    /// The block's address.
    pub address: u64,
    /// The block's length.
    pub bytes: u64,
    /// The first byte that was changed, counting from the block's start. It is 0 for a leak.
    pub offset: i64,
    /// The block's [tag](crate::Pool::tag).
    pub tag: Option<String>,
    /// The calls that allocated it, innermost first.
    pub stack: Vec<CallSite>,
}

impl Finding {
    pub(super) fn new(misuse: Misuse, (address, bytes): (u64, u64), offset: i64, origin: &Origin) -> Self {
        let tag = origin.tag.as_deref().map(String::from);
        Self { misuse, address, bytes, offset, tag, stack: origin.stack.to_vec() }
    }

    fn write_origin(&self, text: &mut impl fmt::Write) -> fmt::Result {
        self.tag.iter().try_for_each(|tag| write!(text, ", tagged {tag:?}"))?;
        let mut calls = self.stack.iter().take(CALLS_SHOWN).enumerate();
        calls.try_for_each(|(at, call)| write!(text, ", {} {call}", if at == 0 { "allocated at" } else { "from" }))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, bytes, offset, .. } = self;
        match self.misuse {
            Misuse::Overrun => write!(f, "a write past the end, to byte {offset} of")?,
            Misuse::Underrun => write!(f, "a write before the start, to byte {offset} of")?,
            Misuse::WriteAfterFree => write!(f, "a write after the free, to byte {offset} of")?,
            Misuse::Leak => write!(f, "a leak of")?,
        }
        write!(f, " the {bytes} bytes at {address:#x}")?;
        self.write_origin(f)
    }
}

/// Prints leaks by their origin, the largest first.
pub(super) fn list_leaks(device: &str, mut leaks: Vec<Finding>) {
    const ORIGINS_SHOWN: usize = 20;
    if leaks.is_empty() {
        return;
    }
    let total = |leaks: &[Finding]| leaks.iter().map(|leak| leak.bytes).sum::<u64>();
    let amount = |leaks: &[Finding]| {
        format!("{} in {} block{}", Bytes(total(leaks)), leaks.len(), if leaks.len() == 1 { "" } else { "s" })
    };
    warn(format_args!("leaked on {device}: {}", amount(&leaks)));
    leaks.sort_by(|a, b| (&a.tag, &a.stack).cmp(&(&b.tag, &b.stack)));
    let mut groups: Vec<_> = leaks.chunk_by(|a, b| (&a.tag, &a.stack) == (&b.tag, &b.stack)).collect();
    groups.sort_by_key(|group| std::cmp::Reverse(total(group)));
    for group in groups.iter().take(ORIGINS_SHOWN) {
        let mut line = format!("  {}", amount(group));
        let _ = group[0].write_origin(&mut line);
        warn(line);
    }
    if groups.len() > ORIGINS_SHOWN {
        warn(format_args!("  and more from {} other places", groups.len() - ORIGINS_SHOWN));
    }
}
