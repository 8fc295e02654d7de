//! Filling other libraries' arrays.

use crate::runtime::Gpu;
use crate::without_gil;
use pyo3::prelude::*;

#[pyfunction]
pub fn fill_many(
    py: Python<'_>,
    device: u32,
    ranges: Vec<(u64, u64)>,
    byte: u8,
    stream: usize,
    others: Vec<usize>,
) -> PyResult<()> {
    without_gil(py, || {
        let gpu = Gpu::get(device)?;
        // SAFETY: the caller says that the handles are valid now, and they are not kept.
        let open = |handle| unsafe { gpu.stream(handle, false) };
        let stream = open(stream);
        let others: Vec<_> = others.into_iter().map(open).filter(|other| other.raw() != stream.raw()).collect();
        others.iter().try_for_each(|other| stream.wait_for(&other.fence()?))?;
        // SAFETY: the caller took the ranges from live, writable arrays on this GPU, which are freed in the order of
        // streams that wait for the fill.
        let filled = unsafe { stream.fill_many(&ranges, byte) };
        others.iter().try_for_each(|other| other.wait_for(&stream.fence()?)).and(filled)
    })
}
