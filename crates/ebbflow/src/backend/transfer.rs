//! Fills and copies by address.

use super::Work;
use crate::{Error, Result, Stream};
use bytemuck::Pod;

/// Refuses a range that no memory can have.
fn check(address: u64, len: u64) -> Result<()> {
    if len == 0 || address != 0 && address.checked_add(len).is_some() && len <= isize::MAX as u64 {
        return Ok(());
    }
    Err(Error::InvalidArgument(format!("{len} bytes at {address:#x} are not a range of memory")))
}

/// Checks a copy's two ranges, and says whether there is anything to copy.
fn is_needed(to: u64, from: u64, len: u64) -> Result<bool> {
    check(to, len).and(check(from, len)).map(|()| len > 0)
}

fn upload(&(to, from, len): &(u64, *const u8, u64)) -> Result<Option<Work>> {
    let from = from.expose_provenance() as u64;
    Ok(is_needed(to, from, len)?.then_some(Work::Upload { to, from, len }))
}

fn copy(&(to, from, len): &(u64, u64, u64)) -> Result<Option<Work>> {
    if to.abs_diff(from) < len {
        return Err(Error::InvalidArgument(format!("{len} bytes at {to:#x} and at {from:#x} overlap")));
    }
    Ok(is_needed(to, from, len)?.then_some(Work::Copy { to, from, len }))
}

/// Fills and copies by address, in stream order. Lengths are in bytes, and no alignment is needed.
///
/// None of these blocks the host, with two exceptions on CUDA. The driver may wait for the stream to copy to or
/// from host memory that is not [pinned](crate::HostPool::pinned). And the first call on a device that needs
/// ebbflow's kernel loads it, which may wait for running work: that is a `_many` call, or a fill with a value that
/// has 8 bytes or is not aligned.
impl Stream {
    /// Queues a copy from the host to the device.
    ///
    /// # Safety
    /// Until the work has run, both ranges must stay allocated, and all other use of them (but for reading the
    /// source) must be ordered before or after it. The source must be initialised by then.
    pub unsafe fn upload(&self, to: u64, from: *const u8, len: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue(upload(&(to, from, len))?) }
    }

    /// Queues a copy from the device to the host.
    ///
    /// # Safety
    /// As for [`Stream::upload`].
    pub unsafe fn download(&self, to: *mut u8, from: u64, len: u64) -> Result<()> {
        let to = to.expose_provenance() as u64;
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue(is_needed(to, from, len)?.then_some(Work::Download { to, from, len })) }
    }

    /// Queues a copy within the device. Ranges that overlap are refused.
    ///
    /// # Safety
    /// As for [`Stream::upload`].
    pub unsafe fn copy(&self, to: u64, from: u64, len: u64) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue(copy(&(to, from, len))?) }
    }

    /// Queues writing `count` copies of `value`, which has 1, 2, 4 or 8 bytes.
    ///
    /// # Safety
    /// Until the work has run, the range must stay allocated, and all other use of it must be ordered before or
    /// after it.
    pub unsafe fn fill<T: Pod>(&self, address: u64, count: u64, value: T) -> Result<()> {
        let bytes = bytemuck::bytes_of(&value);
        if !matches!(bytes.len(), 1 | 2 | 4 | 8) {
            return Err(Error::InvalidArgument(format!("a fill's value has 1, 2, 4 or 8 bytes, not {}", bytes.len())));
        }
        let (len, word) = (count.saturating_mul(bytes.len() as u64), std::array::from_fn(|at| bytes[at % bytes.len()]));
        check(address, len)?;
        let work = match word == [word[0]; 8] {
            true => Work::Fill { address, len, byte: word[0] },
            false => Work::Repeat { address, len, word },
        };
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue((len > 0).then_some(work)) }
    }

    /// Queues setting every byte of each `(address, len)` to `byte`. On CUDA that is one launch for every 252
    /// ranges, and can be captured in a graph.
    ///
    /// # Safety
    /// As for [`Stream::fill`], for each range.
    pub unsafe fn fill_many(&self, ranges: &[(u64, u64)], byte: u8) -> Result<()> {
        ranges.iter().try_for_each(|&(address, len)| check(address, len))?;
        // SAFETY: passed on to the caller.
        self.device().call(|backend| unsafe { backend.fill_many(ranges, byte, self.raw()) })
    }

    /// Queues each `(to, from, len)` as [`Stream::upload`] would, but in no certain order. On CUDA, short ones
    /// from a [`HostPool`](crate::HostPool) that it pinned share launches. A failure may leave some queued.
    ///
    /// # Safety
    /// As for [`Stream::upload`], and no destination may overlap any other range.
    pub unsafe fn upload_many(&self, copies: &[(u64, *const u8, u64)]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue_many(copies.iter().map(upload)) }
    }

    /// Queues each `(to, from, len)` as [`Stream::copy`] would, but in no certain order. On CUDA, short ones
    /// share launches. A failure may leave some queued.
    ///
    /// # Safety
    /// As for [`Stream::upload_many`].
    pub unsafe fn copy_many(&self, copies: &[(u64, u64, u64)]) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.enqueue_many(copies.iter().map(copy)) }
    }

    unsafe fn enqueue(&self, work: Option<Work>) -> Result<()> {
        // SAFETY: passed on to the caller.
        work.map_or(Ok(()), |work| self.device().call(|backend| unsafe { backend.enqueue(work, self.raw()) }))
    }

    unsafe fn enqueue_many(&self, batch: impl Iterator<Item = Result<Option<Work>>>) -> Result<()> {
        let batch = batch.filter_map(Result::transpose).collect::<Result<Vec<_>>>()?;
        // SAFETY: passed on to the caller.
        self.device().call(|backend| unsafe { backend.enqueue_many(&batch, self.raw()) })
    }
}
