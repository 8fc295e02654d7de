//! The host as a device: real memory, and a worker thread for each stream.

pub(super) mod limits;
pub(super) mod memory;
pub(super) mod queue;

use super::pinned::Mapping;
use super::{Backend, CaptureState, HostJob, Paging, RawEvent, RawStream, Work, lock, pattern};
use crate::error::DriverErrorKind;
use crate::sync::{Arc, Mutex};
use crate::{Device, DeviceInfo, DeviceKind, Error, Result};
use memory::{Allocation, pointer};
use queue::{Mark, Queue};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
struct Objects {
    last_handle: usize,
    streams: BTreeMap<RawStream, Arc<Queue>>,
    /// The unfinished work of destroyed streams, which a fence on all streams must cover too.
    draining: Vec<Mark>,
    events: BTreeMap<RawEvent, Vec<Mark>>,
    chunks: BTreeMap<u64, Allocation>,
    pinned_chunks: BTreeMap<u64, Mapping>,
}

pub(super) struct Host {
    info: DeviceInfo,
    objects: Mutex<Objects>,
    /// The device that pins every chunk.
    pinner: Option<Device>,
}

fn unknown(what: &str) -> Error {
    DriverErrorKind::Other.error("a host call", 0, format!("no such {what}"))
}

impl Host {
    pub fn new() -> Self {
        let info = DeviceInfo {
            kind: DeviceKind::Host,
            ordinal: 0,
            name: "host".into(),
            model: "host memory".into(),
            total_memory: limits::total(),
            largest_block: isize::MAX as u64 / 2,
            alignment: memory::ALIGNMENT,
            page_size: None,
            has_addresses: true,
        };
        let objects = Objects { streams: [(0, Arc::default())].into(), ..Objects::default() };
        Self { info, objects: Mutex::new(objects), pinner: None }
    }

    pub fn pinned_by(device: &Device) -> Self {
        let mut host = Self::new();
        host.info.name = format!("the host, pinned for {}", device.info().name);
        host.pinner = Some(device.clone());
        host
    }

    fn queue(&self, stream: RawStream) -> Result<Arc<Queue>> {
        lock(&self.objects).streams.get(&stream).cloned().ok_or_else(|| unknown("stream"))
    }

    fn marks(&self, event: RawEvent) -> Result<Vec<Mark>> {
        lock(&self.objects).events.get(&event).cloned().ok_or_else(|| unknown("event"))
    }

    /// # Safety
    /// As for [`Backend::enqueue`].
    unsafe fn push(&self, work: Work, stream: RawStream) -> Result<Mark> {
        // SAFETY: the caller keeps the ranges valid and ordered until this has run.
        self.queue(stream)?.push(Box::new(move || unsafe { perform(work) }))
    }
}

/// # Safety
/// The ranges must be valid and not in use by another thread, and those that are read must be initialised.
unsafe fn perform(work: Work) {
    match work {
        // SAFETY: the caller vouches for the range.
        Work::Fill { address, len, byte } => unsafe { pointer(address).write_bytes(byte, len as usize) },
        Work::Repeat { address, len, word } => {
            // SAFETY: the caller vouches for the range, and the slice is only written.
            let bytes = unsafe { std::slice::from_raw_parts_mut(pointer(address).cast(), len as usize) };
            let (word, (words, tail)) = (word.map(std::mem::MaybeUninit::new), bytes.as_chunks_mut::<8>());
            words.fill(word);
            tail.copy_from_slice(&word[..tail.len()]);
        }
        Work::Copy { to, from, len } | Work::Upload { to, from, len } | Work::Download { to, from, len } => {
            // SAFETY: the caller vouches for both ranges, which do not overlap.
            unsafe { pointer(to).copy_from_nonoverlapping(pointer(from), len as usize) }
        }
        Work::WritePattern { address, len, seed } => {
            // SAFETY: the caller vouches for the range, and the slice is only written.
            pattern::write(unsafe { std::slice::from_raw_parts_mut(pointer(address).cast(), len as usize) }, seed);
        }
        Work::CheckPattern { address, len, seed, verdict } => {
            // SAFETY: the caller vouches for the range.
            if !pattern::matches(unsafe { std::slice::from_raw_parts(pointer(address), len as usize) }, seed) {
                // SAFETY: the verdict is an aligned word that streams touch only through this store.
                unsafe { AtomicU64::from_ptr(pointer(verdict).cast()) }.store(seed, Ordering::Relaxed);
            }
        }
    }
}

