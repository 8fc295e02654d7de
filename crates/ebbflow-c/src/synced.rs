//! Synced buffers and their guards.
//!
//! Streams are always borrowed here: a buffer would keep a registered one after it was unregistered.

use crate::arguments::{Pointer, RawStream, range};
use crate::exported::{apply, exported};
use crate::handle::{Handle, Shared};
use crate::host::HostPool;
use crate::lock;
use crate::pool::Pool;
use crate::status::{Out, Status, cleared, give, invalid, run};
use ebbflow::opencl::ClMem;
use ebbflow::{Access, Device, DeviceGuard, HostGuard, KeepAlive, Result, Stream};
use std::ffi::c_int;
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

pub struct Synced {
    core: RwLock<ebbflow::Synced<u8>>,
    /// Once anchored, the first memory of each side, which adopting other memory would otherwise free.
    anchors: Mutex<Vec<(Option<Device>, KeepAlive)>>,
}

pub enum Guard {
    Host { _guard: HostGuard<u8> },
    Device { guard: Option<DeviceGuard<'static, u8>>, cl_mems: Mutex<Vec<ClMem<'static>>>, _pool: Shared<Pool> },
}

impl Drop for Guard {
    fn drop(&mut self) {
        if let Self::Device { guard, cl_mems, .. } = self
            && let Some(guard) = guard.take()
        {
            lock(cl_mems).clear();
            let stream = guard.stream().clone();
            // It fails only if given another stream.
            let _ = guard.end_on(&stream);
        }
    }
}

impl Synced {
    pub fn shared(&self) -> RwLockReadGuard<'_, ebbflow::Synced<u8>> {
        self.core.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn exclusive(&self) -> RwLockWriteGuard<'_, ebbflow::Synced<u8>> {
        self.core.write().unwrap_or_else(PoisonError::into_inner)
    }

    fn keep_if_anchored(&self, side: Option<&Device>, memory: impl FnOnce() -> KeepAlive) {
        if self.shared().is_anchored() {
            let mut anchors = lock(&self.anchors);
            if anchors.iter().all(|(kept, _)| kept.as_ref() != side) {
                anchors.push((side.cloned(), memory()));
            }
        }
    }
}

fn access_of(code: c_int) -> Result<Access> {
    match code {
        0 => Ok(Access::Read),
        1 => Ok(Access::Write),
        2 => Ok(Access::Overwrite),
        _ => Err(invalid(format!("the access {code} is not EBBFLOW_READ, EBBFLOW_WRITE or EBBFLOW_OVERWRITE"))),
    }
}

fn stream_of(pool: &Pool, stream: RawStream) -> Stream {
    stream.borrow(pool.core().device())
}

#[apply(exported)]
extern "C" fn ebbflow_synced_create(host_pool: Handle<HostPool>, bytes: usize, synced: Out<Handle<Synced>>) -> Status {
    give(synced, || {
        let core = RwLock::new(ebbflow::Synced::new(host_pool.get()?.core(), bytes)?);
        Ok(Handle::new(Synced { core, anchors: Mutex::default() }))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_synced_destroy(synced: Handle<Synced>) {
    synced.release();
}

#[apply(exported)]
extern "C" fn ebbflow_synced_open_host(
    synced: Handle<Synced>,
    access: c_int,
    offset: usize,
    bytes: usize,
    guard: Out<Handle<Guard>>,
    pointer: Out<Pointer>,
) -> Status {
    let pointer = cleared(pointer);
    give(guard, || {
        let (synced, pointer) = (synced.get()?, pointer?);
        let guard = synced.shared().host_guard(access_of(access)?, range(offset, bytes)?)?;
        if bytes > 0 {
            synced.keep_if_anchored(None, || guard.keep_alive());
        }
        *pointer = Pointer::at(guard.address());
        Ok(Handle::new(Guard::Host { _guard: guard }))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_synced_open_device(
    synced: Handle<Synced>,
    access: c_int,
    offset: usize,
    bytes: usize,
    pool: Handle<Pool>,
    stream: RawStream,
    guard: Out<Handle<Guard>>,
    pointer: Out<Pointer>,
) -> Status {
    let pointer = cleared(pointer);
    give(guard, || {
        let (synced, pool, pointer) = (synced.get()?, pool.share()?, pointer?);
        let stream = stream_of(&pool, stream);
        let guard = synced.shared().device_guard(
            access_of(access)?,
            range(offset, bytes)?,
            pool.raw.for_allocating()?,
            &stream,
        )?;
        if bytes > 0 {
            synced.keep_if_anchored(Some(stream.device()), || guard.keep_alive());
        }
        *pointer = Pointer::at(guard.address());
        Ok(Handle::new(Guard::Device { guard: Some(guard), cl_mems: Mutex::default(), _pool: pool }))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_guard_close(guard: Handle<Guard>) {
    guard.release();
}

#[apply(exported)]
extern "C" fn ebbflow_synced_prefetch_to_device(
    synced: Handle<Synced>,
    offset: usize,
    bytes: usize,
    pool: Handle<Pool>,
    stream: RawStream,
) -> Status {
    run(|| {
        let pool = pool.get()?;
        synced.get()?.shared().prefetch_to_device(
            range(offset, bytes)?,
            pool.raw.for_allocating()?,
            &stream_of(pool, stream),
        )
    })
}

#[apply(exported)]
extern "C" fn ebbflow_synced_prefetch_to_host(
    synced: Handle<Synced>,
    offset: usize,
    bytes: usize,
    pool: Handle<Pool>,
    stream: RawStream,
) -> Status {
    run(|| synced.get()?.shared().prefetch_to_host(range(offset, bytes)?, &stream_of(pool.get()?, stream)))
}

#[apply(exported)]
extern "C" fn ebbflow_synced_hint_needed_soon(synced: Handle<Synced>, pool: Handle<Pool>) -> Status {
    run(|| synced.get()?.shared().hint_needed_soon(pool.get()?.raw.for_allocating()?))
}

#[apply(exported)]
extern "C" fn ebbflow_synced_hint_not_needed(synced: Handle<Synced>) -> Status {
    run(|| synced.get()?.shared().hint_not_needed())
}

#[apply(exported)]
extern "C" fn ebbflow_synced_synchronize(synced: Handle<Synced>) -> Status {
    run(|| synced.get()?.exclusive().synchronize())
}

#[apply(exported)]
extern "C" fn ebbflow_synced_resize(synced: Handle<Synced>, bytes: usize) -> Status {
    run(|| synced.get()?.exclusive().resize(bytes))
}

#[apply(exported)]
extern "C" fn ebbflow_synced_shrink_to_fit(synced: Handle<Synced>) -> Status {
    run(|| synced.get()?.exclusive().shrink_to_fit())
}

#[apply(exported)]
extern "C" fn ebbflow_synced_anchor(synced: Handle<Synced>) -> Status {
    run(|| synced.get().map(|synced| synced.shared().set_anchored(true)))
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_synced_adopt_host(synced: Handle<Synced>, pointer: Pointer, bytes: usize) -> Status {
    // SAFETY: the header asks the same of the caller.
    run(|| unsafe { synced.get()?.exclusive().adopt_host(pointer.on_host(), bytes) })
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_synced_adopt_device(
    synced: Handle<Synced>,
    pointer: Pointer,
    bytes: usize,
    pool: Handle<Pool>,
    stream: RawStream,
) -> Status {
    run(|| {
        let stream = stream_of(pool.get()?, stream);
        // SAFETY: the header asks the same of the caller.
        unsafe { synced.get()?.exclusive().adopt_device(pointer.address(), bytes, &stream) }
    })
}
