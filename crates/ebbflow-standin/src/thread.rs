//! What the driver keeps for each thread. It has no destructor, so it works while a thread ends.

use crate::codes::{Handle, OUT_OF_MEMORY, Result, require};
use std::cell::RefCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub struct Thread {
    pub id: u64,
    pub capture_mode: c_int,
    pub runs_host_function: bool,
    contexts: [Handle; 32],
    depth: usize,
}

pub fn with<T>(action: impl FnOnce(&mut Thread) -> T) -> T {
    static NEXT_ID: AtomicU64 = AtomicU64::new(1);
    thread_local!(static THREAD: RefCell<Thread> = RefCell::new(Thread {
        id: NEXT_ID.fetch_add(1, Relaxed),
        capture_mode: 0,
        runs_host_function: false,
        contexts: [0; 32],
        depth: 0,
    }));
    THREAD.with_borrow_mut(action)
}

pub fn id() -> u64 {
    with(|thread| thread.id)
}

impl Thread {
    pub fn context(&self) -> Option<Handle> {
        self.contexts[..self.depth].last().copied()
    }

    pub fn push(&mut self, context: Handle) -> Result {
        require(self.depth < self.contexts.len(), OUT_OF_MEMORY)?;
        self.contexts[self.depth] = context;
        self.depth += 1;
        Ok(())
    }

    pub fn pop(&mut self) -> Option<Handle> {
        self.context().inspect(|_| self.depth -= 1)
    }
}
