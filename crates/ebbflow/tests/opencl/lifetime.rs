//! No driver, exit and fork.
#![cfg(unix)]

use crate::caller::device;
use crate::process::*;
use ebbflow::{Device, Error};

#[test]
fn having_no_platform_is_an_error_that_says_so() {
    in_own_processes("lifetime::having_no_platform_is_an_error_that_says_so", 1, |_| {
        // SAFETY: no other thread is at work.
        unsafe {
            std::env::set_var("OCL_ICD_VENDORS", "/no/such/drivers");
            std::env::remove_var("OCL_ICD_FILENAMES");
        }
        assert!(matches!(Device::opencl_count(), Err(Error::Unavailable(reason)) if reason.starts_with("no OpenCL")));
        assert!(matches!(Device::opencl(0), Err(Error::Unavailable(_))));
    });
}

#[test]
fn exit_with_queued_work_is_quiet() {
    in_own_processes("lifetime::exit_with_queued_work_is_quiet", 6, |run| leave_with_work_queued(device, run));
}

#[test]
fn a_forked_child_gets_errors() {
    in_own_processes("lifetime::a_forked_child_gets_errors", 1, |_| fork_early_and_late(device, 10));
}
