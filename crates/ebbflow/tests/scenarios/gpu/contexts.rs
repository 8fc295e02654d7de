//! The pool leaves each thread's context as it found it.

use super::driver::{context, create_context, destroy_context, fill, holds, open, set_context};
use crate::rig::{MIB, pool, streams};
use ebbflow::{Buffer, Device, Error};

#[test]
#[ignore = "needs a GPU"]
fn a_thread_with_no_context_can_free_trim_and_allocate_and_still_has_none() {
    let device = open();
    for settings in ["", "mode=chunks"] {
        let (pool, [stream]) = (pool(&device, settings), streams(&device));
        let block = pool.alloc(64 * MIB, &stream).unwrap();
        fill(&stream, &block, 1);
        let thread = std::thread::spawn(move || {
            drop(block);
            assert_eq!((pool.trim().unwrap(), context()), (64 * MIB, 0));
            assert_eq!(Buffer::from_slice(&pool, &[1, 2], &stream).unwrap().to_vec().unwrap(), [1, 2]);
            drop((pool, stream));
            assert_eq!(context(), 0);
        });
        thread.join().unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_pool_works_in_the_callers_own_context_whichever_is_current() {
    let primary = open();
    let thread = std::thread::spawn(move || {
        // SAFETY: there is no context, so nothing is made.
        assert!(matches!(unsafe { Device::cuda_current() }, Err(Error::InvalidArgument(_))));
        let own = create_context();
        // SAFETY: the context is destroyed last.
        let device = unsafe { Device::cuda_current() }.unwrap();
        assert_ne!(device, primary);
        // SAFETY: as above.
        assert_eq!(unsafe { Device::cuda_current() }.unwrap(), device);
        for settings in ["", "mode=chunks"] {
            let (pool, [stream]) = (pool(&device, settings), streams(&device));
            let block = pool.alloc(8 * MIB, &stream).unwrap();
            fill(&stream, &block, 1);
            assert!(holds(&block, 1));

            open();
            let other = context();
            assert_eq!(Buffer::from_slice(&pool, &[1, 2], &stream).unwrap().to_vec().unwrap(), [1, 2]);
            drop((block, pool, stream));
            assert_eq!((context(), device.stats().held_bytes), (other, 0));
            set_context(own);
        }
        drop(device);
        destroy_context(own);
    });
    thread.join().unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn the_primary_context_is_one_device_however_it_is_found() {
    let primary = open();
    // SAFETY: the primary context is never released.
    assert_eq!(unsafe { Device::cuda_current() }.unwrap(), primary);
}
