//! Host functions that the driver calls back.

use super::api::driver;
use super::context::Entered;
use crate::backend::{HostJob, RawStream};
use crate::{Error, Result};
use std::ffi::{c_uint, c_void};
use std::ptr::null_mut;

const NO_DESTRUCTOR_SYNC: c_uint = 1;

unsafe extern "system" fn run(job: *mut c_void) {
    // SAFETY: this is the box that `leak` made, and the driver calls back once.
    (unsafe { Box::from_raw(job.cast::<HostJob>()) })();
}

/// If the driver then fails, the job stays leaked, since it may have been taken even so.
fn leak(job: HostJob) -> *mut c_void {
    Box::into_raw(Box::new(job)).cast()
}

/// `stream` is not capturing.
pub(super) fn in_stream_order(context: &Entered, job: HostJob, stream: RawStream) -> Result<()> {
    // SAFETY: the stream is valid, and outside a graph the function runs once.
    unsafe { driver!(context.api, cuLaunchHostFunc(stream, run, leak(job))) }.map(drop)
}

pub(super) fn after_graph(context: &Entered, job: HostJob, stream: RawStream) -> Result<()> {
    let (api, mut status, mut graph, mut object) = (context.api, 0, 0, 0);
    // SAFETY: the stream is valid, the call writes an integer and a handle, and the other outputs are optional.
    unsafe {
        driver!(api, cuStreamGetCaptureInfo_v2(stream, &mut status, null_mut(), &mut graph, null_mut(), null_mut()))
    }?;
    if graph == 0 {
        return Err(Error::InvalidArgument("the stream is not capturing a graph".into()));
    }
    // SAFETY: writes one handle, whose one reference is released below.
    unsafe { driver!(api, cuUserObjectCreate(&mut object, leak(job), run, 1, NO_DESTRUCTOR_SYNC)) }?;
    // SAFETY: the graph lasts as long as the capture, and takes a reference of its own.
    let retained = unsafe { driver!(api, cuGraphRetainUserObject(graph, object, 1, 0)) };
    // SAFETY: gives up the reference that the object was made with.
    retained.and(unsafe { driver!(api, cuUserObjectRelease(object, 1)) }).map(drop)
}
