//! User objects, whose destructors run once no caller, graph or unfinished launch refers to them.

use crate::codes::*;
use crate::driver::{Driver, driver};
use crate::thread;
use ebbflow::sim::engine::Point;
use std::collections::BTreeMap;
use std::ffi::c_uint;
use std::sync::Arc;

const NO_DESTRUCTOR_SYNC: c_uint = 1;

pub struct UserObject {
    destructor: unsafe extern "C" fn(usize),
    argument: usize,
}

impl Drop for UserObject {
    /// The real driver calls back later, on a thread of its own. Here it is at once, so that tests repeat.
    fn drop(&mut self) {
        thread::with(|thread| thread.runs_host_function = true);
        // SAFETY: the caller gave this argument for this function.
        unsafe { (self.destructor)(self.argument) };
        thread::with(|thread| thread.runs_host_function = false);
    }
}

#[derive(Default)]
pub struct UserObjects {
    /// Each with the number of references that the caller has.
    owned: BTreeMap<Handle, (Arc<UserObject>, c_uint)>,
    launches: Vec<(Point, Vec<Arc<UserObject>>)>,
}

impl UserObjects {
    pub fn keep_until(&mut self, end: Point, objects: Vec<Arc<UserObject>>) {
        if !objects.is_empty() {
            self.launches.push((end, objects));
        }
    }
}

impl Driver {
    pub fn forget_finished_launches(&mut self) {
        self.user_objects.launches.retain(|(end, _)| !self.engine.observe(end));
    }
}

entries! {
    fn cuUserObjectCreate(out: Out<Handle>, argument: usize, destructor: Option<unsafe extern "C" fn(usize)>, count: c_uint, flags: c_uint) {
        let (mut driver, destructor) = (driver(), destructor.ok_or(INVALID_VALUE)?);
        require(count > 0 && flags == NO_DESTRUCTOR_SYNC, INVALID_VALUE)?;
        let handle = driver.new_handle();
        put(out, handle)?;
        driver.user_objects.owned.insert(handle, (Arc::new(UserObject { destructor, argument }), count));
        Ok(())
    }

    fn cuUserObjectRelease(object: Handle, count: c_uint) {
        let owned = &mut driver().user_objects.owned;
        let (_, references) = owned.get_mut(&object).ok_or_else(|| dead("user object", object))?;
        *references = references.checked_sub(count).filter(|_| count > 0).ok_or(INVALID_VALUE)?;
        if *references == 0 {
            owned.remove(&object);
        }
        Ok(())
    }

    fn cuGraphRetainUserObject(graph: Handle, object: Handle, count: c_uint, flags: c_uint) {
        let driver = &mut *driver();
        require(count > 0, INVALID_VALUE)?;
        require(flags == 0, NOT_SUPPORTED)?;
        let (object, _) = driver.user_objects.owned.get(&object).ok_or_else(|| dead("user object", object))?;
        let captured = driver.captures.get_mut(&graph).map(|capture| &mut capture.graph);
        let keeper = captured.or(driver.graphs.get_mut(&graph)).ok_or_else(|| dead("graph", graph))?;
        keeper.user_objects.push(object.clone());
        Ok(())
    }
}
