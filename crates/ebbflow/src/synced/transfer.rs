//! Makes ranges current on a side, by copying or zeroing.
#![allow(unsafe_code)]

use super::ranges::{Ranges, Span};
use super::side::{Place, check_runs};
use super::state::State;
use super::uses::{EVERYTHING, Point};
use crate::{Result, Stream};

impl State {
    /// Makes `wanted`, which no guard is writing, fresh on a side. For a device, `via` is one of its streams.
    pub fn refresh(&mut self, index: usize, wanted: &Ranges, via: Option<&Stream>) -> Result<()> {
        let stale = wanted.without(&self.sides[index].fresh);
        let stream = via.filter(|_| self.sides[index].device().is_some());
        // Devices exchange data through the host.
        for source in 0..self.sides.len() {
            let Some(own) = self.sides[source].stream.clone() else { continue };
            self.download(source, &stale, via.filter(|via| via.device() == own.device()).unwrap_or(&own))?;
        }
        if let (Some(stream), Some(host)) = (stream, self.find(None)) {
            self.transfer(index, host, &stale.within(&self.sides[host].fresh), stream)?;
        }
        self.zero(index, &stale.without(&self.sides[index].fresh), stream, true)
    }

    /// Queues on `stream` the copies that give the host all that is current on a device's side. No guard is open.
    pub fn write_back(&mut self, source: usize, stream: &Stream) -> Result<()> {
        self.download(source, &Ranges::of(EVERYTHING), stream)
    }

    /// Queues on `stream` the copies of what a device's side has of `wanted`, and the host lacks.
    fn download(&mut self, source: usize, wanted: &Ranges, stream: &Stream) -> Result<()> {
        let mut spans = wanted.within(&self.sides[source].fresh);
        if let Some(host) = self.find(None) {
            spans = spans.without(&self.sides[host].fresh);
        }
        if spans.is_empty() {
            return Ok(());
        }
        check_runs(stream)?;
        let host = self.side_at(Place::Host)?;
        self.sides[source].memory.mark_used_on(stream)?;
        self.transfer(host, source, &spans, stream)
    }

    /// Zeroes stale spans of a side: on `stream` for a device, else at once.
    pub fn zero(&mut self, index: usize, spans: &Ranges, stream: Option<&Stream>, is_data: bool) -> Result<()> {
        let Some(hull) = spans.hull() else { return Ok(()) };
        let side = &mut self.sides[index];
        side.uses.order(&hull, true, stream)?;
        let result = spans.spans().iter().try_for_each(|span| {
            match stream {
                // SAFETY: the span is within the side, no guard covers it, and the stream follows its other uses.
                Some(stream) => unsafe { stream.fill(side.memory.at(span.start), span.len() as u64, 0u8) }?,
                // SAFETY: the span is within the side, no guard covers it, and its transfers are done.
                None => unsafe { side.memory.pointer(span.start).write_bytes(0, span.len()) },
            }
            if is_data {
                side.mark_fresh(span.clone());
            }
            Ok(())
        });
        if let Some(stream) = stream {
            side.uses.add(hull, true, Point::now(stream));
        }
        result
    }

    /// Queues copies between the host and a device, of spans that are fresh on `from` and stale on `to`.
    fn transfer(&mut self, to: usize, from: usize, spans: &Ranges, stream: &Stream) -> Result<()> {
        let Some(hull) = spans.hull() else { return Ok(()) };
        self.sides[from].uses.order(&hull, false, Some(stream))?;
        self.sides[to].uses.order(&hull, true, Some(stream))?;
        let result = spans.spans().iter().try_for_each(|span| self.queue_copy(to, from, span, stream));
        // Even after a failure, some of it may be queued.
        let end = Point::now(stream);
        self.sides[from].uses.add(hull.clone(), false, end.clone());
        self.sides[to].uses.add(hull, true, end);
        result
    }

    fn queue_copy(&mut self, to: usize, from: usize, span: &Span, stream: &Stream) -> Result<()> {
        let (target, source, len) = (&self.sides[to].memory, &self.sides[from].memory, span.len());
        if self.sides[to].device().is_some() {
            // SAFETY: both sides hold the span. The caller orders the copy after their uses and records it as
            // one, which holds back guards and frees.
            unsafe { stream.upload(target.at(span.start), source.pointer(span.start), len as u64) }?;
            self.moved.uploaded_bytes += len as u64;
        } else {
            // SAFETY: as above.
            unsafe { stream.download(target.pointer(span.start), source.at(span.start), len as u64) }?;
            self.moved.downloaded_bytes += len as u64;
        }
        self.moved.transfers += 1;
        self.sides[to].mark_fresh(span.clone());
        Ok(())
    }
}
