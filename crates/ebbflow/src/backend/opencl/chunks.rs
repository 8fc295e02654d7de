//! Buffers under made-up addresses, and the sub-buffers through which all work reaches them.
//!
//! OpenCL leaves it undefined to use a buffer while another queue uses a sub-buffer of it, if either writes. So
//! once a chunk is committed, no command names the chunk itself.

use super::OpenCl;
use super::api::{self, Event, Object, failed};
use crate::backend::lock;
use crate::error::DriverErrorKind;
use crate::{Error, Result};
use opencl3::command_queue::enqueue_fill_buffer;
use opencl3::memory::{self as cl, CL_BUFFER_CREATE_TYPE_REGION, CL_MEM_READ_WRITE, release_mem_object};
use opencl3::types::cl_buffer_region;
use slab::Slab;
use std::collections::HashMap;
use std::ptr::{from_ref, null, null_mut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

/// Far above any real address, so that another device's block is never taken for one of these.
const FIRST_ADDRESS: u64 = 1 << 62;
/// The addresses that each chunk has to itself.
const STRIDE: u64 = 1 << 40;
const MOST_CHUNKS: usize = (FIRST_ADDRESS / STRIDE) as usize;
pub(super) const LONGEST_CHUNK: u64 = STRIDE / 2;
/// A chunk keeps at least this many of its latest sub-buffers, and at most twice as many.
const KEPT: usize = 512;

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

/// Sub-buffers by start and end. When `recent` is full, `older` is dropped and `recent` takes its place.
#[derive(Default)]
struct Cache {
    recent: HashMap<(u64, u64), Arc<Object>>,
    older: HashMap<(u64, u64), Arc<Object>>,
}

struct Chunk {
    cache: Mutex<Cache>,
    buffer: Object,
    booking: Booking,
    /// The device that made it.
    owner: usize,
    alignment: u64,
}

/// A sub-buffer that ends where some range does, and starts less than the alignment before it.
#[derive(Clone)]
pub(super) struct Window {
    pub buffer: Arc<Object>,
    /// Where the range starts in it.
    pub offset: usize,
}

impl Chunk {
    fn window(&self, start: u64, len: u64) -> Result<Window> {
        let offset = start & (self.alignment - 1);
        let key = (start - offset, start + len);
        let mut cache = lock(&self.cache);
        if let Some(buffer) = cache.recent.get(&key) {
            return Ok(Window { buffer: buffer.clone(), offset: offset as usize });
        }
        let buffer = cache.older.remove(&key).map_or_else(|| self.sub_buffer(key).map(Arc::new), Ok)?;
        cache.recent.insert(key, buffer.clone());
        if cache.recent.len() >= KEPT {
            let older = std::mem::take(&mut cache.recent);
            let evicted = std::mem::replace(&mut cache.older, older);
            drop(cache);
            drop(evicted);
        }
        Ok(Window { buffer, offset: offset as usize })
    }

    fn sub_buffer(&self, (start, end): (u64, u64)) -> Result<Object> {
        let region = cl_buffer_region { origin: start as usize, size: (end - start) as usize };
        // SAFETY: the buffer is alive, the call reads one region, and the new reference is ours.
        unsafe {
            cl::create_sub_buffer(self.buffer.raw(), 0, CL_BUFFER_CREATE_TYPE_REGION, from_ref(&region).cast())
                .map(|buffer| Object::own(buffer, release_mem_object))
                .map_err(failed("clCreateSubBuffer"))
        }
    }
}

fn slot(address: u64) -> Option<usize> {
    address.checked_sub(FIRST_ADDRESS).map(|from_first| (from_first / STRIDE) as usize)
}

/// A window on `len` bytes, which must be more than none, of a chunk of `owner` or of any device.
pub(super) fn window(owner: Option<&OpenCl>, address: u64, len: u64) -> Result<Window> {
    let start = address % STRIDE;
    let holds = |chunk: &Arc<Chunk>| {
        owner.is_none_or(|owner| owner.identity() == chunk.owner) && start.saturating_add(len) <= chunk.booking.len
    };
    let chunk = slot(address).and_then(|slot| lock(&CHUNKS).get(slot).cloned()).filter(holds).ok_or_else(|| {
        let device = owner.map_or("an OpenCL device", |owner| &owner.info.name);
        Error::InvalidArgument(format!("{len} bytes at {address:#x} are not memory of {device}"))
    })?;
    chunk.window(start, len)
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
        self.committed.fetch_update(Relaxed, Relaxed, book).map_err(|_| exhausted("the device is full"))?;
        let booking = Booking { committed: self.committed.clone(), len };
        let (buffer, queue) = (self.create_buffer(0, len)?, self.session()?.service.raw());
        // SAFETY: writes the first byte of a buffer that nothing else knows of.
        let first_use = unsafe {
            let queued = enqueue_fill_buffer(queue, buffer.raw(), from_ref(&0u8).cast(), 1, 0, 1, 0, null());
            Event::new("clEnqueueFillBuffer", queued)
        };
        first_use.and_then(|event| event.wait()).map_err(api::as_exhaustion)?;

        let (owner, alignment) = (self.identity(), self.info.alignment);
        let chunk = Arc::new(Chunk { cache: Mutex::default(), buffer, booking, owner, alignment });
        let mut chunks = lock(&CHUNKS);
        if chunks.vacant_key() >= MOST_CHUNKS {
            return Err(exhausted("there are too many"));
        }
        Ok(FIRST_ADDRESS + chunks.insert(chunk) as u64 * STRIDE)
    }
}
