//! A simulated GPU, for tests and what-if replay.
//!
//! It holds no real memory beyond what is uploaded, runs queued work only when told to (or when the host waits
//! for it), counts calls, and fails them on demand. It tracks which work is certain to happen before which, and
//! reports a [`Fault`] for any two unordered accesses to a physical byte of which one is a write, whether or not
//! they happened to collide. Nothing here blocks the host, except waiting for a stalled stream.

mod contents;
mod driver;
#[doc(hidden)]
pub mod engine;
mod machine;
mod memory;
mod order;
mod spans;

use super::lock;
use crate::size::MIB;
use crate::sync::{Arc, Condvar, Mutex};
use crate::{Device, DeviceInfo, DeviceKind, Stream};
use contents::Content;
use driver::Driver;
use machine::{Machine, Op, PlannedFailure};

/// What kind of device to simulate. The default is a GPU with 1 PiB of memory.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SimConfig {
    /// The device's number.
    pub ordinal: u32,
    /// Its memory in bytes.
    pub memory: u64,
    /// Its smallest page, or `None` if it cannot map pages.
    pub page_size: Option<u64>,
    /// Whether it has addresses. A device without them has no pages either.
    pub has_addresses: bool,
    /// The most bytes in one block.
    pub largest_block: u64,
    /// The most addresses that it reserves at once.
    pub largest_reservation: u64,
    /// The most addresses that it reserves in all.
    pub address_space: u64,
    /// Whether it advertises RDMA and then refuses pages that ask for it.
    pub refuses_rdma: bool,
    /// Whether work runs as soon as it is queued, unless its stream is stalled.
    pub runs_at_once: bool,
    /// Whether it can fence all streams at once. If not, as before CUDA 12.5, the host can only wait for them.
    pub has_fence_on_all_streams: bool,
    /// The host's memory, if the device can use pages of it.
    pub host_memory: Option<u64>,
}

impl Default for SimConfig {
    fn default() -> Self {
        Self {
            ordinal: 0,
            memory: 1 << 50,
            page_size: Some(2 * MIB),
            has_addresses: true,
            largest_block: isize::MAX as u64 / 2,
            largest_reservation: u64::MAX,
            address_space: 1 << 60,
            refuses_rdma: false,
            runs_at_once: false,
            has_fence_on_all_streams: true,
            host_memory: Some(1 << 50),
        }
    }
}

macro_rules! calls {
    ($($name:ident $words:literal,)*) => {
        /// A kind of driver call.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum Call {
            $(#[doc = concat!("For ", $words, ".")] $name,)*
        }

        impl Call {
            fn name(self) -> &'static str {
                match self {
                    $(Self::$name => $words,)*
                }
            }
        }
    };
}

calls! {
    Inquire "asking about memory or a stream",
    AllocChunk "allocating a chunk",
    FreeChunk "freeing a chunk",
    ReserveAddresses "reserving addresses",
    FreeAddresses "freeing addresses",
    CreatePage "creating a page",
    ReleasePage "releasing a page",
    Map "mapping a page",
    GrantAccess "granting access",
    Unmap "unmapping a page",
    Share "exporting or importing a page",
    Pin "pinning host memory",
    Unpin "unpinning host memory",
    CreateStream "creating a stream",
    DestroyStream "destroying a stream",
    CreateEvent "creating an event",
    DestroyEvent "destroying an event",
    Record "recording an event",
    Poll "polling an event",
    WaitOnHost "waiting on the host",
    WaitOnStream "making a stream wait",
    Work "queueing work",
}

/// How a call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// Out of memory, once.
    OutOfMemory,
    /// Some other error, once.
    Error,
    /// An error, and so does every later call.
    Lost,
    /// The driver has shut down, and so says every later call.
    ShutDown,
}

/// A kind of [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// Two accesses to one physical byte, one of them a write, have no certain order.
    Race,
    /// Memory was unmapped before the host knew that the work on it was done.
    UnmapInUse,
    /// Work used an address with no accessible memory behind it.
    BadAddress,
    /// [`Sim::expect`] found other bytes.
    WrongData,
    /// A call was made that ruins a graph capture.
    CaptureRuined,
    /// A call broke another rule, such as using a dead handle.
    Misuse,
}

