//! What every backend must do, checked on each of them.

use super::memory::{Charge, Chunk, Page, Reservation};
use super::{CaptureState, Work};
use crate::sim::{Sim, SimConfig};
use crate::size::MIB;
use crate::{Device, Stream};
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
                pages_are_shared_by_their_mappings_or_absent);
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
