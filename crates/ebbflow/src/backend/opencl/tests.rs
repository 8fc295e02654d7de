//! The rules for NVIDIA's driver, on any driver.

use super::sub_buffers::MOST_KEPT;
use super::{chunks, private_device};
use crate::{Config, Error, Pool};
use opencl3::command_queue::enqueue_fill_buffer;
use opencl3::event::Event;
use opencl3::memory::release_mem_object;
use std::ptr::{from_ref, null};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

fn pool() -> Pool {
    Pool::with_config(&private_device(true).unwrap(), &Config::default()).unwrap()
}

#[test]
fn a_sub_buffer_waits_for_the_commands_on_one_that_it_overlaps() {
    let pool = pool();
    let (stream, ran) = (pool.device().default_stream(), Arc::new(AtomicBool::new(false)));
    let (block, running) = (pool.alloc(1000, &stream).unwrap(), ran.clone());
    stream.run_on_host(|| std::thread::sleep(Duration::from_millis(100))).unwrap();
    stream.run_on_host(move || running.store(true, Relaxed)).unwrap();
    let (queue, mem) = (stream.cl_queue().unwrap(), block.cl_mem().unwrap());
    // SAFETY: within the block, and on its stream.
    Event::new(unsafe { enqueue_fill_buffer(queue, mem.raw(), from_ref(&1u8).cast(), 1, 0, 9, 0, null()) }.unwrap());
    drop(mem);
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
    assert_eq!(made.iter().filter(|buffer| buffer.strong_count() > 0).count(), MOST_KEPT);
}
