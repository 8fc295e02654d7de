//! The driver's result codes, and its way of giving values back.

use ebbflow::sim::{Fault, FaultKind};
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;

pub type Code = c_int;
/// Any of the driver's opaque pointers.
pub type Handle = usize;
pub type Result<T = ()> = std::result::Result<T, Refusal>;
/// Where the caller wants a value, or null.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub enum Refusal {
    /// A correct program can meet this.
    Code(Code),
    /// Only a bug causes this, so it fails the process even if the caller ignores the code.
    Fault(Code, FaultKind, String),
}

impl From<Code> for Refusal {
    fn from(code: Code) -> Self {
        Self::Code(code)
    }
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Fault(INVALID_VALUE, fault.kind, fault.detail)
    }
}

pub fn misuse(code: Code, detail: String) -> Refusal {
    Refusal::Fault(code, FaultKind::Misuse, detail)
}

pub fn dead(what: &str, handle: Handle) -> Refusal {
    misuse(INVALID_HANDLE, format!("{handle:#x} is not a live {what}"))
}

pub fn require(condition: bool, code: Code) -> Result {
    if condition { Ok(()) } else { Err(code.into()) }
}

pub fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or(INVALID_VALUE)?.write(value);
    Ok(())
}

macro_rules! codes {
    ($($name:ident = $code:literal,)*) => {
        $(pub const $name: Code = $code;)*

        fn name_of(code: Code) -> Option<&'static CStr> {
            let name = match code {
                0 => "CUDA_SUCCESS\0",
                $($name => concat!("CUDA_ERROR_", stringify!($name), "\0"),)*
                _ => return None,
            };
            CStr::from_bytes_with_nul(name.as_bytes()).ok()
        }
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    PEER_ACCESS_ALREADY_ENABLED = 704,
    CONTEXT_IS_DESTROYED = 709,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_MERGE = 902,
    STREAM_CAPTURE_UNMATCHED = 903,
    STREAM_CAPTURE_UNJOINED = 904,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    STREAM_CAPTURE_WRONG_THREAD = 908,
    UNKNOWN = 999,
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: Code, out: Out<*const c_char>) -> Code {
    let name = name_of(code);
    if put(out, name.map_or(std::ptr::null(), CStr::as_ptr)).is_ok() && name.is_some() { 0 } else { INVALID_VALUE }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: Code, out: Out<*const c_char>) -> Code {
    cuGetErrorName(code, out)
}
