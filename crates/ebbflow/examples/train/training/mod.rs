//! Fits `y = relu(x · first) · second` to a curve by gradient descent.

mod cuda;
mod kernels;
#[cfg(feature = "opencl")]
pub mod opencl;
mod reference;

use ebbflow::{Buffer, Config, Device, HostPool, Pool, Synced};
use kernels::{Kernels, Matrix};

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const BATCH: usize = 64;
/// The last input is always 1, which gives the hidden layer its biases.
const INPUTS: usize = 4;
const HIDDEN: usize = 32;
const STEPS: usize = 201;
const RATE: f32 = 0.2 / BATCH as f32;

pub struct Report {
    pub losses: Vec<f32>,
    pub expected: Vec<f32>,
    /// How far the final weights are from those of plain Rust.
    weight_error: f32,
}

impl Report {
    pub fn check(&self) {
        assert!(self.losses[STEPS - 1] < self.losses[0] / 5.0, "the loss did not fall: {:?}", self.losses);
        for (loss, expected) in self.losses.iter().zip(&self.expected) {
            assert!((loss - expected).abs() <= 1e-3 * expected, "the loss is {loss}, not {expected}");
        }
        assert!(self.weight_error < 1e-3, "a weight is off by {}", self.weight_error);
    }
}

/// Repeatable values between `-scale` and `scale`.
fn noise(seed: usize, len: usize, scale: f32) -> Vec<f32> {
    let mut state = seed as u64;
    let next = || {
        state = state.wrapping_add(0x9E37_79B9).wrapping_mul(0x2545_F491_4F6C_DD1D).rotate_left(29);
        ((state >> 40) as f32 / (1 << 23) as f32 - 1.0) * scale
    };
    std::iter::repeat_with(next).take(len).collect()
}

/// The inputs and targets of one step.
fn batch(step: usize) -> (Vec<f32>, Vec<f32>) {
    let mut inputs = noise(100 + step, BATCH * INPUTS, 1.0);
    inputs.chunks_mut(INPUTS).for_each(|row| row[INPUTS - 1] = 1.0);
    let targets = inputs.chunks(INPUTS).map(|row| row[0].abs() + 0.5 * row[1] - row[2]).collect();
    (inputs, targets)
}

fn first_weights() -> [Vec<f32>; 2] {
    [noise(1, INPUTS * HIDDEN, 0.5), noise(2, HIDDEN, 0.2)]
}

pub fn run(device: &Device) -> Outcome<Report> {
    let (pool, host) = (Pool::new(device)?, HostPool::pinned(device, &Config::default())?.or_pageable());
    let (stream, loader) = (device.create_stream()?, device.create_stream()?);
    let kernels = Kernels::new(&stream)?;

    let (mut inputs, mut targets) = (Synced::new(&host, BATCH * INPUTS)?, Synced::new(&host, BATCH)?);
    let mut weights = [Synced::new(&host, INPUTS * HIDDEN)?, Synced::new(&host, HIDDEN)?];
    for (layer, values) in weights.iter_mut().zip(first_weights()) {
        layer.overwrite(..)?.copy_from_slice(&values);
    }
    let gradients = [Buffer::<f32>::zeroed(&pool, INPUTS * HIDDEN, &stream)?, Buffer::zeroed(&pool, HIDDEN, &stream)?];
    let mut losses = Synced::<f32>::new(&host, STEPS)?;

    for step in 0..STEPS {
        // These wait for the last step's uploads, but not for its kernels.
        let (x, y) = batch(step);
        for (data, values) in [(&mut inputs, x), (&mut targets, y)] {
            data.overwrite(..)?.copy_from_slice(&values);
            data.prefetch_to_device(.., &pool, &loader)?;
        }

        let [first, second] = &mut weights;
        let (first, second) = (first.write_on(.., &pool, &stream)?, second.write_on(.., &pool, &stream)?);
        let (x, y) = (inputs.read_on(.., &pool, &stream)?, targets.read_on(.., &pool, &stream)?);
        let loss = losses.write_on(step..=step, &pool, &stream)?;
        // Freed at the end of the step, while their kernels may still be queued.
        let temporary = |len| Buffer::<f32>::zeroed(&pool, len, &stream);
        let (hidden, back, error) = (temporary(BATCH * HIDDEN)?, temporary(BATCH * HIDDEN)?, temporary(BATCH)?);

        let (w1, g1) =
            (Matrix::new(first.address(), INPUTS, HIDDEN), Matrix::new(gradients[0].address(), INPUTS, HIDDEN));
        let (w2, g2) = (Matrix::new(second.address(), HIDDEN, 1), Matrix::new(gradients[1].address(), HIDDEN, 1));
        let (x, y) = (Matrix::new(x.address(), BATCH, INPUTS), Matrix::new(y.address(), BATCH, 1));
        let (h, dh) = (Matrix::new(hidden.address(), BATCH, HIDDEN), Matrix::new(back.address(), BATCH, HIDDEN));
        let e = Matrix::new(error.address(), BATCH, 1);

        // SAFETY: each matrix is all of a guard or buffer of `stream`, and only those open for writing are written.
        unsafe {
            stream.fill_many(&gradients.each_ref().map(|each| (each.address(), 4 * each.len() as u64)), 0)?;
            kernels.add_product(h, x, w1, 1.0)?;
            kernels.gate(h, h)?;
            kernels.add_product(e, h, w2, 1.0)?;
            kernels.add_scaled(e, y, -1.0)?;
            kernels.add_product(Matrix::new(loss.address(), 1, 1), e.transposed(), e, 1.0 / BATCH as f32)?;

            kernels.add_product(g2, h.transposed(), e, 1.0)?;
            kernels.add_product(dh, e, w2.transposed(), 1.0)?;
            kernels.gate(dh, h)?;
            kernels.add_product(g1, x.transposed(), dh, 1.0)?;
            kernels.add_scaled(w1, g1, -RATE)?;
            kernels.add_scaled(w2, g2, -RATE)?;
        }
    }

    let (expected, expected_weights) = reference::train();
    let mut weight_error = 0f32;
    for (layer, expected) in weights.iter().zip(expected_weights) {
        weight_error = layer.read(..)?.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(weight_error, f32::max);
        assert_eq!(layer.stats().transfers, 2, "weights go up once and come down once");
    }
    Ok(Report { losses: losses.read(..)?.to_vec(), expected, weight_error })
}
