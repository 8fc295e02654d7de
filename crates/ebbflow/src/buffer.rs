//! Typed, owned device memory.
#![allow(unsafe_code)]

use crate::backend::{CaptureState, Work};
use crate::{Block, Error, Pool, Result, Stream};
use bytemuck::Pod;
use std::fmt;
use std::marker::PhantomData;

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
    pub unsafe fn uninit(pool: &Pool, len: usize, stream: &Stream) -> Result<Self> {
        let requested = len as u128 * size_of::<T>() as u128;
        let info = pool.device().info();
        let bytes = u64::try_from(requested).map_err(|_| Error::TooLarge { requested, largest: info.largest_block })?;
        let block = match align_of::<T>() as u64 {
            alignment if alignment > info.alignment => pool.alloc_aligned(bytes, alignment, stream)?,
            _ => pool.alloc(bytes, stream)?,
        };
        Ok(Self { block, stream: stream.clone(), len, _values: PhantomData })
    }

    /// A buffer of `len` zeros, which are written in stream order. Blocks only as [`Pool::alloc`] does.
    pub fn zeroed(pool: &Pool, len: usize, stream: &Stream) -> Result<Self> {
        // SAFETY: it is returned only once the fill is queued.
        let mut buffer = unsafe { Self::uninit(pool, len, stream) }?;
        buffer.fill_bytes(0)?;
        Ok(buffer)
    }

    /// A copy of `values`. Blocks the host until the stream has made it.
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

    /// Hands the buffer to `stream`, which first waits for the work queued on the present one. Does not block.
    pub fn move_to(&mut self, stream: &Stream) -> Result<()> {
        self.block.mark_used_on(stream)?;
        stream.wait_for(&self.stream.fence()?)?;
        self.stream = stream.clone();
        Ok(())
    }

    /// Queues setting every byte to `byte`. Does not block.
    pub fn fill_bytes(&mut self, byte: u8) -> Result<()> {
        let fill = Work::Fill { address: self.address(), len: self.block.len(), byte };
        // SAFETY: the block is ours, and both its other uses and its free are ordered on this stream.
        self.on_stream(|backend, stream| unsafe { backend.enqueue(fill, stream) })
    }

    /// Queues a copy of `source`, which has the same length. If that belongs to another stream, each of the two
    /// streams waits for the other. Does not block.
    pub fn copy_from(&mut self, source: &Self) -> Result<()> {
        self.check_len(source.len)?;
        self.stream.device().check_same(source.stream.device())?;
        let copy = Work::Copy { to: self.address(), from: source.address(), len: self.block.len() };
        let apart = self.stream.raw() != source.stream.raw();
        if apart {
            self.block.mark_used_on(&source.stream)?;
            source.stream.wait_for(&self.stream.fence()?)?;
        }
        // SAFETY: the source's stream is ordered after our earlier work, and our free after that stream.
        source.on_stream(|backend, stream| unsafe { backend.enqueue(copy, stream) })?;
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
        self.check_can_wait()?;
        // SAFETY: the block is ours and as long as the slice, and its other uses are ordered on this stream.
        self.on_stream(|backend, stream| unsafe {
            backend.upload(self.address(), bytemuck::cast_slice(values), stream)
        })
    }

    /// Copies the buffer into `values`, which have the same length. Blocks the host until that is done.
    pub fn copy_to_slice(&self, values: &mut [T]) -> Result<()> {
        self.check_len(values.len())?;
        self.check_can_wait()?;
        self.on_stream(|backend, stream| {
            // SAFETY: the block is ours, initialised and as long as the slice, and its writes are on this stream.
            unsafe { backend.download(bytemuck::cast_slice_mut(values), self.address(), stream) }
        })
    }

    /// The values. Blocks the host until the stream has copied them.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); self.len];
        self.copy_to_slice(&mut values)?;
        Ok(values)
    }

    fn on_stream(&self, call: impl FnOnce(&dyn crate::backend::Backend, usize) -> Result<()>) -> Result<()> {
        if self.block.is_empty() {
            Ok(())
        } else {
            self.stream.device().call(|backend| call(backend, self.stream.raw()))
        }
    }

    fn check_len(&self, len: usize) -> Result<()> {
        if len == self.len {
            return Ok(());
        }
        Err(Error::InvalidArgument(format!("cannot copy between {len} values and a buffer of {}", self.len)))
    }

    fn check_can_wait(&self) -> Result<()> {
        match self.stream.capture_state(self.stream.device())? {
            CaptureState::None => Ok(()),
            _ => Err(Error::Capturing("a copy that the host waits for")),
        }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} values at {:#x} on {:?})", self.len, self.block.address(), self.stream)
    }
}
