//! Order between the stream that memory belongs to and the one that it is lent to.

use super::{LAST_IMPLICIT_STREAM, errors};
use crate::backend::CaptureState;
use crate::{Device, DeviceKind, Error, Result, Stream};
use cudarc::driver::CudaStream;
use std::marker::PhantomData;
use std::sync::Arc;

/// While this exists, work on `user` may use memory that belongs to `home`.
#[derive(Debug)]
pub(super) struct Loan<'a> {
    home: Stream,
    pub user: &'a Arc<CudaStream>,
    /// The per-thread handle must mean the same stream from start to end.
    _one_thread: PhantomData<*const ()>,
}

impl<'a> Loan<'a> {
    pub fn new(home: &Stream, user: &'a Arc<CudaStream>) -> Result<Self> {
        let (device, raw) = (home.device(), user.cu_stream() as usize);
        // A created stream's handle is enough to tell its context.
        if raw != home.raw() || raw <= LAST_IMPLICIT_STREAM || device.info().kind != DeviceKind::Cuda {
            device.check_same(&super::device(user.context())?)?;
        }
        if raw != home.raw() {
            order(home, &borrow(device, user))?;
        }
        Ok(Self { home: home.clone(), user, _one_thread: PhantomData })
    }

    /// Blocks the host until the memory is ready for any stream.
    pub fn settle(&self) -> Result<()> {
        let user = borrow(self.home.device(), self.user);
        // The callers cannot refuse, so this is worth a second try.
        user.synchronize().or_else(|_| user.synchronize())
    }
}

/// Whatever the home stream does next, freeing included, comes after the user's work.
impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if self.user.cu_stream() as usize != self.home.raw()
            && order(&borrow(self.home.device(), self.user), &self.home).is_err()
            && let Err(error) = self.settle()
        {
            errors::record(self.user, &error);
        }
    }
}

/// The result must not outlive `stream`, which is of `device`'s context.
fn borrow(device: &Device, stream: &CudaStream) -> Stream {
    // SAFETY: a loan checks its user's context, and uses the result only while it holds that stream.
    unsafe { Stream::borrow(device, stream.cu_stream() as usize) }
}

/// Makes `later` wait for the work now on `earlier`.
fn order(earlier: &Stream, later: &Stream) -> Result<()> {
    let device = earlier.device();
    match (earlier.capture_state(device)?, later.capture_state(device)?) {
        (CaptureState::None, CaptureState::None) => later.wait_for(&earlier.fence()?),
        // A fence cannot be captured, since anyone may poll it.
        (CaptureState::Active(one), CaptureState::Active(other)) if one == other => {
            let event = device.call(|backend| backend.create_event())?;
            let ordered = device
                .call(|backend| backend.record(event, Some(earlier.raw())))
                .and_then(|()| device.call(|backend| backend.wait_on_stream(event, later.raw())));
            device.retire(move |device| device.call(|backend| backend.destroy_event(event)));
            ordered
        }
        _ => Err(Error::Capturing("lending across the edge of a capture; move the memory to its stream beforehand")),
    }
}