/// Something that would be a bug on a real device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Fault {
    /// What sort of thing it is.
    pub kind: FaultKind,
    /// The particulars.
    pub detail: String,
}

/// What the simulated driver has handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Physical bytes.
    pub memory: u64,
    /// Pinned host bytes.
    pub pinned: u64,
    /// Bytes in host pages.
    pub on_host: u64,
    /// Bytes of address space.
    pub addresses: u64,
    /// Handles to pages.
    pub pages: usize,
    /// Mapped pages and chunks.
    pub mappings: usize,
    /// Streams that were created.
    pub streams: usize,
    /// Events.
    pub events: usize,
}

/// Captured work, which keeps the addresses that it was captured with.
pub struct Graph(Vec<Op>);

/// A simulated device and its controls. Clones refer to the same one.
#[derive(Clone)]
pub struct Sim {
    driver: Arc<Driver>,
    device: Device,
}

impl Sim {
    /// A new device.
    pub fn new(config: SimConfig) -> Self {
        let info = DeviceInfo {
            kind: DeviceKind::Sim,
            ordinal: config.ordinal,
            name: if config.ordinal == 0 { "sim".into() } else { format!("sim:{}", config.ordinal) },
            model: "simulated GPU".into(),
            total_memory: config.memory,
            largest_block: config.largest_block.min(isize::MAX as u64 / 2),
            alignment: 512,
            page_size: config.page_size.filter(|&size| config.has_addresses && size > 0),
            has_addresses: config.has_addresses,
        };
        let driver = Arc::new(Driver { info, machine: Mutex::new(Machine::new(config)), resumed: Condvar::new() });
        Self { device: Device::new(driver.clone()), driver }
    }

