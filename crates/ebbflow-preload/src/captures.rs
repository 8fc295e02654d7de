//! Tells the pool of every graph capture, so that it makes no call that would ruin one.

use crate::driver::{self, Handle, PER_THREAD_STREAM, Result};
use crate::{books, contexts, runtime};
use ebbflow_bridge::Object;

/// A handle, with the thread if it names another stream on each.
pub type StreamName = (Handle, libc::pthread_t);

pub struct Capture {
    pub device: u32,
    _notice: Object,
}

fn name_of(stream: Handle) -> StreamName {
    // SAFETY: takes nothing.
    (stream, if stream == PER_THREAD_STREAM { unsafe { libc::pthread_self() } } else { 0 })
}

pub fn any() -> bool {
    books::with(|books| books.captures.first_key_value().map(drop)).is_some()
}

fn notice(stream: Handle) -> Option<Capture> {
    let device = contexts::of_stream(stream).and_then(|context| contexts::within(context, contexts::current_device));
    // Some drivers name no context for a green context's stream.
    let device = device.or_else(|_| contexts::current_device()).ok()?;
    Some(Capture { device, _notice: runtime::table()?.notice_capture(device).ok()? })
}

pub fn begin(stream: Handle, real: impl FnOnce() -> Result) -> Result {
    // First, since another thread may be about to fence all streams.
    let capture = notice(stream);
    real()?;
    let _earlier = capture.and_then(|capture| books::with(|books| books.captures.insert(name_of(stream), capture)));
    Ok(())
}

/// Runs a call that may end the stream's capture. Another thread may have the handle as soon as it has.
fn ending(stream: Handle, real: impl FnOnce() -> Result, goes_on: impl FnOnce() -> bool) -> Result {
    let capture = books::with(|books| books.captures.remove(&name_of(stream)));
    let result = real();
    if let Some(capture) = capture.filter(|_| result.is_err() && goes_on()) {
        let _earlier = books::with(|books| books.captures.insert(name_of(stream), capture));
    }
    result
}

pub fn end(stream: Handle, real: impl FnOnce() -> Result) -> Result {
    // A ruined capture ends with an error.
    ending(stream, real, || driver::is_capturing(stream) == Ok(true))
}

pub fn destroy_stream(stream: Handle, real: impl FnOnce() -> Result) -> Result {
    ending(stream, real, || true)
}
