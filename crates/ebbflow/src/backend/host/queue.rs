//! A stream on the host: jobs run in order on a thread that starts with the first of them.

use crate::Result;
use crate::backend::{HostJob, lock};
use crate::error::DriverErrorKind;
use crate::sync::{Arc, Condvar, Mutex, PoisonError, thread};
use std::collections::VecDeque;

#[derive(Default)]
struct Progress {
    jobs: VecDeque<HostJob>,
    queued: u64,
    done: u64,
    has_worker: bool,
    closed: bool,
}

#[derive(Default)]
pub(in crate::backend) struct Queue {
    progress: Mutex<Progress>,
    changed: Condvar,
}

/// The end of the jobs that a queue had at some moment.
#[derive(Clone)]
pub(in crate::backend) struct Mark {
    queue: Arc<Queue>,
    jobs: u64,
}

impl Queue {
    pub fn push(self: &Arc<Self>, job: HostJob) -> Result<Mark> {
        let mut progress = lock(&self.progress);
        if !progress.has_worker {
            let queue = self.clone();
            thread::Builder::new()
                .name("ebbflow-stream".into())
                .spawn(move || queue.work())
                .map_err(|error| DriverErrorKind::Other.error("starting a stream's thread", 0, error.to_string()))?;
            progress.has_worker = true;
        }
        progress.jobs.push_back(job);
        progress.queued += 1;
        self.changed.notify_all();
        Ok(Mark { queue: self.clone(), jobs: progress.queued })
    }

    pub fn mark(self: &Arc<Self>) -> Mark {
        Mark { queue: self.clone(), jobs: lock(&self.progress).queued }
    }

    /// Lets the worker exit once the jobs already queued are done.
    pub fn close(&self) {
        lock(&self.progress).closed = true;
        self.changed.notify_all();
    }

    fn work(&self) {
        loop {
            let waiting = |progress: &mut Progress| progress.jobs.is_empty() && !progress.closed;
            let next = self.changed.wait_while(lock(&self.progress), waiting);
            let Some(job) = next.unwrap_or_else(PoisonError::into_inner).jobs.pop_front() else { return };
            job();
            lock(&self.progress).done += 1;
            self.changed.notify_all();
        }
    }
}

impl Mark {
    pub fn has_passed(&self) -> bool {
        lock(&self.queue.progress).done >= self.jobs
    }

    pub fn wait(&self) {
        drop(self.queue.changed.wait_while(lock(&self.queue.progress), |progress| progress.done < self.jobs));
    }
}
