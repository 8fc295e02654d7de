//! Pool memory for programs on [cudarc](https://docs.rs/cudarc).
//!
//! [`device`] and [`stream`] adopt cudarc's context and streams. [`Buffer::lend`](crate::Buffer::lend) and its
//! relatives give a [`Slice`] or [`SliceMut`], which go wherever cudarc takes device memory.
//! [`HostBuffer`](crate::HostBuffer) and the host guards of a [`Synced`](crate::Synced) are host slices as they are.
//! [`Graph`] captures into an arena.
#![allow(unsafe_code)]

mod errors;
mod graph;
mod host;
mod lend;
mod order;
mod slice;

pub use graph::Graph;
pub use slice::{Slice, SliceMut};

use crate::backend::{cuda, lock};
use crate::{Device, Result, Stream};
use cudarc::driver::{CudaContext, CudaStream};
use std::sync::{Arc, Mutex, Weak};

/// The handles up to this one name the default streams, which nobody owns.
const LAST_IMPLICIT_STREAM: usize = 2;

/// The device that works in `context`: always the same one, and for a primary context the same as [`Device::cuda`].
/// It keeps the context alive. Does not block.
pub fn device(context: &Arc<CudaContext>) -> Result<Device> {
    if context.is_primary() {
        return Device::cuda(context.ordinal() as u32);
    }
    // SAFETY: cudarc destroys the context only when the last reference goes.
    unsafe { cuda::registry::adopted(context.cu_device(), context.cu_ctx() as usize, context.clone()) }
}

/// Adopts `stream`, and gives the same stream every time. Does not block.
///
/// The stream is destroyed once both libraries are done with it, but no sooner than the next call of this function.
/// The per-thread stream is [borrowed](Stream::borrow), and means the stream of whichever thread makes a call.
pub fn stream(stream: &Arc<CudaStream>) -> Result<Stream> {
    static ADOPTED: Mutex<Vec<(Weak<CudaStream>, Stream)>> = Mutex::new(Vec::new());
    let device = device(stream.context())?;
    // SAFETY: the stream is of the device's context, and cudarc destroys it only when the last reference goes.
    let adopt = || unsafe { Stream::adopt(&device, stream.cu_stream() as usize, stream.clone()) };

    let mut adopted = lock(&ADOPTED);
    // If ours is the only reference, nobody can ask for that stream again.
    let forgotten: Vec<_> = adopted.extract_if(.., |(theirs, _)| theirs.strong_count() <= 1).collect();
    let known = adopted.iter().find(|(theirs, _)| theirs.as_ptr() == Arc::as_ptr(stream));
    let ours = known.map(|(_, ours)| ours.clone()).unwrap_or_else(|| {
        let ours = adopt();
        if ours.raw() > LAST_IMPLICIT_STREAM {
            adopted.push((Arc::downgrade(stream), ours.clone()));
        }
        ours
    });
    drop(adopted);
    if !forgotten.is_empty() {
        // cudarc makes a stream's context current to destroy it, and cuBLAS relies on the current one.
        drop(forgotten);
        stream.context().record_err(stream.context().bind_to_thread());
    }
    Ok(ours)
}
