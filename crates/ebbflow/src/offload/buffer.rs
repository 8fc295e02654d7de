//! One buffer, its second copy, and the order of the work on the two.
//!
//! A move has two halves. A *transfer* fills the second copy on a stream of its own. A *swap* has the buffer's stream
//! wait for that, and only then changes the address. Both blocks belong to the buffer's stream throughout.

use super::Holder;
use crate::sync::{Arc, Mutex, lock};
use crate::{Block, Error, Fence, Result, Stream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// The longest wait for all streams. One of them may be waiting for a reply to what the caller is about to send.
const PATIENCE: Duration = Duration::from_secs(2);
const NAP: Duration = Duration::from_millis(1);

/// What a buffer shares with its ticket, whose drop cannot wait for the offloader's lock.
pub(super) struct Link {
    pub stream: Stream,
    /// The end of the last transfer, and whether the stream waits for it.
    transfer: Mutex<Option<(Fence, bool)>>,
    is_kept: AtomicBool,
}

impl Link {
    pub fn is_kept(&self) -> bool {
        self.is_kept.load(Relaxed)
    }

    pub fn keep(&self) {
        self.is_kept.store(true, Relaxed);
        self.await_transfer();
    }

    /// Blocks the host.
    fn await_transfer(&self) {
        // A device that cannot be waited for runs nothing more.
        let _ = self.last_transfer().map(|fence| fence.wait());
    }

    fn last_transfer(&self) -> Option<Fence> {
        lock(&self.transfer).clone().map(|(fence, _)| fence)
    }

    /// Orders the stream's later work after the last transfer.
    pub fn finish_transfer(&self) -> Result<()> {
        let Some((fence, false)) = lock(&self.transfer).clone() else { return Ok(()) };
        // A capturing stream cannot wait.
        self.stream.wait_for(&fence).or_else(|_| fence.wait())?;
        *lock(&self.transfer) = Some((fence, true));
        Ok(())
    }
}

/// Why a move did not happen. The buffer is as it was.
#[derive(PartialEq)]
pub(super) enum Refusal {
    /// Its address may be known elsewhere, or it has been freed.
    Exposed,
    Failed,
}

impl From<Error> for Refusal {
    /// The program's own next call reports a driver that has failed for good.
    fn from(_: Error) -> Self {
        Self::Failed
    }
}

pub(super) struct Buffer {
    pub bytes: u64,
    pub link: Arc<Link>,
    pub holder: Option<Box<dyn Holder>>,
    /// The operations that have it now.
    pub users: u32,
    /// Whether it is to give up its place on the device when that is needed.
    pub is_leaving: bool,
    /// How much of the block at its address is on host pages.
    on_host: u64,
    /// The same contents, once the last transfer is done: on the device if it is away, and else on the host.
    /// It does not count as live, so that the pool's figures are the program's own.
    copy: Option<Block>,
    /// Other streams may be using it until this has passed.
    shared_until: Option<Fence>,
}

impl Buffer {
    pub fn new(block: &Block, stream: &Stream) -> Self {
        let link =
            Arc::new(Link { stream: stream.clone(), transfer: Mutex::default(), is_kept: AtomicBool::default() });
        let (holder, users, is_leaving, copy, shared_until) = Default::default();
        Self { bytes: block.len(), link, holder, users, is_leaving, on_host: block.on_host(), copy, shared_until }
    }

    /// Whether its address is that of host pages, if only in part.
    pub fn is_away(&self) -> bool {
        self.on_host > 0
    }

    pub fn has_copy(&self) -> bool {
        self.copy.is_some()
    }

    /// Whether the device has all of it, at its address or not.
    pub fn is_on_device(&self) -> bool {
        !self.is_away() || self.has_copy()
    }

    /// Its bytes that are at its address on the device, and those that are there as a copy.
    pub fn device_bytes(&self) -> [u64; 2] {
        [!self.is_away(), self.is_away() && self.has_copy()].map(|is_so| u64::from(is_so) * self.bytes)
    }

    /// Whether it may move, given the number of operations that have it and have not yet read its address.
    pub fn can_move(&mut self, askers: u32) -> bool {
        self.shared_until.take_if(|fence| fence.has_passed().unwrap_or(false));
        self.users <= askers && self.holder.is_some() && self.shared_until.is_none()
    }

    /// Blocks the host until no other stream's work keeps it from moving, or it loses patience.
    pub fn await_other_streams(&self) {
        let deadline = Instant::now() + PATIENCE;
        let is_shared = || self.shared_until.as_ref().is_some_and(|fence| matches!(fence.has_passed(), Ok(false)));
        while is_shared() && Instant::now() < deadline {
            std::thread::sleep(NAP);
        }
    }

    pub fn is_on(&self, stream: &Stream) -> bool {
        self.link.stream.key().plain() == stream.key().plain()
    }

    /// Orders another stream after its last transfer.
    pub fn lend_to(&self, stream: &Stream) -> Result<()> {
        self.link.last_transfer().map_or(Ok(()), |fence| stream.wait_for(&fence))
    }

    pub fn share_until(&mut self, fence: Fence) {
        self.shared_until = Some(fence);
    }

    fn with_block<T>(&mut self, mut action: impl FnMut(&mut Block) -> T) -> Result<T, Refusal> {
        let (mut result, holder) = (None, self.holder.as_mut().ok_or(Refusal::Failed)?);
        holder.with_block(&mut |block| result = block.is_replaceable().then(|| action(block)));
        result.ok_or(Refusal::Exposed)
    }

    /// Starts to fill `copy`, a new block on the buffer's stream, on the stream `via`.
    pub fn transfer(&mut self, mut copy: Block, via: &Stream) -> Result<(), Refusal> {
        let (link, to, bytes) = (self.link.clone(), copy.address(), self.bytes);
        link.finish_transfer()?;
        self.with_block(|block| {
            via.wait_for(&link.stream.fence()?)?;
            #[allow(unsafe_code)]
            // SAFETY: the buffer's stream waits for the copy before it frees either block or writes to the source.
            let queued = unsafe { via.copy(to, block.address(), bytes) }.and_then(|()| via.fence());
            let fence = queued.inspect_err(|_| {
                if via.synchronize().is_err() {
                    [&mut *block, &mut copy].into_iter().for_each(Block::mark_used_everywhere);
                }
            })?;
            *lock(&link.transfer) = Some((fence, false));
            Ok::<_, Error>(())
        })??;
        self.copy = Some(copy);
        Ok(())
    }

    /// Whether its block could serve as a copy on the host.
    pub fn is_wholly_away(&self) -> bool {
        self.on_host >= self.bytes
    }

    /// Makes the copy the buffer, and the old block the copy.
    pub fn swap(&mut self) -> Result<(), Refusal> {
        self.link.finish_transfer()?;
        let (mut other, bytes) = (self.copy.take(), self.bytes);
        let swapped = self.with_block(|block| {
            if let Some(other) = &mut other {
                block.recount(0);
                other.recount(bytes);
                std::mem::swap(block, other);
            }
            block.on_host()
        });
        self.copy = other;
        self.on_host = swapped?;
        Ok(())
    }

    /// The copy, ready to be freed in the order of the buffer's stream.
    pub fn take_copy(&mut self) -> Option<Block> {
        let mut copy = self.copy.take()?;
        if self.link.finish_transfer().is_err() || self.shared_until.is_some() {
            copy.mark_used_everywhere();
        }
        Some(copy)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        drop(self.take_copy());
        if self.holder.as_mut().is_some_and(|holder| !holder.unwatch()) {
            self.link.is_kept.store(true, Relaxed);
        }
    }
}
