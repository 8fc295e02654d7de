//! Typed, owned host memory that knows which transfers are using it.
#![allow(unsafe_code)]

use super::waiting::have_passed;
use super::{HostBlock, HostPool};
use crate::backend::private_copy::PrivateCopy;
use crate::{Error, Fence, Result, Stream};
use bytemuck::Pod;
use std::fmt;
use std::marker::PhantomData;
use std::sync::OnceLock;

/// An array of `T` on the host, which [`Buffer::upload`](crate::Buffer::upload) and
/// [`Buffer::download`](crate::Buffer::download) copy without blocking.
///
/// The buffer itself keeps track of its transfers, so there is no guard to hold or to leak: its slices wait for
/// them. Dropping it frees it as dropping a [`HostBlock`] does.
///
/// A forked child copies pinned values at its first use of them, and from then on has its own.
pub struct HostBuffer<T> {
    /// An error once the end of a transfer can no longer be told. The memory has then been leaked.
    block: Result<HostBlock>,
    /// The last download. The block has this and the uploads.
    written: Option<Fence>,
    in_child: OnceLock<PrivateCopy>,
    len: usize,
    _values: PhantomData<T>,
}

impl<T: Pod> HostBuffer<T> {
    /// The caller writes every value before it lets the buffer out.
    fn uninit(pool: &HostPool, len: usize) -> Result<(Self, *mut T)> {
        let requested = len as u128 * size_of::<T>() as u128;
        let largest = pool.shared.pool.device().info().largest_block;
        let bytes = u64::try_from(requested).map_err(|_| Error::TooLarge { requested, largest })?;
        let block = pool.alloc_aligned(bytes, align_of::<T>() as u64)?;
        let start = start_of(&block);
        Ok((Self { block: Ok(block), written: None, in_child: OnceLock::new(), len, _values: PhantomData }, start))
    }

    /// A buffer of `len` zeros. Blocks only as [`HostPool::alloc`] does.
    pub fn zeroed(pool: &HostPool, len: usize) -> Result<Self> {
        let (buffer, start) = Self::uninit(pool, len)?;
        // SAFETY: the new block is aligned, and has room for `len` values.
        unsafe { start.write_bytes(0, len) };
        Ok(buffer)
    }

    /// A copy of `values`. Blocks only as [`HostPool::alloc`] does.
    pub fn from_slice(pool: &HostPool, values: &[T]) -> Result<Self> {
        let (buffer, start) = Self::uninit(pool, values.len())?;
        // SAFETY: the new block is aligned, and has room for the values.
        unsafe { start.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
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

    /// Whether the memory is page-locked.
    pub fn is_pinned(&self) -> bool {
        self.block.as_ref().is_ok_and(HostBlock::is_pinned)
    }

    /// The values. Blocks the host until downloads into the buffer are done.
    pub fn as_slice(&self) -> Result<&[T]> {
        self.written.iter().try_for_each(Fence::wait)?;
        // SAFETY: the values are initialised, no transfer writes them, and starting one takes `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(self.start()?, self.len) })
    }

    /// The values. Blocks the host until all transfers to and from the buffer are done.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        let block = self.block.as_mut().map_err(|error| error.clone())?;
        block.wait()?;
        self.written = None;
        // SAFETY: the values are initialised, no transfer uses them, and starting one takes `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.start()?, self.len) })
    }

    /// Like [`HostBuffer::as_slice`], but gives `None` rather than block.
    pub fn try_as_slice(&self) -> Result<Option<&[T]>> {
        have_passed(self.written.as_slice())?.then(|| self.as_slice()).transpose()
    }

    /// Like [`HostBuffer::as_mut_slice`], but gives `None` rather than block.
    pub fn try_as_mut_slice(&mut self) -> Result<Option<&mut [T]>> {
        have_passed(self.block()?.fences())?.then(|| self.as_mut_slice()).transpose()
    }

    /// Where this process's values are. No transfer may be writing them.
    fn start(&self) -> Result<*mut T> {
        let block = self.block()?;
        if !block.is_pinned() || block.source().device().check_process().is_ok() {
            return Ok(start_of(block));
        }
        let copy = match self.in_child.get() {
            Some(copy) => copy,
            None => {
                // SAFETY: the block is that long, and this process has not yet lent it to be written.
                let copy = unsafe { PrivateCopy::of(block.as_ptr(), block.len() as usize, align_of::<T>()) }?;
                self.in_child.get_or_init(|| copy)
            }
        };
        Ok(copy.as_ptr().cast())
    }

    fn block(&self) -> Result<&HostBlock> {
        self.block.as_ref().map_err(Clone::clone)
    }

    /// Has `queue` put one transfer on `stream`, after those that it conflicts with, and remembers it.
    pub(crate) fn transfer(
        &mut self,
        stream: &Stream,
        writes: bool,
        queue: impl FnOnce(*mut u8, u64) -> Result<()>,
    ) -> Result<()> {
        let block = self.block.as_mut().map_err(|error| error.clone())?;
        if block.is_empty() {
            return Ok(());
        }
        stream.refuse_capture("a host buffer cannot tell when a graph uses it")?;
        for fence in if writes { block.fences() } else { self.written.as_slice() } {
            if fence.device() == stream.device() { stream.wait_for(fence) } else { fence.wait() }?;
        }
        // Even a failed call may have queued something.
        let queued = queue(block.as_ptr(), block.len());
        match stream.fence().or_else(|_| stream.fence()) {
            Ok(fence) => {
                if writes {
                    self.written = Some(fence.clone());
                }
                block.hold_until(fence);
                queued
            }
            Err(error) => {
                std::mem::forget(std::mem::replace(&mut self.block, Err(error.clone())));
                Err(error)
            }
        }
    }
}

fn start_of<T>(block: &HostBlock) -> *mut T {
    if block.is_empty() { std::ptr::dangling_mut() } else { block.as_ptr().cast() }
}

impl<T> fmt::Debug for HostBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostBuffer({} values in {:?})", self.len, self.block)
    }
}
