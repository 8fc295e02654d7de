//! Contexts and streams.

use crate::rig::*;
use cudarc::driver::{CudaContext, result};
use ebbflow::cudarc::{device, stream};
use ebbflow::{Buffer, Device, Error, Pool};
use std::sync::Arc;

#[test]
#[ignore = "needs a GPU"]
fn a_stream_adopted_twice_is_one_stream() {
    let rig = Rig::new("");
    assert_eq!(*rig.pool.device(), Device::cuda(0).unwrap());
    let address = rig.filled(8 * MIB, 1).address();
    let (again, calls) = (stream(&rig.stream).unwrap(), rig.pool.stats().driver_calls);
    assert_eq!(rig.pool.alloc(8 * MIB as u64, &again).unwrap().address(), address);
    assert_eq!(rig.pool.stats().driver_calls, calls);
    rig.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn a_context_and_its_stream_last_as_long_as_their_memory_and_no_longer() {
    let (primary, context) = (Rig::new(""), CudaContext::new_non_primary(0, 0).unwrap());
    let rig = Rig::on(context.new_stream().unwrap(), "");
    assert!(device(&context).unwrap() == *rig.pool.device() && rig.pool.device() != primary.pool.device());
    let (buffer, weak) = (rig.filled(100, 3), Arc::downgrade(&context));
    drop((rig, context));
    stream(&primary.stream).unwrap();
    assert!(holds(&buffer, 3) && weak.strong_count() > 0);
    assert!(matches!(buffer.lend(&primary.stream), Err(Error::WrongDevice)));
    drop(buffer);
    assert_eq!(weak.strong_count(), 0);
}

#[test]
#[ignore = "needs a GPU"]
fn memory_of_the_host_device_is_not_lent() {
    let (rig, host) = (Rig::new(""), Device::host());
    let buffer = Buffer::<u8>::zeroed(&Pool::new(&host).unwrap(), 8, &host.default_stream()).unwrap();
    for stream in [&rig.stream, &rig.context.default_stream()] {
        assert!(matches!(buffer.lend(stream), Err(Error::WrongDevice)));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn each_thread_has_its_own_per_thread_stream() {
    let rig = Rig::on(CudaContext::new(0).unwrap().per_thread_stream(), "limit=8MiB");
    stall(&rig.stream);
    rig.stream.memset_zeros(&mut rig.filled(8 * MIB, 1).lend_mut(&rig.stream).unwrap()).unwrap();
    std::thread::scope(|scope| scope.spawn(|| assert!(holds(&rig.filled(8 * MIB, 2), 2))).join().unwrap());
    rig.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn a_buffer_is_ordered_across_the_per_thread_streams_that_it_is_lent_to() {
    let rig = Rig::new("");
    let (stream, mut buffer) = (rig.context.per_thread_stream(), rig.filled(MIB, 1));
    stall(&stream);
    stream.memset_zeros(&mut buffer.lend_mut(&stream).unwrap()).unwrap();
    let read = || stream.clone_dtoh(&buffer.lend(&stream).unwrap()).unwrap();
    assert!(std::thread::scope(|scope| scope.spawn(read).join().unwrap()) == vec![0; MIB]);
}

#[test]
#[ignore = "needs a GPU"]
fn letting_go_of_another_contexts_stream_leaves_the_callers_context_current() {
    let (rig, other) = (Rig::new(""), CudaContext::new_non_primary(0, 0).unwrap());
    stream(&other.new_stream().unwrap()).unwrap();
    rig.context.bind_to_thread().unwrap();
    stream(&rig.stream).unwrap();
    assert_eq!(result::ctx::get_current().unwrap(), Some(rig.context.cu_ctx()));
}
