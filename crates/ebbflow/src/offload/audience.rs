//! The streams that the program is known to work on.
//!
//! A buffer's new address is valid on its own stream at once. Code that reports nothing, such as an extension, may take
//! it to any of these, so they wait for each move too.
//!
//! Each transfer waits for them in turn. Its target may be memory that the program has freed with their work on it still
//! queued, which is sound for as long as the program itself allocates nothing on that memory's stream.

use super::buffer::Buffer;
use crate::{Result, Stream};

#[derive(Default)]
pub(super) struct Audience(Vec<Stream>);

impl Audience {
    /// Orders a stream that is new after the `transfers` so far. A borrowed one may die, and so is new each time.
    pub fn admit(&mut self, stream: &Stream, transfers: &[Stream]) -> Result<()> {
        if !self.0.iter().any(|known| known.key().plain() == stream.key().plain()) {
            transfers.iter().try_for_each(|transfers| stream.wait_for(&transfers.fence()?))?;
            self.0.extend((!stream.is_borrowed()).then(|| stream.clone()));
        }
        Ok(())
    }

    /// Orders `via`, which is about to transfer a buffer, after their work so far.
    pub fn precede(&self, buffer: &Buffer, via: &Stream) -> Result<()> {
        self.others(buffer).try_for_each(|stream| via.wait_for(&stream.fence()?))
    }

    fn others(&self, buffer: &Buffer) -> impl Iterator<Item = &Stream> {
        self.0.iter().filter(|stream| !buffer.is_on(stream))
    }

    /// Orders them all after a buffer's last transfer.
    pub fn wait_for(&self, buffer: &Buffer) -> Result<()> {
        self.others(buffer).try_for_each(|stream| buffer.lend_to(stream))
    }
}
