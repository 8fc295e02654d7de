//! The CUDA driver's functions, loaded at run time.

use crate::backend::process;
use crate::error::DriverErrorKind;
use crate::{Error, Result};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// Any of the driver's opaque pointers.
pub(super) type Handle = usize;
pub(super) type Code = c_int;

pub(super) const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
const DEINITIALIZED: Code = 4;
pub(super) const INVALID_DEVICE: Code = 101;
pub(super) const NOT_READY: Code = 600;
pub(super) const PEER_ACCESS_ALREADY_ENABLED: Code = 704;
const CONTEXT_IS_DESTROYED: Code = 709;
pub(super) const NOT_PERMITTED: Code = 800;
pub(super) const NOT_SUPPORTED: Code = 801;
pub(super) const CAPTURE_IMPLICIT: Code = 906;

/// `CUmemLocation`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Location {
    kind: c_int,
    id: c_int,
}

impl Location {
    pub fn device(id: c_int) -> Self {
        Self { kind: 1, id }
    }

    pub fn host_node(id: c_int) -> Self {
        Self { kind: 3, id }
    }
}

/// `CUmemAllocationProp`
#[repr(C)]
pub(super) struct PageProperties {
    pub kind: c_int,
    pub handle_types: c_int,
    pub location: Location,
    pub win32_metadata: usize,
    pub compression: u8,
    pub rdma: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

/// `CUmemAccessDesc`
#[repr(C)]
pub(super) struct Access {
    pub location: Location,
    pub flags: c_int,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// A function that the installed driver is too old to have is `None`.
        #[allow(non_snake_case)]
        pub(super) struct Api {
            $(pub $name: Option<unsafe extern "system" fn($($argument),*) -> Code>,)*
            generation: u32,
            _library: Library,
        }

        impl Api {
            fn bind(library: Library) -> Self {
                Self {
                    // SAFETY: each signature is the one that `cuda.h` gives for that exact symbol.
                    $($name: unsafe { library.get(stringify!($name)) }.ok().map(|symbol| *symbol),)*
                    generation: process::watch_forks(),
                    _library: library,
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorString(Code, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut c_int, c_int);
    cuDeviceGetName(*mut c_char, c_int, c_int);
    cuDeviceGetAttribute(*mut c_int, c_int, c_int);
    cuDeviceGetPCIBusId(*mut c_char, c_int, c_int);
    cuDeviceTotalMem_v2(*mut usize, c_int);
    cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    cuDevicePrimaryCtxRelease_v2(c_int);
    cuDevicePrimaryCtxGetState(c_int, *mut c_uint, *mut c_int);
    cuCtxGetCurrent(*mut Handle);
    cuCtxGetDevice(*mut c_int);
    cuCtxPushCurrent_v2(Handle);
    cuCtxPopCurrent_v2(*mut Handle);
    cuCtxSynchronize();
    cuCtxRecordEvent(Handle, Handle);
    cuCtxEnablePeerAccess(Handle, c_uint);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut u64, usize);
    cuMemFree_v2(u64);
    cuMemHostAlloc(*mut u64, usize, c_uint);
    cuMemFreeHost(u64);
    cuMemHostRegister_v2(u64, usize, c_uint);
    cuMemHostUnregister(u64);
    cuMemGetAllocationGranularity(*mut usize, *const PageProperties, c_int);
    cuMemAddressReserve(*mut u64, usize, usize, u64, u64);
    cuMemAddressFree(u64, usize);
    cuMemCreate(*mut u64, usize, *const PageProperties, u64);
    cuMemRelease(u64);
    cuMemMap(u64, usize, usize, u64, u64);
    cuMemSetAccess(u64, usize, *const Access, usize);
    cuMemUnmap(u64, usize);
    cuMemExportToShareableHandle(*mut c_void, u64, c_int, u64);
    cuMemImportFromShareableHandle(*mut u64, usize, c_int);
    cuStreamCreate(*mut Handle, c_uint);
    cuStreamDestroy_v2(Handle);
    cuStreamGetId(Handle, *mut u64);
    cuStreamIsCapturing(Handle, *mut c_int);
    cuStreamGetCaptureInfo_v2(Handle, *mut c_int, *mut u64, *mut Handle, *mut Handle, *mut usize);
    cuStreamGetGreenCtx(Handle, *mut Handle);
    cuStreamSynchronize(Handle);
    cuStreamWaitEvent(Handle, Handle, c_uint);
    cuUserObjectCreate(*mut Handle, *mut c_void, unsafe extern "system" fn(*mut c_void), c_uint, c_uint);
    cuUserObjectRelease(Handle, c_uint);
    cuGraphRetainUserObject(Handle, Handle, c_uint, c_uint);
    cuEventCreate(*mut Handle, c_uint);
    cuEventDestroy_v2(Handle);
    cuEventRecord(Handle, Handle);
    cuEventQuery(Handle);
    cuEventSynchronize(Handle);
    cuLaunchHostFunc(Handle, unsafe extern "system" fn(*mut c_void), *mut c_void);
    cuMemsetD8Async(u64, u8, usize, Handle);
    cuMemsetD16Async(u64, u16, usize, Handle);
    cuMemsetD32Async(u64, u32, usize, Handle);
    cuMemcpyDtoDAsync_v2(u64, u64, usize, Handle);
    cuMemcpyHtoDAsync_v2(u64, *const u8, usize, Handle);
    cuMemcpyDtoHAsync_v2(*mut u8, u64, usize, Handle);
    cuModuleLoadData(*mut Handle, *const c_char);
    cuModuleUnload(Handle);
    cuModuleGetFunction(*mut Handle, Handle, *const c_char);
    cuLaunchKernel(Handle, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, c_uint, Handle, *mut *mut c_void, *mut *mut c_void);
}

/// Calls a driver function and turns its code into a `Result`. Codes listed after `or` are returned as `Ok`.
macro_rules! driver {
    ($api:expr, $name:ident($($argument:expr),*) $(or $accepted:expr)?) => {
        match $api.$name {
            Some(function) => match function($($argument),*) {
                code if code == 0 $(|| code == $accepted)? => Ok(code),
                code => Err($api.error(stringify!($name), code)),
            },
            None => Err($crate::Error::Unsupported(format!("the CUDA driver is too old for {}", stringify!($name)))),
        }
    };
}
pub(super) use driver;

static EXITING: AtomicBool = AtomicBool::new(false);

impl Api {
    /// The initialised driver.
    pub fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        let api = API.get_or_init(Self::load).as_ref().map_err(Clone::clone)?;
        if api.generation == process::generation() { Ok(api) } else { Err(Error::Forked) }
    }

