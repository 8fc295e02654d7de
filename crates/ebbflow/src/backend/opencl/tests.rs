//! The rules for NVIDIA's driver, on any driver.

use super::sub_buffers::MOST_KEPT;
use super::{api, chunks, private_device};
use crate::{Config, Error, Pool};
use opencl3::memory::release_mem_object;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

fn pool() -> Pool {
    Pool::with_config(&private_device(true).unwrap(), &Config::default()).unwrap()
}

#[test]
fn a_sub_buffer_waits_for_queued_work_to_let_go_of_one_that_it_overlaps() {
    let pool = pool();
    let (stream, ran) = (pool.device().default_stream(), Arc::new(AtomicBool::new(false)));
    let (block, running) = (pool.alloc(1000, &stream).unwrap(), ran.clone());
    // Not every driver's commands keep their sub-buffers alive, so a job stands in for one that does.
    let retained = block.cl_mem().unwrap().into_raw().unwrap().expose_provenance();
    let job = move || {
        std::thread::sleep(Duration::from_millis(100));
        running.store(true, Relaxed);
        // SAFETY: the reference is ours.
        unsafe { release_mem_object(api::raw(retained)) }.unwrap();
    };
    stream.run_on_host(job).unwrap();
    drop(block);
    pool.alloc(2000, &stream).unwrap().cl_mem().unwrap();
    assert!(ran.load(Relaxed));
}

#[test]
fn overlapping_one_that_is_held_is_an_error_until_it_is_released() {
    let pool = pool();
    let block = pool.alloc(1000, &pool.device().default_stream()).unwrap();
    let (whole, part) = (block.cl_mem().unwrap(), || chunks::sub_buffer(block.address(), 10));
    assert!(matches!(part(), Err(Error::Unsupported(_))));
    pool.device().cl_mem_at(block.address(), 10).unwrap();
    let retained = whole.into_raw().unwrap();
    assert!(matches!(part(), Err(Error::Unsupported(_))));
    // SAFETY: the reference is ours.
    unsafe { release_mem_object(retained) }.unwrap();
    part().unwrap();
}

#[test]
fn only_so_many_sub_buffers_are_kept() {
    let pool = pool();
    let step = pool.device().info().alignment;
    let block = pool.alloc(2 * MOST_KEPT as u64 * step, &pool.device().default_stream()).unwrap();
    let make = |index| Arc::downgrade(&chunks::sub_buffer(block.address() + index * step, 1).unwrap());
    let made: Vec<_> = (0..2 * MOST_KEPT as u64).map(make).collect();
    assert!((1..=MOST_KEPT).contains(&made.iter().filter(|buffer| buffer.strong_count() > 0).count()));
}
