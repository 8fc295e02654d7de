//! The guards through which addresses are lent.
#![allow(unsafe_code)]

use super::Shared;
use super::memory::KeepAlive;
use crate::{Error, Result, Stream};
use bytemuck::Pod;
use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{fmt, ptr, slice};

/// A claim on some values, which ends when this is dropped.
pub(super) struct Claim<'a, T> {
    /// Borrowed where it can be, so that leaking a guard does not leak the memory.
    pub state: Cow<'a, Shared>,
    /// `None` if it covers no bytes.
    pub lease: Option<usize>,
    pub address: u64,
    pub len: usize,
    pub values: PhantomData<T>,
}

impl<T: Pod> Claim<'_, T> {
    fn keep_alive(&self) -> KeepAlive {
        let Ok(state) = self.state.lock() else { return KeepAlive::new(None) };
        KeepAlive::new(self.lease.map(|key| &state.sides[state.leases[key].side].memory))
    }

    fn pointer(&self) -> *mut T {
        if self.lease.is_some() { ptr::with_exposed_provenance_mut(self.address as usize) } else { ptr::dangling_mut() }
    }

    /// Only for a claim on the host.
    fn slice(&self) -> &[T] {
        // SAFETY: the values are aligned and initialised, and the lease keeps them in place and others from writing.
        unsafe { slice::from_raw_parts(self.pointer(), self.len) }
    }

    /// Only for a claim to write on the host.
    fn slice_mut(&mut self) -> &mut [T] {
        // SAFETY: as for `slice`, and a lease to write keeps readers and transfers away too.
        unsafe { slice::from_raw_parts_mut(self.pointer(), self.len) }
    }
}

impl<T> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        if let Some(key) = self.lease
            && let Ok(mut state) = self.state.lock()
        {
            state.close(key, None);
        }
    }
}

impl<T> fmt::Debug for Claim<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} values at {:#x}", self.len, self.address)
    }
}

/// Values on the host, to read as a slice. Nothing about it blocks.
///
/// The slice cannot outlive the guard:
/// ```compile_fail,E0505
/// # fn f(data: &ebbflow::Synced<u8>) -> ebbflow::Result<u8> {
/// let guard = data.read(..)?;
/// let view: &[u8] = &guard;
/// drop(guard);
/// Ok(view[0])
/// # }
/// ```
/// Nor can the data change under it:
/// ```compile_fail,E0502
/// # fn f(data: &mut ebbflow::Synced<u8>) -> ebbflow::Result<u8> {
/// let guard = data.read(..)?;
/// data.write(..)?[0] = 1;
/// Ok(guard[0])
/// # }
/// ```
#[derive(Debug)]
pub struct HostRead<'a, T>(pub(super) Claim<'a, T>);

impl<T: Pod> Deref for HostRead<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.slice()
    }
}

/// Values on the host, to change as a slice. Nothing about it blocks.
///
/// A view from before a device's turn cannot be written through:
/// ```compile_fail,E0499
/// # use ebbflow::*;
/// # fn f(data: &mut Synced<u8>, pool: &Pool, stream: &Stream) -> Result<()> {
/// let mut guard = data.write(..)?;
/// let view: &mut [u8] = &mut guard;
/// data.write_on(.., pool, stream)?;
/// view[0] = 1;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct HostWrite<'a, T>(pub(super) Claim<'a, T>);

impl<T: Pod> Deref for HostWrite<'_, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.0.slice()
    }
}

impl<T: Pod> DerefMut for HostWrite<'_, T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.0.slice_mut()
    }
}

/// Values on the host, held without borrowing the buffer, which it may outlive. Nothing about it blocks.
///
/// ```compile_fail,E0597
/// # fn f(data: &ebbflow::Synced<u8>) -> ebbflow::Result<u8> {
/// let view: &[u8] = {
///     let guard = data.host_guard(ebbflow::Access::Read, ..)?;
///     &guard[..]
/// };
/// Ok(view[0])
/// # }
/// ```
#[derive(Debug)]
pub struct HostGuard<T> {
    pub(super) claim: Claim<'static, T>,
    pub(super) writes: bool,
}

impl<T: Pod> HostGuard<T> {
    /// The values to change, or `None` if the guard was taken to read.
    pub fn as_mut_slice(&mut self) -> Option<&mut [T]> {
        self.writes.then(|| self.claim.slice_mut())
    }

    /// The address of the first value, for foreign code. It is 0 if the guard covers no bytes.
    pub fn address(&self) -> u64 {
        self.claim.address
    }

    /// A handle that keeps [`HostGuard::address`] from dangling after the guard ends.
    pub fn keep_alive(&self) -> KeepAlive {
        self.claim.keep_alive()
    }
}

impl<T: Pod> Deref for HostGuard<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.claim.slice()
    }
}

/// Values on a device, for work queued on the guard's stream while the guard exists. That work may run after the
/// guard ends. It must not write if the guard was taken to read. Nothing about it blocks.
///
/// ```compile_fail,E0502
/// # use ebbflow::*;
/// # fn f(data: &mut Synced<u8>, pool: &Pool, stream: &Stream) -> Result<u64> {
/// let guard = data.read_on(.., pool, stream)?;
/// data.resize(1 << 20)?;
/// Ok(guard.address())
/// # }
/// ```
#[derive(Debug)]
pub struct DeviceGuard<'a, T> {
    claim: Claim<'a, T>,
    stream: Stream,
    /// The only thread on which `stream` is the one that the guard was taken on, if there is one.
    thread: Option<std::thread::ThreadId>,
}

impl<'a, T> DeviceGuard<'a, T> {
    pub(super) fn new(claim: Claim<'a, T>, stream: &Stream) -> Self {
        Self { claim, stream: stream.clone(), thread: stream.only_thread() }
    }
}

impl<T: Pod> DeviceGuard<'_, T> {
    /// The address of the first value, for kernels. It is 0 if the guard covers no bytes.
    pub fn address(&self) -> u64 {
        self.claim.address
    }

    /// The number of values.
    pub fn len(&self) -> usize {
        self.claim.len
    }

    /// Whether there are no values.
    pub fn is_empty(&self) -> bool {
        self.claim.len == 0
    }

    /// The stream that the values are ready on.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A handle that keeps [`DeviceGuard::address`] from dangling after the guard ends. The memory's free then
    /// waits for all streams.
    pub fn keep_alive(&self) -> KeepAlive {
        self.claim.keep_alive()
    }

    /// Ends the guard, given its stream again. For a [borrowed](Stream::borrow) stream this is better than a drop,
    /// after which the next conflicting access has to wait for all streams. Given another stream, it fails and
    /// acts as a drop. So does CUDA's per-thread handle, without failing, on any thread but the one that took the guard.
    pub fn end_on(mut self, stream: &Stream) -> Result<()> {
        self.stream.device().check_same(stream.device())?;
        if stream.raw() != self.stream.raw() {
            return Err(Error::InvalidArgument("a guard must end on the stream that it was taken on".into()));
        }
        if let Some(key) = self.claim.lease.take() {
            self.claim.state.lock()?.close(key, (stream.only_thread() == self.thread).then_some(stream));
        }
        Ok(())
    }
}
