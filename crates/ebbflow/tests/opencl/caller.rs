//! The caller's side: a context, queues and a kernel that ebbflow did not make.

use crate::training::opencl::Program;
use ebbflow::opencl::ClMem;
use ebbflow::{Block, Device, Stream};
use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::event::{CL_COMPLETE, Event, create_user_event, set_user_event_status};

const SOURCE: &str = "kernel void add(global uchar *bytes, ulong offset, ulong amount) {
    bytes[offset + get_global_id(0)] += amount;
}";

pub fn device() -> Device {
    Device::opencl(0).expect("these tests need an OpenCL driver, such as Debian's pocl-opencl-icd")
}

/// A context of its own keeps a test's stalled queues from those of the others.
pub struct Caller {
    pub device: Device,
    pub context: Context,
}

impl Caller {
    pub fn new() -> Self {
        let id = device().cl_device_id().unwrap();
        let context = Context::from_device(&opencl3::device::Device::new(id)).unwrap();
        // SAFETY: both handles are valid.
        Self { device: unsafe { Device::opencl_in(context.get(), id) }.unwrap(), context }
    }

    pub fn queue(&self, properties: u64) -> CommandQueue {
        CommandQueue::create_default(&self.context, properties).unwrap()
    }

    /// Holds `queue` back, unknown to ebbflow, until the result is dropped.
    pub fn stall(&self, queue: &CommandQueue) -> Stall {
        let event = Event::new(create_user_event(self.context.get()).unwrap());
        // SAFETY: the event is of the queue's context.
        unsafe { queue.enqueue_barrier_with_wait_list(&[event.get()]) }.unwrap();
        Stall(event)
    }
}

pub struct Stall(Event);

impl Drop for Stall {
    fn drop(&mut self) {
        set_user_event_status(self.0.get(), CL_COMPLETE).unwrap();
    }
}

pub struct Adder(Program);

impl Adder {
    pub fn new(device: &Device) -> Self {
        Self(Program::build(device, SOURCE).unwrap())
    }

    /// Queues adding `amount` to `len` bytes, which the test has ordered on `stream`.
    pub fn add(&self, bytes: (ClMem, u64), len: u64, amount: u8, stream: &Stream) {
        // SAFETY: the arguments are the kernel's.
        unsafe { self.0.launch("add", len as usize, &[bytes], &[amount.into()], stream) }.unwrap();
    }

    pub fn add_to(&self, block: &Block, amount: u8, stream: &Stream) {
        self.add((block.cl_mem().unwrap(), 0), block.len(), amount, stream);
    }
}

/// Queues a fill of a block that the test has ordered on `stream`.
pub fn fill(block: &Block, byte: u8, stream: &Stream) {
    // SAFETY: the block is live, and its free is ordered after the stream.
    unsafe { stream.fill(block.address(), block.len(), byte) }.unwrap();
}

#[track_caller]
pub fn assert_holds(block: &Block, byte: u8, stream: &Stream) {
    let mut bytes = vec![!byte; block.len() as usize];
    // SAFETY: both ranges last until the stream is done.
    unsafe { stream.download(bytes.as_mut_ptr(), block.address(), block.len()) }.unwrap();
    stream.synchronize().unwrap();
    assert_eq!(bytes.iter().enumerate().find(|(_, found)| **found != byte), None, "expected {byte}");
}
