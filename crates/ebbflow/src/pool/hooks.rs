//! The callers' last chance to make room before a request fails.

use super::{Core, Pool};
use crate::backend::lock;
use crate::sync::{Arc, Weak, thread_local};
use crate::{Error, OutOfMemory, Result};
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

type Handler = dyn Fn(&OutOfMemory) -> Verdict + Send + Sync;
pub(super) type Handlers = Vec<Weak<Handler>>;

/// What an out-of-memory handler wants done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It has freed something, or raised the limit: try again.
    Retry,
    /// It cannot help: ask the next handler, or fail.
    Pass,
}

/// Keeps a handler registered until it is dropped.
#[must_use = "the handler is removed when this is dropped"]
pub struct Hook(#[expect(dead_code, reason = "only held")] Arc<Handler>);

thread_local! {
    static IN_HANDLER: Cell<bool> = const { Cell::new(false) };
}

impl Pool {
    /// Calls `handler` when a request is about to fail, after the handlers registered before it. Does not block.
    ///
    /// It runs on the allocating thread with no lock held, so it may free, allocate and read statistics. An
    /// allocation inside it that fails calls no handler. One request is retried at most 16 times, and a panic
    /// becomes [`Error::HandlerPanicked`].
    pub fn on_out_of_memory(&self, handler: impl Fn(&OutOfMemory) -> Verdict + Send + Sync + 'static) -> Hook {
        let handler: Arc<Handler> = Arc::new(handler);
        if let Ok(core) = self.core() {
            let mut handlers = lock(&core.handlers);
            handlers.retain(|handler| handler.strong_count() > 0);
            handlers.push(Arc::downgrade(&handler));
        }
        Hook(handler)
    }
}

impl Core {
    /// Returns whether a handler asked for a retry.
    pub fn reclaim(&self, report: &OutOfMemory) -> Result<bool> {
        if IN_HANDLER.with(|inside| inside.replace(true)) {
            return Ok(false);
        }
        let handlers: Vec<Arc<Handler>> = lock(&self.handlers).iter().filter_map(Weak::upgrade).collect();
        let retry = catch_unwind(AssertUnwindSafe(|| handlers.iter().any(|handler| handler(report) == Verdict::Retry)));
        IN_HANDLER.with(|inside| inside.set(false));
        retry.map_err(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Error::HandlerPanicked(text.unwrap_or("no message").into())
        })
    }
}
