//! Recording and debug mode, and the Python stacks that both show.

use crate::detached::Detached;
use crate::without_gil;
use ebbflow_bridge::{CallSite, Finding, List, Maybe, Object};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{ffi, intern};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

const DEEPEST_STACK: usize = 32;

/// The calling thread's Python stack, innermost first. A framework's own threads have none.
pub extern "C" fn call_sites() -> List<CallSite> {
    std::panic::catch_unwind(stack).unwrap_or_default().into_iter().collect()
}

fn stack() -> Vec<CallSite> {
    // SAFETY: it only reads a thread-local value, and needs no attached thread.
    if unsafe { ffi::PyGILState_GetThisThreadState() }.is_null() {
        return Vec::new();
    }
    Python::try_attach(|py| {
        // An allocation may happen while an exception is on its way up.
        let raised = PyErr::take(py);
        let sites = walk_frames(py).unwrap_or_default();
        raised.into_iter().for_each(|error| error.restore(py));
        sites
    })
    .unwrap_or_default()
}

/// Neither imports nor calls `str`. Those run pending signal handlers, whose exceptions would be lost here.
fn walk_frames(py: Python<'_>) -> PyResult<Vec<CallSite>> {
    // SAFETY: the thread is attached, and the result is a borrowed reference or null.
    let innermost = unsafe { Bound::from_borrowed_ptr_or_opt(py, ffi::PyEval_GetFrame().cast()) };
    let (mut frame, mut sites) = (innermost.unwrap_or_else(|| py.None().into_bound(py)), Vec::new());
    while !frame.is_none() && sites.len() < DEEPEST_STACK {
        let module = frame.getattr(intern!(py, "f_globals"))?.get_item(intern!(py, "__name__")).ok();
        let module = module.and_then(|name| name.extract::<String>().ok()).unwrap_or_default();
        if !module.starts_with("ebbflow.") && module != "contextlib" {
            let code = frame.getattr(intern!(py, "f_code"))?;
            let text = |name| PyResult::Ok(code.getattr(name)?.cast_into::<PyString>()?.to_string_lossy().into_owned());
            let line = frame.getattr(intern!(py, "f_lineno"))?.extract().unwrap_or(0);
            let (file, function) = (text(intern!(py, "co_filename"))?, text(intern!(py, "co_name"))?);
            sites.push(CallSite { file: (&file).into(), line, function: (&function).into() });
        }
        frame = frame.getattr(intern!(py, "f_back"))?;
    }
    Ok(sites)
}

/// Records one device's requests until it is finished or collected.
#[pyclass(frozen, module = "ebbflow._native")]
pub struct Recording(Detached<Object>);

#[pymethods]
impl Recording {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, device: u32, sites: bool) -> PyResult<Self> {
        let recording = without_gil(py, |library| library.record(device, path.as_os_str().as_bytes().into(), sites))?;
        Ok(Self(Detached::new(recording)))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        without_gil(py, |library| library.finish_recording(&self.0))
    }
}

/// The kind, the block's length, the offset, the tag and the whole message.
type Described = (String, u64, i64, Option<String>, String);

#[pyfunction]
pub fn findings(py: Python<'_>, device: u32, leaks: bool) -> PyResult<Vec<Described>> {
    let describe = |Finding { kind, bytes, offset, tag, message }: &Finding| {
        (kind.get(), *bytes, *offset, if let Maybe::Some(tag) = tag { Some(tag.get()) } else { None }, message.get())
    };
    Ok(without_gil(py, |library| library.findings(device, leaks))?.iter().map(describe).collect())
}
