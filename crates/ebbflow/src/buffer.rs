//! Typed, owned device memory.
#![allow(unsafe_code)]

use crate::{Block, Error, HostBuffer, Pool, Result, Stream};
use bytemuck::Pod;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

/// An array of `T` on a device, at a fixed address.
///
/// A buffer belongs to one stream at a time, and all its methods act in that stream's order. Dropping it frees
/// it as dropping a [`Block`] does.
pub struct Buffer<T> {
    block: Block,
    stream: Stream,
    len: usize,
    _values: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    /// A buffer of `len` values that are whatever the memory last held. Blocks only as [`Pool::alloc`] does.
    ///
    /// # Safety
    /// Every value must be written before it is read.
    #[track_caller]
    pub unsafe fn uninit(pool: &Pool, len: usize, stream: &Stream) -> Result<Self> {
        let requested = len as u128 * size_of::<T>() as u128;
        let info = pool.device().info();
        let bytes = u64::try_from(requested).map_err(|_| Error::TooLarge { requested, largest: info.largest_block })?;
        let block = pool.alloc_aligned(bytes, align_of::<T>() as u64, stream)?;
        Ok(Self { block, stream: stream.clone(), len, _values: PhantomData })
    }

    /// A buffer of `len` zeros, which are written in stream order. Blocks only as [`Pool::alloc`] does.
    #[track_caller]
    pub fn zeroed(pool: &Pool, len: usize, stream: &Stream) -> Result<Self> {
        // SAFETY: it is returned only once the fill is queued.
        let mut buffer = unsafe { Self::uninit(pool, len, stream) }?;
        buffer.fill_bytes(0)?;
        Ok(buffer)
    }

    /// A copy of `values`. Blocks the host until the stream has made it.
    #[track_caller]
    pub fn from_slice(pool: &Pool, values: &[T], stream: &Stream) -> Result<Self> {
        // SAFETY: it is returned only once the copy is made.
        let mut buffer = unsafe { Self::uninit(pool, values.len(), stream) }?;
        buffer.copy_from_slice(values)?;
        Ok(buffer)
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The address for kernels, which must run on [`Buffer::stream`] or be ordered with it.
    pub fn address(&self) -> u64 {
        self.block.address()
    }

    /// The stream that the buffer belongs to.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Hands the buffer to `stream`, which first waits for the work queued on the present one. Fails if
    /// either is capturing. Does not block.
    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        self.block.mark_used_on(stream)?;
        stream.wait_for(&self.stream.fence()?)?;
        self.stream = stream.clone();
        Ok(())
    }

    /// Queues setting every byte to `byte`. Does not block.
    pub fn fill_bytes(&mut self, byte: u8) -> Result<()> {
        // SAFETY: the block is ours, and both its other uses and its free are ordered on this stream.
        unsafe { self.stream.fill(self.address(), self.block.len(), byte) }
    }

    /// Queues setting every value to `value`, which has 1, 2, 4 or 8 bytes. Blocks only as [`Stream::fill`] does.
    pub fn fill(&mut self, value: T) -> Result<()> {
        self.fill_range(.., value)
    }

    /// Like [`Buffer::fill`], for the values in `range`. A range that is not within the buffer is refused.
    pub fn fill_range(&mut self, range: impl RangeBounds<usize>, value: T) -> Result<()> {
        let range = resolve(range, self.len)?;
        let address = self.address() + range.start as u64 * size_of::<T>() as u64;
        // SAFETY: within the block, which is ours, and both its other uses and its free are ordered on this stream.
        unsafe { self.stream.fill(address, range.len() as u64, value) }
    }

