//! Running out. The device is filled, so this has a process to itself.
#![cfg(unix)]

use crate::caller::*;
use crate::process::in_own_processes;
use crate::rig::*;
use ebbflow::{Cause, Error};

#[test]
fn too_large_and_out_of_memory_are_distinct_and_raised_at_once() {
    in_own_processes("memory::too_large_and_out_of_memory_are_distinct_and_raised_at_once", 1, |_| {
        // SAFETY: no other thread is at work. It makes PoCL's device 4 GiB, with buffers of up to 1 GiB.
        unsafe { std::env::set_var("POCL_MEMORY_LIMIT", "4") };
        let device = device();
        let (info, pool, [stream]) = (device.info(), pool(&device, ""), streams(&device));
        let too_large = pool.alloc(info.largest_block + 1, &stream);
        assert!(matches!(too_large, Err(Error::TooLarge { largest, .. }) if largest == info.largest_block));

        let mut blocks = Vec::new();
        let [first, _] = [info.largest_block, info.largest_block / 64].map(|len| {
            blocks.extend(std::iter::from_fn(|| pool.alloc(len, &stream).ok()).take(1000));
            refused(pool.alloc(len, &stream))
        });
        assert_eq!(first.cause, Cause::DeviceFull, "{first}");
        let held = pool.stats().held_bytes;
        assert!((info.total_memory / 2..=info.total_memory).contains(&held), "{held}");
        assert!(device.free_memory().unwrap() <= info.total_memory - held);

        // What was granted is really there, to its last byte.
        let ends: Vec<_> = blocks.iter().map(|block| (block.address() + block.len() - 1, 1)).collect();
        let mut bytes = vec![0u8; ends.len()];
        // SAFETY: each byte is within a block or the vector, which last until the stream is done.
        unsafe {
            stream.fill_many(&ends, 7).unwrap();
            ends.iter().zip(&mut bytes).for_each(|(end, byte)| stream.download(byte, end.0, 1).unwrap());
        }
        stream.synchronize().unwrap();
        assert_eq!(bytes, vec![7; ends.len()]);

        blocks.clear();
        pool.trim().unwrap();
        assert_eq!(device.free_memory().unwrap(), info.total_memory);
        pool.alloc(info.largest_block, &stream).unwrap();
    });
}
