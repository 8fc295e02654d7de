//! What every backend must do, checked on each of them.

use super::memory::{Charge, Chunk, Page, Reservation};
use super::{CaptureState, Work};
use crate::sim::{Sim, SimConfig};
use crate::size::MIB;
use crate::{Config, Device, HostBlock, HostPool, Stream};
use std::sync::mpsc;

struct Subject {
    device: Device,
    sim: Option<Sim>,
}

impl Subject {
    fn sim(change: impl FnOnce(&mut SimConfig)) -> Self {
        let mut config = SimConfig { memory: 1 << 34, ..SimConfig::default() };
        change(&mut config);
        let sim = Sim::new(config);
        Self { device: sim.device().clone(), sim: Some(sim) }
    }

    fn chunk(&self, len: u64) -> Chunk {
        Chunk::new(Charge::new(&self.device, len)).unwrap()
    }

    fn run(&self, work: Work, stream: &Stream) {
        // SAFETY: each check keeps its memory until it has synchronised, and orders its streams.
        self.device.call(|backend| unsafe { backend.enqueue(work, stream.raw()) }).unwrap();
    }

    fn read(&self, address: u64, len: usize, stream: &Stream) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: as for `run`.
        self.device.call(|backend| unsafe { backend.download(&mut bytes, address, stream.raw()) }).unwrap();
        bytes
    }

    /// A pinned block that holds `bytes`.
    fn pinned(&self, bytes: &[u8]) -> HostBlock {
        let block = HostPool::pinned(&self.device, &Config::default()).unwrap().alloc(bytes.len() as u64).unwrap();
        // SAFETY: the block is new, and as long as the slice.
        unsafe { block.as_ptr().copy_from(bytes.as_ptr(), bytes.len()) };
        block
    }

    /// Holds `stream` back until the result is dropped.
    fn stall(&self, stream: &Stream) -> Box<dyn Send> {
        if let Some(sim) = &self.sim {
            return Box::new(sim.stall(stream));
        }
        let (gate, opened) = mpsc::channel::<()>();
        stream.run_on_host(move || assert!(opened.recv().is_err())).unwrap();
        Box::new(gate)
    }
}

fn fills_and_copies_touch_only_their_ranges(subject: &Subject) {
    let (stream, chunk) = (subject.device.create_stream().unwrap(), subject.chunk(4096));
    let address = chunk.address();
    assert_eq!(address % subject.device.info().alignment, 0);
    subject.run(Work::Fill { address, len: 16, byte: 1 }, &stream);
    subject.run(Work::Fill { address: address + 1, len: 5, byte: 2 }, &stream);
    // SAFETY: within the chunk, and on its stream.
    subject.device.call(|backend| unsafe { backend.upload(address + 7, &[7, 8], stream.raw()) }).unwrap();
    subject.run(Work::Copy { to: address + 11, from: address + 5, len: 4 }, &stream);
    assert_eq!(subject.read(address, 16, &stream), [1, 2, 2, 2, 2, 2, 1, 7, 8, 1, 1, 2, 1, 7, 8, 1]);
}

/// Bytes in which a shift shows.
fn noise(len: u64, seed: u64) -> Vec<u8> {
    (0..len).map(|at| super::pattern::word(seed, at)[7]).collect()
}

/// Offsets and lengths of every alignment, with gaps, around the sizes where a backend changes its ways. There are
/// more than one launch takes. They end before `SPAN`.
fn odd_ranges() -> Vec<(u64, u64)> {
    let long = [4095, 4096, 16383, 16384, 16385, 32769, 100_001, MIB, MIB + 1];
    let mut end = 0;
    let place = |(index, len): (usize, u64)| {
        let start = end + 1 + index as u64 % 19;
        end = start + len;
        (start, len)
    };
    (0..600).map(|index| index % 67).chain(long).chain(long).enumerate().map(place).collect()
}

const SPAN: u64 = 5 * MIB;

fn within((start, len): (u64, u64)) -> std::ops::Range<usize> {
    start as usize..(start + len) as usize
}

