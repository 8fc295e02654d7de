//! Following a graph capture from a stream of one's own.

use super::{CaptureState, RawStream};
use crate::{Error, Result, Stream};

impl Stream {
    /// Whether the stream is part of a graph capture. A capture that has failed lasts until it is ended. Does not
    /// block.
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(matches!(self.capture_state(self.device())?, CaptureState::Active(_)))
    }

    /// Makes this stream part of the capture that `other` is in, and adds nothing to the graph. It then
    /// [is capturing](Stream::is_capturing) until that capture ends, whatever becomes of `other`. Does not block.
    pub fn join_capture(&self, other: &Stream) -> Result<()> {
        let device = self.device();
        device.check_same(other.device())?;
        if !other.is_capturing()? {
            return Err(Error::InvalidArgument("the stream is not capturing a graph".into()));
        }
        let event = device.call(|backend| backend.create_event())?;
        let link = |from: RawStream, to: RawStream| {
            device.call(|backend| backend.record(event, Some(from)))?;
            device.call(|backend| backend.wait_on_stream(event, to))
        };
        // A capture can end only once each branch leads back.
        let linked = link(other.raw(), self.raw()).and_then(|()| link(self.raw(), other.raw()));
        device.retire(move |device| device.call(|backend| backend.destroy_event(event)));
        linked
    }
}
