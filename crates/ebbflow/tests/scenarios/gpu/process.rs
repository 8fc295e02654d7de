//! Exit and fork with the real driver loaded.

use crate::process::{fork_early_and_late, in_own_processes, leave_with_work_queued};
use ebbflow::Device;

fn open() -> Device {
    Device::cuda(0).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn exit_with_live_blocks_and_queued_work_is_quiet() {
    in_own_processes("gpu::process::exit_with_live_blocks_and_queued_work_is_quiet", 4, |run| {
        leave_with_work_queued(open, run);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_forked_child_gets_errors_and_leaves_the_parents_memory_alone() {
    in_own_processes("gpu::process::a_forked_child_gets_errors_and_leaves_the_parents_memory_alone", 1, |_| {
        fork_early_and_late(open, 3);
    });
}