fn values_are_filled_at_any_offset(subject: &Subject) {
    fn check<T: bytemuck::Pod>(subject: &Subject, value: T) {
        let (stream, chunk) = (subject.device.create_stream().unwrap(), subject.chunk(SPAN));
        let (mut expected, bytes) = (vec![9; SPAN as usize], bytemuck::bytes_of(&value));
        subject.run(Work::Fill { address: chunk.address(), len: SPAN, byte: 9 }, &stream);
        for (start, len) in odd_ranges() {
            let count = len / bytes.len() as u64;
            // SAFETY: within the chunk, and on its stream.
            unsafe { stream.fill(chunk.address() + start, count, value) }.unwrap();
            expected[within((start, len))].chunks_exact_mut(bytes.len()).for_each(|slot| slot.copy_from_slice(bytes));
        }
        assert!(subject.read(chunk.address(), SPAN as usize, &stream) == expected, "{bytes:?}");
    }
    check(subject, 1u8);
    check(subject, 0x0102u16);
    check(subject, 0x0102_0304u32);
    check(subject, 0x0102_0304_0102_0304u64);
    check(subject, 0x0102_0304_0506_0708u64);
}

fn many_ranges_are_filled_at_once(subject: &Subject) {
    let (stream, chunk) = (subject.device.create_stream().unwrap(), subject.chunk(SPAN));
    for count in [0, 1, 252, 253, usize::MAX] {
        let (mut ranges, mut expected) = (Vec::new(), vec![9; SPAN as usize]);
        for range in odd_ranges().into_iter().rev().take(count) {
            ranges.push((chunk.address() + range.0, range.1));
            expected[within(range)].fill(3);
        }
        subject.run(Work::Fill { address: chunk.address(), len: SPAN, byte: 9 }, &stream);
        // SAFETY: within the chunk, and on its stream.
        unsafe { stream.fill_many(&ranges, 3) }.unwrap();
        assert!(subject.read(chunk.address(), SPAN as usize, &stream) == expected, "{count} ranges");
    }
}

fn many_ranges_are_copied_at_once(subject: &Subject) {
    let (stream, target, source) = (subject.device.create_stream().unwrap(), subject.chunk(SPAN), subject.chunk(SPAN));
    let (bytes, ranges, to) = (noise(SPAN, 1), odd_ranges(), target.address());
    let pinned = subject.pinned(&bytes);
    // SAFETY: as for `run`.
    unsafe { stream.upload_slice(source.address(), &bytes) }.unwrap();
    for skew in [0, 5, 16] {
        let mut expected = vec![9; SPAN as usize];
        ranges
            .iter()
            .for_each(|&(at, len)| expected[within((at, len))].copy_from_slice(&bytes[within((at + skew, len))]));
        let uploads = |from: *const u8| -> Vec<_> {
            ranges.iter().map(|&(at, len)| (to + at, from.wrapping_add((at + skew) as usize), len)).collect()
        };
        let copies: Vec<_> = ranges.iter().map(|&(at, len)| (to + at, source.address() + at + skew, len)).collect();
        let slices: Vec<_> = ranges.iter().map(|&(at, len)| (to + at, &bytes[within((at + skew, len))])).collect();
        for way in ["device", "pinned", "pageable", "packed"] {
            subject.run(Work::Fill { address: to, len: SPAN, byte: 9 }, &stream);
            // SAFETY: the ranges are apart, and within memory that lasts until the stream has been read from.
            let queued = unsafe {
                match way {
                    "device" => stream.copy_many(&copies),
                    "pinned" => stream.upload_many(&uploads(pinned.as_ptr())),
                    "pageable" => stream.upload_many(&uploads(bytes.as_ptr())),
                    _ => stream.upload_slices(&slices),
                }
            };
            queued.unwrap();
            assert!(subject.read(to, SPAN as usize, &stream) == expected, "{way}, skewed by {skew}");
        }
    }
}

fn pinned_memory_is_used_when_the_copy_runs(subject: &Subject) {
    let (stream, chunk) = (subject.device.create_stream().unwrap(), subject.chunk(8));
    let block = subject.pinned(&[1; 16]);
    subject.run(Work::Fill { address: chunk.address(), len: 8, byte: 9 }, &stream);
    stream.synchronize().unwrap();
    let stall = subject.stall(&stream);
    // SAFETY: within the block and the chunk, and the host uses the block only while the stream is stalled or done.
    let [before, after] = unsafe {
        stream.upload(chunk.address() + 3, block.as_ptr().add(1), 3).unwrap();
        stream.download(block.as_ptr().add(9), chunk.address() + 2, 5).unwrap();
        block.as_ptr().copy_from([2, 3, 4, 5, 6].as_ptr(), 5);
        let before = block.as_ptr().cast::<[u8; 16]>().read();
        drop(stall);
        stream.synchronize().unwrap();
        [before, block.as_ptr().cast::<[u8; 16]>().read()]
    };
    assert_eq!(before[8..], [1; 8]);
    assert_eq!(after[8..], [1, 9, 3, 4, 5, 9, 1, 1]);
}

