//! Calls on whole pools.

use crate::{library, to_python, without_gil};
use ebbflow_bridge::{Figure, Str};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};

#[pyfunction]
#[pyo3(signature = (mode = None))]
pub fn configure(py: Python<'_>, mode: Option<&str>) -> PyResult<()> {
    without_gil(py, |library| library.configure(mode.map(Str::from).into()))
}

#[pyfunction]
pub fn listen(py: Python<'_>) -> PyResult<()> {
    without_gil(py, |library| library.listen())
}

#[pyfunction]
pub fn open_devices() -> PyResult<Vec<u32>> {
    Ok(library().open_devices().map_err(to_python)?.to_vec())
}

fn by_name<'py>(py: Python<'py>, figures: &[Figure]) -> PyResult<Bound<'py, PyDict>> {
    figures.iter().map(|figure| (figure.name.get(), figure.value)).into_py_dict(py)
}

#[pyfunction]
pub fn stats(py: Python<'_>, device: u32) -> PyResult<Option<Bound<'_, PyDict>>> {
    let Some(stats) = without_gil(py, |library| library.stats(device))?.get() else { return Ok(None) };
    let (all, libraries) = (by_name(py, &stats.figures)?, PyDict::new(py));
    for share in stats.libraries.iter() {
        libraries.set_item(share.library.get(), by_name(py, &share.figures)?)?;
    }
    all.set_item("mode", stats.mode.get())?;
    all.set_item("limit", stats.limit.get())?;
    all.set_item("libraries", libraries)?;
    Ok(Some(all))
}

#[pyfunction]
pub fn last_failure(py: Python<'_>, device: u32) -> PyResult<Option<(String, String, Bound<'_, PyDict>)>> {
    let Some(it) = library().last_failure(device).map_err(to_python)?.get() else { return Ok(None) };
    Ok(Some((it.device.get(), it.message.get(), by_name(py, &it.figures)?)))
}

#[pyfunction]
#[pyo3(signature = (device = None))]
pub fn trim(py: Python<'_>, device: Option<u32>) -> PyResult<u64> {
    without_gil(py, |library| library.trim(device.into()))
}

#[pyfunction]
pub fn alloc_as_driver(py: Python<'_>, device: u32, size: u64, stream: usize) -> PyResult<u64> {
    // SAFETY: the caller says that the handle is valid now.
    without_gil(py, |library| unsafe { library.alloc_as_driver(device, size, Some(stream).into()) })
}

#[pyfunction]
pub fn free_as_driver(py: Python<'_>, device: u32, address: u64, stream: usize) -> PyResult<()> {
    // SAFETY: the caller says that the handle is valid now.
    without_gil(py, |library| unsafe { library.free_as_driver(device, address, Some(stream).into()) })
}

#[pyfunction]
pub fn trim_host(py: Python<'_>) -> PyResult<u64> {
    without_gil(py, |library| library.trim_host())
}

#[pyfunction]
pub fn pinned_stats(py: Python<'_>) -> PyResult<(u64, u64, u64, u64)> {
    without_gil(py, |library| library.pinned_stats()).map(Into::into)
}

#[pyfunction]
pub fn open_to_peer(py: Python<'_>, device: u32, peer: u32) -> PyResult<()> {
    without_gil(py, |library| library.open_to_peer(device, peer))
}

#[pyfunction]
pub fn compact(py: Python<'_>, budget: Option<u64>, device: u32) -> PyResult<(u64, u64, u64)> {
    without_gil(py, |library| library.compact(device, budget.into())).map(Into::into)
}

#[pyfunction]
#[pyo3(signature = (source, limit, device = None))]
pub fn set_limit(py: Python<'_>, source: &str, limit: Option<Bound<'_, PyAny>>, device: Option<u32>) -> PyResult<()> {
    let unreadable = |_| PyValueError::new_err("a limit is a whole number of bytes, or text such as '16GiB' or '80%'");
    let text = |limit: Bound<'_, PyAny>| limit.extract::<u64>().map(|bytes| bytes.to_string()).or(limit.extract());
    let limit = limit.map(text).transpose().map_err(unreadable)?;
    let (source, limit) = ((source != "user").then(|| source.into()), limit.as_deref().map(Str::from));
    without_gil(py, |library| library.set_cap(source.into(), limit.into(), device.into()))
}

#[pyfunction]
pub fn memory_info(py: Python<'_>, device: u32) -> PyResult<(u64, u64)> {
    without_gil(py, |library| library.memory_info(device)).map(Into::into)
}

#[pyfunction]
pub fn fill_many(
    py: Python<'_>,
    device: u32,
    ranges: Vec<(u64, u64)>,
    byte: u8,
    stream: usize,
    others: Vec<usize>,
) -> PyResult<()> {
    let ranges: Vec<[u64; 2]> = ranges.into_iter().map(Into::into).collect();
    // SAFETY: the caller took the ranges from live, writable arrays on this GPU, and the handles from their streams.
    without_gil(py, |library| unsafe { library.fill_many(device, ranges[..].into(), byte, stream, others[..].into()) })
}

#[pyfunction]
pub fn torch_table() -> PyResult<usize> {
    library().torch_table().map_err(to_python)
}

#[pyfunction]
pub fn torch_header() -> PyResult<String> {
    Ok(library().torch_header().map_err(to_python)?.get())
}

#[pyfunction]
pub fn _simulate(devices: u32, memory: u64) -> PyResult<()> {
    library().simulate(devices, memory).map_err(to_python)
}
