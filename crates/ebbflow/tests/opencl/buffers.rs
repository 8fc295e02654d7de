//! The `cl_mem`s that kernels are given.

use crate::caller::*;
use crate::rig::*;
use ebbflow::opencl::ClMem;
use ebbflow::{Buffer, Config, Device, Error, HostPool, Synced, Workspace};
use opencl3::memory::{CL_MEM_OFFSET, CL_MEM_REFERENCE_COUNT, CL_MEM_SIZE, get_mem_object_info, release_mem_object};

fn size(mem: &ClMem) -> u64 {
    get_mem_object_info(mem.raw(), CL_MEM_SIZE).unwrap().to_size() as u64
}

#[test]
fn blocks_of_any_length_are_aligned_sub_buffers_of_that_length() {
    let device = device();
    let (pool, [stream], adder) = (pool(&device, ""), streams(&device), Adder::new(&device));
    let bits = opencl3::device::Device::new(device.cl_device_id().unwrap()).mem_base_addr_align().unwrap();
    let blocks = [1, 100, 4097, 1, 3 * MIB + 1].map(|len| pool.alloc(len, &stream).unwrap());
    blocks.iter().for_each(|block| fill(block, 1, &stream));
    for (amount, block) in (1..).zip(&blocks) {
        let mem = block.cl_mem().unwrap();
        let offset = get_mem_object_info(mem.raw(), CL_MEM_OFFSET).unwrap().to_size() as u64;
        assert_eq!((size(&mem), offset), (block.len(), block.region().unwrap().offset));
        assert_eq!(offset % u64::from(bits / 8), 0);
        adder.add_to(block, amount, &stream);
    }
    (2..).zip(&blocks).for_each(|(byte, block)| assert_holds(block, byte, &stream));
    assert!(pool.alloc(0, &stream).unwrap().cl_mem().unwrap().raw().is_null());
}

#[test]
fn buffers_workspaces_and_guards_lend_their_memory() {
    let device = device();
    let (pool, [stream], adder) = (pool(&device, ""), streams(&device), Adder::new(&device));
    let buffer = Buffer::from_slice(&pool, &[0x0102u16; 3], &stream).unwrap();
    adder.add((buffer.cl_mem().unwrap(), 0), 6, 1, &stream);
    assert_eq!((size(&buffer.cl_mem().unwrap()), buffer.to_vec().unwrap()), (6, vec![0x0203; 3]));

    let mut workspace = Workspace::new(&pool, &stream).unwrap();
    workspace.reserve(777).unwrap();
    assert_eq!(size(&workspace.cl_mem().unwrap()), 777);

    let step = device.info().alignment as usize;
    let mut data = Synced::<u8>::new(&HostPool::pinned(&device, &Config::default()).unwrap(), 3 * step).unwrap();
    let mut expected = vec![5; 3 * step];
    data.overwrite(..).unwrap().fill(5);
    for range in [0..3 * step, step..step + 9, step + 3..2 * step + 1] {
        let guard = data.write_on(range.clone(), &pool, &stream).unwrap();
        match range.start % step {
            0 => assert_eq!(size(&guard.cl_mem().unwrap()), range.len() as u64),
            _ => assert!(matches!(guard.cl_mem(), Err(Error::InvalidArgument(_)))),
        }
        adder.add(guard.cl_mem_with_offset().unwrap(), range.len() as u64, 1, &stream);
        expected[range].iter_mut().for_each(|byte| *byte += 1);
    }
    assert_eq!(*data.read(..).unwrap(), expected);
}

