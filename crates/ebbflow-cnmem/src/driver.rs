//! The few CUDA calls that CNMeM needs. Nothing made here outlasts the last release.

use crate::runtime::{self, Charge};
use crate::{Result, Status, Stream};
use ebbflow_base::process;
use libloading::Library;
use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const OUT_OF_MEMORY: c_int = 2;
const NON_BLOCKING: c_uint = 1;
const GLOBAL: c_uint = 1;
const RELAXED_CAPTURE: c_int = 2;

static EXITING: AtomicBool = AtomicBool::new(false);

pub struct Driver {
    library: Library,
    generation: u32,
    pub count: c_int,
    /// Looked up once, since every call needs it where there are several GPUs.
    current_device: unsafe extern "C" fn(*mut c_int) -> c_int,
}

/// Calls a driver function. The types must be those that `cuda.h` gives, and the arguments valid for it.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        match $driver.library.get::<unsafe extern "C" fn($($type),*) -> c_int>(stringify!($name)) {
            Ok(function) if $driver.is_running() => match function($($argument),*) {
                0 => Ok(()),
                OUT_OF_MEMORY => Err(Status::OutOfMemory),
                _ => Err(Status::CudaError),
            },
            _ => Err(Status::CudaError),
        }
    };
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref().filter(|driver| !driver.is_inherited()).ok_or(Status::CudaError)
    }

    fn load() -> Option<Self> {
        extern "C" fn at_exit() {
            EXITING.store(true, Relaxed);
        }
        // SAFETY: the driver's initialisers are safe to run at any time, and the signatures are those of `cuda.h`.
        unsafe {
            let library = Library::new("libcuda.so.1").ok()?;
            let current_device = *library.get("cuCtxGetDevice").ok()?;
            let (driver, mut count) =
                (Self { library, generation: process::watch_forks(), count: 0, current_device }, 0);
            call!(driver, cuInit(0 => c_uint)).ok()?;
            call!(driver, cuDeviceGetCount(&mut count => *mut c_int)).ok()?;
            // It is registered after the driver's own, so it runs first.
            libc::atexit(at_exit);
            Some(Self { count, ..driver })
        }
    }

    fn is_inherited(&self) -> bool {
        self.generation != process::generation()
    }

    fn is_running(&self) -> bool {
        !EXITING.load(Relaxed)
    }

    /// The device that the runtime would use: that of the current context, or else the first.
    #[inline(always)]
    pub fn current(&self) -> c_int {
        let mut device = 0;
        // SAFETY: writes one integer.
        if self.count > 1 && self.is_running() && unsafe { (self.current_device)(&mut device) } == 0 {
            device
        } else {
            0
        }
    }
}

/// A reference to a device's primary context, and the memory taken in it.
pub struct Context {
    pub link: Link,
    pub chunks: Vec<Chunk>,
}

/// Memory from the driver, which no work may be using when it is dropped.
pub struct Chunk {
    link: Link,
    pub address: u64,
    /// Managed memory has none.
    _charge: Option<Charge>,
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is freed once.
        let _ = self.link.within(|driver| unsafe { call!(driver, cuMemFree_v2(self.address => u64)) });
    }
}

/// The part of a context that is needed to call the driver with no lock held.
#[derive(Clone, Copy)]
pub struct Link {
    driver: &'static Driver,
    handle: usize,
    device: c_int,
}

impl Link {
    /// Runs `work` with the context current, sparing other streams' captures, and leaves the thread as it was.
    fn within<T>(self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        // SAFETY: primary contexts' handles last as long as the process.
        unsafe { call!(self.driver, cuCtxPushCurrent_v2(self.handle => usize)) }?;
        let mut mode = RELAXED_CAPTURE;
        // SAFETY: swaps one integer.
        let mut swap_mode =
            || unsafe { call!(self.driver, cuThreadExchangeStreamCaptureMode(&mut mode => *mut c_int)) };
        let result = swap_mode().and_then(|()| {
            let result = work(self.driver);
            let _ = swap_mode();
            result
        });
        // SAFETY: writes one handle. It fails only once the driver has gone, with nothing left to restore.
        let _ = unsafe { call!(self.driver, cuCtxPopCurrent_v2(&mut 0 => *mut usize)) };
        result
    }

    /// Blocks for all streams. One stream cannot be asked instead, since it may have been destroyed.
    pub fn wait_for_all(self) -> Result<()> {
        runtime::refuse_capture(self.device)?;
        // SAFETY: takes nothing.
        self.within(|driver| unsafe { call!(driver, cuCtxSynchronize()) })
    }

    /// Blocks for the null stream, unless `stream`, which the caller has just passed, follows it anyway.
    pub fn follow_null_stream(self, stream: Stream) -> Result<()> {
        let mut flags = 0;
        // SAFETY: the streams are valid, and the first call writes one integer.
        self.within(|driver| unsafe {
            match call!(driver, cuStreamGetFlags(stream => Stream, &mut flags => *mut c_uint)) {
                Ok(()) if flags & NON_BLOCKING == 0 => Ok(()),
                _ => call!(driver, cuStreamSynchronize(0 => Stream)),
            }
        })
    }

    /// What tells `stream`, which the caller has just passed, from an earlier one with the same handle.
    pub fn stream_id(self, stream: Stream) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the stream is valid, and the call writes one integer.
        self.within(|driver| unsafe { call!(driver, cuStreamGetId(stream => Stream, &mut id => *mut u64)) }).ok()?;
        Some(id)
    }

    pub fn total_memory(self) -> Result<usize> {
        let mut total = 0;
        // SAFETY: writes one size.
        unsafe { call!(self.driver, cuDeviceTotalMem_v2(&mut total => *mut usize, self.device => c_int)) }?;
        Ok(total)
    }

    pub fn alloc(self, len: u64, managed: bool) -> Result<Chunk> {
        let charge = (!managed).then(|| Charge::new(self.device, self.total_memory()? as u64, len)).transpose()?;
        let (len, mut address) = (len as usize, 0);
        // SAFETY: each writes one address.
        let mut alloc = |driver: &Driver| unsafe {
            match managed {
                false => call!(driver, cuMemAlloc_v2(&mut address => *mut u64, len => usize)),
                // It is not prefetched: that makes the driver keep device memory after the free.
                true => call!(driver, cuMemAllocManaged(&mut address => *mut u64, len => usize, GLOBAL => c_uint)),
            }
        };
        match self.within(&mut alloc) {
            Err(Status::OutOfMemory) if runtime::make_room(self.device) => self.within(alloc),
            result => result,
        }?;
        Ok(Chunk { link: self, address, _charge: charge })
    }
}

impl Context {
    pub fn retain(driver: &'static Driver, ordinal: c_int) -> Result<Self> {
        let (mut device, mut handle) = (0, 0);
        // SAFETY: each writes one value.
        unsafe {
            call!(driver, cuDeviceGet(&mut device => *mut c_int, ordinal => c_int))?;
            call!(driver, cuDevicePrimaryCtxRetain(&mut handle => *mut usize, device => c_int))?;
        }
        Ok(Self { link: Link { driver, handle, device }, chunks: Vec::new() })
    }
}

impl Drop for Context {
    /// Failures go unreported, as in CNMeM: they mean that the device was reset or lost, and the memory with it.
    fn drop(&mut self) {
        let _ = self.link.wait_for_all();
        self.chunks.clear();
        // SAFETY: it undoes our own retain.
        let _ = unsafe { call!(self.link.driver, cuDevicePrimaryCtxRelease_v2(self.link.device => c_int)) };
    }
}
