//! The OpenCL backend as a program with kernels of its own sees it. These run on the first OpenCL device, and fail
//! if there is none.
#![cfg(feature = "opencl")]

mod buffers;
mod caller;
mod lifetime;
mod memory;
#[cfg(unix)]
#[allow(dead_code)]
#[path = "../scenarios/process.rs"]
mod process;
mod queues;
#[allow(dead_code, reason = "shared with the scenarios")]
#[path = "../scenarios/rig.rs"]
mod rig;
#[path = "../../examples/train/training/mod.rs"]
mod training;

#[test]
fn a_network_trains_on_opencl() {
    training::run(&caller::device()).unwrap().check();
}
