//! Typed buffers, on real memory and on the simulator.

use crate::rig::*;
use ebbflow::{Buffer, Device, Error};

fn on_host_and_sim(test: fn(&Device)) {
    without_hanging(move || test(&Device::host()));
    on_sim(move |sim| test(sim.device()));
}

#[test]
fn values_come_back_as_they_went_in() {
    on_host_and_sim(|device| {
        let (pool, [stream]) = (pool(device, ""), streams(device));
        for len in [0, 1, 1000, 300_001] {
            let values: Vec<u32> = (0..len).collect();
            let buffer = Buffer::from_slice(&pool, &values, &stream).unwrap();
            assert_eq!((buffer.len(), pool.stats().live_bytes), (values.len(), 4 * u64::from(len)));
            assert!(buffer.to_vec().unwrap() == values);
        }
    });
}

#[test]
fn a_zeroed_buffer_is_zero_to_its_last_byte_in_reused_memory() {
    on_host_and_sim(|device| {
        let (pool, [stream], len) = (pool(device, ""), streams(device), MIB as usize + 3);
        let address = Buffer::from_slice(&pool, &vec![0xFFu8; len], &stream).unwrap().address();
        let zeros = Buffer::<u8>::zeroed(&pool, len, &stream).unwrap();
        assert_eq!(zeros.address(), address);
        assert!(zeros.to_vec().unwrap() == vec![0; len]);
    });
}

#[test]
fn copies_and_moves_between_streams_keep_their_order() {
    on_host_and_sim(|device| {
        let (pool, [first, second, third]) = (pool(device, ""), streams(device));
        let [mut source, mut target] = [&first, &second].map(|on| Buffer::<u8>::zeroed(&pool, 1 << 20, on).unwrap());
        source.fill_bytes(1).unwrap();
        target.copy_from(&source).unwrap();
        source.fill_bytes(2).unwrap();
        target.move_to(&third).unwrap();
        assert_eq!(target.stream().raw(), third.raw());
        assert!(target.to_vec().unwrap() == vec![1; 1 << 20] && source.to_vec().unwrap() == vec![2; 1 << 20]);
    });
}

#[test]
fn a_copy_of_the_wrong_length_is_refused_and_changes_nothing() {
    on_host_and_sim(|device| {
        let (pool, [stream]) = (pool(device, ""), streams(device));
        let mut buffer = Buffer::from_slice(&pool, &[1, 2, 3], &stream).unwrap();
        let longer = Buffer::zeroed(&pool, 4, &stream).unwrap();
        for result in [buffer.copy_from(&longer), buffer.copy_from_slice(&[0; 2]), buffer.copy_to_slice(&mut [0; 4])] {
            assert!(matches!(result, Err(Error::InvalidArgument(_))));
        }
        assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3]);
    });
}

#[test]
fn a_buffer_keeps_its_dropped_pool_alive() {
    on_host_and_sim(|device| {
        let (pool, [stream]) = (pool(device, ""), streams(device));
        let mut buffer = Buffer::<u8>::zeroed(&pool, 3, &stream).unwrap();
        drop(pool.alloc(64 * MIB, &stream).unwrap());
        stream.synchronize().unwrap();
        drop((pool, stream));
        assert_eq!(device.stats().held_bytes, 2 * MIB, "what is free goes at once");

        buffer.fill_bytes(7).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [7; 3]);
        buffer.fill_bytes(8).unwrap();
        drop(buffer);
        assert_eq!(device.stats().held_bytes, 0);
    });
}
