//! The driver's life, its errors, and owners of its objects. `opencl3`'s own owners panic when a release fails, and
//! know nothing of forks and exits, so only its plain functions are used.

use crate::backend::process;
use crate::error::DriverErrorKind;
use crate::{Error, Result};
use opencl3::error_codes::{self as codes, error_text};
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// Any of the driver's handles.
pub(super) type Raw = *mut c_void;
type Count = unsafe fn(Raw) -> Result<(), i32>;

/// The process that first used the driver.
static GENERATION: OnceLock<u32> = OnceLock::new();
static EXITING: AtomicBool = AtomicBool::new(false);

/// Fails where the driver must not be called: in a forked child, and once the process is exiting.
pub(super) fn check_running() -> Result<()> {
    if *GENERATION.get_or_init(process::watch_forks) != process::generation() {
        return Err(Error::Forked);
    }
    if EXITING.load(Relaxed) { Err(Error::ShutDown) } else { Ok(()) }
}

/// Called once the drivers are loaded, so that the handler runs before theirs.
pub(super) fn watch_exit() {
    #[cfg(unix)]
    {
        extern "C" fn at_exit() {
            EXITING.store(true, Relaxed);
        }
        // SAFETY: the handler only sets a flag.
        unsafe { libc::atexit(at_exit) };
    }
}

/// Turns the code of a failed `call` into an error.
pub(super) fn failed(call: &'static str) -> impl Fn(i32) -> Error {
    move |code| match code {
        codes::DLOPEN_FUNCTION_NOT_AVAILABLE => Error::Unsupported(format!("the OpenCL library is too old for {call}")),
        _ => DriverErrorKind::Other.error(call, code, format!("{} (OpenCL error {code})", error_text(code))),
    }
}

/// Reads the failure of a step in taking memory. Elsewhere these codes can mean anything, such as a kernel's fault.
pub(super) fn as_exhaustion(error: Error) -> Error {
    const SHORTAGES: [i32; 4] = [
        codes::CL_MEM_OBJECT_ALLOCATION_FAILURE,
        codes::CL_OUT_OF_RESOURCES,
        codes::CL_OUT_OF_HOST_MEMORY,
        codes::CL_INVALID_BUFFER_SIZE,
    ];
    match error {
        Error::Driver(error) if SHORTAGES.contains(&error.code) => {
            DriverErrorKind::Exhausted.error(error.call, error.code, error.message)
        }
        other => other,
    }
}

pub(super) fn raw(handle: usize) -> Raw {
    std::ptr::with_exposed_provenance_mut(handle)
}

/// One reference to a context, queue, buffer, event, program or kernel.
#[derive(Debug)]
pub(super) struct Object {
    handle: usize,
    release: Count,
}

impl Object {
    /// # Safety
    /// The caller gives up one reference to `raw`, which is of the kind that `release` takes.
    pub unsafe fn own(raw: Raw, release: Count) -> Self {
        Self { handle: raw.expose_provenance(), release }
    }

    /// # Safety
    /// `raw` must be valid, and of the kind that both functions take.
    pub unsafe fn share(raw: Raw, retain: Count, release: Count) -> Result<Self> {
        // SAFETY: the caller vouches for the handle, and the new reference is ours.
        unsafe { retain(raw).map(|()| Self::own(raw, release)) }.map_err(failed("retaining an OpenCL object"))
    }

    pub fn raw(&self) -> Raw {
        raw(self.handle)
    }

    pub fn handle(&self) -> usize {
        self.handle
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        if check_running().is_ok() {
            // SAFETY: the reference is ours. If the release fails, nothing says that a second would be safe.
            let _ = unsafe { (self.release)(self.raw()) };
        }
    }
}

/// A command's event, or one of our own.
pub(super) struct Event(Object);

impl Event {
    /// # Safety
    /// `created` must be the result of `call`, which makes an event.
    pub unsafe fn new(call: &'static str, created: Result<Raw, i32>) -> Result<Self> {
        // SAFETY: the caller hands over the new event.
        created.map(|event| Self(unsafe { Object::own(event, opencl3::event::release_event) })).map_err(failed(call))
    }

    pub fn raw(&self) -> Raw {
        self.0.raw()
    }

    pub fn has_passed(&self) -> Result<bool> {
        use opencl3::event::{CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS, get_event_info};
        let status = get_event_info(self.raw(), CL_EVENT_COMMAND_EXECUTION_STATUS).map_err(failed("clGetEventInfo"))?;
        match status.to_int() {
            code if code < 0 => Err(failed("a queued OpenCL command")(code)),
            status => Ok(status == CL_COMPLETE),
        }
    }

    pub fn have_passed(events: &[Arc<Self>]) -> Result<bool> {
        events.iter().try_fold(true, |passed, event| Ok(passed && event.has_passed()?))
    }

    /// Blocks the host.
    pub fn wait(&self) -> Result<()> {
        let waited = opencl3::event::wait_for_events(&[self.raw()]).map_err(failed("clWaitForEvents"));
        // The command's own code says more than that of the wait.
        waited.or_else(|error| self.has_passed().and(Err(error)))
    }
}
