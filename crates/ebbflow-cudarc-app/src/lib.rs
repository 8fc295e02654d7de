//! Matrix products by cuBLAS on pool memory, replayed from a graph.

use cudarc::cublas::sys::cublasOperation_t::CUBLAS_OP_N;
use cudarc::cublas::{CudaBlas, Gemm, GemmConfig};
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};
use ebbflow::cudarc::Graph;
use ebbflow::{Buffer, Pool};
use std::sync::Arc;

/// Any of the three libraries' errors.
pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Sets `c` to `a` times `b`. All are square, and stored column by column.
pub fn multiply(
    blas: &CudaBlas,
    a: &impl DevicePtr<f32>,
    b: &impl DevicePtr<f32>,
    c: &mut impl DevicePtrMut<f32>,
) -> Result<()> {
    let (len, side) = (c.len(), c.len().isqrt());
    if [a.len(), b.len(), side * side] != [len; 3] {
        return Err("the matrices are not squares of one size".into());
    }
    let (n, transa, transb) = (side.try_into()?, CUBLAS_OP_N, CUBLAS_OP_N);
    let config = GemmConfig { transa, transb, m: n, n, k: n, alpha: 1.0, lda: n, ldb: n, beta: 0.0, ldc: n };
    // SAFETY: each matrix has the size that the configuration says.
    Ok(unsafe { blas.gemm(config, a, b, c) }?)
}

/// Cubes square matrices of one size, all with the same graph.
pub fn cubes(pool: &Pool, stream: &Arc<CudaStream>, matrices: &[Vec<f32>]) -> Result<Vec<Vec<f32>>> {
    let (blas, ours) = (CudaBlas::new(stream.clone())?, ebbflow::cudarc::stream(stream)?);
    let mut input = Buffer::zeroed(pool, matrices.first().map_or(1, Vec::len), &ours)?;
    let cube = |input: &Buffer<f32>| -> Result<Buffer<f32>> {
        let (mut square, mut cube) =
            (Buffer::zeroed(pool, input.len(), &ours)?, Buffer::zeroed(pool, input.len(), &ours)?);
        let input = input.lend(stream)?;
        multiply(&blas, &input, &input, &mut square.lend_mut(stream)?)?;
        multiply(&blas, &square.lend(stream)?, &input, &mut cube.lend_mut(stream)?)?;
        Ok(cube)
    };
    // cuBLAS sets itself up on first use, which a capture does not allow.
    cube(&input)?;
    let (graph, output) = Graph::capture(&pool.arena()?, stream, || cube(&input))?;

    let replay = |matrix: &Vec<f32>| {
        input.copy_from_slice(matrix)?;
        // SAFETY: the input and the cuBLAS handle are alive and on this stream, and the arena has no other graph.
        unsafe { graph.launch() }?;
        Ok(output.to_vec()?)
    };
    matrices.iter().map(replay).collect()
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/cudarc.md")]
struct Manual;
