//! cuBLAS on pool memory.

use crate::rig::*;
use cudarc::cublas::CudaBlas;
use ebbflow::{Buffer, Synced};
use ebbflow_cudarc_app::{cubes, multiply};

const SIDE: usize = 96;

/// Small whole numbers, so that products are exact.
fn matrix(seed: usize) -> Vec<f32> {
    (0..SIDE * SIDE).map(|at| ((at * at / 7 + at * seed + seed) % 5) as f32 - 2.0).collect()
}

fn product(a: &[f32], b: &[f32]) -> Vec<f32> {
    (0..a.len()).map(|at| (0..SIDE).map(|k| a[k * SIDE + at % SIDE] * b[at / SIDE * SIDE + k]).sum()).collect()
}

#[test]
#[ignore = "needs a GPU"]
fn products_are_replayed_from_a_graph() {
    let (rig, matrices) = (Rig::new(""), [1, 2, 3].map(matrix));
    let expected = matrices.each_ref().map(|matrix| product(&product(matrix, matrix), matrix));
    assert!(expected[0] != expected[1] && cubes(&rig.pool, &rig.stream, &matrices).unwrap() == expected);
    rig.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn a_product_on_another_stream_takes_buffers_and_synced_guards() {
    let (rig, [left, right]) = (Rig::new(""), [1, 2].map(matrix));
    let (other, pool) = (rig.context.new_stream().unwrap(), &rig.pool);
    let (blas, a) = (CudaBlas::new(other.clone()).unwrap(), Buffer::from_slice(pool, &left, &rig.ours).unwrap());
    let [mut b, mut c] = [0; 2].map(|_| Synced::<f32>::new(&rig.host_pool(), SIDE * SIDE).unwrap());
    b.write(..).unwrap().copy_from_slice(&right);
    stall(&other);
    let (factor, mut out) = (b.lend(.., pool, &other).unwrap(), c.lend_to_overwrite(.., pool, &other).unwrap());
    multiply(&blas, &a.lend(&other).unwrap(), &factor, &mut out).unwrap();
    drop(out);
    assert!(*c.read(..).unwrap() == product(&left, &right));
}
