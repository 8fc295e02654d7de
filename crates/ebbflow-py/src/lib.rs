//! `ebbflow._native`, whose interface is in `python/ebbflow/_native.pyi`.
//!
//! It has no pool of its own, and passes each call to libebbflow.

mod cupy;
mod detached;
mod dlpack;
mod objects;
mod pools;
mod scope;
mod sleep;
mod synced;
mod watching;

use ebbflow_bridge::{Failure, Kind, Table};
use pyo3::exceptions::{PyImportError, PyMemoryError, PyRuntimeError, PyRuntimeWarning, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use std::sync::OnceLock;

pyo3::create_exception!(ebbflow, Error, PyRuntimeError, "A call into ebbflow failed.");

/// It has two bases, which `create_exception!` cannot give it.
fn out_of_memory_error(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let class = CLASS.get_or_try_init(py, || {
        let members = PyDict::new(py);
        members.set_item("__module__", "ebbflow")?;
        members.set_item("__doc__", "There is not enough device memory. The message accounts for every byte.")?;
        let bases = (py.get_type::<Error>(), py.get_type::<PyMemoryError>());
        PyResult::Ok(py.get_type::<PyType>().call1(("OutOfMemoryError", bases, members))?.cast_into()?.unbind())
    })?;
    Ok(class.bind(py))
}

static TABLE: OnceLock<&'static Table> = OnceLock::new();

#[inline]
fn library() -> &'static Table {
    TABLE.get().expect("the module is imported only once it has connected")
}

#[cold]
fn to_python(failure: Failure) -> PyErr {
    let message = failure.message.get();
    match failure.kind {
        Kind::OutOfMemory => Python::attach(|py| {
            out_of_memory_error(py).map_or_else(|failure| failure, |class| PyErr::from_type(class.clone(), message))
        }),
        Kind::BadValue => PyValueError::new_err(message),
        Kind::Other => Error::new_err(message),
    }
}

/// Any call into a pool may wait for the device, and other Python threads must run meanwhile.
#[inline]
fn without_gil<T: Send>(py: Python<'_>, call: impl FnOnce(&Table) -> Result<T, Failure> + Send) -> PyResult<T> {
    py.detach(|| call(library())).map_err(to_python)
}

fn connect(py: Python<'_>) -> PyResult<()> {
    let cannot_load = |reason| PyImportError::new_err(format!("ebbflow cannot load its library: {reason}"));
    let connection = ebbflow_bridge::connect("lib").map_err(cannot_load)?;
    TABLE.get_or_init(|| connection.table).set_call_sites(watching::call_sites).map_err(to_python)?;
    if connection.is_second {
        let warning = c"this process has loaded another version of libebbflow, whose pools, limit and captures are \
                        not the Python package's. Link with the library in ebbflow.get_library_dir() instead.";
        PyErr::warn(py, &py.get_type::<PyRuntimeWarning>(), warning, 1)?;
    }
    Ok(())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::Error;
    #[pymodule_export]
    use super::cupy::CupyAllocator;
    #[pymodule_export]
    use super::objects::{Arena, Block, PinnedBlock, notice_ended_captures};
    #[pymodule_export]
    use super::pools::{
        _simulate, alloc_as_driver, compact, configure, fill_many, free_as_driver, last_failure, listen, memory_info,
        open_devices, open_to_peer, pinned_stats, set_limit, stats, torch_header, torch_table, trim, trim_host,
    };
    #[pymodule_export]
    use super::scope::Scope;
    #[pymodule_export]
    use super::sleep::{TagScope, sleep, tags, wake};
    #[pymodule_export]
    use super::synced::{Guard, Synced};
    #[pymodule_export]
    use super::watching::{Recording, findings};
    use pyo3::prelude::*;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::connect(module.py())?;
        module.add("OutOfMemoryError", super::out_of_memory_error(module.py())?)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
