//! The same training in plain Rust.

use super::{BATCH, HIDDEN, INPUTS, RATE, STEPS, batch, first_weights};

/// Each step's loss, and the final weights.
pub fn train() -> (Vec<f32>, [Vec<f32>; 2]) {
    let [mut first, mut second] = first_weights();
    let mut losses = Vec::new();
    for (inputs, targets) in (0..STEPS).map(batch) {
        let (mut loss, mut first_gradient, mut second_gradient) = (0.0, [0.0; INPUTS * HIDDEN], [0.0; HIDDEN]);
        for (x, y) in inputs.chunks(INPUTS).zip(targets) {
            let unit = |j| (0..INPUTS).map(|i| x[i] * first[i * HIDDEN + j]).sum::<f32>().max(0.0);
            let hidden: [f32; HIDDEN] = std::array::from_fn(unit);
            let error = hidden.iter().zip(&second).map(|(h, w)| h * w).sum::<f32>() - y;
            loss += error * error;
            for j in (0..HIDDEN).filter(|&j| hidden[j] > 0.0) {
                second_gradient[j] += hidden[j] * error;
                (0..INPUTS).for_each(|i| first_gradient[i * HIDDEN + j] += x[i] * (error * second[j]));
            }
        }
        first.iter_mut().zip(first_gradient).for_each(|(weight, gradient)| *weight -= RATE * gradient);
        second.iter_mut().zip(second_gradient).for_each(|(weight, gradient)| *weight -= RATE * gradient);
        losses.push(loss / BATCH as f32);
    }
    (losses, [first, second])
}