    /// Queues setting every byte of each buffer to `byte`, with one [`Stream::fill_many`] for each of their streams.
    /// Blocks only as that does.
    pub fn fill_many<'a>(buffers: impl IntoIterator<Item = &'a mut Self>, byte: u8) -> Result<()> {
        let mut batches = Batches(Vec::new());
        for buffer in buffers {
            batches.add(&buffer.stream, (buffer.address(), buffer.block.len()));
        }
        // SAFETY: each block is borrowed, and both its other uses and its free are ordered on its stream.
        batches.0.iter().try_for_each(|(stream, ranges)| unsafe { stream.fill_many(ranges, byte) })
    }

    /// Queues a copy of `source`, which has the same length. If that belongs to another stream, each of the two
    /// streams waits for the other, and neither may be capturing. Does not block.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        self.check_len(source.len)?;
        self.stream.device().check_same(source.stream.device())?;
        let apart = self.stream.raw() != source.stream.raw();
        if apart {
            self.block.mark_used_on(&source.stream)?;
            source.stream.wait_for(&self.stream.fence()?)?;
        }
        // SAFETY: the source's stream is ordered after our earlier work, and our free after that stream.
        unsafe { source.stream.copy(self.address(), source.address(), self.block.len()) }?;
        if apart && let Err(error) = source.stream.fence().and_then(|copied| self.stream.wait_for(&copied)) {
            // Staying on the source's stream keeps later work in order.
            self.stream = source.stream.clone();
            return Err(error);
        }
        Ok(())
    }

    /// Overwrites the buffer with `values`, which have the same length. Blocks the host until that is done.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        self.check_len(values.len())?;
        check_can_wait(&self.stream)?;
        // SAFETY: the block is ours and as long as the slice, and its other uses are ordered on this stream.
        unsafe { self.stream.upload_slice(self.address(), bytes_of(values)) }
    }

    /// Like [`Buffer::copy_from_slice`] for each pair, but short copies are packed together, which is much quicker.
    /// Nothing is copied unless all the lengths match. Blocks the host until all are done.
    pub fn copy_many_from_slices<'a>(copies: impl IntoIterator<Item = (&'a mut Self, &'a [T])>) -> Result<()> {
        let mut batches = Batches(Vec::new());
        for (buffer, values) in copies {
            buffer.check_len(values.len())?;
            batches.add(&buffer.stream, (buffer.address(), bytes_of(values)));
        }
        batches.0.iter().try_for_each(|(stream, _)| check_can_wait(stream))?;
        // SAFETY: as for `copy_from_slice`, and exclusive borrows cannot overlap.
        batches.0.iter().try_for_each(|(stream, copies)| unsafe { stream.upload_slices(copies) })
    }

    /// Queues a copy of `source`, which has the same length, after any download into it. It cannot be captured.
    /// Blocks the host only if `source` is not pinned, or to wait for another device's download.
    pub fn upload(&mut self, source: &mut HostBuffer<T>) -> Result<()> {
        self.check_len(source.len())?;
        // SAFETY: the block is ours and its uses are on this stream. `transfer` keeps and orders the host's side.
        source.transfer(&self.stream, false, |from, len| unsafe { self.stream.upload(self.address(), from, len) })
    }

    /// Queues a copy into `target`, which has the same length, after its other transfers. It cannot be captured.
    /// Blocks the host only if `target` is not pinned, or to wait for another device's transfers.
    pub fn download(&self, target: &mut HostBuffer<T>) -> Result<()> {
        self.check_len(target.len())?;
        // SAFETY: as for `upload`, and the block is initialised.
        target.transfer(&self.stream, true, |to, len| unsafe { self.stream.download(to, self.address(), len) })
    }

    /// Copies the buffer into `values`, which have the same length. Blocks the host until that is done.
    pub fn copy_to_slice(&self, values: &mut [T]) -> Result<()> {
        self.check_len(values.len())?;
        check_can_wait(&self.stream)?;
        let bytes = if self.block.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(values) };
        // SAFETY: the block is ours, initialised and as long as the slice, and its writes are on this stream.
        unsafe { self.stream.download_slice(bytes, self.address()) }
    }

    /// The values. Blocks the host until the stream has copied them.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len];
        self.copy_to_slice(&mut values)?;
        Ok(values)
    }

    fn check_len(&self, len: usize) -> Result<()> {
        if len == self.len {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("cannot copy between {len} values and a buffer of {}", self.len)))
    }
}

/// `range` with both its ends, if it is within `len` values.
pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&before) => before as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start > end || end > len as u128 {
        return Err(Error::InvalidArgument(format!("{start}..{end} is not a range of {len} values")));
    }
    Ok(start as usize..end as usize)
}

fn bytes_of<T: Pod>(values: &[T]) -> &[u8] {
    if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(values) }
}

fn check_can_wait(stream: &Stream) -> Result<()> {
    stream.refuse_capture("a copy that the host waits for")
}

/// Work on many buffers, sorted by their streams.
struct Batches<'a, W>(Vec<(&'a Stream, Vec<W>)>);

impl<'a, W> Batches<'a, W> {
    fn add(&mut self, stream: &'a Stream, work: W) {
        match self.0.iter_mut().rfind(|(other, _)| other.raw() == stream.raw() && other.device() == stream.device()) {
            Some((_, batch)) => batch.push(work),
            None => self.0.push((stream, vec![work])),
        }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} values at {:#x} on {:?})", self.len, self.block.address(), self.stream)
    }
}
