//! One line that says how far a long run has come. It shows only on a terminal.

use std::cell::Cell;
use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const QUIET_AT_FIRST: Duration = Duration::from_millis(400);
const REFRESH: Duration = Duration::from_millis(100);
/// Events between two looks at the clock.
pub const STRIDE: usize = 1 << 10;

pub struct Progress {
    /// When to draw next, if ever.
    due: Cell<Option<Instant>>,
    is_drawn: Cell<bool>,
}

impl Progress {
    pub fn new() -> Self {
        let due = stderr().is_terminal().then(|| Instant::now() + QUIET_AT_FIRST);
        Self { due: Cell::new(due), is_drawn: Cell::new(false) }
    }

    pub fn show(&self, doing: &str, share: f64) {
        if self.due.get().is_some_and(|due| Instant::now() >= due) {
            let _ = stderr().write_all(format!("\r{doing}: {:.0}%\x1b[K", share * 100.0).as_bytes());
            self.due.set(Some(Instant::now() + REFRESH));
            self.is_drawn.set(true);
        }
    }

    /// Cheap enough to call for every event.
    #[inline]
    pub fn count(&self, doing: &str, done: usize, of: usize) {
        if done.is_multiple_of(STRIDE) {
            self.show(doing, done as f64 / of.max(1) as f64);
        }
    }

    /// Call before printing anything else.
    pub fn clear(&self) {
        if self.is_drawn.take() {
            let _ = write!(stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}