fn long_slices_pass_through_staging(subject: &Subject) {
    let len = 37 * MIB + 3;
    let (stream, chunk) = (subject.device.create_stream().unwrap(), subject.chunk(len + 2));
    let (address, mut back) = (chunk.address() + 1, vec![0; len as usize]);
    subject.run(Work::Fill { address: chunk.address(), len: len + 2, byte: 9 }, &stream);
    for (seed, piece) in [(1, len), (2, MIB - 7)] {
        let bytes = noise(len, seed);
        let slices: Vec<_> = (address..).step_by(piece as usize).zip(bytes.chunks(piece as usize)).collect();
        // SAFETY: within the chunk, and on its stream.
        unsafe { stream.upload_slices(&slices).and_then(|()| stream.download_slice(&mut back, address)) }.unwrap();
        assert!(back == bytes && subject.read(address, len as usize, &stream) == bytes, "pieces of {piece}");
    }
    assert_eq!([subject.read(address - 1, 1, &stream), subject.read(address + len, 1, &stream)], [[9], [9]]);
}

fn the_pattern_check_sees_any_wrong_byte(subject: &Subject) {
    let (stream, chunk, word) = (subject.device.create_stream().unwrap(), subject.chunk(32 * MIB), subject.chunk(8));
    let (address, verdict, seed) = (chunk.address(), word.address(), 77);
    for (len, spoiled) in [(3, None), (3, Some(2)), (20 * MIB + 5, None), (20 * MIB + 5, Some(0)), (4101, Some(4100))] {
        subject.run(Work::Fill { address: verdict, len: 8, byte: 0 }, &stream);
        subject.run(Work::Fill { address: address + len, len: 1, byte: 9 }, &stream);
        subject.run(Work::WritePattern { address, len, seed }, &stream);
        assert_eq!(subject.read(address, 3, &stream), super::pattern::word(seed, 0)[..3]);
        if let Some(at) = spoiled {
            let byte = !subject.read(address + at, 1, &stream)[0];
            subject.run(Work::Fill { address: address + at, len: 1, byte }, &stream);
        }
        subject.run(Work::CheckPattern { address, len, seed, verdict }, &stream);
        assert_eq!(subject.read(verdict, 8, &stream), spoiled.map_or(0, |_| seed).to_le_bytes());
        assert_eq!(subject.read(address + len, 1, &stream), [9]);
    }
}

fn fences_order_streams_without_blocking(subject: &Subject) {
    let [first, second] = [(); 2].map(|()| subject.device.create_stream().unwrap());
    let chunk = subject.chunk(4096);
    let fill = |byte, stream| subject.run(Work::Fill { address: chunk.address(), len: 4096, byte }, stream);
    // The first fill may load a kernel, which must not happen behind the stall.
    fill(0, &first);
    first.synchronize().unwrap();
    let stall = subject.stall(&first);
    fill(1, &first);
    let fence = first.fence().unwrap();
    second.wait_for(&fence).unwrap();
    fill(2, &second);
    assert!(!fence.has_passed().unwrap() && !second.fence().unwrap().has_passed().unwrap());
    drop(stall);
    assert_eq!(subject.read(chunk.address(), 4096, &second), [2; 4096]);
    assert!(fence.has_passed().unwrap());
}

fn a_fence_on_all_streams_covers_destroyed_ones(subject: &Subject) {
    let (stream, chunk) = (subject.device.create_stream().unwrap(), subject.chunk(8));
    let stall = subject.stall(&stream);
    subject.run(Work::Fill { address: chunk.address(), len: 8, byte: 5 }, &stream);
    drop(stream);
    let fence = subject.device.fence_all_streams().unwrap().unwrap();
    assert!(!fence.has_passed().unwrap());
    drop(stall);
    fence.wait().unwrap();
    assert_eq!(subject.read(chunk.address(), 8, &subject.device.default_stream()), [5; 8]);
}

