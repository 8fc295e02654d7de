//! The process's state, and the steps that need the driver. Only `init` and the last release wait under a lock.

use crate::driver::{Context, Driver};
use crate::managers::{Managers, Source};
use crate::{Result, Status, Stream, rounded};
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
static GPUS: [Mutex<Option<Gpu>>; MOST_DEVICES] = [const { Mutex::new(None) }; MOST_DEVICES];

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
    let slot = GPUS.get(Driver::get()?.current() as usize).ok_or(Status::InvalidArgument)?;
    action(lock(slot).as_mut().ok_or(Status::InvalidArgument)?)
}

impl Gpu {
    fn open(driver: &'static Driver, request: &Request, flags: c_uint) -> Result<Self> {
        let context = Context::retain(driver, request.ordinal)?;
        let total = context.total_memory()?;
        if request.size >= total {
            return Err(Status::InvalidArgument);
        }
        let (managers, stream_ids) = Default::default();
        let mut gpu = Self { ordinal: request.ordinal, managers, context, flags, stream_ids };
        gpu.grow(rounded(if request.size == 0 { total / 2 } else { request.size })? as u64)?;
        for (stream, len) in request.children() {
            gpu.register(stream);
            if len > 0 && !gpu.managers.reserve(stream, len)? {
                gpu.grow_if_allowed(len)?;
                gpu.managers.reserve(stream, len)?;
            }
        }
        Ok(gpu)
    }

    /// Returns whether the handle used to be another stream's, whose work may still be using the free memory.
    fn register(&mut self, stream: Stream) -> bool {
        self.managers.register(stream);
        let id = self.context.link.stream_id(stream);
        self.stream_ids.insert(stream, id).is_some_and(|earlier| earlier != id)
    }

    fn grow(&mut self, len: u64) -> Result<()> {
        self.context.alloc(len, self.flags & MANAGED != 0).map(|address| self.managers.add_chunk(address, len))
    }

    fn grow_if_allowed(&mut self, len: u64) -> Result<()> {
        if self.flags & CANNOT_GROW == 0 { self.grow(len) } else { Err(Status::OutOfMemory) }
    }

    #[cold]
    fn alloc_elsewhere(&mut self, len: u64, stream: Stream) -> Result<(u64, Source)> {
        if let Some(found) = self.managers.take_from_root(len, stream)? {
            return Ok(found);
        }
        let found = match self.grow_if_allowed(len) {
            Ok(()) => self.managers.take_from_root(len, stream)?,
            Err(Status::OutOfMemory) if self.flags & CANNOT_STEAL == 0 => self.managers.steal(len, stream)?,
            Err(status) => return Err(status),
        };
        found.ok_or(Status::OutOfMemory)
    }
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
        if lock(&GPUS[request.ordinal as usize]).is_none() {
            gpus.push(Gpu::open(driver, request, flags)?);
        }
    }
    for request in requests {
        if let Some(gpu) = &mut *lock(&GPUS[request.ordinal as usize]) {
            for (stream, _) in request.children() {
                if gpu.register(stream) {
                    gpu.context.link.wait_for_all()?;
                }
            }
        }
    }
    for gpu in gpus {
        let slot = &GPUS[gpu.ordinal as usize];
        *lock(slot) = Some(gpu);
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
    GPUS.iter().for_each(|slot| *lock(slot) = None);
    Ok(())
}

pub fn register(stream: Stream) -> Result<()> {
    let (is_reused, link) = with_current(|gpu| Ok((gpu.register(stream), gpu.context.link)))?;
    if is_reused { link.wait_for_all() } else { Ok(()) }
}

#[inline(always)]
pub fn alloc(len: u64, stream: Stream) -> Result<u64> {
    let ((address, source), link) = with_current(|gpu| {
        let found = gpu.managers.take_own(len, stream)?;
        Ok((found.map_or_else(|| gpu.alloc_elsewhere(len, stream), Ok)?, gpu.context.link))
    })?;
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
