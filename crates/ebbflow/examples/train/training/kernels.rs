//! Three kernels, as host jobs or as the PTX in `kernels.ptx`.

use super::Outcome;
use super::cuda::Module;
use ebbflow::{DeviceKind, Stream};
use std::ffi::CStr;

/// A matrix of `f32` on the device.
#[derive(Clone, Copy)]
pub struct Matrix {
    address: u64,
    rows: u64,
    columns: u64,
    /// The values from one row to the next, and from one column to the next.
    strides: [u64; 2],
}

impl Matrix {
    pub fn new(address: u64, rows: usize, columns: usize) -> Self {
        Self { address, rows: rows as u64, columns: columns as u64, strides: [columns as u64, 1] }
    }

    pub fn transposed(self) -> Self {
        Self { rows: self.columns, columns: self.rows, strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Only on the host device.
    fn at(self, row: u64, column: u64) -> *mut f32 {
        let address = self.address + 4 * (row * self.strides[0] + column * self.strides[1]);
        std::ptr::with_exposed_provenance_mut(address as usize)
    }
}

/// Every kernel needs its matrices lent to the stream, with shapes that fit. Only a product's factors may be
/// transposed, and they must not overlap `out`.
pub struct Kernels {
    stream: Stream,
    module: Option<Module>,
}

impl Kernels {
    pub fn new(stream: &Stream) -> Outcome<Self> {
        let module = match stream.device().info() {
            info if info.kind == DeviceKind::Cuda => Some(Module::load(info.ordinal, include_str!("kernels.ptx"))?),
            info if info.kind == DeviceKind::Host => None,
            info => return Err(format!("there are no kernels for {}", info.name).into()),
        };
        Ok(Self { stream: stream.clone(), module })
    }

    /// `out += scale * a · b`
    pub unsafe fn add_product(&self, out: Matrix, a: Matrix, b: Matrix, scale: f32) -> Outcome<()> {
        let ([a_row, a_column], [b_row, b_column], bits) = (a.strides, b.strides, scale.to_bits().into());
        let arguments = [a.address, b.address, bits, out.columns, a.columns, a_row, a_column, b_row, b_column];
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            self.launch(c"add_product", out, &arguments, move |row, column| {
                let sum: f32 = (0..a.columns).map(|k| *a.at(row, k) * *b.at(k, column)).sum();
                *out.at(row, column) += scale * sum;
            })
        }
    }

    /// `out += scale * a`
    pub unsafe fn add_scaled(&self, out: Matrix, a: Matrix, scale: f32) -> Outcome<()> {
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            self.launch(c"add_scaled", out, &[a.address, scale.to_bits().into()], move |row, column| {
                *out.at(row, column) += scale * *a.at(row, column);
            })
        }
    }

    /// Zeroes `out` wherever `a` is not positive.
    pub unsafe fn gate(&self, out: Matrix, a: Matrix) -> Outcome<()> {
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            self.launch(c"gate", out, &[a.address], move |row, column| {
                if *a.at(row, column) <= 0.0 {
                    *out.at(row, column) = 0.0;
                }
            })
        }
    }

    /// Queues one thread, or one call of `on_host`, for each value of `out`.
    unsafe fn launch(
        &self,
        name: &CStr,
        out: Matrix,
        arguments: &[u64],
        on_host: impl Fn(u64, u64) + Send + 'static,
    ) -> Outcome<()> {
        let count = out.rows * out.columns;
        let Some(module) = &self.module else {
            let job = move || (0..count).for_each(|index| on_host(index / out.columns, index % out.columns));
            return Ok(self.stream.run_on_host(job)?);
        };
        // SAFETY: every kernel takes these two parameters and then its own.
        unsafe { module.launch(name, count, &mut [&[out.address, count], arguments].concat(), &self.stream) }
    }
}
