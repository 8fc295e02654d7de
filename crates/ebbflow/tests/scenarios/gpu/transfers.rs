//! Real pinning, fills and copies.

use super::driver::{Graph, create_context, destroy_context, open, range_holds, stall};
use crate::host_pools::pinned;
use crate::rig::{GIB, MIB, pool, streams};
use crate::{fills, host_buffers};
use ebbflow::{Buffer, Device, HostBuffer, Stream};

#[test]
#[ignore = "needs a GPU"]
fn a_host_buffer_is_not_changed_or_reused_during_an_upload() {
    host_buffers::an_upload_sees_no_later_change(&open(), stall);
}

#[test]
#[ignore = "needs a GPU"]
fn zeroing_covers_the_tail_and_does_not_block() {
    fills::zeroing_is_whole_and_in_stream_order(&open(), |stream| {
        let (gate, opened) = std::sync::mpsc::channel::<()>();
        stream.run_on_host(move || assert!(opened.recv().is_err())).unwrap();
        gate
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_block_of_a_large_pinned_pool_can_be_copied_whole() {
    let device = open();
    let (pool, [stream]) = (pool(&device, ""), streams(&device));
    let host = std::thread::scope(|scope| {
        let pinning = scope.spawn(|| pinned(&device, "reserve=2GiB"));
        while !pinning.is_finished() {
            drop(pool.alloc(512, &stream).unwrap());
        }
        pinning.join().unwrap()
    });
    let mut buffers =
        [GIB, 700 * MIB + 1, 500 * MIB + 3, 5].map(|len| HostBuffer::zeroed(&host, len as usize).unwrap());
    for (values, byte) in buffers.iter_mut().zip(1u8..) {
        let mut buffer = Buffer::zeroed(&pool, values.len(), &stream).unwrap();
        buffer.fill(byte).unwrap();
        buffer.download(values).unwrap();
        assert!(values.is_pinned() && values.as_slice().unwrap() == vec![byte; values.len()]);
    }
    drop(buffers);
    host.trim().unwrap();
    assert_eq!(host.stats().held_bytes, 0);
}

#[test]
#[ignore = "needs a GPU"]
fn a_range_longer_than_a_table_entry_is_filled_whole() {
    let device = open();
    let (pool, [stream], len) = (pool(&device, ""), streams(&device), 4 * GIB + 21);
    let buffer = Buffer::<u8>::zeroed(&pool, len as usize + 6, &stream).unwrap();
    let start = buffer.address() + 3;
    // SAFETY: within the buffer, and on its stream.
    unsafe { stream.fill_many(&[(start, len)], 5) }.unwrap();
    assert!(range_holds(start - 3, 3, 0) && range_holds(start, len, 5) && range_holds(start + len, 3, 0));
}

#[test]
#[ignore = "needs a GPU"]
fn the_per_thread_stream_orders_a_staged_copy() {
    let device = open();
    // SAFETY: this handle is valid in every context.
    let (pool, stream) = (pool(&device, ""), unsafe { Stream::borrow(&device, 2) });
    let mut buffer = Buffer::<u8>::zeroed(&pool, 64 * MIB as usize, &stream).unwrap();
    stall(&stream);
    buffer.fill(4).unwrap();
    assert!(buffer.to_vec().unwrap() == vec![4; buffer.len()]);
}

#[test]
#[ignore = "needs a GPU"]
fn loading_the_kernel_and_pinning_do_not_ruin_a_capture() {
    open();
    // In a new context the kernel is not loaded yet.
    let context = create_context();
    {
        // SAFETY: the context is destroyed after all that this block makes.
        let device = unsafe { Device::cuda_current() }.unwrap();
        let (pool, host, [stream]) = (pool(&device, ""), pinned(&device, ""), streams(&device));
        let mut buffers: Vec<_> = (1..600).map(|len| Buffer::<u8>::zeroed(&pool, 7 * len, &stream).unwrap()).collect();
        let capture = pool.arena().unwrap().begin_capture(Some(&stream)).unwrap();
        let graph = Graph::capture(&stream, || {
            Buffer::fill_many(&mut buffers, 6).unwrap();
            drop(host.alloc(MIB).unwrap());
            host.trim().unwrap();
        });
        drop(capture);
        for _ in 0..2 {
            Buffer::fill_many(buffers.iter_mut().rev(), 1).unwrap();
            graph.launch(&stream);
            assert!(buffers.iter().all(|buffer| buffer.to_vec().unwrap() == vec![6; buffer.len()]));
        }
        graph.destroy();
    }
    destroy_context(context);
}
