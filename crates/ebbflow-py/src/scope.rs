//! The native half of `ebbflow._scope.Scope`. Python runs signal handlers between bytecodes, so a `with` block whose
//! `__enter__` or `__exit__` has any can be left open by Ctrl-C.

use pyo3::exceptions::PyRuntimeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

/// Its state is the subclass's `_start` and `_undo`, where the garbage collector sees it.
#[pyclass(frozen, subclass, module = "ebbflow._native")]
pub struct Scope;

fn undo_list<'py>(scope: &Bound<'py, Scope>) -> PyResult<Bound<'py, PyList>> {
    Ok(scope.getattr(intern!(scope.py(), "_undo"))?.cast_into()?)
}

#[pymethods]
impl Scope {
    #[new]
    #[pyo3(signature = (*_arguments, **_keywords))]
    fn new(_arguments: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyAny>>) -> Self {
        Self
    }

    fn _hold<'py>(this: &Bound<'py, Self>, resource: Bound<'py, PyAny>, end: &str) -> PyResult<Bound<'py, PyAny>> {
        undo_list(this)?.append(resource.getattr(end)?).map(|()| resource)
    }

    fn _close(this: &Bound<'_, Self>) -> PyResult<()> {
        // An interrupted `__init__` leaves no list.
        let Ok(undo) = undo_list(this) else { return Ok(()) };
        let mut outcome = Ok(());
        while let Ok(step) = undo.call_method0(intern!(this.py(), "pop")) {
            if let Err(error) = step.call0() {
                // A signal's handler may have cut it short.
                let _ = step.call0();
                outcome = outcome.and(Err(error));
            }
        }
        outcome
    }

    fn __enter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let start = this.getattr(intern!(this.py(), "_start"))?;
        if start.is_none() {
            return Ok(this.clone().into_any());
        }
        if !undo_list(this)?.is_empty() {
            return Err(PyRuntimeError::new_err("this `with` block is open already"));
        }
        start.call1((this,)).or_else(|error| Self::_close(this).and(Err(error)))
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        Self::_close(this)
    }
}
