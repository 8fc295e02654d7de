//! The streams that the program is known to work on, and their order with the moves, of which it knows nothing.
//!
//! | Who waits | For | Because |
//! | --- | --- | --- |
//! | the streams | each transfer | code that reports nothing, such as an extension, may take the new address to any of them |
//! | the streams | the work on each block that a move frees | the program may get it next, and count on its being idle if it has freed nothing since a wait |
//! | each transfer | the streams | its target may have been freed under their work, which is sound until the program itself allocates |

use super::buffer::Buffer;
use crate::{Device, Fence, Result, Stream};

#[derive(Default)]
pub(super) struct Audience {
    streams: Vec<Stream>,
    /// Those that moves have freed blocks on since a stream was last admitted.
    freed_on: Vec<Stream>,
    earlier_work: EarlierWork,
}

/// What was queued before any stream was known. It is polled, since a wait for all streams could deadlock a collective.
#[derive(Default)]
enum EarlierWork {
    #[default]
    Unfenced,
    Until(Fence),
    Done,
}

fn is_same(one: &Stream, other: &Stream) -> bool {
    one.key().plain() == other.key().plain()
}

impl Audience {
    /// Orders a stream that is new after the moves so far. A borrowed one may die, and so is new each time.
    pub fn admit(&mut self, stream: &Stream, transfers: &[Stream]) -> Result<()> {
        if self.streams.iter().any(|known| is_same(known, stream)) {
            return Ok(());
        }
        // A transfer stream then stands for them, for later streams too.
        if let Some(via) = transfers.first() {
            self.freed_on.iter().try_for_each(|freed_on| via.wait_for(&freed_on.fence()?))?;
            self.freed_on.clear();
        }
        transfers.iter().try_for_each(|via| stream.wait_for(&via.fence()?))?;
        self.streams.extend((!stream.is_borrowed()).then(|| stream.clone()));
        Ok(())
    }

    /// A fence after the work on streams that may never be admitted, unless that is done. No move may precede it.
    pub fn earlier_work(&mut self, device: &Device) -> Result<Option<Fence>> {
        if matches!(self.earlier_work, EarlierWork::Unfenced) {
            self.earlier_work = EarlierWork::Until(device.fence()?);
        }
        match &self.earlier_work {
            EarlierWork::Until(fence) if !fence.has_passed()? => return Ok(Some(fence.clone())),
            _ => self.earlier_work = EarlierWork::Done,
        }
        Ok(None)
    }

    fn others(&self, own: &Stream) -> impl Iterator<Item = &Stream> {
        self.streams.iter().filter(|stream| !is_same(stream, own))
    }

    /// Orders `via`, which is about to transfer a buffer, after their work so far.
    pub fn precede(&self, buffer: &Buffer, via: &Stream) -> Result<()> {
        self.others(&buffer.link.stream).try_for_each(|stream| via.wait_for(&stream.fence()?))
    }

    /// Orders them all after a buffer's last transfer.
    pub fn wait_for(&self, buffer: &Buffer) -> Result<()> {
        self.others(&buffer.link.stream).try_for_each(|stream| buffer.lend_to(stream))
    }

    /// Orders them all after the work on `own`, where a move is about to free a block.
    pub fn wait_for_free(&mut self, own: &Stream) -> Result<()> {
        if !self.freed_on.iter().any(|known| is_same(known, own)) {
            self.freed_on.push(own.clone());
        }
        let fence = self.others(own).next().map(|_| own.fence()).transpose()?;
        fence.map_or(Ok(()), |fence| self.others(own).try_for_each(|stream| stream.wait_for(&fence)))
    }

    /// Forgets them. Blocks the host until what moves have freed is idle, since no stream will wait for that any more.
    pub fn dismiss(&mut self, transfers: &[Stream]) {
        // A capturing stream has no fence, and a device that cannot be waited for runs nothing more.
        let Self { freed_on, .. } = std::mem::take(self);
        freed_on.iter().chain(transfers).for_each(|stream| _ = stream.fence().and_then(|fence| fence.wait()));
    }
}
