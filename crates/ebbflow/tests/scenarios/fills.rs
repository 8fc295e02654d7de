//! Zeroing and filling.

use crate::rig::{MIB, on_sim, pool, streams};
use ebbflow::sim::Call;
use ebbflow::{Buffer, Config, Device, Error, HostBuffer, HostPool, Stream};

/// `stall` holds a stream back until its result is dropped.
pub fn zeroing_is_whole_and_in_stream_order<S>(device: &Device, stall: impl Fn(&Stream) -> S) {
    let (pool, [stream], len) = (pool(device, ""), streams(device), MIB as usize + 3);
    let mut dirty = Buffer::<u8>::zeroed(&pool, len, &stream).unwrap();
    let (address, stalled) = (dirty.address(), stall(&stream));
    dirty.fill(0xFF).unwrap();
    drop(dirty);
    let mut buffer = Buffer::<u8>::zeroed(&pool, len, &stream).unwrap();
    buffer.fill_range(1..6, 7).unwrap();
    assert!(buffer.address() == address && !stream.fence().unwrap().has_passed().unwrap());
    for range in [len - 1..len + 1, len + 1..len + 1, len..len - 1, 0..usize::MAX] {
        assert!(matches!(buffer.fill_range(range, 9), Err(Error::InvalidArgument(_))));
    }
    assert!(buffer.fill_range(..=usize::MAX, 9).is_err());
    drop(stalled);
    let mut expected = vec![0; len];
    expected[1..6].fill(7);
    assert!(buffer.to_vec().unwrap() == expected);
}

#[test]
fn zeroing_covers_the_tail_and_does_not_block() {
    on_sim(|sim| zeroing_is_whole_and_in_stream_order(sim.device(), |stream| sim.stall(stream)));
}

#[test]
fn a_reused_host_buffer_is_zeroed() {
    let (host, len) = (HostPool::plain(&Config::default()).unwrap(), MIB as usize + 3);
    let start = HostBuffer::from_slice(&host, &vec![0xFFu8; len]).unwrap().as_slice().unwrap().as_ptr();
    let buffer = HostBuffer::<u8>::zeroed(&host, len).unwrap();
    assert!(buffer.as_slice().unwrap().as_ptr() == start && buffer.as_slice().unwrap() == vec![0; len]);
}

#[test]
fn bad_fills_and_copies_and_plain_allocation_queue_nothing() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let block = pool.alloc(64, &stream).unwrap();
        let at = block.address();
        // SAFETY: each call is refused before it touches memory.
        let results = unsafe {
            [
                stream.fill(at, 1, [0u8; 3]),
                stream.fill(at, u64::MAX, 1u64),
                stream.fill_many(&[(at, 8), (u64::MAX, 2)], 0),
                stream.copy(at, at + 4, 8),
                stream.copy_many(&[(at, at + 8, 8), (0, at, 8)]),
                stream.upload(at, std::ptr::null(), 1),
            ]
        };
        assert!(results.iter().all(|result| matches!(result, Err(Error::InvalidArgument(_)))), "{results:?}");
        assert_eq!(sim.calls(Some(Call::Work)), 0);
    });
}

#[test]
fn many_buffers_are_filled_each_on_its_own_stream() {
    on_sim(|sim| {
        let (pool, both) = (pool(sim.device(), ""), streams::<2>(sim.device()));
        let mut buffers: Vec<_> = (0..300).map(|len| Buffer::zeroed(&pool, len, &both[len % 2]).unwrap()).collect();
        buffers.iter_mut().for_each(|buffer| buffer.fill(1.5f64).unwrap());
        Buffer::fill_many(&mut buffers[..299], 0).unwrap();
        assert!(buffers[..299].iter().all(|buffer| buffer.to_vec().unwrap() == vec![0.0; buffer.len()]));
        assert_eq!(buffers[299].to_vec().unwrap(), [1.5; 299]);
    });
}
