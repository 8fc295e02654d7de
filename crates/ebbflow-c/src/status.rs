//! Turns errors and panics into a status and a message for the calling thread.

use crate::exported::{apply, exported};
use ebbflow::{Error, Result};
use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[repr(C)]
#[derive(Clone, Copy)]
pub enum Status {
    Ok = 0,
    InvalidArgument = 1,
    OutOfMemory = 2,
    TooLarge = 3,
    Unavailable = 4,
    Unsupported = 5,
    Driver = 6,
    Capturing = 7,
    InUse = 8,
    Forked = 9,
    ShutDown = 10,
    Internal = 11,
    Asleep = 12,
}

/// Where a result goes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

thread_local!(static MESSAGE: RefCell<CString> = RefCell::default());

#[cold]
pub fn invalid(reason: impl Into<String>) -> Error {
    Error::InvalidArgument(reason.into())
}

#[cold]
fn fail(status: Status, message: &str) -> Status {
    // A thread that is ending has nowhere to keep it.
    let _ = MESSAGE.try_with(|kept| kept.replace(CString::new(message.replace('\0', " ")).unwrap_or_default()));
    status
}

#[cold]
fn failed(error: Error) -> Status {
    let status = match error {
        Error::InvalidArgument(_) | Error::Setting { .. } | Error::Recording { .. } | Error::WrongDevice => {
            Status::InvalidArgument
        }
        Error::OutOfMemory(_) => Status::OutOfMemory,
        Error::TooLarge { .. } => Status::TooLarge,
        Error::Unavailable(_) => Status::Unavailable,
        Error::Unsupported(_) => Status::Unsupported,
        Error::Driver(_) => Status::Driver,
        Error::Capturing(_) => Status::Capturing,
        Error::Guarded | Error::Anchored | Error::Exported | Error::StreamInUse => Status::InUse,
        Error::PagesDropped => Status::Asleep,
        Error::Forked => Status::Forked,
        Error::ShutDown => Status::ShutDown,
        _ => Status::Internal,
    };
    fail(status, &error.to_string())
}

#[cold]
fn panicked(panic: Box<dyn Any + Send>) -> Status {
    let words = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    fail(Status::Internal, &format!("ebbflow panicked: {}", words.unwrap_or("no reason given")))
}

/// Runs the body of a function that has no output.
#[inline(always)]
pub fn run(body: impl FnOnce() -> Result<()>) -> Status {
    catch_unwind(AssertUnwindSafe(|| body().map_or_else(failed, |()| Status::Ok))).unwrap_or_else(panicked)
}

/// Clears an output, for a body to fill in.
#[inline(always)]
pub fn cleared<T: Default>(out: Out<'_, T>) -> Result<&mut T> {
    Ok(out.ok_or_else(|| invalid("an output pointer is null"))?.write(T::default()))
}

/// Runs the body of a function that has one output.
#[inline(always)]
pub fn give<T: Default>(out: Out<'_, T>, body: impl FnOnce() -> Result<T>) -> Status {
    run(|| {
        let out = cleared(out)?;
        body().map(|value| *out = value)
    })
}

/// Like [`give`], where the caller may not want the output.
pub fn offer<T: Default>(out: Out<'_, T>, body: impl FnOnce() -> Result<T>) -> Status {
    give(Some(out.unwrap_or(&mut MaybeUninit::uninit())), body)
}

#[apply(exported)]
extern "C" fn ebbflow_last_error() -> *const c_char {
    MESSAGE.try_with(|kept| kept.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

#[apply(exported)]
extern "C" fn ebbflow_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
