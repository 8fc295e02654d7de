//! The process's state, and the steps that need the driver. None calls it under a device's lock.

use crate::driver::{Chunk, Context, Driver, Link};
use crate::managers::{Managers, Source};
use crate::{Result, Status, Stream, rounded};
use ebbflow_base::spin_lock::SpinLock;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

const CANNOT_GROW: c_uint = 1;
const CANNOT_STEAL: c_uint = 2;
const MANAGED: c_uint = 4;
const MOST_DEVICES: usize = 128;

/// One entry of `cnmemInit`'s array.
pub struct Request {
    pub ordinal: c_int,
    pub size: usize,
    pub reserves: Vec<(Stream, u64)>,
}

impl Request {
    /// Each stream but the null one, with its share.
    fn children(&self) -> impl Iterator<Item = (Stream, u64)> {
        self.reserves.iter().copied().filter(|(stream, _)| *stream != 0)
    }
}

pub struct Gpu {
    pub ordinal: c_int,
    pub managers: Managers,
    context: Context,
    flags: c_uint,
    /// The driver's number for each registered handle.
    stream_ids: BTreeMap<Stream, Option<u64>>,
}

static IS_INITIALISED: AtomicBool = AtomicBool::new(false);
static REFERENCES: Mutex<usize> = Mutex::new(0);
static GPUS: [SpinLock<Option<Gpu>>; MOST_DEVICES] = [const { SpinLock::new(None) }; MOST_DEVICES];

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline(always)]
pub fn check() -> Result<()> {
    if IS_INITIALISED.load(Ordering::Acquire) { Ok(()) } else { Err(Status::NotInitialized) }
}

/// Fails in a forked child, before taking any lock.
#[inline(always)]
pub fn with_current<T>(action: impl FnOnce(&mut Gpu) -> Result<T>) -> Result<T> {
    with_gpu(Driver::get()?.current(), action)
}

#[inline(always)]
fn with_gpu<T>(ordinal: c_int, action: impl FnOnce(&mut Gpu) -> Result<T>) -> Result<T> {
    let slot = GPUS.get(ordinal as usize).ok_or(Status::InvalidArgument)?;
    action(slot.lock().as_mut().ok_or(Status::InvalidArgument)?)
}

impl Gpu {
    fn open(driver: &'static Driver, request: &Request, flags: c_uint) -> Result<Self> {
        let context = Context::retain(driver, request.ordinal)?;
        let (link, total) = (context.link, context.link.total_memory()?);
        if request.size >= total {
            return Err(Status::InvalidArgument);
        }
        let (managers, stream_ids) = Default::default();
        let mut gpu = Self { ordinal: request.ordinal, managers, context, flags, stream_ids };
        let len = rounded(if request.size == 0 { total / 2 } else { request.size })? as u64;
        gpu.add(link.alloc(len, flags & MANAGED != 0)?, len);
        for (stream, len) in request.children() {
            gpu.register(stream, link.stream_id(stream));
            if len > 0 && !gpu.managers.reserve(stream, len)? {
                gpu.add(grow(link, flags, len)?, len);
                gpu.managers.reserve(stream, len)?;
            }
        }
        Ok(gpu)
    }

    /// Returns whether the handle used to be another stream's, whose work may still be using the free memory.
    fn register(&mut self, stream: Stream, id: Option<u64>) -> bool {
        self.managers.register(stream);
        self.stream_ids.insert(stream, id).is_some_and(|earlier| earlier != id)
    }

    fn add(&mut self, chunk: Chunk, len: u64) {
        self.managers.add_chunk(chunk.address, len);
        self.context.chunks.push(chunk);
    }
}

fn grow(link: Link, flags: c_uint, len: u64) -> Result<Chunk> {
    if flags & CANNOT_GROW == 0 { link.alloc(len, flags & MANAGED != 0) } else { Err(Status::OutOfMemory) }
}

