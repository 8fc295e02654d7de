//! The test pattern: word `i` of a block is `(seed + i) * MULTIPLIER`, little-endian. It differs from word
//! to word, so a page mapped twice or out of order shows, as does a write by another block.

use std::mem::MaybeUninit;

pub(crate) const MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;

pub(crate) fn word(seed: u64, index: u64) -> [u8; 8] {
    seed.wrapping_add(index).wrapping_mul(MULTIPLIER).to_le_bytes()
}

pub(crate) fn write(bytes: &mut [MaybeUninit<u8>], seed: u64) {
    let (words, tail) = bytes.as_chunks_mut::<8>();
    for (index, slot) in words.iter_mut().enumerate() {
        *slot = word(seed, index as u64).map(MaybeUninit::new);
    }
    tail.copy_from_slice(&word(seed, words.len() as u64).map(MaybeUninit::new)[..tail.len()]);
}

pub(crate) fn matches(bytes: &[u8], seed: u64) -> bool {
    let (words, tail) = bytes.as_chunks::<8>();
    words.iter().enumerate().all(|(index, found)| *found == word(seed, index as u64))
        && *tail == word(seed, words.len() as u64)[..tail.len()]
}
