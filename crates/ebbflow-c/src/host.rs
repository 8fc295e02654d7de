//! Plain and pinned host pools.

use crate::arguments::{Pointer, RawStream, Text, limit};
use crate::handle::Handle;
use crate::lock;
use crate::pool::Pool;
use crate::status::{Out, Status, give, offer, run};
use ebbflow::HostBlock;
use std::collections::BTreeMap;
use std::sync::Mutex;

pub struct HostPool {
    /// Not a hash table, whose memory leak checkers report as possibly lost if the pool lasts until exit.
    pub blocks: Mutex<BTreeMap<Pointer, HostBlock>>,
    pub core: ebbflow::HostPool,
}

impl From<ebbflow::HostPool> for HostPool {
    fn from(core: ebbflow::HostPool) -> Self {
        Self { blocks: Mutex::default(), core }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_pool_create(settings: Text, host_pool: Out<Handle<HostPool>>) -> Status {
    give(host_pool, || Ok(Handle::new(ebbflow::HostPool::plain(&settings.read().parse()?)?.into())))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_pool_create_pinned(
    pool: Handle<Pool>,
    settings: Text,
    host_pool: Out<Handle<HostPool>>,
) -> Status {
    give(host_pool, || {
        Ok(Handle::new(ebbflow::HostPool::pinned(pool.get()?.core.device(), &settings.read().parse()?)?.into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_pool_retain(host_pool: Handle<HostPool>) {
    host_pool.retain();
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_pool_release(host_pool: Handle<HostPool>) {
    host_pool.release();
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_pool_set_limit(host_pool: Handle<HostPool>, bytes: u64) -> Status {
    run(|| host_pool.get()?.core.set_limit(limit(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_pool_trim(host_pool: Handle<HostPool>, released: Out<u64>) -> Status {
    offer(released, || host_pool.get()?.core.trim())
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_pool_compact(host_pool: Handle<HostPool>, budget: u64, released: Out<u64>) -> Status {
    offer(released, || Ok(host_pool.get()?.core.compact(limit(budget))?.freed_bytes))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_alloc(host_pool: Handle<HostPool>, bytes: usize, pointer: Out<Pointer>) -> Status {
    give(pointer, || {
        let host_pool = host_pool.get()?;
        let block = host_pool.core.alloc(bytes as u64)?;
        if block.is_empty() {
            return Ok(Pointer::default());
        }
        let pointer = Pointer(block.as_ptr().expose_provenance());
        lock(&host_pool.blocks).insert(pointer, block);
        Ok(pointer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_hold(
    host_pool: Handle<HostPool>,
    pointer: Pointer,
    pool: Handle<Pool>,
    stream: RawStream,
) -> Status {
    run(|| {
        let (host_pool, fence) = (host_pool.get()?, pool.get()?.streams.get(stream).fence()?);
        lock(&host_pool.blocks).get_mut(&pointer).map(|block| block.hold_until(fence)).ok_or_else(|| pointer.unknown())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_host_free(host_pool: Handle<HostPool>, pointer: Pointer) -> Status {
    run(|| {
        let block = lock(&host_pool.get()?.blocks).remove(&pointer);
        block.map(drop).ok_or_else(|| pointer.unknown())
    })
}