fn stream_ids_are_never_reused(subject: &Subject) {
    let id = |_| {
        let stream = subject.device.create_stream().unwrap();
        assert_eq!(stream.capture_state(&subject.device).unwrap(), CaptureState::None);
        subject.device.call(|backend| backend.stream_id(stream.raw())).unwrap()
    };
    assert_eq!((0..20).map(id).collect::<std::collections::BTreeSet<_>>().len(), 20);
}

fn too_much_memory_is_refused_as_exhaustion(subject: &Subject) {
    assert!(Chunk::new(Charge::new(&subject.device, 1 << 50)).is_err_and(|error| error.is_exhausted()));
    assert!((1..=subject.device.info().total_memory).contains(&subject.device.free_memory().unwrap()));
}

fn pages_are_shared_by_their_mappings_or_absent(subject: &Subject) {
    let device = &subject.device;
    let Some(size) = device.info().page_size else {
        return assert!(matches!(Reservation::new(device, 2 * MIB), Err(crate::Error::Unsupported(_))));
    };
    let pages = [size, 2 * size].map(|len| Page::new(Charge::new(device, len)).unwrap());
    let [home, view] = [(); 2].map(|()| Reservation::new(device, 3 * size).unwrap());
    let swapped = [pages[1].clone(), pages[0].clone()];
    let _mappings = (home.map(home.start, &pages, &[]).unwrap(), view.map(view.start, &swapped, &[]).unwrap());
    // Two streams use different bytes of one page at once, through different addresses.
    let [left, right] = [(); 2].map(|()| device.create_stream().unwrap());
    for byte in 1..=100 {
        subject.run(Work::Fill { address: home.start + 512, len: size - 512, byte }, &left);
        subject.run(Work::Fill { address: view.start, len: 2 * size + 512, byte: byte + 100 }, &right);
    }
    device.synchronize().unwrap();
    assert_eq!(subject.read(home.start + 511, 2, &left), [200, 100]);
    assert_eq!(subject.read(home.start + size - 1, 2, &left), [100, 200]);
    assert_eq!(subject.read(view.start + 2 * size + 511, 2, &left), [200, 100]);
}

macro_rules! suite {
    ($backend:ident, $subject:expr $(, #[$attribute:meta])?) => {
        mod $backend {
            use super::*;
            suite!(@each $subject, [$(#[$attribute])?],
                fills_and_copies_touch_only_their_ranges the_pattern_check_sees_any_wrong_byte
                fences_order_streams_without_blocking a_fence_on_all_streams_covers_destroyed_ones
                stream_ids_are_never_reused too_much_memory_is_refused_as_exhaustion
                pages_are_shared_by_their_mappings_or_absent values_are_filled_at_any_offset
                many_ranges_are_filled_at_once many_ranges_are_copied_at_once
                pinned_memory_is_used_when_the_copy_runs long_slices_pass_through_staging);
        }
    };
    (@each $subject:expr, $attributes:tt, $($check:ident)*) => { $(suite!(@one $subject, $attributes, $check);)* };
    (@one $subject:expr, [$(#[$attribute:meta])?], $check:ident) => {
        #[test]
        $(#[$attribute])?
        fn $check() {
            let subject = $subject;
            super::$check(&subject);
            assert_eq!(subject.device.stats().held_bytes, 0);
            assert_eq!(subject.sim.map(|sim| sim.faults()).unwrap_or_default(), []);
        }
    };
}

suite!(sim, Subject::sim(|_| ()));
suite!(sim_without_addresses, Subject::sim(|config| config.has_addresses = false));
suite!(host, Subject { device: Device::host(), sim: None });
suite!(cuda, Subject { device: Device::cuda(0).unwrap(), sim: None }, #[ignore = "needs a GPU"]);
#[cfg(feature = "opencl")]
suite!(opencl, Subject { device: crate::backend::opencl::private_device(false).unwrap(), sim: None });
#[cfg(feature = "opencl")]
suite!(opencl_as_nvidia, Subject { device: crate::backend::opencl::private_device(true).unwrap(), sim: None });
