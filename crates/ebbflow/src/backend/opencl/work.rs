//! Fills and copies as OpenCL commands.

use super::OpenCl;
use super::api::{Event, Raw};
use super::chunks::Window;
use crate::Result;
use crate::backend::host::memory::pointer;
use crate::backend::pattern::MULTIPLIER;
use crate::backend::{RawStream, Work};
use opencl3::command_queue as cl;
use std::ptr::null;

/// NVIDIA's own fill silently goes wrong far into a buffer. Unit tests move the bound to where they reach it.
const FAR: usize = if cfg!(test) { 1 << 14 } else { 1 << 31 };

impl OpenCl {
    /// Queues the work and sets it going. `blocking` makes transfers wait until they are done.
    ///
    /// # Safety
    /// As for [`Backend::enqueue`](crate::backend::Backend::enqueue).
    pub(super) unsafe fn submit(
        &self,
        batch: impl IntoIterator<Item = Work>,
        blocking: bool,
        stream: RawStream,
    ) -> Result<()> {
        let queue = self.queue(stream)?;
        // SAFETY: the queue is alive, and the caller vouches for the memory.
        let queued = batch.into_iter().try_for_each(|work| unsafe { self.command(work, blocking, queue.raw()) });
        queued.and(queue.flush())
    }

    /// # Safety
    /// As for [`OpenCl::submit`], and `queue` must be alive. That holds for the functions below too.
    unsafe fn command(&self, work: Work, blocking: bool, queue: Raw) -> Result<()> {
        let blocking = blocking.into();
        // SAFETY: passed on to the caller. The driver keeps a buffer for as long as queued commands need it.
        unsafe {
            match work {
                Work::Fill { len: 0, .. }
                | Work::Repeat { len: 0, .. }
                | Work::Upload { len: 0, .. }
                | Work::Download { len: 0, .. }
                | Work::Copy { len: 0, .. } => Ok(()),
                Work::Fill { address, len, byte } => self.fill(address, len, [byte; 8], queue),
                Work::Repeat { address, len, word } => self.fill(address, len, word, queue),
                Work::Upload { to, from, len } => {
                    let (Window { buffer, offset }, from) = (self.reach(to, len)?, pointer(from).cast());
                    let queued =
                        cl::enqueue_write_buffer(queue, buffer.raw(), blocking, offset, len as usize, from, 0, null());
                    Event::new("clEnqueueWriteBuffer", queued).map(drop)
                }
                Work::Download { to, from, len } => {
                    let (Window { buffer, offset }, to) = (self.reach(from, len)?, pointer(to).cast());
                    let queued =
                        cl::enqueue_read_buffer(queue, buffer.raw(), blocking, offset, len as usize, to, 0, null());
                    Event::new("clEnqueueReadBuffer", queued).map(drop)
                }
                Work::Copy { to, from, len } => self.copy(to, from, len, queue),
                Work::WritePattern { address, len, seed } => {
                    self.pattern([address, len, seed, 1, MULTIPLIER], None, queue)
                }
                Work::CheckPattern { address, len, seed, verdict } => {
                    self.pattern([address, len, seed, 1, MULTIPLIER], Some(verdict), queue)
                }
            }
        }
    }

    /// A fill's offset and length must be multiples of its pattern's size, so odd ends take shorter patterns.
    unsafe fn fill(&self, address: u64, len: u64, word: [u8; 8], queue: Raw) -> Result<()> {
        let (Window { buffer, offset }, len) = (self.reach(address, len)?, len as usize);
        if self.is_nvidia && offset + len >= FAR {
            // SAFETY: passed on to the caller.
            return unsafe { self.pattern([address, len as u64, u64::from_le_bytes(word), 0, 1], None, queue) };
        }
        let period = [1, 2, 4].into_iter().find(|&size| word[size..] == word[..8 - size]).unwrap_or(8);
        let mut done = 0;
        while done < len {
            let (at, left) = (offset + done, len - done);
            let size = 1 << (at | period).trailing_zeros().min(left.ilog2());
            let part = if size == period { left - left % period } else { size };
            let pattern = u64::from_ne_bytes(std::array::from_fn(|index| word[(done + index) % 8]));
            let pattern = std::ptr::from_ref(&pattern).cast();
            // SAFETY: the call copies at most 8 bytes of pattern, and the caller vouches for the range.
            unsafe {
                let queued = cl::enqueue_fill_buffer(queue, buffer.raw(), pattern, size, at, part, 0, null());
                Event::new("clEnqueueFillBuffer", queued)?;
            }
            done += part;
        }
        Ok(())
    }

    unsafe fn copy(&self, to: u64, from: u64, len: u64, queue: Raw) -> Result<()> {
        let (low, high) = (to.min(from), to.max(from));
        // Two sub-buffers of one copy must not overlap, even where the ranges do not.
        let [target, source] = if high - high % self.info.alignment < low + len {
            let both = self.reach(low, high - low + len)?;
            [to, from].map(|address| Window { offset: both.offset + (address - low) as usize, ..both.clone() })
        } else {
            [self.reach(to, len)?, self.reach(from, len)?]
        };
        let (to, from, len) = (target.buffer.raw(), source.buffer.raw(), len as usize);
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            let queued = cl::enqueue_copy_buffer(queue, from, to, source.offset, target.offset, len, 0, null());
            Event::new("clEnqueueCopyBuffer", queued).map(drop)
        }
    }
}
