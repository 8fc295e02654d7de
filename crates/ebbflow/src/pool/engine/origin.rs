//! Where a request came from: its tag and its call site.

use std::fmt;
use std::panic::Location;
use std::path::Path;
use std::sync::{Arc, OnceLock};

/// One call in the stack that led to a request.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct CallSite {
    /// The source file.
    pub file: String,
    /// The line in it.
    pub line: u32,
    /// The function's name, or nothing if it is not known.
    pub function: String,
}

static SOURCE: OnceLock<fn() -> Vec<CallSite>> = OnceLock::new();

impl CallSite {
    /// A call at `line` of `file`, in `function`.
    pub fn new(file: impl Into<String>, line: u32, function: impl Into<String>) -> Self {
        Self { file: file.into(), line, function: function.into() }
    }

    /// Has `source` give the stack of each request from now on, innermost call first, in place of the Rust caller's
    /// file and line. This is for fronts in other languages, and only the first call counts. It runs on the
    /// allocating thread with no pool locked, and only where call sites are asked for. Does not block.
    pub fn set_source(source: fn() -> Vec<Self>) {
        SOURCE.get_or_init(|| source);
    }

    pub(super) fn stack(caller: &Location<'_>) -> Arc<[Self]> {
        // A call that ebbflow itself makes says nothing about the program.
        let own = Path::new(file!()).ancestors().nth(3);
        let caller = Some(caller).filter(|caller| own.is_none_or(|own| !Path::new(caller.file()).starts_with(own)));
        match SOURCE.get() {
            Some(source) => std::panic::catch_unwind(source).unwrap_or_default().into(),
            None => caller.iter().map(|caller| Self::new(caller.file(), caller.line(), "")).collect(),
        }
    }
}

impl fmt::Display for CallSite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.escape_debug(), self.line)?;
        if self.function.is_empty() { Ok(()) } else { write!(f, " in {}", self.function.escape_debug()) }
    }
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Origin {
    pub tag: Option<Arc<str>>,
    /// Innermost first.
    pub stack: Arc<[CallSite]>,
}
