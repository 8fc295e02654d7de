//! Synced buffers, workspaces and awaited fences, through the public interface.

mod awaiting;
mod compaction;
mod copying;
mod crowd;
mod ordering;
mod placing;
mod pressure;
mod programs;
mod rig;
mod spilling;
#[path = "../../examples/train/training/mod.rs"]
mod training;
mod workspace;

use ebbflow::Device;

#[test]
fn a_network_trains_on_the_host() {
    training::run(&Device::host()).unwrap().check();
}

#[test]
#[ignore = "needs a GPU"]
fn a_network_trains_on_cuda() {
    training::run(&Device::cuda(0).unwrap()).unwrap().check();
}
