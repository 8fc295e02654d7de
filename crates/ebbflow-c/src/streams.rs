//! The streams that are registered with a pool, which an allocation finds with no lock.

use crate::arguments::{Pointer, RawStream};
use crate::handle::Handle;
use crate::lock;
use crate::pool::Pool;
use crate::status::{Out, Status, decide, fail, give, invalid, run};
use ebbflow::{Device, DeviceKind, Error, Result, Stream};
use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

const BUCKETS: usize = 256;
/// The default stream has no slot.
const VACANT: usize = 0;
const CUDA_LEGACY: usize = 1;
/// It names a different stream on each thread, so it cannot be registered.
const CUDA_PER_THREAD: usize = 2;

/// Slots are reused, and last as long as the pool.
#[derive(Default)]
struct Slot {
    raw: AtomicUsize,
    /// Written only while `raw` is vacant, and read only by a call that found its own handle in `raw`.
    stream: UnsafeCell<Option<Arc<Stream>>>,
    next: Link,
}

type Link = OnceLock<Box<Slot>>;

// SAFETY: see `Slot::stream`. The header forbids using a stream while it is being unregistered.
unsafe impl Sync for Slot {}

pub struct Streams {
    default: Arc<Stream>,
    is_cuda: bool,
    buckets: [Link; BUCKETS],
    changing: Mutex<()>,
}

impl Streams {
    pub fn new(device: &Device) -> Self {
        Self {
            default: Arc::new(device.default_stream()),
            is_cuda: device.info().kind == DeviceKind::Cuda,
            buckets: [const { OnceLock::new() }; BUCKETS],
            changing: Mutex::new(()),
        }
    }

    #[inline(always)]
    fn bucket(&self, raw: RawStream) -> &Link {
        &self.buckets[((raw.0 as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - BUCKETS.ilog2())) as usize]
    }

    #[inline(always)]
    fn slot(&self, raw: RawStream) -> Option<&Slot> {
        let mut slot = self.bucket(raw).get()?;
        while slot.raw.load(Ordering::Acquire) != raw.0 {
            slot = slot.next.get()?;
        }
        Some(slot)
    }

    #[inline(always)]
    pub fn find(&self, raw: RawStream) -> Option<&Arc<Stream>> {
        if raw.0 == 0 || self.is_cuda && raw.0 == CUDA_LEGACY {
            return Some(&self.default);
        }
        // SAFETY: the slot holds the caller's handle, so nothing writes to it during this call.
        unsafe { &*self.slot(raw)?.stream.get() }.as_ref()
    }

    /// The registered stream, which cannot be unregistered while the result lives, or else a borrowed one.
    pub fn get(&self, raw: RawStream) -> Arc<Stream> {
        self.find(raw).cloned().unwrap_or_else(|| Arc::new(raw.borrow(self.default.device())))
    }

    fn is_special(&self, raw: RawStream) -> bool {
        raw.0 == 0 || self.is_cuda && matches!(raw.0, CUDA_LEGACY | CUDA_PER_THREAD)
    }

    fn add(&self, stream: Stream) {
        let (_alone, raw) = (lock(&self.changing), RawStream(stream.raw()));
        if self.slot(raw).is_some() {
            return;
        }
        let mut slot = self.bucket(raw).get_or_init(Box::default);
        while slot.raw.load(Ordering::Relaxed) != VACANT {
            slot = slot.next.get_or_init(Box::default);
        }
        // SAFETY: nobody reads a vacant slot, and the lock keeps other writers out.
        unsafe { *slot.stream.get() = Some(Arc::new(stream)) };
        slot.raw.store(raw.0, Ordering::Release);
    }

    fn remove(&self, raw: RawStream) -> Option<Arc<Stream>> {
        let _alone = lock(&self.changing);
        let slot = self.slot(raw)?;
        slot.raw.store(VACANT, Ordering::Release);
        // SAFETY: no other call is using this stream, and the lock keeps other writers out.
        unsafe { &mut *slot.stream.get() }.take()
    }
}

impl Pool {
    /// Leaves the pool with no free on `stream` that it would have to fence later.
    fn settle(&self, stream: &Stream) -> Result<()> {
        // Dropping an arena fences and polls all frees, and releases nothing else. The second sees the first's fence.
        for _ in 0..2 {
            stream.synchronize()?;
            drop(self.core.arena()?);
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_stream_register(pool: Handle<Pool>, stream: RawStream) -> Status {
    run(|| {
        let pool = pool.get()?;
        if pool.streams.is_special(stream) {
            return Ok(());
        }
        // SAFETY: the caller keeps it valid until it is unregistered, and after that the pool never fences it.
        let stream = unsafe { Stream::adopt(pool.core.device(), stream.0, ()) };
        // A handle that cannot be fenced would fail other streams' calls later.
        match stream.fence() {
            Ok(_) | Err(Error::Capturing(_)) => pool.streams.add(stream),
            Err(error) => return Err(error),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_stream_create(pool: Handle<Pool>, stream: Out<RawStream>) -> Status {
    give(stream, || {
        let pool = pool.get()?;
        let stream = pool.core.device().create_stream()?;
        let raw = RawStream(stream.raw());
        pool.streams.add(stream);
        Ok(raw)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_stream_unregister(pool: Handle<Pool>, stream: RawStream) -> Status {
    decide(|| {
        let pool = pool.get()?;
        if pool.streams.is_special(stream) {
            return Ok(Status::Ok);
        }
        let registered = pool.streams.find(stream).ok_or_else(|| invalid("the stream is not registered"))?;
        if Arc::strong_count(registered) > 1 || pool.blocks.any_on(stream) {
            return Ok(fail(Status::InUse, "a block, workspace or capture is still on the stream"));
        }
        pool.settle(registered)?;
        pool.streams.remove(stream);
        Ok(Status::Ok)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_stream_synchronize(pool: Handle<Pool>, stream: RawStream) -> Status {
    run(|| pool.get()?.streams.get(stream).synchronize())
}

type Job = Option<extern "C" fn(*mut c_void)>;

#[unsafe(no_mangle)]
extern "C" fn ebbflow_stream_run_on_host(pool: Handle<Pool>, stream: RawStream, job: Job, data: Pointer) -> Status {
    run(|| {
        let job = job.ok_or_else(|| invalid("the job is null"))?;
        pool.get()?.streams.get(stream).run_on_host(move || job(data.on_host()))
    })
}
