//! The table of stream handles, which an allocation reads with no lock.
//!
//! A handle is *registered* until its caller says otherwise, *lasting* if it is never destroyed, and else borrowed.

use super::library::Library;
use crate::sync::{Arc, OnceLock, SpinLock, mpsc};
use crate::{Device, DeviceKind, Stream};
use std::cell::UnsafeCell;
use std::convert::Infallible;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

const BUCKETS: usize = 256;
/// The default stream has no slot.
const VACANT: usize = 0;
const CUDA_LEGACY: usize = 1;
/// It names a different stream on each thread, so it cannot be registered.
const CUDA_PER_THREAD: usize = 2;

pub(super) struct Registered {
    /// Whatever keeps the stream from being unregistered holds a clone of this.
    stream: Arc<Stream>,
    /// For the caller's own stream. It hangs up when nothing can use the handle any more.
    in_use: Option<mpsc::Receiver<Infallible>>,
}

impl Registered {
    /// # Safety
    /// `raw` is a stream of `device` until [`Registered::end`] returns.
    pub unsafe fn adopt(device: &Device, raw: usize) -> Self {
        let (owner, in_use) = mpsc::channel();
        // SAFETY: `end` waits for the owner's drop.
        Self { stream: Arc::new(unsafe { Stream::adopt(device, raw, owner) }), in_use: Some(in_use) }
    }

    pub fn own(stream: Stream) -> Self {
        Self { stream: Arc::new(stream), in_use: None }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Blocks until calls on other threads, which may be fencing the stream, have let go of it.
    pub fn end(self) {
        if Arc::into_inner(self.stream).is_some() {
            self.in_use.iter().for_each(|in_use| _ = in_use.recv());
        }
    }
}

/// A stream that is never destroyed, and the same as each library allocates on it.
pub(super) struct Lasting {
    pub plain: Stream,
    strict: [OnceLock<Stream>; Library::COUNT],
}

impl Lasting {
    fn new(plain: Stream) -> Self {
        Self { plain, strict: Default::default() }
    }

    #[inline(always)]
    pub fn strict(&self, library: Library) -> &Stream {
        self.strict[library as usize].get().unwrap_or_else(|| self.add_strict(library))
    }

