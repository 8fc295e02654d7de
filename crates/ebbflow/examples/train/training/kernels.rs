//! Three kernels, as host jobs, as the PTX in `kernels.ptx` or as the OpenCL C in `kernels.cl`.

use super::Outcome;
use super::cuda::Module;
#[cfg(feature = "opencl")]
use super::opencl::Program;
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

enum Code {
    Host,
    Cuda(Module),
    #[cfg(feature = "opencl")]
    OpenCl(Program),
}

/// Every kernel needs its matrices lent to the stream, with shapes that fit. Only a product's factors may be
/// transposed, and they must not overlap `out`.
pub struct Kernels {
    stream: Stream,
    code: Code,
}

impl Kernels {
    pub fn new(stream: &Stream) -> Outcome<Self> {
        let info = stream.device().info();
        let code = match info.kind {
            DeviceKind::Host => Code::Host,
            DeviceKind::Cuda => Code::Cuda(Module::load(info.ordinal, include_str!("kernels.ptx"))?),
            #[cfg(feature = "opencl")]
            DeviceKind::OpenCl => Code::OpenCl(Program::build(stream.device(), include_str!("kernels.cl"))?),
            _ => return Err(format!("there are no kernels for {}", info.name).into()),
        };
        Ok(Self { stream: stream.clone(), code })
    }

    /// `out += scale * a · b`
    pub unsafe fn add_product(&self, out: Matrix, a: Matrix, b: Matrix, scale: f32) -> Outcome<()> {
        let ([a_row, a_column], [b_row, b_column], bits) = (a.strides, b.strides, scale.to_bits().into());
        let values = [bits, out.columns, a.columns, a_row, a_column, b_row, b_column];
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            self.launch(c"add_product", out, &[a, b], &values, move |row, column| {
                let sum: f32 = (0..a.columns).map(|k| *a.at(row, k) * *b.at(k, column)).sum();
                *out.at(row, column) += scale * sum;
            })
        }
    }

    /// `out += scale * a`
    pub unsafe fn add_scaled(&self, out: Matrix, a: Matrix, scale: f32) -> Outcome<()> {
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            self.launch(c"add_scaled", out, &[a], &[scale.to_bits().into()], move |row, column| {
                *out.at(row, column) += scale * *a.at(row, column);
            })
        }
    }

    /// Zeroes `out` wherever `a` is not positive.
    pub unsafe fn gate(&self, out: Matrix, a: Matrix) -> Outcome<()> {
        // SAFETY: the caller vouches for the matrices.
        unsafe {
            self.launch(c"gate", out, &[a], &[], move |row, column| {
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
        inputs: &[Matrix],
        values: &[u64],
        on_host: impl Fn(u64, u64) + Send + 'static,
    ) -> Outcome<()> {
        let count = out.rows * out.columns;
        match &self.code {
            Code::Host => {
                let job = move || (0..count).for_each(|index| on_host(index / out.columns, index % out.columns));
                Ok(self.stream.run_on_host(job)?)
            }
            Code::Cuda(module) => {
                let inputs: Vec<_> = inputs.iter().map(|input| input.address).collect();
                // SAFETY: every kernel takes these two parameters, its inputs and then its values.
                unsafe {
                    module.launch(name, count, &mut [&[out.address, count], &inputs[..], values].concat(), &self.stream)
                }
            }
            #[cfg(feature = "opencl")]
            Code::OpenCl(program) => {
                let buffer = |of: &Matrix| self.stream.device().cl_mem_at(of.address, 4 * of.rows * of.columns);
                let buffers = [out].iter().chain(inputs).map(buffer).collect::<Result<Vec<_>, _>>()?;
                // SAFETY: every kernel takes its matrices and then its values.
                unsafe { program.launch(name.to_str()?, count as usize, &buffers, values, &self.stream) }
            }
        }
    }
}
