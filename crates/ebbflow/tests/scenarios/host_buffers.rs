//! Copies between the host and a device.

use crate::host_pools::pinned;
use crate::rig::{KIB, MIB, on_sim, pool, sim_with, streams, without_hanging};
use ebbflow::sim::{Call, Failure};
use ebbflow::{Buffer, Device, Error, HostBuffer, Stream};

/// `stall` holds a stream back for a while, or until the host waits for it.
pub fn an_upload_sees_no_later_change(device: &Device, stall: impl Fn(&Stream)) {
    let (pool, host, [stream]) = (pool(device, ""), pinned(device, ""), streams(device));
    for len in [40_000, 64 * MIB as usize] {
        let mut targets = [(); 2].map(|()| Buffer::<u8>::zeroed(&pool, len, &stream).unwrap());
        let [mut changed, mut dropped] = [(); 2].map(|()| HostBuffer::from_slice(&host, &vec![1; len]).unwrap());
        stall(&stream);
        targets[0].upload(&mut changed).unwrap();
        targets[1].upload(&mut dropped).unwrap();
        drop(dropped);
        let _next = HostBuffer::from_slice(&host, &vec![3u8; len]).unwrap();
        changed.as_mut_slice().unwrap().fill(2);
        assert!(targets.iter().all(|target| target.to_vec().unwrap() == vec![1; len]));
    }
}

#[test]
fn a_host_buffer_is_not_changed_or_reused_during_an_upload() {
    on_sim(|sim| an_upload_sees_no_later_change(sim.device(), |_| ()));
}

#[test]
fn slices_wait_only_for_transfers_that_conflict() {
    on_sim(|sim| {
        let (pool, host, [first, second]) = (pool(sim.device(), ""), pinned(sim.device(), ""), streams(sim.device()));
        let mut values = HostBuffer::from_slice(&host, &[1u32; 5]).unwrap();
        let [mut early, mut late] = [(); 2].map(|()| Buffer::zeroed(&pool, 5, &second).unwrap());
        let other = Buffer::from_slice(&pool, &[2; 5], &first).unwrap();
        early.upload(&mut values).unwrap();
        assert_eq!(values.try_as_slice().unwrap(), Some(&[1; 5][..]));
        assert_eq!(values.try_as_mut_slice().unwrap(), None);
        other.download(&mut values).unwrap();
        assert_eq!(values.try_as_slice().unwrap(), None);
        late.upload(&mut values).unwrap();
        assert_eq!((late.to_vec().unwrap(), early.to_vec().unwrap()), (vec![2; 5], vec![1; 5]));
        assert_eq!(values.try_as_mut_slice().unwrap().unwrap(), [2; 5]);

        assert!(matches!(early.upload(&mut HostBuffer::zeroed(&host, 4).unwrap()), Err(Error::InvalidArgument(_))));
        sim.begin_capture(&second);
        assert!(matches!(early.download(&mut values), Err(Error::Capturing(_))));
        sim.end_capture(&second);
    });
}

#[test]
fn a_host_buffer_carries_values_from_one_device_to_another() {
    on_sim(|sim| {
        let (here, there) = (sim.device(), &Device::host());
        let mut values = HostBuffer::zeroed(&pinned(here, ""), 3).unwrap();
        let source = Buffer::from_slice(&pool(here, ""), &[1u8, 2, 3], &here.default_stream()).unwrap();
        let mut target = Buffer::zeroed(&pool(there, ""), 3, &there.default_stream()).unwrap();
        source.download(&mut values).unwrap();
        target.upload(&mut values).unwrap();
        assert_eq!(target.to_vec().unwrap(), [1, 2, 3]);
    });
}

#[test]
fn dropping_a_pool_during_an_upload_neither_blocks_nor_frees_early() {
    without_hanging(|| {
        let sim = sim_with(|_| ());
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let (mut target, stall) = (Buffer::zeroed(&pool, 9, &stream).unwrap(), sim.stall(&stream));
        target.upload(&mut HostBuffer::from_slice(&pinned(sim.device(), ""), &[7u8; 9]).unwrap()).unwrap();
        assert_eq!(sim.usage().pinned, 2 * MIB);
        drop(stall);
        assert_eq!(target.to_vec().unwrap(), [7; 9]);
        while sim.usage().pinned > 0 {
            std::thread::yield_now();
        }
    });
}

#[test]
fn a_transfer_whose_end_is_unknown_keeps_the_memory_out_of_reach() {
    let sim = sim_with(|_| ());
    let (pool, host, [stream]) = (pool(sim.device(), ""), pinned(sim.device(), ""), streams(sim.device()));
    let (source, mut values) =
        (Buffer::<u8>::zeroed(&pool, 9, &stream).unwrap(), HostBuffer::zeroed(&host, 9).unwrap());
    sim.fail_after(Some(Call::Record), 0, Failure::Lost);
    assert!(source.download(&mut values).is_err() && values.as_slice().is_err() && values.as_mut_slice().is_err());
    drop(values);
    assert_eq!(host.stats().live_bytes, 9);
}

#[test]
fn pageable_copies_pin_a_fixed_amount_and_survive_failures() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let values: Vec<u32> = (0..20 * MIB as u32).collect();
        sim.fail_after(Some(Call::Pin), 0, Failure::Error);
        let mut buffer = Buffer::from_slice(&pool, &values, &stream).unwrap();
        assert_eq!(sim.usage().pinned, 0);
        for call in [Call::Work, Call::Record, Call::WaitOnHost] {
            sim.fail_after(Some(call), 5, Failure::Error);
            assert!(matches!(buffer.copy_from_slice(&values), Err(Error::Driver(_))));
        }
        buffer.fill(0).unwrap();
        buffer.copy_from_slice(&values).unwrap();
        assert!(buffer.to_vec().unwrap() == values);
        assert_eq!(sim.usage().pinned, 32 * MIB);
    });
}

#[test]
fn more_short_slices_than_the_staging_holds_arrive_whole() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams::<1>(sim.device()));
        let values: Vec<_> = (0..48).map(|index| vec![index as u8; 2 * MIB as usize - index * 40_001]).collect();
        let mut buffers: Vec<_> =
            values.iter().map(|values| Buffer::zeroed(&pool, values.len(), &stream).unwrap()).collect();
        Buffer::copy_many_from_slices(buffers.iter_mut().zip(values.iter().map(Vec::as_slice))).unwrap();
        assert!(buffers.iter().zip(&values).all(|(buffer, values)| buffer.to_vec().unwrap() == *values));
    });
}

#[test]
fn many_slices_go_to_buffers_on_several_streams() {
    on_sim(|sim| {
        let (pool, both) = (pool(sim.device(), ""), streams::<2>(sim.device()));
        let values: Vec<_> = (0..100).map(|index| vec![index as u16; index * KIB as usize / 7]).collect();
        let buffer = |(values, stream): (&Vec<_>, _)| Buffer::zeroed(&pool, values.len(), stream).unwrap();
        let mut buffers: Vec<_> = values.iter().zip(both.iter().cycle()).map(buffer).collect();
        Buffer::copy_many_from_slices(buffers.iter_mut().zip(values.iter().map(Vec::as_slice))).unwrap();
        let mismatched = buffers.iter_mut().zip(values.iter().rev().map(Vec::as_slice));
        assert!(matches!(Buffer::copy_many_from_slices(mismatched), Err(Error::InvalidArgument(_))));
        assert!(buffers.iter().zip(&values).all(|(buffer, values)| buffer.to_vec().unwrap() == *values));
    });
}
