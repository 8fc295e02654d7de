//! Streams, the legacy stream's hold on the blocking ones, and the work that goes on them.

use crate::capture::Place;
use crate::codes::*;
use crate::driver::{Driver, PROGRESS, block_until, driver};
use crate::graphs::Node;
use crate::thread;
use ebbflow::sim::engine::{Point, Task};
use std::ffi::{c_int, c_uint};
use std::sync::Arc;

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;
const NON_BLOCKING: c_uint = 1;

pub struct Stream {
    pub context: Handle,
    pub is_implicit: bool,
    pub capture: Option<Place>,
    id: u64,
    flags: c_uint,
}

#[derive(Clone)]
pub enum Work {
    /// With who makes the accesses: a device's kernels, or its copier.
    Device(Task, u32),
    /// A fill or copy within host memory.
    Host(Arc<dyn Fn() + Send + Sync>),
    /// The caller's function and its argument.
    Callback(unsafe extern "C" fn(usize), usize),
}

impl Driver {
    fn create_stream(&mut self, flags: c_uint, is_implicit: bool) -> Result<Handle> {
        let (context, id) = (self.current()?, self.new_handle() as u64);
        let handle = self.engine.create_stream();
        self.streams.insert(handle, Stream { context, is_implicit, capture: None, id, flags });
        Ok(handle)
    }

    /// The stream that the caller's handle stands for.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        if handle > PER_THREAD {
            let is_live = self.streams.get(&handle).is_some_and(|stream| !stream.is_implicit);
            return if is_live { Ok(handle) } else { Err(dead("stream", handle)) };
        }
        let (context, owner) = (self.current()?, (handle > LEGACY).then(thread::id));
        if let Some(&stream) = self.context(context)?.implicit_streams.get(&owner) {
            return Ok(stream);
        }
        let stream = self.create_stream(0, true)?;
        self.context(context)?.implicit_streams.insert(owner, stream);
        Ok(stream)
    }

    fn legacy_beside(&self, stream: Handle) -> Option<Handle> {
        self.contexts[&self.streams[&stream].context].implicit_streams.get(&None).copied()
    }

    pub fn is_legacy(&self, stream: Handle) -> bool {
        self.legacy_beside(stream) == Some(stream)
    }

    /// The streams that work on `stream` waits for without being told to.
    pub fn implicit_waits(&self, stream: Handle) -> Vec<Handle> {
        let ours = &self.streams[&stream];
        if !self.is_legacy(stream) {
            return self.legacy_beside(stream).filter(|_| ours.flags != NON_BLOCKING).into_iter().collect();
        }
        let blocks = |other: &Stream| other.context == ours.context && other.flags != NON_BLOCKING;
        self.streams.iter().filter(|&(&handle, other)| handle != stream && blocks(other)).map(|(&at, _)| at).collect()
    }

    /// Readies a stream that is not capturing for more work, and gives its end.
    pub fn end_of(&mut self, stream: Handle) -> Result<Point> {
        for other in self.implicit_waits(stream) {
            self.refuse_capturing(other, STREAM_CAPTURE_IMPLICIT)?;
            let end = self.engine.now(other)?;
            self.engine.wait(&end, stream)?;
        }
        Ok(self.engine.now(stream)?)
    }

    /// Queues or captures `work` on the caller's stream.
    pub fn enqueue(&mut self, work: Work, handle: Handle) -> Result {
        let stream = self.stream(handle)?;
        if let Some(place) = self.streams[&stream].capture {
            return self.capture_node(place, Node::Work(work)).map(drop);
        }
        self.end_of(stream)?;
        self.submit(&work, stream)
    }

    pub fn submit(&mut self, work: &Work, stream: Handle) -> Result {
        match work.clone() {
            Work::Device(task, user) => Ok(self.engine.submit(&task, user, stream)?),
            Work::Host(job) => Ok(self.engine.call(move || job(), stream)?),
            Work::Callback(function, argument) => self.call_back(function, argument, stream),
        }
    }

    /// The function gets a thread of its own, and holds the stream back until it returns.
    fn call_back(&mut self, function: unsafe extern "C" fn(usize), argument: usize, stream: Handle) -> Result {
        let (before, (gate, returned)) = (self.engine.now(stream)?, self.engine.gate());
        let job = move || {
            driver().engine.observe(&before);
            thread::with(|thread| thread.runs_host_function = true);
            // SAFETY: the caller gave this argument for this function.
            unsafe { function(argument) };
            driver().engine.open(gate);
            PROGRESS.notify_all();
        };
        self.engine.call(move || drop(std::thread::spawn(job)), stream)?;
        self.engine.wait(&returned, stream)?;
        let end = self.engine.now(stream)?;
        self.engine.run(&end);
        Ok(())
    }

    /// The end of the caller's stream, for the host to ask about.
    fn end_for_host(&mut self, handle: Handle) -> Result<Point> {
        let stream = self.stream(handle)?;
        self.refuse_capturing(stream, STREAM_CAPTURE_UNSUPPORTED)?;
        self.refuse_unsafe_call()?;
        self.end_of(stream)
    }
}

pub fn synchronize(handle: Handle) -> Result {
    let end = driver().end_for_host(handle)?;
    block_until(&end);
    Ok(())
}

fn create(out: Out<Handle>, flags: c_uint) -> Result {
    require(flags <= NON_BLOCKING && out.is_some(), INVALID_VALUE)?;
    put(out, driver().create_stream(flags, false)?)
}

entries! {
    fn cuStreamCreate(out: Out<Handle>, flags: c_uint) {
        create(out, flags)
    }

    fn cuStreamCreateWithPriority(out: Out<Handle>, flags: c_uint, _priority: c_int) {
        create(out, flags)
    }

    fn cuStreamDestroy_v2(handle: Handle) {
        let mut driver = driver();
        require(handle > PER_THREAD, INVALID_HANDLE)?;
        let stream = driver.stream(handle)?;
        driver.abandon_capture(stream);
        let (context, end) = (driver.streams[&stream].context, driver.engine.now(stream)?);
        let end = driver.engine.join(end, &driver.contexts[&context].leftover_work);
        driver.context(context)?.leftover_work = end;
        driver.streams.remove(&stream);
        Ok(driver.engine.destroy_stream(stream)?)
    }

    fn cuStreamGetId(handle: Handle, out: Out<u64>) {
        let mut driver = driver();
        let stream = driver.stream(handle)?;
        driver.refuse_capturing(stream, STREAM_CAPTURE_UNSUPPORTED)?;
        put(out, driver.streams[&stream].id)
    }

    fn cuStreamGetFlags(handle: Handle, out: Out<c_uint>) {
        let mut driver = driver();
        let stream = driver.stream(handle)?;
        put(out, driver.streams[&stream].flags)
    }

    fn cuStreamGetCtx(handle: Handle, out: Out<Handle>) {
        let mut driver = driver();
        let stream = driver.stream(handle)?;
        put(out, driver.streams[&stream].context)
    }

    fn cuStreamQuery(handle: Handle) {
        let mut driver = driver();
        let end = driver.end_for_host(handle)?;
        require(driver.poll(&end), NOT_READY)
    }

    fn cuStreamSynchronize(handle: Handle) {
        synchronize(handle)
    }

    fn cuLaunchHostFunc(handle: Handle, function: Option<unsafe extern "C" fn(usize)>, argument: usize) {
        driver().enqueue(Work::Callback(function.ok_or(INVALID_VALUE)?, argument), handle)
    }
}
