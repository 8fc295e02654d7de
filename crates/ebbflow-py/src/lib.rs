//! `ebbflow._native`, whose interface is in `python/ebbflow/_native.pyi`.

mod detached;
mod dlpack;
mod fill;
mod graphs;
mod host_block;
mod objects;
mod pinned;
mod runtime;
mod scope;
mod sharing;
mod sleep;
mod synced;
mod torch;
mod unforked;
mod watching;

use pyo3::exceptions::{PyMemoryError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use runtime::{Gpu, Library};
use std::ffi::OsString;
use std::sync::atomic::Ordering::Relaxed;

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

fn is_out_of_memory(error: &ebbflow::Error) -> bool {
    matches!(error, ebbflow::Error::OutOfMemory(_) | ebbflow::Error::TooLarge { .. })
}

/// The error in the words of the Python interface.
fn describe(error: &ebbflow::Error) -> String {
    match error {
        ebbflow::Error::PagesDropped => "this memory is asleep; call ebbflow.wake() first".into(),
        _ => error.to_string(),
    }
}

fn to_python(error: ebbflow::Error) -> PyErr {
    let message = describe(&error);
    match error {
        _ if is_out_of_memory(&error) => Python::attach(|py| {
            out_of_memory_error(py).map_or_else(|failure| failure, |class| PyErr::from_type(class.clone(), message))
        }),
        ebbflow::Error::Setting { .. } | ebbflow::Error::InvalidArgument(_) => PyValueError::new_err(message),
        _ => Error::new_err(message),
    }
}

/// Any call into a pool may wait for the device, and other Python threads must run meanwhile.
fn without_gil<T: Send>(py: Python<'_>, call: impl FnOnce() -> ebbflow::Result<T> + Send) -> PyResult<T> {
    py.detach(call).map_err(to_python)
}

#[derive(FromPyObject)]
enum Limit {
    Bytes(u64),
    Text(String),
}

#[pyfunction(name = "main")]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| ebbflow_cli::run(arguments))
}

#[pyfunction]
#[pyo3(signature = (mode = None))]
fn configure(py: Python<'_>, mode: Option<&str>) -> PyResult<()> {
    without_gil(py, || runtime::configure(mode))
}

#[pyfunction]
fn open_devices() -> Vec<u32> {
    runtime::open_gpus().map(|gpu| gpu.ordinal).collect()
}

#[pyfunction]
fn stats(py: Python<'_>, device: u32) -> PyResult<Option<Bound<'_, PyDict>>> {
    let Some(gpu) = Gpu::if_open(device) else { return Ok(None) };
    let (stats, all, libraries) = (gpu.lifetime_stats(), PyDict::new(py), PyDict::new(py));
    for (library, name) in Library::ALL {
        let (usage, figures) = (&gpu.usage[library as usize], PyDict::new(py));
        figures.set_item("live_bytes", usage.live.load(Relaxed))?;
        figures.set_item("peak_live_bytes", usage.peak_live.load(Relaxed))?;
        figures.set_item("allocations", usage.allocations.load(Relaxed))?;
        libraries.set_item(name, figures)?;
    }
    for (key, value) in [
        ("live_bytes", stats.live_bytes),
        ("peak_live_bytes", stats.peak_live_bytes),
        ("held_bytes", stats.held_bytes),
        ("peak_held_bytes", stats.peak_held_bytes),
        ("allocations", stats.allocations),
        ("driver_calls", stats.driver_calls),
        ("pages_remapped", stats.pages_remapped),
        ("stream_waits", stats.stream_waits),
        ("out_of_memory", stats.out_of_memory),
    ] {
        all.set_item(key, value)?;
    }
    all.set_item("mode", gpu.pool.mode().to_string())?;
    all.set_item("limit", stats.limit)?;
    all.set_item("libraries", libraries)?;
    Ok(Some(all))
}

#[pyfunction]
#[pyo3(signature = (device = None))]
fn trim(py: Python<'_>, device: Option<u32>) -> PyResult<u64> {
    without_gil(py, || {
        graphs::catch_up();
        runtime::chosen_gpus(device).map(|gpu| gpu.pool.trim()).sum()
    })
}

#[pyfunction]
fn open_to_peer(py: Python<'_>, device: u32, peer: u32) -> PyResult<()> {
    without_gil(py, || Gpu::get(device)?.pool.open_pages_to(&ebbflow::Device::cuda(peer)?))
}

#[pyfunction]
fn compact(py: Python<'_>, budget: Option<u64>, device: u32) -> PyResult<(u64, u64, u64)> {
    let done = without_gil(py, || Gpu::if_open(device).map(|gpu| gpu.pool.compact(budget)).transpose())?;
    Ok(done.map_or((0, 0, 0), |done| (done.moved_blocks, done.moved_bytes, done.freed_bytes)))
}

#[pyfunction]
#[pyo3(signature = (source, limit, device = None))]
fn set_limit(py: Python<'_>, source: &str, limit: Option<Bound<'_, PyAny>>, device: Option<u32>) -> PyResult<()> {
    let unreadable = |_| PyValueError::new_err("a limit is a whole number of bytes, or text such as '16GiB' or '80%'");
    let limit: Option<Limit> = limit.map(|limit| limit.extract().map_err(unreadable)).transpose()?;
    without_gil(py, || {
        let cap = match limit {
            None => None,
            Some(Limit::Bytes(bytes)) => Some(bytes.into()),
            Some(Limit::Text(text)) => Some(text.parse()?),
        };
        runtime::set_cap((source != "user").then(|| Library::named(source)).transpose()?, cap, device)
    })
}

#[pyfunction]
fn memory_info(py: Python<'_>, device: u32) -> PyResult<(u64, u64)> {
    without_gil(py, || {
        let pool = &Gpu::get(device)?.pool;
        Ok((pool.available_bytes()?, pool.device().info().total_memory))
    })
}

#[pyfunction]
fn torch_table() -> usize {
    std::ptr::from_ref(&torch::table::TABLE).expose_provenance()
}

#[pyfunction]
fn torch_header() -> String {
    torch::table::header()
}

#[pyfunction]
fn _simulate(devices: u32, memory: u64) {
    runtime::simulate(devices, memory);
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::fill::fill_many;
    #[pymodule_export]
    use super::host_block::{PinnedBlock, pinned_stats, trim_host};
    #[pymodule_export]
    use super::objects::{Arena, Block, notice_ended_captures};
    #[pymodule_export]
    use super::scope::Scope;
    #[pymodule_export]
    use super::sleep::{TagScope, sleep, tags, wake};
    #[pymodule_export]
    use super::synced::{Guard, Synced};
    #[pymodule_export]
    use super::watching::{Recording, findings};
    #[pymodule_export]
    use super::{
        _simulate, Error, command, compact, configure, memory_info, open_devices, open_to_peer, set_limit, stats,
        torch_header, torch_table, trim,
    };
    use pyo3::prelude::*;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        ebbflow::CallSite::set_source(super::watching::call_sites);
        module.add("OutOfMemoryError", super::out_of_memory_error(module.py())?)?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
