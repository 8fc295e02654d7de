//! Fills and copies many ranges in one launch. The table is a kernel parameter, so a graph keeps its own copy.

use super::api::driver;
use super::context::Entered;
use super::{Cuda, pinning};
use crate::Result;
use crate::backend::{Backend, RawStream, Work};
use crate::size::{GIB, MIB};
use std::ffi::c_void;
use std::ptr::{from_mut, null_mut};

// These three are also written into `ranges.ptx`.
const THREADS: u32 = 256;
const TILE: u64 = 16 << 10;
const TABLE_WORDS: usize = 504;

/// An entry's length has 32 bits. Cutting at a multiple of 8 keeps a word's phase.
const LONGEST_ENTRY: u64 = GIB;
/// Beyond this a copy's own call costs little beside the copy, and leaves the multiprocessors free.
const LONGEST_COPY: u64 = MIB;
/// The kernel copies byte by byte between addresses that differ modulo 16.
const LONGEST_SKEWED_COPY: u64 = 16 << 10;

struct Launcher<'a> {
    cuda: &'a Cuda,
    context: &'a Entered,
    stream: RawStream,
    /// What to fill with, as it would lie at a multiple of 8. `None` copies.
    word: Option<u64>,
    table: [u64; TABLE_WORDS],
    entries: u32,
    tiles: u32,
}

impl<'a> Launcher<'a> {
    fn new(cuda: &'a Cuda, context: &'a Entered, word: Option<u64>, stream: RawStream) -> Self {
        Self { cuda, context, stream, word, table: [0; TABLE_WORDS], entries: 0, tiles: 0 }
    }

    fn entry_words(&self) -> usize {
        if self.word.is_some() { 2 } else { 3 }
    }

    /// # Safety
    /// As for [`Backend::enqueue`]. `len` is from 1 to `LONGEST_ENTRY`.
    unsafe fn add(&mut self, to: u64, from: u64, len: u64) -> Result<()> {
        let words = self.entry_words();
        let at = self.entries as usize * words;
        self.table[at..at + words].copy_from_slice(&[to, len | u64::from(self.tiles) << 32, from][..words]);
        self.entries += 1;
        self.tiles += (to % 16 + len).div_ceil(TILE) as u32;
        if at + 2 * words > TABLE_WORDS { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> Result<()> {
        if self.entries == 0 {
            return Ok(());
        }
        let function = self.cuda.kernels.ranges(self.context)?;
        let (mut entries, tiles) = (std::mem::take(&mut self.entries), std::mem::take(&mut self.tiles));
        let (mut word, mut stride) = (self.word.unwrap_or(0), 8 * self.entry_words() as u32);
        let mut pointers: [*mut c_void; 4] = [
            self.table.as_mut_ptr().cast(),
            from_mut(&mut word).cast(),
            from_mut(&mut entries).cast(),
            from_mut(&mut stride).cast(),
        ];
        let (api, stream, arguments) = (self.context.api, self.stream, pointers.as_mut_ptr());
        // SAFETY: the arguments match the kernel's four parameters, and `add`'s callers vouch for the memory.
        unsafe { driver!(api, cuLaunchKernel(function, tiles, 1, 1, THREADS, 1, 1, 0, stream, arguments, null_mut())) }
            .map(drop)
    }
}

impl Cuda {
    /// # Safety
    /// As for [`Backend::enqueue`].
    pub(super) unsafe fn repeat(
        &self,
        context: &Entered,
        address: u64,
        len: u64,
        word: [u8; 8],
        stream: RawStream,
    ) -> Result<()> {
        let repeats = |size: usize| word[size..] == word[..8 - size] && (address | len).is_multiple_of(size as u64);
        let (api, word, bytes) = (context.api, u64::from_le_bytes(word), len as usize);
        // SAFETY: the stream is valid, and the caller vouches for the memory.
        unsafe {
            if repeats(2) {
                driver!(api, cuMemsetD16Async(address, word as u16, bytes / 2, stream)).map(drop)
            } else if repeats(4) {
                driver!(api, cuMemsetD32Async(address, word as u32, bytes / 4, stream)).map(drop)
            } else {
                self.fill_ranges(context, &[(address, len)], word.rotate_left(address as u32 % 8 * 8), stream)
            }
        }
    }

    /// # Safety
    /// As for [`Backend::enqueue`].
    pub(super) unsafe fn fill_ranges(
        &self,
        context: &Entered,
        ranges: &[(u64, u64)],
        word: u64,
        stream: RawStream,
    ) -> Result<()> {
        let mut launcher = Launcher::new(self, context, Some(word), stream);
        for &(address, len) in ranges {
            for done in (0..len).step_by(LONGEST_ENTRY as usize) {
                // SAFETY: part of a range that the caller vouches for.
                unsafe { launcher.add(address + done, 0, (len - done).min(LONGEST_ENTRY)) }?;
            }
        }
        launcher.flush()
    }

    /// Batches the short copies that a kernel can make, and queues the rest one by one.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`].
    pub(super) unsafe fn copy_ranges(&self, context: &Entered, batch: &[Work], stream: RawStream) -> Result<()> {
        let (mut launcher, mut pinned) = (Launcher::new(self, context, None, stream), 0..0);
        let mut is_readable = |from: u64, len: u64| {
            if !pinned.contains(&from) {
                pinned = pinning::range_around(context, from);
            }
            self.reads_pinned && from + len <= pinned.end
        };
        let is_short =
            |to: u64, from: u64, len| len <= if to % 16 == from % 16 { LONGEST_COPY } else { LONGEST_SKEWED_COPY };
        for &work in batch {
            // SAFETY: the caller vouches for the memory, and the kernel reads host memory only if it is pinned.
            unsafe {
                match work {
                    Work::Copy { to, from, len } if is_short(to, from, len) => launcher.add(to, from, len),
                    Work::Upload { to, from, len } if is_short(to, from, len) && is_readable(from, len) => {
                        launcher.add(to, from, len)
                    }
                    _ => self.enqueue(work, stream),
                }
            }?;
        }
        launcher.flush()
    }
}
