//! Events, in and out of captures.

use crate::codes::*;
use crate::driver::{Driver, block_until, driver};
use crate::graphs::Node;
use crate::quirks::Quirk;
use ebbflow::sim::engine::Point;
use std::ffi::c_uint;

pub struct Event {
    pub context: Handle,
    mark: Mark,
}

#[derive(Clone)]
enum Mark {
    Never,
    At(Point),
    Captured { capture: Handle, node: usize },
}

impl Driver {
    fn event(&mut self, event: Handle) -> Result<&mut Event> {
        self.events.get_mut(&event).ok_or_else(|| dead("event", event))
    }

    fn check_context(&mut self, event: Handle, context: Handle) -> Result {
        let is_ours = self.event(event)?.context == context;
        if is_ours { Ok(()) } else { Err(misuse(INVALID_HANDLE, format!("event {event:#x} is another context's"))) }
    }

    fn point_for_host(&mut self, event: Handle) -> Result<Point> {
        match self.event(event)?.mark.clone() {
            Mark::Never => Ok(Point::default()),
            Mark::At(point) => self.refuse_unsafe_call().map(|()| point),
            Mark::Captured { capture, .. } => Err(self.ruin(capture, CAPTURED_EVENT)),
        }
    }
}

entries! {
    fn cuEventCreate(out: Out<Handle>, flags: c_uint) {
        let mut driver = driver();
        require(flags < 8, INVALID_VALUE)?;
        let (context, event) = (driver.current()?, driver.new_handle());
        put(out, event)?;
        driver.events.insert(event, Event { context, mark: Mark::Never });
        Ok(())
    }

    fn cuEventDestroy_v2(event: Handle) {
        driver().events.remove(&event).map(drop).ok_or_else(|| dead("event", event))
    }

    fn cuEventRecord(event: Handle, handle: Handle) {
        let mut driver = driver();
        let stream = driver.stream(handle)?;
        let (context, place) = (driver.streams[&stream].context, driver.streams[&stream].capture);
        driver.check_context(event, context)?;
        driver.event(event)?.mark = match place {
            Some(place) => Mark::Captured { capture: place.capture, node: driver.capture_node(place, Node::Mark)? },
            None => Mark::At(driver.end_of(stream)?),
        };
        Ok(())
    }

    fn cuCtxRecordEvent(context: Handle, event: Handle) {
        require(!Quirk::NoContextFence.is_on(), NOT_SUPPORTED)?;
        let mut driver = driver();
        driver.check_context(event, context)?;
        driver.event(event)?.mark = Mark::At(driver.end_of_context(context)?);
        Ok(())
    }

    fn cuEventQuery(event: Handle) {
        let mut driver = driver();
        let point = driver.point_for_host(event)?;
        require(driver.poll(&point), NOT_READY)
    }

    fn cuEventSynchronize(event: Handle) {
        let point = driver().point_for_host(event)?;
        block_until(&point);
        Ok(())
    }

    fn cuStreamWaitEvent(handle: Handle, event: Handle, flags: c_uint) {
        let mut driver = driver();
        require(flags == 0, NOT_SUPPORTED)?;
        let stream = driver.stream(handle)?;
        match driver.event(event)?.mark.clone() {
            Mark::Never => Ok(()),
            Mark::Captured { capture, node } => driver.join_capture(stream, capture, node),
            Mark::At(point) => {
                driver.refuse_capturing(stream, STREAM_CAPTURE_ISOLATION)?;
                driver.end_of(stream)?;
                Ok(driver.engine.wait(&point, stream)?)
            }
        }
    }
}
