//! All that the driver knows, under one lock.

use crate::capture::Capture;
use crate::codes::Handle;
use crate::contexts::Context;
use crate::control::Plan;
use crate::devices::{COUNT, Device};
use crate::events::Event;
use crate::graphs::Graph;
use crate::kernels::{Function, Module};
use crate::memory::{HostRange, Mapping};
use crate::pages::Page;
use crate::streams::Stream;
use crate::user_objects::UserObjects;
use ebbflow::sim::engine::{Engine, Point};
use std::collections::BTreeMap;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub struct Driver {
    pub engine: Engine,
    pub devices: [Device; COUNT],
    pub contexts: BTreeMap<Handle, Context>,
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    pub captures: BTreeMap<Handle, Capture>,
    pub graphs: BTreeMap<Handle, Graph>,
    pub executables: BTreeMap<Handle, Graph>,
    pub user_objects: UserObjects,
    pub modules: BTreeMap<Handle, Module>,
    pub functions: BTreeMap<Handle, Function>,
    pub pages: BTreeMap<Handle, Page>,
    /// By address, as are the host ranges.
    pub mappings: BTreeMap<u64, Mapping>,
    pub host_ranges: BTreeMap<u64, HostRange>,
    pub plan: Plan,
    handles: Handle,
}

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
/// Signalled when a host function returns.
pub static PROGRESS: Condvar = Condvar::new();

pub fn driver() -> MutexGuard<'static, Driver> {
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs what `point` needs, and sleeps while a host function is in the way.
pub fn block_until(point: &Point) {
    drop(PROGRESS.wait_while(driver(), |driver| {
        driver.engine.run(point);
        !driver.engine.observe(point)
    }));
    driver().forget_finished_launches();
}

impl Driver {
    /// A handle that nothing else ever has.
    pub fn new_handle(&mut self) -> Handle {
        self.handles += 1;
        (1 << 20) + 16 * self.handles
    }

    /// Work runs as late as it can: the first poll finds it unfinished, and sets it going.
    pub fn poll(&mut self, point: &Point) -> bool {
        let reached = self.engine.observe(point);
        self.forget_finished_launches();
        self.engine.run(point);
        reached
    }
}
