//! Writes a pattern into each block after its allocation and checks it before its free, in stream order.
#![allow(unsafe_code)]

use crate::backend::Work;
use crate::backend::memory::{Charge, Chunk};
use crate::{Block, Device, Result, Stream};

/// A block's seed is its number shifted by this, so that no two blocks have a word in common.
const NUMBER_SHIFT: u32 = 36;

pub(super) struct Verifier {
    device: Device,
    /// One word, outside the pool, that stays zero until a check fails.
    verdict: Option<Chunk>,
}

impl Verifier {
    pub fn new(device: &Device) -> Result<Self> {
        let verifier = Self { device: device.clone(), verdict: Some(Chunk::new(Charge::new(device, 8))?) };
        // SAFETY: the word is ours, and nothing else uses it until this returns.
        device.call(|backend| unsafe { backend.upload(verifier.word(), &[0; 8], 0) })?;
        Ok(verifier)
    }

    fn word(&self) -> u64 {
        self.verdict.as_ref().map_or(0, Chunk::address)
    }

    fn seed(number: u64) -> u64 {
        number << NUMBER_SHIFT | 1
    }

    /// `block` was allocated on `stream`.
    pub fn write(&self, block: &Block, number: u64, stream: &Stream) -> Result<()> {
        let work = Work::WritePattern { address: block.address(), len: block.len(), seed: Self::seed(number) };
        // SAFETY: the block is live, and its free is ordered after this stream.
        self.device.call(|backend| unsafe { backend.enqueue(work, stream.raw()) })
    }

    /// `block` was written on `stream`.
    pub fn check(&self, block: &Block, number: u64, stream: &Stream) -> Result<()> {
        let (address, len, seed) = (block.address(), block.len(), Self::seed(number));
        let work = Work::CheckPattern { address, len, seed, verdict: self.word() };
        // SAFETY: as for `write`, and the verdict outlives all queued work.
        self.device.call(|backend| unsafe { backend.enqueue(work, stream.raw()) })
    }

    /// Waits for the device, and returns the number of a block that failed its check.
    pub fn wrong_block(&self) -> Result<Option<u64>> {
        self.device.synchronize()?;
        let mut word = [0; 8];
        // SAFETY: the word is ours and initialised, and the device is idle.
        self.device.call(|backend| unsafe { backend.download(&mut word, self.word(), 0) })?;
        Ok(Some(u64::from_le_bytes(word)).filter(|&seed| seed != 0).map(|seed| seed >> NUMBER_SHIFT))
    }
}

impl Drop for Verifier {
    fn drop(&mut self) {
        self.device.retire_when_idle(self.verdict.take());
    }
}
