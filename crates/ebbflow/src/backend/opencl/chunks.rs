//! Buffers under made-up addresses, and the sub-buffers through which all work reaches them.
//!
//! OpenCL leaves it undefined to use a buffer while another queue uses a sub-buffer of it, if either writes. So
//! once a chunk is committed, no command names the chunk itself. NVIDIA's driver is the exception: there that is
//! safe, and sub-buffers are what is fragile.

use super::OpenCl;
use super::api::{self, Event, Object, failed};
use super::sub_buffers::SubBuffers;
use crate::backend::lock;
use crate::error::DriverErrorKind;
use crate::size::MIB;
use crate::{Error, Result};
use opencl3::command_queue::enqueue_fill_buffer;
use opencl3::memory::{self as cl, CL_MEM_READ_WRITE, release_mem_object};
use slab::Slab;
use std::ptr::{from_ref, null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Far above any real address, so that another device's block is never taken for one of these.
const FIRST_ADDRESS: u64 = 1 << 62;
/// The addresses that each chunk has to itself.
const STRIDE: u64 = 1 << 40;
const MOST_CHUNKS: usize = (FIRST_ADDRESS / STRIDE) as usize;
pub(super) const LONGEST_CHUNK: u64 = STRIDE / 2;
/// How long a refusal is believed. Another process may give memory back at any time.
const REFUSAL_LASTS: Duration = Duration::from_secs(1);

/// The chunks of all devices, so that an address alone finds its buffer.
static CHUNKS: Mutex<Slab<Arc<Chunk>>> = Mutex::new(Slab::new());

/// Bytes counted against a device's memory, since OpenCL cannot say what is free.
struct Booking {
    committed: Arc<AtomicU64>,
    len: u64,
}

impl Drop for Booking {
    fn drop(&mut self) {
        self.committed.fetch_sub(self.len, Relaxed);
    }
}

/// A chunk that the driver had no memory for, which is all that it ever says about what is free.
pub(super) struct Refusal {
    when: Instant,
    committed: u64,
    /// A guess at what is free: a little less than was asked for.
    guess: u64,
}

struct Chunk {
    sub_buffers: SubBuffers,
    buffer: Arc<Object>,
    booking: Booking,
    /// The device that made it.
    owner: usize,
    alignment: u64,
}

/// A buffer or sub-buffer that holds some range.
#[derive(Clone)]
pub(super) struct Window {
    pub buffer: Arc<Object>,
    /// Where the range starts in it.
    pub offset: usize,
}

fn slot(address: u64) -> Option<usize> {
    address.checked_sub(FIRST_ADDRESS).map(|from_first| (from_first / STRIDE) as usize)
}

/// A sub-buffer of just these bytes, which must be more than none. Blocks only as [`SubBuffers::get`] does.
pub(super) fn sub_buffer(address: u64, len: u64) -> Result<Arc<Object>> {
    let (chunk, start) = (find(None, address, len)?, address % STRIDE);
    if start & (chunk.alignment - 1) != 0 {
        let reason = format!("a cl_mem starts at a multiple of {} bytes; take one with an offset", chunk.alignment);
        return Err(Error::InvalidArgument(reason));
    }
    chunk.sub_buffers.get(&chunk.buffer, start..start + len)
}

/// The chunk that holds these bytes, if it is `owner`'s or that does not matter.
fn find(owner: Option<&OpenCl>, address: u64, len: u64) -> Result<Arc<Chunk>> {
    let start = address % STRIDE;
    let holds = |chunk: &Arc<Chunk>| {
        owner.is_none_or(|owner| owner.identity() == chunk.owner) && start.saturating_add(len) <= chunk.booking.len
    };
    slot(address).and_then(|slot| lock(&CHUNKS).get(slot).cloned()).filter(holds).ok_or_else(|| {
        let device = owner.map_or("an OpenCL device", |owner| &owner.info.name);
        Error::InvalidArgument(format!("{len} bytes at {address:#x} are not memory of {device}"))
    })
}

pub(super) fn free(address: u64) -> Result<()> {
    let chunk = slot(address).and_then(|slot| lock(&CHUNKS).try_remove(slot));
    chunk.map(drop).ok_or_else(|| super::unknown("chunk"))
}

fn exhausted(reason: &str) -> Error {
    DriverErrorKind::Exhausted.error("creating an OpenCL buffer", 0, reason)
}

impl OpenCl {
    fn identity(&self) -> usize {
        from_ref(self).addr()
    }

    /// A window on `len` bytes, which must be more than none. Does not block.
    pub(super) fn reach(&self, address: u64, len: u64) -> Result<Window> {
        let (chunk, start) = (find(Some(self), address, len)?, address % STRIDE);
        if self.is_nvidia {
            return Ok(Window { buffer: chunk.buffer.clone(), offset: start as usize });
        }
        let offset = start % chunk.alignment;
        Ok(Window {
            buffer: chunk.sub_buffers.get(&chunk.buffer, start - offset..start + len)?,
            offset: offset as usize,
        })
    }

    /// About what is free. What the driver and other users of the device have taken shows only in a refusal.
    pub(super) fn uncommitted(&self) -> u64 {
        let committed = self.committed.load(Relaxed);
        match &*lock(&self.refusal) {
            Some(last) if last.committed == committed && last.when.elapsed() < REFUSAL_LASTS => last.guess,
            _ => self.info.total_memory.saturating_sub(committed),
        }
    }

    /// A buffer that the driver may not have given any memory yet.
    pub(super) fn create_buffer(&self, flags: u64, len: u64) -> Result<Object> {
        if len > self.info.largest_block {
            return Err(exhausted("it is larger than the device allows one to be"));
        }
        let context = self.session()?.context.raw();
        // SAFETY: the context is alive, no host memory is named, and the new reference is ours.
        unsafe {
            cl::create_buffer(context, CL_MEM_READ_WRITE | flags, len as usize, null_mut())
                .map(|buffer| Object::own(buffer, release_mem_object))
                .map_err(|code| api::as_exhaustion(failed("clCreateBuffer")(code)))
        }
    }

    /// Blocks the host until the chunk has its memory.
    pub(super) fn commit_chunk(&self, len: u64) -> Result<u64> {
        // Some drivers would go past the device's memory by swapping, or fail only at a later use.
        let book = |committed: u64| committed.checked_add(len).filter(|&sum| sum <= self.info.total_memory);
        let committed =
            self.committed.fetch_update(Relaxed, Relaxed, book).map_err(|_| exhausted("the device is full"))?;
        let booking = Booking { committed: self.committed.clone(), len };
        let (buffer, queue) = (self.create_buffer(0, len)?, self.session()?.service.raw());
        // SAFETY: writes the first byte of a buffer that nothing else knows of.
        let first_use = unsafe {
            let queued = enqueue_fill_buffer(queue, buffer.raw(), from_ref(&0u8).cast(), 1, 0, 1, 0, null());
            Event::new("clEnqueueFillBuffer", queued)
        };
        first_use.and_then(|event| event.wait()).map_err(api::as_exhaustion).inspect_err(|error| {
            let refusal = Refusal { when: Instant::now(), committed, guess: len - len.div_ceil(16).min(16 * MIB) };
            *lock(&self.refusal) = error.is_exhausted().then_some(refusal);
        })?;

        let (owner, alignment) = (self.identity(), self.info.alignment);
        let sub_buffers = SubBuffers::new(self.is_nvidia.then(|| Arc::downgrade(&self.queues)));
        let chunk = Arc::new(Chunk { sub_buffers, buffer: Arc::new(buffer), booking, owner, alignment });
        let mut chunks = lock(&CHUNKS);
        if chunks.vacant_key() >= MOST_CHUNKS {
            return Err(exhausted("there are too many"));
        }
        Ok(FIRST_ADDRESS + chunks.insert(chunk) as u64 * STRIDE)
    }
}
