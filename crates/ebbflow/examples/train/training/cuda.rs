//! Loads and launches PTX, as a program with kernels of its own would.

use super::Outcome;
use ebbflow::Stream;
use libloading::Library;
use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::ptr;

type Handle = usize;

const THREADS: c_uint = 128;

/// Calls a driver function whose parameters have the types given.
macro_rules! cuda {
    ($library:expr, $name:ident($($argument:expr => $type:ty),*)) => {
        match $library.get::<unsafe extern "system" fn($($type),*) -> c_int>(stringify!($name))?($($argument),*) {
            0 => {}
            code => return Err(format!("{} failed with code {code}", stringify!($name)).into()),
        }
    };
}

/// Stays loaded until the process ends.
pub struct Module {
    library: Library,
    handle: Handle,
}

impl Module {
    /// Also makes the GPU's primary context, the one that ebbflow uses, current on this thread.
    pub fn load(ordinal: u32, ptx: &str) -> Outcome<Self> {
        let (ptx, mut device, mut context, mut handle) = (CString::new(ptx)?, 0, 0, 0);
        // SAFETY: ebbflow has initialised the driver, the types are the driver's, and each call writes one handle.
        unsafe {
            let library = Library::new(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" })?;
            cuda!(library, cuDeviceGet(&mut device => *mut c_int, ordinal as c_int => c_int));
            cuda!(library, cuDevicePrimaryCtxRetain(&mut context => *mut Handle, device => c_int));
            cuda!(library, cuCtxSetCurrent(context => Handle));
            cuda!(library, cuModuleLoadData(&mut handle => *mut Handle, ptx.as_ptr() => *const c_char));
            Ok(Self { library, handle })
        }
    }

    /// # Safety
    /// The kernel must take exactly these 64-bit arguments, and may use only memory that is lent to `stream`.
    pub unsafe fn launch(&self, name: &CStr, threads: u64, arguments: &mut [u64], stream: &Stream) -> Outcome<()> {
        let mut pointers: Vec<_> = arguments.iter_mut().map(ptr::from_mut).collect();
        let (mut function, blocks) = (0, threads.div_ceil(THREADS.into()) as c_uint);
        // SAFETY: the types are the driver's, and the caller vouches for the rest.
        unsafe {
            cuda!(self.library, cuModuleGetFunction(
                &mut function => *mut Handle, self.handle => Handle, name.as_ptr() => *const c_char
            ));
            cuda!(self.library, cuLaunchKernel(
                function => Handle, blocks => c_uint, 1 => c_uint, 1 => c_uint,
                THREADS => c_uint, 1 => c_uint, 1 => c_uint, 0 => c_uint,
                stream.raw() => Handle, pointers.as_mut_ptr() => *mut *mut u64, ptr::null_mut() => *mut *mut u64
            ));
        }
        Ok(())
    }
}
