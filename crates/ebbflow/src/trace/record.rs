//! Records a pool's requests to a file.

use super::files::{MOST_FILES, numbered};
use super::writer::{Action, Call, Row, Writer};
use crate::backend::{exit, file_lock, lock};
use crate::pool::{Event, EventKind, Observer};
use crate::sync::{Arc, Mutex, Weak};
use crate::{Config, Error, Pool, Result};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

struct Recorder {
    writer: Writer,
    path: PathBuf,
    sites: bool,
    /// Whether a failure to write has reached someone.
    is_reported: AtomicBool,
    /// Locked, so that no other pool or process writes to the same file.
    _claim: File,
}

/// Records a pool's requests until it is finished or dropped, either of which blocks on the files.
#[must_use = "the recording ends when this is dropped"]
pub struct Recording(Arc<Recorder>);

impl Recording {
    /// The log. Its notes are beside it.
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Ends the recording, and says if any of it could not be written. A drop can only print that.
    pub fn finish(self) -> Result<()> {
        self.0.is_reported.store(true, Relaxed);
        self.0.writer.flush().map_err(|cause| failure(&self.0.path, &cause))
    }
}

impl Pool {
    /// Writes the requests from now on to `path` as an RMM log, and their tags to `path.notes`. Blocks that are
    /// live already are left out. Fails if another recording has that file. Blocks on the files.
    pub fn record(&self, path: impl AsRef<Path>) -> Result<Recording> {
        self.start_recording(path.as_ref(), false)
    }

    /// Like [`Pool::record`], and keeps each request's [call site](crate::CallSite) too.
    pub fn record_with_sites(&self, path: impl AsRef<Path>) -> Result<Recording> {
        self.start_recording(path.as_ref(), true)
    }

    fn start_recording(&self, path: &Path, sites: bool) -> Result<Recording> {
        let taken = || io::Error::other("another recording is writing to it");
        let claim = claim(path, true).and_then(|claim| claim.ok_or_else(taken));
        self.attach(path, claim.map_err(|cause| failure(path, &cause))?, sites, false).map(Recording)
    }

    /// Starts the recording that the settings ask for, in the first of `run.csv`, `run.2.csv` and so on that no other
    /// pool of this process has had, and that no other process has now.
    pub(crate) fn record_as_set(&self, config: &Config) -> Result<()> {
        static USED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
        let Some(wanted) = &config.record else { return Ok(()) };
        for path in numbered(wanted) {
            if lock(&USED).contains(&path) {
                continue;
            }
            if let Some(claim) = claim(&path, config.overwrite).map_err(|cause| failure(&path, &cause))? {
                lock(&USED).push(path.clone());
                return self.attach(&path, claim, config.sites, true).map(drop);
            }
        }
        Err(failure(wanted, &io::Error::other(format!("it and the next {MOST_FILES} numbered files are taken"))))
    }

    fn attach(&self, path: &Path, claim: File, sites: bool, adopt: bool) -> Result<Arc<Recorder>> {
        let info = self.device().info();
        let writer = Writer::create(path, &info.name, info.total_memory, self.stats().limit);
        let writer = writer.map_err(|cause| failure(path, &cause))?;
        let recorder =
            Arc::new(Recorder { writer, path: path.into(), sites, is_reported: false.into(), _claim: claim });
        exit::at_exit(Arc::downgrade(&recorder));
        self.observe(recorder.clone(), adopt).map(|()| recorder)
    }
}

fn failure(path: &Path, cause: &io::Error) -> Error {
    Error::Recording { path: path.into(), cause: cause.to_string() }
}

/// Opens and locks the file without changing it, unless it is taken.
fn claim(path: &Path, may_exist: bool) -> io::Result<Option<File>> {
    match File::options().append(true).create(true).create_new(!may_exist).open(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(None),
        opened => opened.map(|file| (!file_lock::is_locked_elsewhere(&file)).then_some(file)),
    }
}

impl Recorder {
    fn flush_or_warn(&self) {
        if let Err(cause) = self.writer.flush()
            && !self.is_reported.swap(true, Relaxed)
        {
            let _ = writeln!(io::stderr(), "ebbflow: {}", failure(&self.path, &cause));
        }
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        self.flush_or_warn();
    }
}

impl exit::ExitHook for Weak<Recorder> {
    fn is_moot(&self) -> bool {
        self.strong_count() == 0
    }

    fn run(&self) {
        self.upgrade().iter().for_each(|recorder| recorder.flush_or_warn());
    }
}

impl Observer for Recorder {
    fn wants_sites(&self) -> bool {
        self.sites
    }

    fn see(&self, &Event { kind, address, bytes, stream, origin, held }: &Event<'_>) {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local! {
            static THREAD: u64 = THREADS.fetch_add(1, Relaxed);
        }
        let action = match kind {
            EventKind::Allocated => Action::Allocate,
            EventKind::Freed => Action::Free,
            EventKind::Refused(account) => Action::Failure(account),
        };
        let stack = origin.stack.iter().filter(|_| self.sites && !matches!(kind, EventKind::Freed));
        let site: Vec<Call<'_>> = stack.map(|call| (&*call.file, call.line, &*call.function)).collect();
        let (thread, tag) = (THREAD.try_with(|&number| number).unwrap_or(0), origin.tag.as_deref());
        let row =
            Row { thread, action, address, size: bytes, stream: stream as u64, tag, site: &site, held: Some(held) };
        self.writer.write(&row);
    }
}
