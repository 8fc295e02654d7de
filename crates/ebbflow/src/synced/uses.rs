//! The queued work that may still touch one side, and how later accesses are ordered after it.

use super::ranges::{Span, hull, overlap};
use crate::backend::stream::StreamKey;
use crate::{Device, Error, Fence, Result, Stream};

/// Past this many uses, finished ones are forgotten and each stream's are merged.
const MOST_USES: usize = 32;

pub(super) const EVERYTHING: Span = 0..usize::MAX;

/// When some work ends. A fence that could not be recorded at the time is recorded when it is needed.
#[derive(Clone)]
enum End {
    Fence(Fence),
    Stream(Stream),
    AllStreams(Device),
}

/// The work queued on a stream up to some moment.
#[derive(Clone)]
pub(super) struct Point {
    /// `None` for a borrowed stream, whose handle may come to mean another.
    key: Option<StreamKey>,
    end: End,
}

impl Point {
    /// The present end of a stream that is known to be alive.
    pub fn now(stream: &Stream) -> Self {
        stream
            .fence()
            .map_or_else(|_| Self::later(stream), |fence| Self { key: key_of(stream), end: End::Fence(fence) })
    }

    /// Like [`Point::now`], but never touches a borrowed stream.
    pub fn now_if_kept(stream: &Stream) -> Self {
        if stream.is_borrowed() { Self::later(stream) } else { Self::now(stream) }
    }

    fn later(stream: &Stream) -> Self {
        match key_of(stream) {
            None => Self { key: Some(StreamKey::ALL), end: End::AllStreams(stream.device().clone()) },
            key => Self { key, end: End::Stream(stream.clone()) },
        }
    }

    fn device(&self) -> &Device {
        match &self.end {
            End::Fence(fence) => fence.device(),
            End::Stream(stream) => stream.device(),
            End::AllStreams(device) => device,
        }
    }

    /// Whether this point, being the newer, implies `older`.
    fn follows(&self, older: &Self) -> bool {
        self.key.is_some() && self.key == older.key && self.device() == older.device()
    }

    fn fence(&mut self) -> Result<Fence> {
        let fence = match &self.end {
            End::Fence(fence) => return Ok(fence.clone()),
            End::Stream(stream) => stream.fence()?,
            End::AllStreams(device) => {
                device.fence_all_streams()?.ok_or(Error::Capturing("waiting for a borrowed stream's work"))?
            }
        };
        self.end = End::Fence(fence.clone());
        Ok(fence)
    }

    fn is_known_past(&self) -> bool {
        matches!(&self.end, End::Fence(fence) if fence.has_passed().unwrap_or(false))
    }
}

fn key_of(stream: &Stream) -> Option<StreamKey> {
    (!stream.is_borrowed()).then(|| stream.key())
}

#[derive(Clone)]
struct Use {
    span: Span,
    writes: bool,
    until: Point,
}

/// Oldest first.
#[derive(Clone, Default)]
pub(super) struct Uses(Vec<Use>);

impl Uses {
    pub fn add(&mut self, mut span: Span, writes: bool, until: Point) {
        self.0.retain(|old| !(until.follows(&old.until) && hull(&span, &old.span) == span && (writes || !old.writes)));
        if self.0.len() >= MOST_USES {
            self.0.retain(|old| !old.until.is_known_past());
        }
        if self.0.len() >= MOST_USES / 2 {
            // A wider use only makes others wait longer.
            let merged = self.0.extract_if(.., |old| old.writes == writes && until.follows(&old.until));
            span = merged.fold(span, |span, old| hull(&span, &old.span));
        }
        self.0.push(Use { span, writes, until });
    }

    pub fn absorb(&mut self, other: Self) {
        other.0.into_iter().for_each(|each| self.add(EVERYTHING, true, each.until));
    }

    /// Orders an access by `stream`, or by the host, after the uses that it conflicts with. What only the host
    /// can wait for comes back as [`Error::WouldBlock`].
    pub fn order(&mut self, span: &Span, writes: bool, stream: Option<&Stream>) -> Result<()> {
        for index in (0..self.0.len()).rev() {
            let earlier = &mut self.0[index];
            // A forked child cannot ask about its parent's work, and writes only to a copy of what that reads.
            let hinders = earlier.writes || writes && earlier.until.device().check_process().is_ok();
            if !overlap(&earlier.span, span) || !hinders {
                continue;
            }
            match stream.filter(|stream| stream.device() == earlier.until.device()) {
                Some(stream) if key_of(stream).is_some_and(|key| Some(key) == earlier.until.key) => {}
                Some(stream) => stream.wait_for(&earlier.until.fence()?)?,
                None => {
                    let fence = earlier.until.fence()?;
                    if !fence.has_passed()? {
                        return Err(Error::WouldBlock(fence));
                    }
                    self.0.remove(index);
                }
            }
        }
        Ok(())
    }

    pub fn fences(&mut self) -> Result<Vec<Fence>> {
        self.0.iter_mut().map(|each| each.until.fence()).collect()
    }
}

/// Fences, of which only the latest on each stream is kept.
#[derive(Default)]
pub(super) struct Frontier {
    latest: Vec<Fence>,
    /// The overflow, which is not searched: fences on borrowed streams cannot be compared, and so pile up.
    others: Vec<Fence>,
}

impl Frontier {
    fn covers(&self, fence: &Fence) -> bool {
        self.latest.iter().any(|held| held.covers(fence))
    }

    pub fn extend(&mut self, fences: impl IntoIterator<Item = Fence>) {
        for fence in fences {
            if !self.covers(&fence) {
                self.latest.retain(|held| !fence.covers(held));
                if self.latest.len() < MOST_USES { &mut self.latest } else { &mut self.others }.push(fence);
            }
        }
    }

    pub fn admit_if_passed(&mut self, fence: Fence) -> bool {
        let has_passed = self.covers(&fence) || fence.has_passed().unwrap_or(false);
        self.extend(has_passed.then_some(fence));
        has_passed
    }

    pub fn hold_back(&self, stream: &Stream) -> Result<()> {
        self.latest.iter().chain(&self.others).try_for_each(|fence| stream.wait_for(fence))
    }

    pub fn wait(&self) -> Result<()> {
        self.latest.iter().chain(&self.others).try_for_each(Fence::wait)
    }
}
