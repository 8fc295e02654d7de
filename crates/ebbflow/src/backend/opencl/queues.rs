//! Every command queue that ebbflow knows of. Each is retained, so its handle cannot come to mean another.

use super::api::{self, Event, Object, Raw, failed};
use super::{OpenCl, unknown};
use crate::backend::device::unique_id;
use crate::backend::host::queue::Queue as Worker;
use crate::backend::{HostJob, RawStream, lock};
use crate::{Error, Result};
use opencl3::command_queue::{self as cl, get_command_queue_info, release_command_queue, retain_command_queue};
use opencl3::event::{CL_COMPLETE, create_user_event, set_user_event_status};
use std::collections::BTreeMap;
use std::ptr::null;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub(super) struct Queue {
    object: Object,
    id: u64,
    /// Whether the stream that ebbflow made it for still exists.
    is_ours: AtomicBool,
    /// Whether the caller has named it by its handle, and so may use it for as long as they retain it.
    is_theirs: AtomicBool,
    /// Runs host jobs. It is locked while one is queued, so that they reach it in the queue's order.
    worker: Mutex<Arc<Worker>>,
}

#[derive(Default)]
pub(super) struct Queues {
    open: BTreeMap<RawStream, Arc<Queue>>,
    /// Queues that get no more work, each with its end. They are kept until then, since a release may block.
    draining: Vec<(Arc<Queue>, Arc<Event>)>,
}

/// An in-order queue.
///
/// # Safety
/// Both handles must be valid.
pub(super) unsafe fn create(context: Raw, device: Raw) -> Result<Object> {
    // SAFETY: the caller vouches for the handles, and the new reference is ours.
    unsafe { cl::create_command_queue(context, device, 0).map(|queue| Object::own(queue, release_command_queue)) }
        .map_err(failed("clCreateCommandQueue"))
}

/// Holds a queue back until this is dropped.
struct Gate(Event);

impl Drop for Gate {
    fn drop(&mut self) {
        if api::check_running().is_ok() {
            // It fails only if the device is lost, which the queue's next use reports.
            let _ = set_user_event_status(self.0.raw(), CL_COMPLETE);
        }
    }
}

impl Queue {
    fn new(object: Object, is_ours: bool) -> Arc<Self> {
        let (is_ours, is_theirs) = (is_ours.into(), (!is_ours).into());
        Arc::new(Self { object, id: unique_id(), is_ours, is_theirs, worker: Mutex::default() })
    }

    /// The id of a queue that the caller has named.
    pub fn identify(&self) -> u64 {
        self.is_theirs.store(true, Relaxed);
        self.id
    }

    pub fn raw(&self) -> Raw {
        self.object.raw()
    }

    /// Without this, a driver need never start the work.
    pub fn flush(&self) -> Result<()> {
        cl::flush(self.raw()).map_err(failed("clFlush"))
    }

    /// Blocks the host.
    pub fn finish(&self) -> Result<()> {
        // `clFinish` may keep other threads from the queue meanwhile.
        self.mark()?.wait()
    }

    /// The end of the work so far.
    pub fn mark(&self) -> Result<Arc<Event>> {
        // SAFETY: the queue is alive, and the list is empty.
        let event = unsafe {
            Event::new("clEnqueueMarkerWithWaitList", cl::enqueue_marker_with_wait_list(self.raw(), 0, null()))
        }?;
        self.flush().map(|()| Arc::new(event))
    }

    /// Makes later work wait for `event`.
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        // SAFETY: the queue and the one event are alive.
        unsafe {
            Event::new("clEnqueueBarrierWithWaitList", cl::enqueue_barrier_with_wait_list(self.raw(), 1, &event.raw()))
        }
        .map(drop)
    }

    /// Whether nobody can give it more work. A count that is too high only delays the answer.
    fn is_abandoned(&self) -> bool {
        let count = || get_command_queue_info(self.raw(), cl::CL_QUEUE_REFERENCE_COUNT).map(|count| count.to_uint());
        !self.is_ours.load(Relaxed) && (!self.is_theirs.load(Relaxed) || count() == Ok(1))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        lock(&self.worker).close();
    }
}

