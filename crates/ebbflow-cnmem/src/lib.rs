//! The functions of `include/cnmem.h`. `docs/cnmem.md` says where they differ from CNMeM's.
//!
//! CNMeM's figures are exact to 512 bytes, and its programs reset the device between uses, which a pool's pages and
//! events would not survive. So this is the core's placement over plain driver allocations, and not a pool.
//! They count against the limit of the device's default pool.
#![allow(non_snake_case)]

mod driver;
mod library;
mod managers;
mod runtime;

use library::{Request, with_current};
use std::ffi::{c_char, c_int, c_uint};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    Success = 0,
    CudaError = 1,
    InvalidArgument = 2,
    NotInitialized = 3,
    OutOfMemory = 4,
    UnknownError = 5,
}

type Result<T> = std::result::Result<T, Status>;
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;
/// A `cudaStream_t`.
type Stream = usize;
/// A `void *` on the device.
type Pointer = usize;

#[repr(C)]
struct Device {
    device: c_int,
    size: usize,
    numStreams: c_int,
    streams: *mut Stream,
    streamSizes: *mut usize,
}

const GRANULE: usize = 512;

#[inline(always)]
fn run(body: impl FnOnce() -> Result<()>) -> Status {
    catch_unwind(AssertUnwindSafe(body)).map_or(Status::UnknownError, |result| result.err().unwrap_or(Status::Success))
}

/// Being uninitialised comes before any fault in the arguments.
#[inline(always)]
fn run_initialised(body: impl FnOnce() -> Result<()>) -> Status {
    run(|| library::check().and_then(|()| body()))
}

fn rounded(size: usize) -> Result<usize> {
    size.checked_next_multiple_of(GRANULE).filter(|&size| size <= isize::MAX as usize).ok_or(Status::OutOfMemory)
}

/// # Safety
/// The device's arrays are null or have `numStreams` entries, and its sizes can be written.
unsafe fn request(device: &Device) -> Result<Request> {
    let count = usize::try_from(device.numStreams).map_err(|_| Status::InvalidArgument)?;
    if count > 0 && device.streams.is_null() {
        return Err(Status::InvalidArgument);
    }
    let reserve = |index| {
        // SAFETY: the index is below the count.
        let stream = unsafe { device.streams.add(index).read() };
        if device.streamSizes.is_null() {
            return Ok((stream, 0));
        }
        // SAFETY: as above.
        let size = unsafe { &mut *device.streamSizes.add(index) };
        if !size.is_multiple_of(GRANULE) {
            *size = rounded(*size)?;
        }
        Ok((stream, *size as u64))
    };
    Ok(Request { ordinal: device.device, size: device.size, reserves: (0..count).map(reserve).collect::<Result<_>>()? })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cnmemInit(count: c_int, devices: *const Device, flags: c_uint) -> Status {
    run(|| {
        if count <= 0 || devices.is_null() {
            return Err(Status::InvalidArgument);
        }
        // SAFETY: the caller passes that many, each with valid arrays.
        let requests = (0..count as usize).map(|index| unsafe { request(&*devices.add(index)) });
        library::init(&requests.collect::<Result<Vec<_>>>()?, flags)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cnmemFinalize() -> Status {
    run_initialised(library::release)
}

#[unsafe(no_mangle)]
extern "C" fn cnmemRetain() -> Status {
    run_initialised(library::retain)
}

#[unsafe(no_mangle)]
extern "C" fn cnmemRelease() -> Status {
    run_initialised(library::release)
}

#[unsafe(no_mangle)]
extern "C" fn cnmemRegisterStream(stream: Stream) -> Status {
    run_initialised(|| if stream == 0 { Err(Status::InvalidArgument) } else { library::register(stream) })
}

#[unsafe(no_mangle)]
extern "C" fn cnmemMalloc(pointer: Out<Pointer>, size: usize, stream: Stream) -> Status {
    run_initialised(|| match (pointer.map(|pointer| pointer.write(0)), size) {
        (_, 0) => Ok(()),
        (None, _) => Err(Status::InvalidArgument),
        (Some(pointer), _) => library::alloc(rounded(size)? as u64, stream).map(|address| *pointer = address as usize),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cnmemFree(pointer: Pointer, stream: Stream) -> Status {
    run_initialised(
        || if pointer == 0 { Ok(()) } else { with_current(|gpu| gpu.managers.free(pointer as u64, stream)) },
    )
}

#[unsafe(no_mangle)]
extern "C" fn cnmemMemGetInfo(free: Out<usize>, total: Out<usize>, stream: Stream) -> Status {
    run_initialised(|| {
        let (free, total) = free.zip(total).ok_or(Status::InvalidArgument)?;
        let figures = with_current(|gpu| gpu.managers.figures(stream))?;
        free.write(figures.0 as usize);
        total.write(figures.1 as usize);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cnmemPrintMemoryState(file: *mut libc::FILE, stream: Stream) -> Status {
    run_initialised(|| {
        if file.is_null() {
            return Err(Status::InvalidArgument);
        }
        let text = with_current(|gpu| gpu.managers.describe(gpu.ordinal, stream))?;
        // SAFETY: the caller passes an open file.
        let written = unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), file) };
        if written == text.len() { Ok(()) } else { Err(Status::UnknownError) }
    })
}

/// C may pass any number as a status.
type AnyStatus = c_uint;

#[unsafe(no_mangle)]
extern "C" fn cnmemGetErrorString(status: AnyStatus) -> *const c_char {
    let name = match status {
        0 => c"CNMEM_STATUS_SUCCESS",
        1 => c"CNMEM_STATUS_CUDA_ERROR",
        2 => c"CNMEM_STATUS_INVALID_ARGUMENT",
        3 => c"CNMEM_STATUS_NOT_INITIALIZED",
        4 => c"CNMEM_STATUS_OUT_OF_MEMORY",
        _ => c"CNMEM_STATUS_UNKNOWN_ERROR",
    };
    name.as_ptr()
}
