//! Tags and call sites, each kept once.

use std::collections::HashMap;
use std::hash::Hash;

/// In bytes. Longer names and stacks are cut, so that no file can make them a burden.
const LONGEST_NAME: usize = 500;
const DEEPEST_STACK: usize = 200;
const MOST_OF_A_KIND: usize = 1 << 20;

/// One call in a stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Frame {
    /// The source file.
    pub file: String,
    /// The line in it.
    pub line: u32,
    /// The function's name.
    pub function: String,
}

/// Where a request came from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin<'a> {
    /// The program's own name for it.
    pub tag: Option<&'a str>,
    /// The calls that led to it, innermost first.
    pub stack: Vec<&'a Frame>,
}

pub(super) fn clip(name: &str) -> &str {
    &name[..(0..=name.len().min(LONGEST_NAME)).rfind(|&end| name.is_char_boundary(end)).unwrap_or(0)]
}

/// Numbers values from 1.
#[derive(Clone, Debug)]
struct Table<T> {
    values: Vec<T>,
    numbers: HashMap<T, u32>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { values: Vec::new(), numbers: HashMap::new() }
    }
}

impl<T: Clone + Eq + Hash> Table<T> {
    fn number(&mut self, value: T, kind: &str) -> Result<u32, String> {
        if let Some(&number) = self.numbers.get(&value) {
            return Ok(number);
        }
        if self.values.len() == MOST_OF_A_KIND {
            return Err(format!("more than the limit of {MOST_OF_A_KIND} different {kind}"));
        }
        self.values.push(value.clone());
        self.numbers.insert(value, self.values.len() as u32);
        Ok(self.values.len() as u32)
    }

    fn get(&self, number: u32) -> Option<&T> {
        self.values.get((number as usize).checked_sub(1)?)
    }
}

/// Zero stands for no tag, no stack and no origin.
#[derive(Clone, Debug, Default)]
pub(super) struct Origins {
    tags: Table<String>,
    frames: Table<Frame>,
    stacks: Table<Vec<u32>>,
    pairs: Table<(u32, u32)>,
}

impl Origins {
    pub fn tag(&mut self, tag: &str) -> Result<u32, String> {
        self.tags.number(clip(tag).into(), "tags")
    }

    pub fn frame(&mut self, file: &str, line: u32, function: &str) -> Result<u32, String> {
        self.frames.number(Frame { file: clip(file).into(), line, function: clip(function).into() }, "frames")
    }

    pub fn stack(&mut self, mut frames: Vec<u32>) -> Result<u32, String> {
        frames.truncate(DEEPEST_STACK);
        if frames.is_empty() { Ok(0) } else { self.stacks.number(frames, "call sites") }
    }

    pub fn origin(&mut self, tag: u32, stack: u32) -> Result<u32, String> {
        if (tag, stack) == (0, 0) { Ok(0) } else { self.pairs.number((tag, stack), "pairs of tag and call site") }
    }

    /// The call site of `origin`, with `tag`.
    pub fn tagged(&mut self, origin: u32, tag: &str) -> Result<u32, String> {
        let (tag, stack) = (self.tag(tag)?, self.pairs.get(origin).map_or(0, |pair| pair.1));
        self.origin(tag, stack)
    }

    pub fn get(&self, origin: u32) -> Origin<'_> {
        let (tag, stack) = self.pairs.get(origin).copied().unwrap_or_default();
        let frames = self.stacks.get(stack).into_iter().flatten();
        Origin {
            tag: self.tags.get(tag).map(String::as_str),
            stack: frames.filter_map(|&frame| self.frames.get(frame)).collect(),
        }
    }
}