#[cold]
fn alloc_elsewhere(len: u64, stream: Stream) -> Result<(u64, Source)> {
    let (from_root, link, flags) =
        with_current(|gpu| Ok((gpu.managers.take_from_root(len, stream)?, gpu.context.link, gpu.flags)))?;
    if let Some(found) = from_root {
        return Ok(found);
    }
    let found = match grow(link, flags, len) {
        Ok(chunk) => with_current(|gpu| {
            gpu.add(chunk, len);
            gpu.managers.take_from_root(len, stream)
        }),
        Err(Status::OutOfMemory) if flags & CANNOT_STEAL == 0 => with_current(|gpu| gpu.managers.steal(len, stream)),
        Err(status) => Err(status),
    }?;
    found.ok_or(Status::OutOfMemory)
}

pub fn init(requests: &[Request], flags: c_uint) -> Result<()> {
    let driver = Driver::get()?;
    let mut references = lock(&REFERENCES);
    let mut gpus: Vec<Gpu> = Vec::new();
    for request in requests {
        let exists = (0..driver.count.min(MOST_DEVICES as c_int)).contains(&request.ordinal);
        if !exists || gpus.iter().any(|gpu| gpu.ordinal == request.ordinal) {
            return Err(Status::InvalidArgument);
        }
        // A device that an earlier call set up stays as it is, since its memory may be in use.
        if GPUS[request.ordinal as usize].lock().is_none() {
            gpus.push(Gpu::open(driver, request, flags)?);
        }
    }
    for request in requests.iter().filter(|request| gpus.iter().all(|new| new.ordinal != request.ordinal)) {
        request.children().try_for_each(|(stream, _)| register_on(request.ordinal, stream))?;
    }
    for gpu in gpus {
        let slot = &GPUS[gpu.ordinal as usize];
        *slot.lock() = Some(gpu);
    }
    *references += 1;
    IS_INITIALISED.store(true, Ordering::Release);
    Ok(())
}

/// The count of references, which another thread may just have brought to zero.
fn references() -> Result<MutexGuard<'static, usize>> {
    Driver::get()?;
    Some(lock(&REFERENCES)).filter(|references| **references > 0).ok_or(Status::NotInitialized)
}

pub fn retain() -> Result<()> {
    references().map(|mut references| *references += 1)
}

pub fn release() -> Result<()> {
    let mut references = references()?;
    *references -= 1;
    if *references > 0 {
        return Ok(());
    }
    IS_INITIALISED.store(false, Ordering::Release);
    let gpus: Vec<Gpu> = GPUS.iter().filter_map(|slot| slot.lock().take()).collect();
    drop(gpus);
    Ok(())
}

pub fn register(stream: Stream) -> Result<()> {
    register_on(Driver::get()?.current(), stream)
}

fn register_on(ordinal: c_int, stream: Stream) -> Result<()> {
    let link = with_gpu(ordinal, |gpu| Ok(gpu.context.link))?;
    let id = link.stream_id(stream);
    let is_reused = with_gpu(ordinal, |gpu| Ok(gpu.register(stream, id)))?;
    if is_reused { link.wait_for_all() } else { Ok(()) }
}

#[inline(always)]
pub fn alloc(len: u64, stream: Stream) -> Result<u64> {
    match with_current(|gpu| gpu.managers.take_own(len, stream))? {
        Some((address, Source::Own)) => Ok(address),
        found => alloc_slowly(found, len, stream),
    }
}

#[cold]
fn alloc_slowly(found: Option<(u64, Source)>, len: u64, stream: Stream) -> Result<u64> {
    let (address, source) = found.map_or_else(|| alloc_elsewhere(len, stream), Ok)?;
    let link = with_current(|gpu| Ok(gpu.context.link))?;
    let ordered = match source {
        Source::Own => return Ok(address),
        Source::Root => link.follow_null_stream(stream),
        Source::Anywhere { .. } => link.wait_for_all(),
    };
    with_current(|gpu| {
        match (ordered, source) {
            (Err(_), _) => gpu.managers.give_to_root(address),
            (Ok(()), Source::Anywhere { strays }) => gpu.managers.settle(strays),
            (Ok(()), _) => {}
        }
        ordered.map(|()| address)
    })
}
