//! Records events, and says when the driver cannot.

use super::api::{CAPTURE_IMPLICIT, NOT_SUPPORTED, driver};
use super::context::{self, Context};
use crate::backend::{RawEvent, RawStream};
use crate::{Error, Result};

/// Handles up to this one name a default stream of whichever context is current.
const LAST_DEFAULT_STREAM: RawStream = 2;

pub(super) fn record(context: &Context, event: RawEvent, stream: Option<RawStream>) -> Result<()> {
    if stream.is_some_and(|stream| stream <= LAST_DEFAULT_STREAM) && is_in_a_green_context(context)? {
        return Err(Error::Unsupported("under a green context, a default stream's handle names two streams".into()));
    }
    let context = context.enter()?;
    let api = context.api;
    // SAFETY: the handles are valid, and of one context or its green ones.
    let code = unsafe {
        match stream {
            Some(stream) => driver!(api, cuEventRecord(event, stream)),
            None => driver!(api, cuCtxRecordEvent(context.handle, event) or NOT_SUPPORTED),
        }
    }?;
    if code == 0 { Ok(()) } else { Err(Error::Unsupported("this driver has no fence on all streams".into())) }
}

/// Whether the calling thread works in a part of a GPU, which has default streams of its own.
fn is_in_a_green_context(context: &Context) -> Result<bool> {
    let (api, mut green) = (context.api, 0);
    api.check_running()?;
    if api.cuStreamGetGreenCtx.is_none() || context::current(api)? == 0 {
        return Ok(false);
    }
    // Any other question about the legacy stream would ruin the capture of a stream that it waits for.
    // SAFETY: writes one integer.
    if unsafe { driver!(api, cuStreamIsCapturing(0, &mut 0) or CAPTURE_IMPLICIT) }? != 0 {
        return Ok(false);
    }
    // SAFETY: writes one handle. The call is refused where there are no green contexts.
    Ok(unsafe { driver!(api, cuStreamGetGreenCtx(0, &mut green)) }.is_ok() && green != 0)
}