impl Queues {
    /// The ends of all queues.
    pub fn mark_all(queues: &Mutex<Self>) -> Result<Vec<Arc<Event>>> {
        api::check_running()?;
        let mut queues = lock(queues);
        queues.tidy();
        let (open, draining) = (queues.open.values().cloned().collect::<Vec<_>>(), queues.draining.clone());
        drop(queues);
        open.iter().map(|queue| queue.mark()).chain(draining.into_iter().map(|(_, end)| Ok(end))).collect()
    }

    fn close(&mut self, stream: RawStream) -> Result<()> {
        let queue = self.open.get(&stream).ok_or_else(|| unknown("stream"))?;
        self.draining.push((queue.clone(), queue.mark()?));
        self.open.remove(&stream);
        Ok(())
    }

    /// Lets go of the queues that are of no more use. One that fails to close is left for the next time.
    fn tidy(&mut self) {
        self.draining.retain(|(_, end)| matches!(end.has_passed(), Ok(false)));
        let abandoned: Vec<_> =
            self.open.iter().filter(|(_, queue)| queue.is_abandoned()).map(|(&raw, _)| raw).collect();
        abandoned.into_iter().for_each(|stream| drop(self.close(stream)));
    }
}

impl OpenCl {
    fn new_queue(&self) -> Result<Arc<Queue>> {
        // SAFETY: the session keeps both alive.
        unsafe { create(self.session()?.context.raw(), api::raw(self.id)) }.map(|queue| Queue::new(queue, true))
    }

    pub(super) fn open_queue(&self) -> Result<RawStream> {
        let queue = self.new_queue()?;
        let (mut queues, stream) = (lock(&self.queues), queue.object.handle());
        queues.open.insert(stream, queue);
        Ok(stream)
    }

    pub(super) fn close_queue(&self, stream: RawStream) -> Result<()> {
        api::check_running()?;
        let mut queues = lock(&self.queues);
        queues.open.get(&stream).ok_or_else(|| unknown("stream"))?.is_ours.store(false, Relaxed);
        queues.tidy();
        Ok(())
    }

    /// The queue behind a stream. One of the caller's is checked at first sight, and known from then on.
    pub(super) fn queue(&self, stream: RawStream) -> Result<Arc<Queue>> {
        api::check_running()?;
        let mut queues = lock(&self.queues);
        if let Some(queue) = queues.open.get(&stream) {
            return Ok(queue.clone());
        }
        queues.tidy();
        let queue = if stream == 0 { self.new_queue() } else { self.admit(api::raw(stream)) }?;
        queues.open.insert(stream, queue.clone());
        Ok(queue)
    }

    fn admit(&self, queue: Raw) -> Result<Arc<Queue>> {
        let ask = |name| get_command_queue_info(queue, name).map_err(failed("clGetCommandQueueInfo"));
        let home = [ask(cl::CL_QUEUE_CONTEXT)?.to_ptr() as usize, ask(cl::CL_QUEUE_DEVICE)?.to_ptr() as usize];
        if home != [self.session()?.context.handle(), self.id] {
            return Err(Error::WrongDevice);
        }
        if ask(cl::CL_QUEUE_PROPERTIES)?.to_ulong() & cl::CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE != 0 {
            return Err(Error::Unsupported("an out-of-order queue, since memory is reused in a queue's order".into()));
        }
        // SAFETY: whoever made the stream vouches for the handle.
        unsafe { Object::share(queue, retain_command_queue, release_command_queue) }
            .map(|queue| Queue::new(queue, false))
    }

    /// Jobs run on a thread of ours, since a driver's callback must not block.
    pub(super) fn queue_job(&self, job: HostJob, queue: &Queue) -> Result<()> {
        let context = self.session()?.context.raw();
        let worker = lock(&queue.worker);
        // SAFETY: the call makes an event.
        let gate = Gate(unsafe { Event::new("clCreateUserEvent", create_user_event(context)) }?);
        let turn = queue.mark()?;
        queue.wait_for(&gate.0)?;
        let in_turn = move || {
            if api::check_running().and_then(|()| turn.wait()).is_ok() {
                job();
            }
            drop(gate);
        };
        worker.push(Box::new(in_turn)).map(drop)
    }
}
