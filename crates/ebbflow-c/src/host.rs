//! Plain and pinned host pools.

use crate::arguments::{Pointer, RawStream, Text, limit};
use crate::exported::{apply, exported};
use crate::handle::{Canonical, Handle};
use crate::pool::Pool;
use crate::status::{Out, Status, give, offer, run};
use ebbflow::runtime::{self, RawHostPool};
use std::ffi::{c_int, c_void};
use std::sync::Arc;

pub struct HostPool(Arc<RawHostPool>);

impl From<ebbflow::HostPool> for HostPool {
    fn from(core: ebbflow::HostPool) -> Self {
        Self(Arc::new(RawHostPool::new(core)))
    }
}

impl HostPool {
    pub fn core(&self) -> &ebbflow::HostPool {
        self.0.pool()
    }
}

#[apply(exported)]
extern "C" fn ebbflow_default_host_pool(pinned: c_int, host_pool: Out<Handle<HostPool>>) -> Status {
    static HANDLES: Canonical<usize, HostPool> = Canonical::new();
    give(host_pool, || {
        let raw = if pinned == 0 { runtime::plain_pool() } else { runtime::pinned_pool() }?;
        Ok(HANDLES.handle(Arc::as_ptr(raw).addr(), || HostPool(raw.clone())))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_is_default_pinned(pointer: *const c_void) -> c_int {
    runtime::is_pinned(pointer.addr() as u64).into()
}

#[apply(exported)]
extern "C" fn ebbflow_host_pool_create(settings: Text, host_pool: Out<Handle<HostPool>>) -> Status {
    give(host_pool, || Ok(Handle::new(ebbflow::HostPool::plain(&settings.read().parse()?)?.into())))
}

#[apply(exported)]
extern "C" fn ebbflow_host_pool_create_pinned(
    pool: Handle<Pool>,
    settings: Text,
    host_pool: Out<Handle<HostPool>>,
) -> Status {
    give(host_pool, || {
        Ok(Handle::new(ebbflow::HostPool::pinned(pool.get()?.core().device(), &settings.read().parse()?)?.into()))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_host_pool_retain(host_pool: Handle<HostPool>) {
    host_pool.retain();
}

#[apply(exported)]
extern "C" fn ebbflow_host_pool_release(host_pool: Handle<HostPool>) {
    host_pool.release();
}

#[apply(exported)]
extern "C" fn ebbflow_host_pool_set_limit(host_pool: Handle<HostPool>, bytes: u64) -> Status {
    run(|| host_pool.get()?.core().set_limit(limit(bytes)))
}

#[apply(exported)]
extern "C" fn ebbflow_host_pool_trim(host_pool: Handle<HostPool>, released: Out<u64>) -> Status {
    offer(released, || host_pool.get()?.core().trim())
}

#[apply(exported)]
extern "C" fn ebbflow_host_pool_compact(host_pool: Handle<HostPool>, budget: u64, released: Out<u64>) -> Status {
    offer(released, || Ok(host_pool.get()?.core().compact(limit(budget))?.freed_bytes))
}

#[apply(exported)]
extern "C" fn ebbflow_host_alloc(host_pool: Handle<HostPool>, bytes: usize, pointer: Out<Pointer>) -> Status {
    give(pointer, || host_pool.get()?.0.alloc(bytes as u64).map(Pointer::at))
}

#[apply(exported)]
extern "C" fn ebbflow_host_hold(
    host_pool: Handle<HostPool>,
    pointer: Pointer,
    pool: Handle<Pool>,
    stream: RawStream,
) -> Status {
    run(|| host_pool.get()?.0.hold_until(pointer.address(), pool.get()?.stream(stream).fence()?))
}

#[apply(exported)]
extern "C" fn ebbflow_host_free(host_pool: Handle<HostPool>, pointer: Pointer) -> Status {
    run(|| host_pool.get()?.0.free(pointer.address()))
}
