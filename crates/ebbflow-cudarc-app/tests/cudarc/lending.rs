//! Pool memory as cudarc's device slices, host slices and kernel arguments.

use crate::rig::*;
use cudarc::driver::sys::CUresult;
use cudarc::driver::{DevicePtr, DeviceSlice, DriverError, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::Ptx;
use ebbflow::{Access, Buffer, Error, HostBuffer, Synced, Workspace};

#[test]
#[ignore = "needs a GPU"]
fn on_its_own_stream_a_buffer_is_lent_with_no_driver_call_and_then_returns_to_the_pool() {
    let rig = Rig::new("");
    let (stream, mut buffer) = (&rig.stream, rig.filled(4, 9));
    let calls = rig.pool.device().stats().driver_calls;
    stream.memcpy_htod(&[1, 2], &mut buffer.lend_mut(stream).unwrap().narrow(1..3).unwrap()).unwrap();
    let theirs = stream.clone_dtod(&buffer.lend(stream).unwrap()).unwrap();
    assert_eq!(rig.pool.device().stats().driver_calls, calls);
    assert_eq!(stream.clone_dtoh(&theirs).unwrap(), [9, 1, 2, 9]);
    drop(buffer);
    rig.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn use_on_another_stream_comes_after_earlier_work_and_before_the_free() {
    // With `strays`, cudarc uses the slices on a stream that they were not lent to.
    for (stalls_home, strays) in [(true, false), (false, false), (true, true), (false, true)] {
        let rig = Rig::new("");
        let [other, third] = [0; 2].map(|_| rig.context.new_stream().unwrap());
        let user = if strays { &third } else { &other };
        let (mut source, mut target) = (rig.filled(8 * MIB, 0), rig.filled(8 * MIB, 0));
        stall(if stalls_home { &rig.stream } else { user });
        source.fill_bytes(1).unwrap();
        user.memcpy_dtod(&source.lend(&other).unwrap(), &mut target.lend_mut(&other).unwrap()).unwrap();
        let address = source.address();
        drop(source);
        let next = rig.filled(8 * MIB, 2);
        assert!(next.address() == address && holds(&target, 1) && holds(&next, 2));
        drop((next, target));
        rig.finish();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_kernel_takes_buffers_and_synced_guards() {
    const MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;
    let rig = Rig::new("");
    let ptx = Ptx::from_src(include_str!("../../../ebbflow/src/backend/cuda/pattern.ptx"));
    let kernel = rig.context.load_module(ptx).unwrap().load_function("pattern").unwrap();
    let (config, bytes, seed, no_verdict) = (LaunchConfig::for_num_elems(1000), 8000u64, 5u64, 0u64);
    for stream in [&rig.stream, &rig.context.new_stream().unwrap(), &rig.context.per_thread_stream()] {
        let mut data = Synced::<u64>::new(&rig.host_pool(), 1000).unwrap();
        let mut verdict = Buffer::<u64>::zeroed(&rig.pool, 1, &rig.ours).unwrap();
        stall(stream);
        // SAFETY: the arguments match the kernel's parameters, and it runs on the stream that they are lent to.
        unsafe {
            (stream.launch_builder(&kernel).arg(&mut data.lend_to_overwrite(.., &rig.pool, stream).unwrap()))
                .arg(&bytes)
                .arg(&seed)
                .arg(&MULTIPLIER)
                .arg(&no_verdict)
                .launch(config)
                .unwrap();
        }
        assert!(data.read(..).unwrap().iter().zip(seed..).all(|(&word, at)| word == at.wrapping_mul(MULTIPLIER)));

        for expected in [0, seed] {
            // SAFETY: as above. With a verdict, the kernel only reads the data.
            unsafe {
                (stream.launch_builder(&kernel).arg(&data.lend(.., &rig.pool, stream).unwrap()))
                    .arg(&bytes)
                    .arg(&seed)
                    .arg(&MULTIPLIER)
                    .arg(&mut verdict.lend_mut(stream).unwrap())
                    .launch(config)
                    .unwrap();
            }
            assert_eq!(verdict.to_vec().unwrap(), [expected]);
            data.write(999..).unwrap()[0] = 0;
        }
    }
    rig.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn guards_and_workspaces_are_device_slices() {
    let rig = Rig::new("");
    let (other, mut data) = (rig.context.new_stream().unwrap(), Synced::<u8>::new(&rig.host_pool(), 4).unwrap());
    let mut workspace = Workspace::new(&rig.pool, &rig.ours).unwrap();
    workspace.reserve(2).unwrap();
    data.write(..).unwrap().copy_from_slice(&[1, 2, 3, 4]);
    stall(&other);
    let guard = data.read_on(..2, &rig.pool, &rig.ours).unwrap();
    other.memcpy_dtod(&guard.lend(&other).unwrap(), &mut workspace.lend_mut(&other).unwrap()).unwrap();
    drop(guard);
    let (stream, pool) = (&rig.stream, &rig.pool);
    stream.memcpy_dtod(&workspace.lend_mut(stream).unwrap(), &mut data.lend_mut(1.., pool, stream).unwrap()).unwrap();
    assert_eq!(*data.read(..).unwrap(), [1, 1, 2, 4]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_copy_is_done_with_pinned_memory_when_it_returns() {
    let rig = Rig::new("");
    let (stream, host, mut buffer) = (&rig.stream, rig.host_pool(), rig.filled(3, 0));
    let (mut pinned, mut data) = (HostBuffer::from_slice(&host, &[1, 2, 3]).unwrap(), Synced::new(&host, 3).unwrap());
    let mut slice = buffer.lend_mut(stream).unwrap();
    stall(stream);
    stream.memcpy_htod(&pinned, &mut slice).unwrap();
    pinned.as_mut_slice().unwrap().fill(0);
    stall(stream);
    stream.memcpy_dtoh(&slice, &mut data.overwrite(..).unwrap()).unwrap();
    assert_eq!(*data.read(..).unwrap(), [1, 2, 3]);

    data.write(..).unwrap()[0] = 7;
    stream.memcpy_htod(&data.read(..).unwrap(), &mut slice).unwrap();
    stall(stream);
    stream.memcpy_dtoh(&slice, &mut pinned).unwrap();
    assert_eq!(pinned.as_slice().unwrap(), [7, 2, 3]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_host_guard_taken_to_read_is_not_written() {
    let rig = Rig::new("");
    let (stream, buffer, data) = (&rig.stream, rig.filled(3, 1), Synced::new(&rig.host_pool(), 3).unwrap());
    let (slice, refused) = (buffer.lend(stream).unwrap(), Err(DriverError(CUresult::CUDA_ERROR_INVALID_VALUE)));
    let _ = stream.memcpy_dtoh(&slice, &mut data.read(..).unwrap());
    assert_eq!(stream.synchronize(), refused);
    let _ = stream.memcpy_dtoh(&slice, &mut data.host_guard(Access::Read, ..).unwrap());
    assert_eq!((stream.synchronize(), stream.synchronize()), (refused, Ok(())));
    assert_eq!(*data.read(..).unwrap(), [0; 3]);
}

#[test]
#[ignore = "needs a GPU"]
fn impossible_sizes_fail_and_the_rest_are_aligned() {
    let rig = Rig::new("");
    let stream = &rig.stream;
    drop(rig.filled(8 * MIB, 0));
    let held = rig.pool.stats().held_bytes;
    for len in [usize::MAX - 3, usize::MAX, 1 << 63] {
        assert!(matches!(Buffer::<u8>::zeroed(&rig.pool, len, &rig.ours), Err(Error::TooLarge { .. })));
    }
    assert!(matches!(Buffer::<u64>::zeroed(&rig.pool, usize::MAX / 8 + 2, &rig.ours), Err(Error::TooLarge { .. })));
    assert_eq!(rig.pool.stats().held_bytes, held);

    for mut buffer in [0, 1, 1_000_001, 1_000_001, 1].map(|len| rig.filled(len, 1)) {
        let len = buffer.len();
        for range in [0..len + 1, usize::MAX - 1..usize::MAX, len + 1..len] {
            assert!(matches!(buffer.lend(stream).unwrap().narrow(range), Err(Error::InvalidArgument(_))));
        }
        let mut slice = buffer.lend_mut(stream).unwrap();
        assert_eq!((slice.len(), slice.device_ptr(stream).0 % 256), (len, 0));
        stream.memset_zeros(&mut slice).unwrap();
        assert!(stream.clone_dtoh(&slice).unwrap() == vec![0; len]);
    }
    rig.finish();
}