    fn load() -> Result<Self> {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        // SAFETY: the driver's initialisers are safe to run at any time.
        let library = unsafe { Library::new(name) }
            .map_err(|_| Error::Unavailable(format!("no CUDA driver: {name} could not be loaded")))?;
        let api = Self::bind(library);
        // SAFETY: takes no pointer.
        unsafe { driver!(api, cuInit(0)) }.map_err(|error| Error::Unavailable(format!("no CUDA device: {error}")))?;
        #[cfg(unix)]
        {
            extern "C" fn at_exit() {
                EXITING.store(true, Ordering::Relaxed);
            }
            // SAFETY: the handler only sets a flag. It is registered after the driver's, so it runs first.
            unsafe { libc::atexit(at_exit) };
        }
        Ok(api)
    }

    pub fn check_running(&self) -> Result<()> {
        if EXITING.load(Ordering::Relaxed) { Err(Error::ShutDown) } else { Ok(()) }
    }

    #[cold]
    pub fn error(&self, call: &'static str, code: Code) -> Error {
        let kind = match code {
            DEINITIALIZED | CONTEXT_IS_DESTROYED => return Error::ShutDown,
            OUT_OF_MEMORY => DriverErrorKind::Exhausted,
            INVALID_VALUE | INVALID_DEVICE | NOT_PERMITTED | NOT_SUPPORTED => DriverErrorKind::Refused,
            _ => DriverErrorKind::Other,
        };
        let mut text = std::ptr::null();
        // SAFETY: the driver writes a pointer to a static string, or null.
        let known = self.cuGetErrorString.is_some_and(|describe| unsafe { describe(code, &mut text) } == 0);
        // SAFETY: not null, so it is that string.
        let words = (known && !text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
        kind.error(call, code, format!("{} (CUDA error {code})", words.unwrap_or("unknown error".into())))
    }
}
