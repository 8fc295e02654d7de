//! Exit and fork with the real driver loaded.

use crate::process::{EXITS, fork_early_and_late, in_own_processes, leave_with_work_queued};
use ebbflow::Device;

fn open() -> Device {
    Device::cuda(0).unwrap()
}

#[test]
#[ignore = "needs a GPU"]
fn exit_with_live_blocks_and_queued_work_is_quiet() {
    // A real context takes about a second to make.
    let runs = if std::env::var_os("EBBFLOW_STANDIN").is_some() { EXITS } else { 4 };
    in_own_processes("gpu::process::exit_with_live_blocks_and_queued_work_is_quiet", runs, |run| {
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