    #[cold]
    fn add_strict(&self, library: Library) -> &Stream {
        let strict = self.plain.strict(library.number());
        self.strict[library as usize].get_or_init(|| strict)
    }
}

/// Slots last as long as the table. One that is neither registered nor lasting is vacant, and is reused.
#[derive(Default)]
struct Slot {
    raw: AtomicUsize,
    is_registered: AtomicBool,
    /// Written only while `is_registered` is unset, and read only by a call that found it set for its own handle.
    registered: UnsafeCell<Option<Registered>>,
    lasting: OnceLock<Box<Lasting>>,
    next: Link,
}

type Link = OnceLock<Box<Slot>>;

// SAFETY: see `Slot::registered`. No stream is used while it is being unregistered.
unsafe impl Sync for Slot {}

pub(super) struct Streams {
    default: Arc<Stream>,
    is_cuda: bool,
    lasting_default: Lasting,
    buckets: [Link; BUCKETS],
    /// Where the pool last found a borrowed handle's free lists. Each is only a guess, since handles share them.
    lane_hints: [AtomicU32; BUCKETS],
    changing: SpinLock<()>,
}

#[inline(always)]
fn bucket_of(raw: usize) -> usize {
    ((raw as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (64 - BUCKETS.ilog2())) as usize
}

impl Streams {
    pub fn new(device: &Device) -> Self {
        Self {
            default: Arc::new(device.default_stream()),
            is_cuda: device.info().kind == DeviceKind::Cuda,
            lasting_default: Lasting::new(device.default_stream()),
            buckets: [const { OnceLock::new() }; BUCKETS],
            lane_hints: [const { AtomicU32::new(0) }; BUCKETS],
            changing: SpinLock::new(()),
        }
    }

    #[inline(always)]
    fn is_default(&self, raw: usize) -> bool {
        raw == 0 || self.is_cuda && raw == CUDA_LEGACY
    }

    /// Whether registering the handle means nothing.
    pub fn is_implicit(&self, raw: usize) -> bool {
        self.is_default(raw) || self.is_cuda && raw == CUDA_PER_THREAD
    }

    #[inline(always)]
    fn slot(&self, raw: usize) -> Option<&Slot> {
        let mut slot = self.buckets[bucket_of(raw)].get()?;
        while slot.raw.load(Acquire) != raw {
            slot = slot.next.get()?;
        }
        Some(slot)
    }

    /// The handle's slot, or else one that is vacant. Hold `changing`.
    fn slot_for(&self, raw: usize) -> &Slot {
        self.slot(raw).unwrap_or_else(|| {
            let mut slot = self.buckets[bucket_of(raw)].get_or_init(Box::default);
            while slot.raw.load(Relaxed) != VACANT {
                slot = slot.next.get_or_init(Box::default);
            }
            slot
        })
    }

    /// # Safety
    /// The stream is not unregistered while the result lives.
    #[inline(always)]
    pub unsafe fn registered(&self, raw: usize) -> Option<&Arc<Stream>> {
        if self.is_default(raw) {
            return Some(&self.default);
        }
        let slot = self.slot(raw).filter(|slot| slot.is_registered.load(Acquire))?;
        // SAFETY: the slot holds the caller's handle, so nothing writes to it meanwhile.
        unsafe { &*slot.registered.get() }.as_ref().map(|registered| &registered.stream)
    }

    /// Keeps an earlier registration of the same handle.
    pub fn register(&self, new: Registered) {
        let (_alone, raw) = (self.changing.lock(), new.stream.raw());
        let slot = self.slot_for(raw);
        if !slot.is_registered.load(Relaxed) {
            // SAFETY: nobody reads it while the flag is unset, and the lock keeps other writers out.
            unsafe { *slot.registered.get() = Some(new) };
            slot.is_registered.store(true, Release);
            slot.raw.store(raw, Release);
        }
    }

    /// # Safety
    /// No other call is using the stream.
    pub unsafe fn unregister(&self, raw: usize) -> Option<Registered> {
        let _alone = self.changing.lock();
        let slot = self.slot(raw)?;
        slot.is_registered.store(false, Release);
        if slot.lasting.get().is_none() {
            slot.raw.store(VACANT, Release);
        }
        // SAFETY: the caller rules out readers, and the lock keeps other writers out.
        unsafe { &mut *slot.registered.get() }.take()
    }

    pub fn unregister_all(&mut self) -> Vec<Registered> {
        let mut all = Vec::new();
        for bucket in &mut self.buckets {
            let mut next = bucket.take();
            while let Some(slot) = next {
                all.extend(slot.registered.into_inner());
                next = slot.next.into_inner();
            }
        }
        all
    }

    #[inline(always)]
    pub fn lasting(&self, raw: usize) -> Option<&Lasting> {
        if self.is_default(raw) {
            return Some(&self.lasting_default);
        }
        // The slot may have gone to another handle since it was found.
        self.slot(raw)?.lasting.get().map(|lasting| &**lasting).filter(|lasting| lasting.plain.raw() == raw)
    }

    /// # Safety
    /// `raw` is a stream of the device, other than the default one, and is never destroyed.
    #[cold]
    pub unsafe fn add_lasting(&self, raw: usize) -> &Lasting {
        // SAFETY: passed on to the caller.
        let new = Box::new(Lasting::new(unsafe { Stream::adopt(self.default.device(), raw, ()) }));
        let _alone = self.changing.lock();
        let slot = self.slot_for(raw);
        let lasting = slot.lasting.get_or_init(|| new);
        slot.raw.store(raw, Release);
        lasting
    }

    #[inline(always)]
    pub fn lane_hint(&self, raw: usize, library: Library) -> &AtomicU32 {
        &self.lane_hints[bucket_of(raw ^ library as usize)]
    }
}
