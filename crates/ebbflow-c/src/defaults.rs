//! The process's own pools. They are never dropped, so nothing has to wait for a GPU at exit.

use crate::arguments::Pointer;
use crate::handle::{Handle, Object, Shared};
use crate::host::HostPool;
use crate::lock;
use crate::pool::{Pool, current_gpu};
use crate::status::{Out, Status, give, invalid};
use ebbflow::{Config, Device, Result};
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

/// Values in the order that they were added. It has no lock that a forked child could find held.
struct List<T>(OnceLock<Box<(T, List<T>)>>);

impl<T: Clone> List<T> {
    const fn new() -> Self {
        Self(OnceLock::new())
    }

    fn find_or_add(&self, fits: impl Fn(&T) -> bool, make: impl Fn() -> Result<T>) -> Result<T> {
        let mut list = self;
        loop {
            match list.0.get().map(|node| &**node) {
                Some((value, _)) if fits(value) => return Ok(value.clone()),
                Some((_, rest)) => list = rest,
                // If another thread adds one first, ours is dropped and the search goes on.
                None => drop(list.0.set(Box::new((make()?, Self::new())))),
            }
        }
    }
}

static POOLS: List<(u32, Shared<Pool>)> = List::new();
/// A forked child gets a plain pool of its own.
static PLAIN: List<Shared<HostPool>> = List::new();
static PINNED: List<Shared<HostPool>> = List::new();

#[unsafe(no_mangle)]
extern "C" fn ebbflow_default_pool(gpu: c_int, pool: Out<Handle<Pool>>) -> Status {
    give(pool, || {
        let gpu = match gpu {
            -1 => current_gpu()?,
            _ => u32::try_from(gpu).map_err(|_| invalid(format!("no GPU has the number {gpu}")))?,
        };
        let make = || Ok((gpu, Object::new(Pool::new(&Device::cuda(gpu)?, "")?)));
        Ok(POOLS.find_or_add(|(other, pool)| *other == gpu && !pool.is_inherited(), make)?.1.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_default_host_pool(pinned: c_int, host_pool: Out<Handle<HostPool>>) -> Status {
    let make = || {
        let core = match pinned {
            0 => ebbflow::HostPool::plain(&Config::default())?,
            _ => ebbflow::HostPool::pinned(&Device::cuda(current_gpu()?)?, &Config::default())?,
        };
        Ok(Object::new(core.into()))
    };
    let list = if pinned == 0 { &PLAIN } else { &PINNED };
    give(host_pool, || list.find_or_add(|pool| !pool.is_inherited(), make).map(Handle::from))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_is_default_pinned(pointer: *const c_void) -> c_int {
    let Some((pool, _)) = PINNED.0.get().map(|node| &**node) else { return 0 };
    let pointer = Pointer(pointer.addr());
    c_int::from(match pool.is_inherited() {
        // When in doubt, the answer that keeps the pointer from `free`.
        true => pool.blocks.try_lock().map_or(true, |blocks| blocks.contains_key(&pointer)),
        false => lock(&pool.blocks).contains_key(&pointer),
    })
}
