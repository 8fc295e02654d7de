//! Stream capture, and the calls that ruin it.

use crate::codes::*;
use crate::driver::{Driver, driver};
use crate::graphs::{Graph, Node};
use crate::thread;
use std::ffi::c_int;

const GLOBAL: c_int = 0;
const RELAXED: c_int = 2;

pub struct Capture {
    pub context: Handle,
    thread: u64,
    mode: c_int,
    is_ruined: bool,
    /// Its handle is the capture's.
    pub graph: Graph,
}

/// A stream's part in a capture. The stream that began it has branch 0.
#[derive(Clone, Copy)]
pub struct Place {
    pub capture: Handle,
    branch: usize,
}

impl Driver {
    pub fn ruin(&mut self, capture: Handle, code: Code) -> Refusal {
        self.captures.entry(capture).and_modify(|capture| capture.is_ruined = true);
        code.into()
    }

    /// Fails with `code` if there are captures that `is_hit`.
    pub fn ruin_captures(&mut self, code: Code, is_hit: impl Fn(&Capture) -> bool) -> Result {
        let mut result = Ok(());
        for capture in self.captures.values_mut().filter(|capture| is_hit(capture)) {
            capture.is_ruined = true;
            result = Err(code.into());
        }
        result
    }

    pub fn refuse_capturing(&mut self, stream: Handle, code: Code) -> Result {
        self.streams[&stream].capture.map_or(Ok(()), |place| Err(self.ruin(place.capture, code)))
    }

    /// For the calls that the thread's capture mode governs.
    pub fn refuse_unsafe_call(&mut self) -> Result {
        let (id, mode) = thread::with(|thread| (thread.id, thread.capture_mode));
        self.ruin_captures(STREAM_CAPTURE_UNSUPPORTED, |capture| {
            mode != RELAXED && capture.mode != RELAXED && capture.thread == id
                || mode == GLOBAL && capture.mode == GLOBAL
        })
    }

    /// Adds a node, and gives its number.
    pub fn capture_node(&mut self, place: Place, node: Node) -> Result<usize> {
        let capture = self.captures.get_mut(&place.capture).filter(|capture| !capture.is_ruined);
        let nodes = &mut capture.ok_or(STREAM_CAPTURE_INVALIDATED)?.graph.nodes;
        nodes.push((place.branch, node));
        Ok(nodes.len() - 1)
    }

    /// Makes `stream` wait for a captured event, which draws it into that capture.
    pub fn join_capture(&mut self, stream: Handle, capture: Handle, node: usize) -> Result {
        if self.is_legacy(stream) {
            return Err(self.ruin(capture, STREAM_CAPTURE_IMPLICIT));
        }
        let branches = &mut self.captures.get_mut(&capture).ok_or(INVALID_VALUE)?.graph.branches;
        let place = *self.streams.get_mut(&stream).ok_or(INVALID_HANDLE)?.capture.get_or_insert_with(|| {
            *branches += 1;
            Place { capture, branch: *branches - 1 }
        });
        if place.capture != capture {
            self.ruin(capture, STREAM_CAPTURE_MERGE);
            return Err(self.ruin(place.capture, STREAM_CAPTURE_MERGE));
        }
        self.capture_node(place, Node::Wait(node)).map(drop)
    }

    fn finish_capture(&mut self, capture: Handle) -> Option<Capture> {
        for stream in self.streams.values_mut() {
            stream.capture.take_if(|place| place.capture == capture);
        }
        self.captures.remove(&capture)
    }

    /// For a stream that is being destroyed.
    pub fn abandon_capture(&mut self, stream: Handle) {
        if let Some(Place { capture, branch: 0 }) = self.streams[&stream].capture {
            self.finish_capture(capture);
        }
    }

    /// The `CUstreamCaptureStatus` of the caller's stream, and the id of an active capture.
    fn capture_status(&mut self, handle: Handle) -> Result<(c_int, Option<Handle>)> {
        let stream = self.stream(handle)?;
        let is_blocked = self.implicit_waits(stream).iter().any(|other| self.streams[other].capture.is_some());
        require(!is_blocked, STREAM_CAPTURE_IMPLICIT)?;
        Ok(match self.streams[&stream].capture {
            None => (0, None),
            Some(place) if self.captures[&place.capture].is_ruined => (2, None),
            Some(place) => (1, Some(place.capture)),
        })
    }
}

entries! {
    fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut c_int>) {
        let mode = mode.filter(|mode| (GLOBAL..=RELAXED).contains(mode)).ok_or(INVALID_VALUE)?;
        thread::with(|thread| std::mem::swap(mode, &mut thread.capture_mode));
        Ok(())
    }

    fn cuStreamBeginCapture_v2(handle: Handle, mode: c_int) {
        let driver = &mut *driver();
        require((GLOBAL..=RELAXED).contains(&mode), INVALID_VALUE)?;
        let (stream, capture) = (driver.stream(handle)?, driver.new_handle());
        require(!driver.is_legacy(stream), STREAM_CAPTURE_UNSUPPORTED)?;
        let stream = driver.streams.get_mut(&stream).filter(|stream| stream.capture.is_none()).ok_or(ILLEGAL_STATE)?;
        stream.capture = Some(Place { capture, branch: 0 });
        let (context, graph) = (stream.context, Graph { nodes: Vec::new(), branches: 1, user_objects: Vec::new() });
        driver.captures.insert(capture, Capture { context, thread: thread::id(), mode, is_ruined: false, graph });
        Ok(())
    }

    fn cuStreamEndCapture(handle: Handle, out: Out<Handle>) {
        let mut driver = driver();
        let (stream, out) = (driver.stream(handle)?, out.ok_or(INVALID_VALUE)?.write(0));
        let place = driver.streams[&stream].capture.ok_or(ILLEGAL_STATE)?;
        if place.branch != 0 {
            return Err(driver.ruin(place.capture, STREAM_CAPTURE_UNMATCHED));
        }
        let capture = driver.finish_capture(place.capture).ok_or(ILLEGAL_STATE)?;
        require(capture.mode == RELAXED || capture.thread == thread::id(), STREAM_CAPTURE_WRONG_THREAD)?;
        require(!capture.is_ruined, STREAM_CAPTURE_INVALIDATED)?;
        require(capture.graph.is_joined(), STREAM_CAPTURE_UNJOINED)?;
        *out = place.capture;
        driver.graphs.insert(*out, capture.graph);
        Ok(())
    }

    fn cuStreamIsCapturing(handle: Handle, status: Out<c_int>) {
        put(status, driver().capture_status(handle)?.0)
    }

    fn cuStreamGetCaptureInfo_v2(handle: Handle, status: Out<c_int>, id: Out<u64>, graph: Out<Handle>, nodes: usize, count: usize) {
        require([nodes, count] == [0; 2], NOT_SUPPORTED)?;
        let (state, capture) = driver().capture_status(handle)?;
        if let Some((id, capture)) = id.zip(capture) {
            id.write(capture as u64);
        }
        if let Some((graph, capture)) = graph.zip(capture) {
            graph.write(capture);
        }
        put(status, state)
    }
}
