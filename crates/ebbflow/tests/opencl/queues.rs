//! The caller's own context and queues.

use crate::caller::*;
use crate::rig::*;
use ebbflow::{Buffer, Config, Device, Error, HostBuffer, HostPool, Stream};
use opencl3::command_queue::{CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, CommandQueue};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

fn adopt(device: &Device, queue: &CommandQueue) -> ebbflow::Result<Stream> {
    // SAFETY: the queue is valid.
    unsafe { Stream::from_cl_queue(device, queue.get()) }
}

fn eventually(mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < Duration::from_secs(20), "it never came about");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn one_device_in_one_context_is_one_device() {
    let (ours, caller) = (device(), Caller::new());
    // SAFETY: each handle is valid or null.
    let open = |context| unsafe { Device::opencl_in(context, ours.cl_device_id().unwrap()) };
    assert_eq!([device(), open(ours.cl_context().unwrap()).unwrap()], [ours.clone(), ours.clone()]);
    assert_eq!(open(caller.context.get()).unwrap(), caller.device);
    assert_ne!(caller.device, ours);
    assert_eq!(caller.device.cl_context().unwrap(), caller.context.get());
    assert!(matches!(open(null_mut()), Err(Error::InvalidArgument(_))));
    assert!(matches!(Device::opencl(Device::opencl_count().unwrap()), Err(Error::Unavailable(_))));
}

#[test]
fn unfit_queues_are_refused() {
    let (caller, other) = (Caller::new(), Caller::new());
    let (device, unordered) = (&caller.device, caller.queue(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE));
    assert!(matches!(adopt(device, &other.queue(0)), Err(Error::WrongDevice)));
    assert!(matches!(adopt(device, &unordered), Err(Error::Unsupported(_))));
    let raw = unordered.get().expose_provenance();
    // SAFETY: the queue outlives both streams.
    for stream in unsafe { [Stream::adopt(device, raw, ()), Stream::borrow(device, raw)] } {
        assert!(matches!(pool(device, "").alloc(KIB, &stream), Err(Error::Unsupported(_))));
    }
}

#[test]
fn a_block_reused_on_another_queue_waits_on_an_event() {
    without_hanging(|| {
        let caller = Caller::new();
        let (device, queues) = (&caller.device, [caller.queue(0), caller.queue(0)]);
        let [first, second] = queues.each_ref().map(|queue| adopt(device, queue).unwrap());
        let (pool, adder) = (pool(device, "limit=2MiB"), Adder::new(device));
        let old = pool.alloc(2 * MIB, &first).unwrap();
        let (address, stall) = (old.address(), caller.stall(&queues[0]));
        adder.add((old.cl_mem().unwrap(), 0), 4 * KIB, 1, &first);
        drop(old);

        let new = pool.alloc(2 * MIB, &second).unwrap();
        fill(&new, 7, &second);
        let filled = second.fence().unwrap();
        std::thread::sleep(Duration::from_millis(50));
        assert_eq!((new.address(), filled.has_passed().unwrap()), (address, false));
        drop(stall);
        eventually(|| filled.has_passed().unwrap());
        assert_holds(&new, 7, &second);
    });
}

#[test]
fn a_stalled_queue_holds_up_neither_the_host_nor_its_neighbours() {
    without_hanging(|| {
        let caller = Caller::new();
        let (device, queue) = (&caller.device, caller.queue(0));
        let (pool, stalled, [other]) = (pool(device, ""), adopt(device, &queue).unwrap(), streams(device));
        let [waiting, beside] = [(); 2].map(|()| pool.alloc(4 * KIB, &stalled).unwrap());
        let mut values =
            HostBuffer::from_slice(&HostPool::pinned(device, &Config::default()).unwrap(), &[3u8; 99]).unwrap();
        let (adder, stall) = (Adder::new(device), caller.stall(&queue));
        fill(&waiting, 0, &stalled);
        adder.add_to(&waiting, 1, &stalled);
        let mut buffer = Buffer::zeroed(&pool, 99, &stalled).unwrap();
        buffer.upload(&mut values).unwrap();
        let fence = stalled.fence().unwrap();

        fill(&beside, 1, &other);
        adder.add_to(&beside, 1, &other);
        assert_holds(&beside, 2, &other);
        // On most drivers this releases the sub-buffer that the stalled kernel needs.
        drop(device.cl_mem_at(waiting.address(), 1).unwrap());
        drop(pool.alloc(64 * MIB, &other).unwrap());
        assert!(!fence.has_passed().unwrap());
        drop(stall);
        assert_holds(&waiting, 1, &stalled);
        assert_eq!(buffer.to_vec().unwrap(), [3; 99]);
    });
}

#[test]
fn a_fence_on_all_streams_covers_queues_that_were_only_borrowed() {
    without_hanging(|| {
        let caller = Caller::new();
        let (device, queue) = (&caller.device, caller.queue(0));
        // SAFETY: the queue outlives the stream.
        drop(pool(device, "").alloc(KIB, &unsafe { Stream::borrow(device, queue.get().expose_provenance()) }).unwrap());
        device.synchronize().unwrap();
        let stall = caller.stall(&queue);
        drop(queue);
        let fences = [(); 2].map(|()| device.fence().unwrap());
        std::thread::sleep(Duration::from_millis(50));
        assert!(fences.iter().all(|fence| !fence.has_passed().unwrap()));
        drop(stall);
        eventually(|| fences[1].has_passed().unwrap());
    });
}

#[test]
fn queues_that_the_caller_has_released_are_let_go() {
    let caller = Caller::new();
    // Each queue holds a reference to the context, on the drivers that count those.
    let references = || caller.context.reference_count().unwrap();
    let use_queues = |count| {
        for _ in 0..count {
            adopt(&caller.device, &caller.queue(0)).unwrap().synchronize().unwrap();
            caller.device.create_stream().unwrap().synchronize().unwrap();
        }
    };
    let before = references();
    use_queues(30);
    eventually(|| caller.device.synchronize().is_ok() && references() <= before + 10);
}

#[test]
fn host_jobs_run_between_the_commands_around_them() {
    let Caller { device, .. } = Caller::new();
    let (stream, seen) = (device.default_stream(), Arc::new(Mutex::new(Vec::new())));
    let block = pool(&device, "").alloc(1, &stream).unwrap();
    let host = HostPool::pinned(&device, &Config::default()).unwrap().alloc(1).unwrap();
    let (adder, place) = (Adder::new(&device), host.as_ptr().expose_provenance());
    fill(&block, 0, &stream);
    for _ in 0..20 {
        let seen = seen.clone();
        let job = move || {
            // SAFETY: the block lasts until the stream is done, and its transfers come before and after this job.
            let byte = unsafe { &mut *std::ptr::with_exposed_provenance_mut::<u8>(place) };
            seen.lock().unwrap().push(*byte);
            *byte += 10;
        };
        adder.add_to(&block, 1, &stream);
        // SAFETY: both blocks last until the stream is done, and all their uses are on it.
        unsafe {
            stream.download(host.as_ptr(), block.address(), 1).unwrap();
            stream.run_on_host(job).unwrap();
            stream.upload(block.address(), host.as_ptr(), 1).unwrap();
        }
    }
    assert_holds(&block, 220, &stream);
    assert_eq!(*seen.lock().unwrap(), (1..220).step_by(11).collect::<Vec<u8>>());
}
