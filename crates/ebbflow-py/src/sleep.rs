//! Tags, sleep and wake.

use crate::detached::Detached;
use crate::{library, to_python, without_gil};
use ebbflow_bridge::{Object, Str, Tag};
use pyo3::prelude::*;
use std::sync::Mutex;

/// Tags the allocations of the thread that made it, until it is closed or collected.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct TagScope(Mutex<Option<Detached<Object>>>);

#[pymethods]
impl TagScope {
    #[new]
    fn new(py: Python<'_>, name: &str, keep: Option<bool>) -> PyResult<Self> {
        let scope = without_gil(py, |library| library.open_tag(name.into(), keep.into()))?;
        Ok(Self(Mutex::new(Some(Detached::new(scope)))))
    }

    fn close(&self) {
        let scope = self.0.lock().map(|mut scope| scope.take());
        drop(scope);
    }
}

fn lend(names: &[String]) -> Vec<Str<'_>> {
    names.iter().map(|name| name.as_str().into()).collect()
}

#[pyfunction]
pub fn sleep(py: Python<'_>, names: Vec<String>, device: Option<u32>) -> PyResult<()> {
    // SAFETY: Python's arrays are bare addresses, and `ebbflow.sleep` tells its caller to leave them alone.
    without_gil(py, |library| unsafe { library.sleep(lend(&names)[..].into(), device.into()) })
}

#[pyfunction]
pub fn wake(py: Python<'_>, names: Vec<String>, device: Option<u32>) -> PyResult<()> {
    without_gil(py, |library| library.wake(lend(&names)[..].into(), device.into()))
}

type Row = (String, bool, bool, u64, u64, u64);

#[pyfunction]
pub fn tags(device: u32) -> PyResult<Vec<Row>> {
    let row = |t: &Tag| (t.name.get(), t.is_kept, t.is_asleep, t.held_bytes, t.asleep_bytes, t.saved_bytes);
    Ok(library().tags(device).map_err(to_python)?.iter().map(row).collect())
}
