//! Records events.

use super::api::driver;
use super::context::Context;
use crate::Result;
use crate::backend::{RawEvent, RawStream};

pub(super) fn record(context: &Context, event: RawEvent, stream: Option<RawStream>) -> Result<()> {
    let context = context.enter()?;
    let api = context.api;
    // SAFETY: the handles are valid and of one context.
    unsafe {
        match stream {
            Some(stream) => driver!(api, cuEventRecord(event, stream)),
            None => driver!(api, cuCtxRecordEvent(context.handle, event)),
        }
    }
    .map(drop)
}
