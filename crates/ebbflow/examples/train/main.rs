//! Trains a small network on ebbflow's memory, and checks it against plain Rust.
//!
//! `cargo run --example train -- [host|cuda|opencl]`

mod training;

use ebbflow::Device;

fn main() -> training::Outcome<()> {
    let device = match std::env::args().nth(1).as_deref() {
        None => Device::auto(),
        Some("host") => Device::host(),
        Some("cuda") => Device::cuda(0)?,
        #[cfg(feature = "opencl")]
        Some("opencl") => Device::opencl(0)?,
        Some(other) => return Err(format!("{other:?} is not host, cuda or opencl").into()),
    };
    let report = training::run(&device)?;
    for (step, (loss, expected)) in report.losses.iter().zip(&report.expected).enumerate().step_by(20) {
        println!("step {step:3}: loss {loss:.6} on {device:?}, {expected:.6} in plain Rust");
    }
    report.check();
    Ok(())
}