/// A driver that kept a copy for each sub-buffer, or wrote one back whole, would fail here.
#[test]
fn two_queues_share_a_chunk_and_see_each_others_bytes() {
    let Caller { device, .. } = Caller::new();
    let (pool, queues, adder) = (pool(&device, ""), streams::<2>(&device), Adder::new(&device));
    let alloc = |len| pool.alloc(len, &queues[0]).unwrap();
    for round in 0..10 {
        // Other lengths each time, so that new sub-buffers overlap old ones.
        let len = 20_000 + 700 * u64::from(round % 4);
        let mut pairs = [(); 2].map(|()| [alloc(len), alloc(len)]);
        assert_eq!(pairs[0][0].region().unwrap().base, pairs[1][1].region().unwrap().base);
        pairs.as_flattened_mut().iter_mut().for_each(|block| block.mark_used_on(&queues[1]).unwrap());
        queues[1].wait_for(&queues[0].fence().unwrap()).unwrap();
        (0..2).for_each(|side| fill(&pairs[side][0], round + 100 * side as u8, &queues[side]));
        for turn in 0..6 {
            for (side, [first, second]) in pairs.iter().enumerate() {
                let stream = &queues[(side + turn) % 2];
                adder.add_to(first, 1, stream);
                // SAFETY: both blocks are this stream's for the turn.
                unsafe { stream.copy(second.address(), first.address(), len) }.unwrap();
                adder.add_to(second, 2, stream);
                // SAFETY: as above. Two parts use other sub-buffers than the kernel does.
                unsafe {
                    let part = |at, len| (first.address() + at, second.address() + at, len);
                    stream.copy_many(&[part(0, 5001), part(5001, len - 5001)]).unwrap();
                }
            }
            let fences = queues.each_ref().map(|stream| stream.fence().unwrap());
            (0..2).for_each(|side| queues[side].wait_for(&fences[1 - side]).unwrap());
        }
        (0..2).for_each(|side| assert_holds(&pairs[side][0], round + 100 * side as u8 + 18, &queues[side]));
    }
}

#[test]
fn sub_buffers_are_reused_and_go_with_their_chunk() {
    let device = device();
    let (pool, [stream]) = (pool(&device, ""), streams(&device));
    let take = || pool.alloc(1, &stream).unwrap().cl_mem().unwrap().into_raw().unwrap();
    let references = |mem| get_mem_object_info(mem, CL_MEM_REFERENCE_COUNT).unwrap().to_uint();
    let (first, second) = (take(), take());
    assert_eq!((first, references(first)), (second, 3));
    pool.trim().unwrap();
    assert_eq!(references(first), 2);
    // SAFETY: each reference is ours.
    [first, second].into_iter().for_each(|mem| unsafe { release_mem_object(mem) }.unwrap());
}

/// This crashes NVIDIA's driver unless sub-buffers are kept apart.
#[test]
fn memory_is_cut_up_anew_while_kernels_on_the_old_pieces_are_queued() {
    let Caller { device, .. } = Caller::new();
    let (pool, [stream], adder) = (pool(&device, ""), streams(&device), Adder::new(&device));
    let mut blocks = Vec::new();
    for turn in 0..1500usize {
        if turn % 30 == 0 {
            stream.run_on_host(|| std::thread::sleep(std::time::Duration::from_millis(5))).unwrap();
        }
        let block = pool.alloc(1 + turn as u64 * 7919 % 20_000, &stream).unwrap();
        fill(&block, turn as u8 / 2, &stream);
        adder.add_to(&block, 1, &stream);
        blocks.push((block, turn as u8 / 2 + 1));
        if blocks.len() > 8 {
            blocks.swap_remove(turn * 5 % 7);
        }
    }
    blocks.iter().for_each(|(block, byte)| assert_holds(block, *byte, &stream));
}

#[test]
fn memory_of_another_device_is_refused() {
    let (host, [ours, theirs]) = (Device::host(), [device(), Caller::new().device]);
    let on = |device: &Device| pool(device, "").alloc(KIB, &device.default_stream()).unwrap();
    assert!(matches!(on(&host).cl_mem(), Err(Error::InvalidArgument(_))));
    assert!(matches!(host.cl_context(), Err(Error::Unsupported(_))));
    let block = on(&ours);
    assert!(matches!(theirs.cl_mem_at(block.address(), 1), Err(Error::InvalidArgument(_))));
    assert!(matches!(ours.cl_mem_at(block.address(), u64::MAX), Err(Error::InvalidArgument(_))));
    // SAFETY: refused before any memory is touched.
    assert!(matches!(unsafe { theirs.default_stream().fill(block.address(), 1, 0u8) }, Err(Error::InvalidArgument(_))));
}