impl Backend for Host {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        Ok(limits::available().unwrap_or(self.info.total_memory))
    }

    fn alloc_chunk(&self, len: u64) -> Result<u64> {
        if let Some(pinner) = &self.pinner {
            let mapping = Mapping::pinned(pinner, len)?;
            let address = mapping.address();
            lock(&self.objects).pinned_chunks.insert(address, mapping);
            return Ok(address);
        }
        let refused = || DriverErrorKind::Exhausted.error("allocating host memory", 0, "out of memory");
        let allocation = Allocation::new(len).ok_or_else(refused)?;
        let address = allocation.address();
        lock(&self.objects).chunks.insert(address, allocation);
        Ok(address)
    }

    fn free_chunk(&self, address: u64) -> Result<()> {
        if let Some(pinner) = &self.pinner {
            pinner.call(|backend| backend.unpin(address))?;
            let mapping = lock(&self.objects).pinned_chunks.remove(&address);
            return mapping.map(drop).ok_or_else(|| unknown("chunk"));
        }
        let allocation = lock(&self.objects).chunks.remove(&address);
        allocation.map(drop).ok_or_else(|| unknown("chunk"))
    }

    fn pinner(&self) -> Option<&Device> {
        self.pinner.as_ref()
    }

    fn share_chunks(&self, _peer: u32) -> Result<()> {
        Ok(())
    }

    fn paging(&self) -> Option<&dyn Paging> {
        None
    }

    unsafe fn pin(&self, _address: u64, _len: u64) -> Result<()> {
        Ok(())
    }

    fn unpin(&self, _address: u64) -> Result<()> {
        Ok(())
    }

    fn create_stream(&self) -> Result<RawStream> {
        let objects = &mut *lock(&self.objects);
        objects.last_handle += 1;
        objects.streams.insert(objects.last_handle, Arc::default());
        Ok(objects.last_handle)
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        let mut objects = lock(&self.objects);
        let queue = objects.streams.remove(&stream).ok_or_else(|| unknown("stream"))?;
        queue.close();
        objects.draining.push(queue.mark());
        objects.draining.retain(|mark| !mark.has_passed());
        Ok(())
    }

    fn stream_id(&self, stream: RawStream) -> Result<u64> {
        self.queue(stream).map(|_| stream as u64)
    }

    fn capture_state(&self, _stream: RawStream) -> Result<CaptureState> {
        Ok(CaptureState::None)
    }

    fn create_event(&self) -> Result<RawEvent> {
        let objects = &mut *lock(&self.objects);
        objects.last_handle += 1;
        objects.events.insert(objects.last_handle, Vec::new());
        Ok(objects.last_handle)
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        lock(&self.objects).events.remove(&event).map(drop).ok_or_else(|| unknown("event"))
    }

    fn record(&self, event: RawEvent, stream: Option<RawStream>) -> Result<()> {
        let mut objects = lock(&self.objects);
        let marks = match stream {
            Some(stream) => vec![objects.streams.get(&stream).ok_or_else(|| unknown("stream"))?.mark()],
            None => objects.streams.values().map(Queue::mark).chain(objects.draining.iter().cloned()).collect(),
        };
        *objects.events.get_mut(&event).ok_or_else(|| unknown("event"))? = marks;
        Ok(())
    }

    fn has_passed(&self, event: RawEvent) -> Result<bool> {
        Ok(self.marks(event)?.iter().all(Mark::has_passed))
    }

    fn wait_on_host(&self, event: RawEvent) -> Result<()> {
        self.marks(event)?.iter().for_each(Mark::wait);
        Ok(())
    }

    fn wait_for_stream(&self, stream: RawStream) -> Result<()> {
        self.queue(stream).map(|queue| queue.mark().wait())
    }

    fn wait_on_stream(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        let marks = self.marks(event)?;
        self.run_on_host(Box::new(move || marks.iter().for_each(Mark::wait)), stream)
    }

    fn run_on_host(&self, job: HostJob, stream: RawStream) -> Result<()> {
        self.queue(stream)?.push(job).map(drop)
    }

    unsafe fn enqueue(&self, work: Work, stream: RawStream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.push(work, stream) }.map(drop)
    }

    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()> {
        let copy = Work::Copy { to, from: from.as_ptr().expose_provenance() as u64, len: from.len() as u64 };
        // SAFETY: the slice stays borrowed until the wait ends, and the caller vouches for `to`.
        unsafe { self.push(copy, stream) }.map(|mark| mark.wait())
    }

    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()> {
        let copy = Work::Copy { to: to.as_mut_ptr().expose_provenance() as u64, from, len: to.len() as u64 };
        // SAFETY: the slice stays borrowed until the wait ends, and the caller vouches for `from`.
        unsafe { self.push(copy, stream) }.map(|mark| mark.wait())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        lock(&self.objects).streams.values().for_each(|queue| queue.close());
    }
}
