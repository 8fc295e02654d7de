//! The driver calls that a user's own CUDA code would make.

use ebbflow::{Block, Device, Stream};
use libloading::Library;
use std::ffi::{c_int, c_uint};
use std::sync::LazyLock;
use std::time::Duration;

pub type Handle = usize;

// SAFETY: the driver's initialisers are safe to run at any time.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Calls a driver function, whose parameters have the types given, and panics if it fails.
macro_rules! cuda {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let function = LIBRARY.get::<unsafe extern "system" fn($($type),*) -> c_int>(stringify!($name)).unwrap();
        assert_eq!(function($($argument),*), 0, stringify!($name));
    }};
}

/// The first GPU, with its primary context current on this thread.
pub fn open() -> Device {
    let (device, mut context) = (Device::cuda(0).unwrap(), 0);
    // SAFETY: writes one handle.
    unsafe { cuda!(cuDevicePrimaryCtxRetain(&mut context => *mut Handle, 0 => c_int)) };
    set_context(context);
    device
}

pub fn context() -> Handle {
    let mut context = 0;
    // SAFETY: writes one handle.
    unsafe { cuda!(cuCtxGetCurrent(&mut context => *mut Handle)) };
    context
}

/// Replaces this thread's context, or with 0 removes it.
pub fn set_context(context: Handle) {
    // SAFETY: the tests pass live contexts.
    unsafe { cuda!(cuCtxSetCurrent(context => Handle)) };
}

/// A new context, which is made current.
pub fn create_context() -> Handle {
    let mut context = 0;
    // SAFETY: writes one handle.
    unsafe { cuda!(cuCtxCreate_v2(&mut context => *mut Handle, 0 => c_uint, 0 => c_int)) };
    context
}

pub fn destroy_context(context: Handle) {
    // SAFETY: the tests destroy a context once, after all that was made from it.
    unsafe { cuda!(cuCtxDestroy_v2(context => Handle)) };
}

/// Lends `body` a non-blocking stream, and destroys it without waiting for its work.
pub fn with_raw_stream<T>(device: &Device, body: impl FnOnce(&Stream) -> T) -> T {
    let mut raw = 0;
    // SAFETY: the stream is of the current context, which is the device's, and lives until `body` has returned.
    unsafe {
        cuda!(cuStreamCreate(&mut raw => *mut Handle, 1 => c_uint));
        let result = body(&Stream::borrow(device, raw));
        cuda!(cuStreamDestroy_v2(raw => Handle));
        result
    }
}

/// Holds `stream` back for long enough that unordered work would overtake it. No result depends on how long.
pub fn stall(stream: &Stream) {
    stream.run_on_host(|| std::thread::sleep(Duration::from_millis(200))).unwrap();
}

pub fn fill(stream: &Stream, block: &Block, byte: u8) {
    // SAFETY: the range is a live block.
    unsafe {
        cuda!(cuMemsetD8Async(block.address() => u64, byte => u8, block.len() as usize => usize, stream.raw() => Handle))
    };
}

pub fn copy(stream: &Stream, to: &Block, from: &Block) {
    let len = to.len().min(from.len()) as usize;
    // SAFETY: both ranges are within live blocks.
    unsafe {
        cuda!(cuMemcpyDtoDAsync_v2(to.address() => u64, from.address() => u64, len => usize, stream.raw() => Handle))
    };
}

/// Whether every byte of the range is `byte`, once all queued work is done.
pub fn range_holds(address: u64, len: u64, byte: u8) -> bool {
    let mut bytes = vec![!byte; len as usize];
    // SAFETY: the vector is as long as the copy, and the driver checks the device's range.
    unsafe {
        cuda!(cuCtxSynchronize());
        cuda!(cuMemcpyDtoH_v2(bytes.as_mut_ptr() => *mut u8, address => u64, bytes.len() => usize));
    }
    bytes.chunks(4096).all(|chunk| chunk == &[byte; 4096][..chunk.len()])
}

pub fn holds(block: &Block, byte: u8) -> bool {
    range_holds(block.address(), block.len(), byte)
}

pub struct Graph(Handle);

impl Graph {
    /// Captures what `body` queues, in the global mode, where a forbidden call on any thread ruins the capture.
    pub fn capture(stream: &Stream, body: impl FnOnce()) -> Self {
        let (mut graph, mut executable) = (0, 0);
        // SAFETY: the stream is alive, each call writes at most one handle, and an executable outlives its graph.
        unsafe {
            cuda!(cuStreamBeginCapture_v2(stream.raw() => Handle, 0 => c_int));
            body();
            cuda!(cuStreamEndCapture(stream.raw() => Handle, &mut graph => *mut Handle));
            cuda!(cuGraphInstantiateWithFlags(&mut executable => *mut Handle, graph => Handle, 0 => u64));
            cuda!(cuGraphDestroy(graph => Handle));
        }
        Self(executable)
    }

    pub fn launch(&self, stream: &Stream) {
        // SAFETY: both handles are alive.
        unsafe { cuda!(cuGraphLaunch(self.0 => Handle, stream.raw() => Handle)) };
    }

    /// Launches that are queued still run.
    pub fn destroy(self) {
        // SAFETY: the handle is alive, and this consumes it.
        unsafe { cuda!(cuGraphExecDestroy(self.0 => Handle)) };
    }
}