    /// The device to make pools and streams on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    fn control<T>(&self, action: impl FnOnce(&mut Machine) -> Result<T, Fault>) -> Option<T> {
        let machine = &mut *lock(&self.driver.machine);
        action(machine).map_err(|fault| machine.faults.push(fault)).ok()
    }

    /// Queues a kernel that sets `len` bytes to `byte`.
    pub fn write(&self, stream: &Stream, address: u64, len: u64, byte: u8) {
        self.control(|machine| machine.submit(Op::Write { address, len, content: Content::Fill(byte) }, stream.raw()));
    }

    /// Queues a kernel that reads `len` bytes, and reports a fault unless each is `byte`.
    pub fn expect(&self, stream: &Stream, address: u64, len: u64, byte: u8) {
        let check = Op::Check { address, len, expected: Content::Fill(byte), verdict: None };
        self.control(|machine| machine.submit(check, stream.raw()));
    }

    /// Runs up to `steps` steps of one stream.
    pub fn run(&self, stream: &Stream, steps: u64) {
        self.control(|machine| {
            let stream = machine.stream(stream.raw())?;
            let goal = machine.order.ahead(stream, steps);
            machine.run(&goal);
            Ok(())
        });
    }

    /// Runs everything that no stall holds back.
    pub fn run_all(&self) {
        let machine = &mut *lock(&self.driver.machine);
        let goal = machine.order.now(None);
        machine.run(&goal);
    }

    /// Stops `stream` until the result is dropped, even if the stream is destroyed meanwhile.
    pub fn stall(&self, stream: &Stream) -> Stall {
        let stream = self.control(|machine| {
            let stream = machine.stream(stream.raw())?;
            machine.order.queue(stream).stalled = true;
            Ok(stream)
        });
        Stall { sim: self.clone(), stream }
    }

    /// Sends the work queued on `stream` into a graph, until [`Sim::end_capture`].
    pub fn begin_capture(&self, stream: &Stream) {
        self.control(|machine| {
            let (stream, capture) = (machine.running_stream(stream.raw(), "another capture")?, machine.next_number());
            machine.order.queue(stream).capture = Some(capture);
            machine.captures.insert(capture, Vec::new());
            Ok(())
        });
    }

    /// Makes `stream` part of the capture that `origin` is in. The graph runs its work in the order queued.
    pub fn join_capture(&self, stream: &Stream, origin: &Stream) {
        self.control(|machine| {
            let (stream, origin) = (machine.stream(stream.raw())?, machine.stream(origin.raw())?);
            machine.order.queue(stream).capture = machine.order.queue(origin).capture;
            Ok(())
        });
    }

    /// Ends the capture that `stream` is in.
    pub fn end_capture(&self, stream: &Stream) -> Graph {
        let ops = self.control(|machine| {
            let stream = machine.stream(stream.raw())?;
            let capture = machine.order.queue(stream).capture;
            machine.order.queues().filter(|queue| queue.capture == capture).for_each(|queue| queue.capture = None);
            Ok(capture.and_then(|capture| machine.captures.remove(&capture)))
        });
        Graph(ops.flatten().unwrap_or_default())
    }

    /// Queues a graph's work.
    pub fn launch(&self, graph: &Graph, stream: &Stream) {
        self.control(|machine| graph.0.iter().try_for_each(|op| machine.submit(op.clone(), stream.raw())));
    }

    /// Creates a stream as another library would. The handles of destroyed streams come back.
    pub fn create_raw_stream(&self) -> usize {
        lock(&self.driver.machine).create_stream()
    }

    /// Destroys a stream from [`Sim::create_raw_stream`]. Its queued work still runs.
    pub fn destroy_raw_stream(&self, raw: usize) {
        self.control(|machine| machine.destroy_stream(raw));
    }

    /// Has other programs hold `bytes` in all. Returns whether that much was free.
    pub fn occupy(&self, bytes: u64) -> bool {
        let mut machine = lock(&self.driver.machine);
        let fits = bytes <= machine.free_memory() + machine.occupied;
        if fits {
            machine.occupied = bytes;
        }
        fits
    }

    /// Lets `skip` calls of the given kind (or of any kind) through, and fails the next.
    pub fn fail_after(&self, call: Option<Call>, skip: u64, failure: Failure) {
        lock(&self.driver.machine).planned = Some(PlannedFailure { call, skip, failure });
    }

    /// Calls off a failure. Returns whether it was still to come.
    pub fn cancel_failure(&self) -> bool {
        lock(&self.driver.machine).planned.take().is_some()
    }

    /// Drops every wait between streams from now on, to show that a test notices a missing one. A wait for a
    /// transfer to or from host memory still takes place, since that memory is real, but the race check ignores it too.
    pub fn ignore_waits(&self) {
        lock(&self.driver.machine).ignores_waits = true;
    }

    /// How many calls of the given kind (or of any kind) have been made.
    pub fn calls(&self, call: Option<Call>) -> u64 {
        let machine = lock(&self.driver.machine);
        machine.calls.iter().filter(|(kind, _)| call.is_none_or(|call| call == **kind)).map(|(_, count)| count).sum()
    }

    /// The faults found so far.
    pub fn faults(&self) -> Vec<Fault> {
        lock(&self.driver.machine).faults.clone()
    }

    /// What is handed out now.
    pub fn usage(&self) -> Usage {
        let machine = lock(&self.driver.machine);
        Usage {
            memory: machine.memory.used,
            on_host: machine.memory.used_on_host,
            pinned: machine.pinned.values().sum(),
            addresses: machine.memory.reserved(),
            pages: machine.memory.handles,
            mappings: machine.memory.mapping_count(),
            streams: machine.handles.len(),
            events: machine.events.len(),
        }
    }

    /// The physical bytes in the pages and chunks that `ranges` of addresses touch. No pool could give those back.
    pub fn memory_under(&self, ranges: impl IntoIterator<Item = std::ops::Range<u64>>) -> u64 {
        lock(&self.driver.machine).memory.under(ranges)
    }

    /// Whether kernels on `device` may use `address` of this device.
    pub fn is_reachable_from(&self, address: u64, device: &Device) -> bool {
        lock(&self.driver.machine).memory.is_reachable(address, device.info().ordinal)
    }
}

/// Holds a stream back until it is dropped.
#[must_use]
pub struct Stall {
    sim: Sim,
    stream: Option<order::StreamId>,
}

impl Drop for Stall {
    fn drop(&mut self) {
        let mut machine = lock(&self.sim.driver.machine);
        if let Some(stream) = self.stream {
            machine.order.queue(stream).stalled = false;
        }
        let runs_at_once = machine.config.runs_at_once;
        drop(machine);
        if runs_at_once {
            self.sim.run_all();
        }
        self.sim.driver.resumed.notify_all();
    }
}
