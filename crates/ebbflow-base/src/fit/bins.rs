//! Size classes, and the bitmaps that find the next class with a hole in it.

/// Each power of two is split into `2^PRECISION` bins, so a bin spans about 3% of its size.
const PRECISION: u32 = 5;
pub(super) const BINS: usize = 2048;
const WORDS: usize = BINS / 64;

/// The bin that holds holes of `len` bytes. Never decreases as `len` grows.
#[inline(always)]
pub(super) fn bin_of(len: u64) -> usize {
    let shift = (len | 1 << PRECISION).ilog2() - PRECISION;
    ((u64::from(shift) << PRECISION) + (len >> shift)) as usize % BINS
}

/// The first hole of every bin. Zero stands for none.
pub(super) struct Bins {
    /// Bit `w` is set when `words[w]` is not zero.
    summary: u64,
    /// Bit `b` is set when `heads[b]` is not zero.
    words: [u64; WORDS],
    heads: [u32; BINS],
}

impl Bins {
    pub fn new() -> Self {
        Self { summary: 0, words: [0; WORDS], heads: [0; BINS] }
    }

    pub fn is_empty(&self) -> bool {
        self.summary == 0
    }

    #[inline(always)]
    pub fn head(&self, bin: usize) -> u32 {
        self.heads[bin % BINS]
    }

    /// Makes `node` the first hole of `bin` and returns the one it displaced.
    #[inline(always)]
    pub fn push(&mut self, bin: usize, node: u32) -> u32 {
        let bin = bin % BINS;
        self.words[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
        std::mem::replace(&mut self.heads[bin], node)
    }

    /// Drops the first hole of `bin` in favour of `next`, which may be none.
    #[inline(always)]
    pub fn pop(&mut self, bin: usize, next: u32) {
        let bin = bin % BINS;
        self.heads[bin] = next;
        // Whether a bin empties is unpredictable, so the bits are cleared without a branch.
        let word = &mut self.words[bin / 64];
        *word &= !(u64::from(next == 0) << (bin % 64));
        self.summary &= !(u64::from(*word == 0) << (bin / 64));
    }

    /// The highest occupied bin that is below `bin`, which is at most [`BINS`].
    pub fn last_below(&self, bin: usize) -> Option<usize> {
        let last = bin.checked_sub(1)?;
        let (index, near) = (last / 64, self.words[last / 64] & !0 >> (63 - last % 64));
        if let Some(bit) = near.checked_ilog2() {
            return Some(index * 64 + bit as usize);
        }
        let index = (self.summary & !(!0 << index)).checked_ilog2()? as usize;
        Some(index * 64 + self.words[index].ilog2() as usize)
    }

    /// The lowest occupied bin that is not below `bin`.
    #[inline(always)]
    pub fn first_from(&self, bin: usize) -> Option<usize> {
        let index = bin / 64 % WORDS;
        let near = self.words[index] & (!0 << (bin % 64));
        let far = self.summary & (!1 << index);
        if near | far == 0 {
            return None;
        }
        // Which of the two has it is unpredictable.
        let next = far.trailing_zeros() as usize % WORDS;
        let (index, word) = std::hint::select_unpredictable(near != 0, (index, near), (next, self.words[next]));
        Some(index * 64 + word.trailing_zeros() as usize)
    }
}
