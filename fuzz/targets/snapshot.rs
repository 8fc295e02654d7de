//! A PyTorch memory snapshot. The first byte, which is the same in every pickle, chooses the GPU.
#![no_main]

const PICKLE: u8 = 0x80;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let [gpu, rest @ ..] = bytes {
        ebbflow_fuzz::read_trace(&[&[PICKLE], rest].concat(), (*gpu < PICKLE).then_some(u32::from(gpu % 4)));
    }
});
