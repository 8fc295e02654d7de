//! Writes guard bytes and poison, and looks for changes to them.
#![allow(unsafe_code)]

use super::Misuse;
use crate::backend::memory::{Charge, Chunk};
use crate::backend::{Work, pattern};
use crate::size::MIB;
use crate::{Device, Result, Stream};

const GUARD: u8 = 0xFB;
const POISON_SEED: u64 = 0xDEAD << 40;

/// A block's address and length, and the length of the guard on each side.
#[derive(Clone, Copy)]
pub(super) struct GuardedRange {
    pub address: u64,
    pub bytes: u64,
    pub guard: u64,
}

impl GuardedRange {
    /// # Safety
    /// The block and its guards are allocated on `stream`.
    pub unsafe fn write_guards(&self, stream: &Stream) -> Result<()> {
        let starts = [self.address - self.guard, self.address + self.bytes];
        // SAFETY: passed on to the caller.
        starts.into_iter().try_for_each(|start| unsafe { stream.fill(start, self.guard, GUARD) })
    }

    /// # Safety
    /// `stream` follows all use of the block, which stays allocated until this has run.
    pub unsafe fn poison(&self, stream: &Stream) -> Result<()> {
        let work = Work::WritePattern { address: self.address, len: self.bytes, seed: POISON_SEED };
        // SAFETY: passed on to the caller.
        stream.device().call(|backend| unsafe { backend.enqueue(work, stream.raw()) })
    }
}

/// Its stream never waits for another, so looking takes only as long as the copies.
pub(super) struct Probe {
    stream: Stream,
    /// One word, outside the pool. On a full device there is none, and all of a block is read instead.
    verdict: Option<Chunk>,
}

impl Probe {
    pub fn new(device: &Device) -> Result<Self> {
        Ok(Self { stream: device.create_stream()?, verdict: Chunk::new(Charge::new(device, 8)).ok() })
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// # Safety
    /// The range is allocated and initialised.
    unsafe fn read(&self, address: u64, len: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len as usize];
        // SAFETY: passed on to the caller.
        self.stream.device().call(|backend| unsafe { backend.download(&mut bytes, address, self.stream.raw()) })?;
        Ok(bytes)
    }

    /// The changed byte nearest the block in each guard, as offsets from the block's start.
    ///
    /// # Safety
    /// The block is allocated, and its guards have been written.
    pub unsafe fn check_guards(
        &self,
        GuardedRange { address, bytes, guard }: GuardedRange,
    ) -> Result<Vec<(Misuse, i64)>> {
        // SAFETY: passed on to the caller.
        let (before, after) = unsafe { (self.read(address - guard, guard)?, self.read(address + bytes, guard)?) };
        let under = before.iter().rev().position(|&byte| byte != GUARD).map(|at| (Misuse::Underrun, -1 - at as i64));
        let over = after.iter().position(|&byte| byte != GUARD).map(|at| (Misuse::Overrun, (bytes + at as u64) as i64));
        Ok(under.into_iter().chain(over).collect())
    }

    /// Like [`Probe::check_guards`], and writes broken guards anew.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn check_and_mend_guards(&self, range: GuardedRange) -> Result<Vec<(Misuse, i64)>> {
        // SAFETY: passed on to the caller.
        let faults = unsafe { self.check_guards(range) }?;
        if !faults.is_empty() {
            // SAFETY: the block stays allocated until this returns, by when the writes are done.
            unsafe { range.write_guards(&self.stream) }.and(self.stream.synchronize())?;
        }
        Ok(faults)
    }

    /// The first byte that no longer holds the poison.
    ///
    /// # Safety
    /// The block is allocated, and its poison has been written.
    pub unsafe fn check_poison(
        &self,
        GuardedRange { address, bytes, .. }: GuardedRange,
    ) -> Result<Option<(Misuse, i64)>> {
        let mut is_suspect = true;
        if let Some(verdict) = self.verdict.as_ref().map(Chunk::address) {
            let (work, stream) = (Work::CheckPattern { address, len: bytes, seed: POISON_SEED, verdict }, &self.stream);
            // SAFETY: the word is used on this stream alone, and the caller vouches for the block.
            unsafe {
                stream.fill(verdict, 8, 0u8)?;
                stream.device().call(|backend| backend.enqueue(work, stream.raw()))?;
                is_suspect = self.read(verdict, 8)? != [0; 8];
            }
        }
        for start in (0..bytes).step_by(16 * MIB as usize).filter(|_| is_suspect) {
            // SAFETY: part of the block.
            let found = unsafe { self.read(address + start, (bytes - start).min(16 * MIB)) }?;
            let is_poison = |(at, byte): (u64, u8)| pattern::word(POISON_SEED, at / 8)[at as usize % 8] == byte;
            if let Some((at, _)) = (start..).zip(found).find(|&each| !is_poison(each)) {
                return Ok(Some((Misuse::WriteAfterFree, at as i64)));
            }
        }
        Ok(None)
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        if self.stream.synchronize().is_err() {
            self.stream.device().retire_when_idle(self.verdict.take());
        }
    }
}
