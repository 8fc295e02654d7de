//! The simulator as a backend: counts each call, fails it on demand, and reports misuse.

use super::contents::{self, Content};
use super::machine::{Event, Machine, Op, ruined};
use super::order::{Clock, Step};
use super::{Call, Failure, Fault, FaultKind};
use crate::backend::{
    Backend, CaptureState, HostJob, HostMemory, PageFeatures, Paging, RawEvent, RawPage, RawStream, Work, lock,
};
use crate::error::DriverErrorKind;
use crate::sync::{Condvar, Mutex, PoisonError};
use crate::{DeviceInfo, Error, Result};
use std::fs::File;

pub(super) struct Driver {
    pub info: DeviceInfo,
    pub machine: Mutex<Machine>,
    /// Signalled when a stalled stream resumes.
    pub resumed: Condvar,
}

/// Why a simulated call did not succeed.
enum Refusal {
    /// The caller is to blame.
    Fault(Fault),
    Driver(DriverErrorKind, &'static str),
}

const EXHAUSTED: Refusal = Refusal::Driver(DriverErrorKind::Exhausted, "out of memory");

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl Machine {
    fn event(&self, event: RawEvent) -> Result<Event, Fault> {
        let dead = || Fault { kind: FaultKind::Misuse, detail: format!("event {event} is dead") };
        self.events.get(&event).cloned().ok_or_else(dead)
    }

    fn clock(&self, event: RawEvent) -> Result<Clock, Fault> {
        match self.event(event)? {
            Event::At(clock) => Ok(clock),
            Event::InCapture => Err(ruined("asking about a captured event")),
        }
    }

    fn due_failure(&mut self, call: Call) -> Option<Failure> {
        if let Some(planned) = self.planned.as_mut().filter(|planned| planned.call.is_none_or(|only| only == call)) {
            match planned.skip.checked_sub(1) {
                Some(skip) => planned.skip = skip,
                None => {
                    let failure = self.planned.take()?.failure;
                    self.permanent = matches!(failure, Failure::Lost | Failure::ShutDown).then_some(failure);
                    return Some(failure);
                }
            }
        }
        self.permanent
    }
}

impl Driver {
    fn call<T>(&self, call: Call, body: impl FnOnce(&mut Machine) -> Result<T, Refusal>) -> Result<T> {
        let machine = &mut *lock(&self.machine);
        *machine.calls.entry(call).or_default() += 1;
        let result = match machine.due_failure(call) {
            None => body(machine),
            Some(Failure::OutOfMemory) => Err(EXHAUSTED),
            Some(Failure::Error) => Err(Refusal::Driver(DriverErrorKind::Other, "injected failure")),
            Some(Failure::Lost) => Err(Refusal::Driver(DriverErrorKind::Other, "the device is lost")),
            Some(Failure::ShutDown) => return Err(Error::ShutDown),
        };
        result.map_err(|refusal| match refusal {
            Refusal::Driver(kind, message) => kind.error(call.name(), 0, message),
            Refusal::Fault(fault) => {
                let error = DriverErrorKind::Other.error(call.name(), 0, &fault.detail);
                machine.faults.push(fault);
                error
            }
        })
    }

    /// Runs what `goal` needs, and sleeps while a stalled stream is in the way.
    fn block_until(&self, goal: &Clock) {
        let unreached = |machine: &mut Machine| {
            machine.run(goal);
            !machine.order.observe(goal)
        };
        drop(self.resumed.wait_while(lock(&self.machine), unreached).unwrap_or_else(PoisonError::into_inner));
    }

    fn transfer(&self, op: impl FnOnce(u64) -> Op, stream: RawStream) -> Result<u64> {
        let (ticket, goal) = self.call(Call::Work, |machine| {
            let (id, ticket) = (machine.running_stream(stream, "a blocking copy")?, machine.next_number());
            machine.submit(op(ticket), stream)?;
            Ok((ticket, machine.order.now(Some(id))))
        })?;
        self.block_until(&goal);
        Ok(ticket)
    }
}

impl Backend for Driver {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn free_memory(&self) -> Result<u64> {
        self.call(Call::Inquire, |machine| Ok(machine.free_memory()))
    }

    fn alloc_chunk(&self, len: u64) -> Result<u64> {
        self.call(Call::AllocChunk, |machine| {
            if len > machine.free_memory() || len > machine.config.largest_block {
                return Err(EXHAUSTED);
            }
            let memory = &mut machine.memory;
            let (address, page) = (memory.reserve(len), memory.create(len));
            memory.map(address, len, page, true)?;
            memory.grant(address, len, &[self.info.ordinal])?;
            memory.release(page)?;
            Ok(address)
        })
    }

    fn free_chunk(&self, address: u64) -> Result<()> {
        self.call(Call::FreeChunk, |machine| {
            if !machine.captures.is_empty() {
                return Err(ruined("freeing a chunk").into());
            }
            let len = machine.memory.chunk_len(address)?;
            machine.memory.unmap(address, len, &machine.order, &mut machine.faults)?;
            Ok(machine.memory.unreserve(address, len)?)
        })
    }

    fn share_chunks(&self, peer: u32) -> Result<()> {
        self.call(Call::GrantAccess, |machine| {
            machine.memory.chunk_peers.push(peer);
            Ok(())
        })
    }

    fn paging(&self) -> Option<&dyn Paging> {
        self.info.page_size.map(|_| self as _)
    }

    unsafe fn pin(&self, address: u64, len: u64) -> Result<()> {
        self.call(Call::Pin, |machine| match machine.pinned.insert(address, len) {
            None => Ok(()),
            Some(_) => Err(Fault { kind: FaultKind::Misuse, detail: format!("{address:#x} is pinned twice") }.into()),
        })
    }

    fn unpin(&self, address: u64) -> Result<()> {
        self.call(Call::Unpin, |machine| {
            if !machine.captures.is_empty() {
                return Err(ruined("unpinning").into());
            }
            let unknown = || Fault { kind: FaultKind::Misuse, detail: format!("{address:#x} is not pinned") };
            Ok(machine.pinned.remove(&address).map(drop).ok_or_else(unknown)?)
        })
    }

    fn create_stream(&self) -> Result<RawStream> {
        self.call(Call::CreateStream, |machine| Ok(machine.create_stream()))
    }

    fn destroy_stream(&self, stream: RawStream) -> Result<()> {
        self.call(Call::DestroyStream, |machine| Ok(machine.destroy_stream(stream)?))
    }

    fn stream_id(&self, stream: RawStream) -> Result<u64> {
        self.call(Call::Inquire, |machine| Ok(machine.running_stream(stream, "asking for a stream's id")?))
    }

    fn capture_state(&self, stream: RawStream) -> Result<CaptureState> {
        self.call(Call::Inquire, |machine| {
            let stream = machine.stream(stream)?;
            Ok(machine.order.queue(stream).capture.map_or(CaptureState::None, CaptureState::Active))
        })
    }

    fn create_event(&self) -> Result<RawEvent> {
        self.call(Call::CreateEvent, |machine| {
            let event = machine.next_number() as RawEvent;
            machine.events.insert(event, Event::At(Clock::new()));
            Ok(event)
        })
    }

    fn destroy_event(&self, event: RawEvent) -> Result<()> {
        self.call(Call::DestroyEvent, |machine| {
            machine.event(event)?;
            machine.events.remove(&event);
            Ok(())
        })
    }

    fn record(&self, event: RawEvent, stream: Option<RawStream>) -> Result<()> {
        if stream.is_none() && !lock(&self.machine).config.has_fence_on_all_streams {
            return Err(Error::Unsupported("this device has no fence on all streams".into()));
        }
        self.call(Call::Record, |machine| {
            machine.event(event)?;
            let stream = stream.map(|handle| machine.stream(handle)).transpose()?;
            if stream.is_none() && !machine.captures.is_empty() {
                return Err(ruined("fencing all streams").into());
            }
            let capture = stream.and_then(|stream| machine.order.queue(stream).capture);
            let point = capture.map_or_else(|| Event::At(machine.order.now(stream)), |_| Event::InCapture);
            machine.events.insert(event, point);
            Ok(())
        })
    }

    fn wait_for_all_streams(&self) -> Result<()> {
        let end = |machine: &mut Machine| match machine.captures.is_empty() {
            true => Ok(machine.order.now(None)),
            false => Err(ruined("waiting for all streams").into()),
        };
        self.block_until(&self.call(Call::WaitOnHost, end)?);
        Ok(())
    }

    fn has_passed(&self, event: RawEvent) -> Result<bool> {
        self.call(Call::Poll, |machine| {
            let clock = machine.clock(event)?;
            Ok(machine.order.observe(&clock))
        })
    }

    fn wait_on_host(&self, event: RawEvent) -> Result<()> {
        self.block_until(&self.call(Call::WaitOnHost, |machine| Ok(machine.clock(event)?))?);
        Ok(())
    }

    fn wait_for_stream(&self, stream: RawStream) -> Result<()> {
        let goal = self.call(Call::WaitOnHost, |machine| {
            let stream = machine.running_stream(stream, "waiting for a stream")?;
            Ok(machine.order.now(Some(stream)))
        })?;
        self.block_until(&goal);
        Ok(())
    }

    fn wait_on_stream(&self, event: RawEvent, stream: RawStream) -> Result<()> {
        self.call(Call::WaitOnStream, |machine| {
            let stream = machine.stream(stream)?;
            match (machine.event(event)?, machine.order.queue(stream).capture) {
                (Event::At(clock), None) if machine.ignores_waits => {
                    // Host memory is real, and slices of it are lent on the strength of these waits.
                    if machine.order.has_transfers_before(&clock) {
                        machine.push(stream, Step::HiddenWait(clock));
                    }
                }
                (Event::At(clock), None) => machine.push(stream, Step::Wait(clock)),
                _ => return Err(ruined("waiting across the edge of a capture").into()),
            }
            Ok(())
        })
    }

    fn run_on_host(&self, job: HostJob, stream: RawStream) -> Result<()> {
        self.call(Call::Work, |machine| {
            let stream = machine.running_stream(stream, "a host job")?;
            machine.push(stream, Step::Host(job));
            Ok(())
        })
    }

    unsafe fn enqueue(&self, work: Work, stream: RawStream) -> Result<()> {
        self.call(Call::Work, |machine| Ok(machine.submit(work.into(), stream)?))
    }

    unsafe fn upload(&self, to: u64, from: &[u8], stream: RawStream) -> Result<()> {
        let content = Content::Bytes { data: from.into(), origin: 0 };
        self.transfer(|_| Op::Write { address: to, len: from.len() as u64, content }, stream).map(drop)
    }

    unsafe fn download(&self, to: &mut [u8], from: u64, stream: RawStream) -> Result<()> {
        let ticket = self.transfer(|ticket| Op::Read { address: from, len: to.len() as u64, ticket }, stream)?;
        let image = lock(&self.machine).downloads.remove(&ticket).unwrap_or_default();
        // SAFETY: the image is of a read as long as the slice.
        unsafe { contents::copy_out(&image, to.as_mut_ptr()) };
        Ok(())
    }
}

impl Paging for Driver {
    fn features(&self) -> PageFeatures {
        PageFeatures { exportable: cfg!(unix), rdma: true }
    }

    fn reserve_addresses(&self, len: u64) -> Result<u64> {
        self.call(Call::ReserveAddresses, |machine| {
            let room = machine.config.address_space.saturating_sub(machine.memory.reserved());
            if len > machine.config.largest_reservation.min(room) {
                Err(EXHAUSTED)
            } else {
                Ok(machine.memory.reserve(len))
            }
        })
    }

    fn free_addresses(&self, address: u64, len: u64) -> Result<()> {
        self.call(Call::FreeAddresses, |machine| Ok(machine.memory.unreserve(address, len)?))
    }

    fn create_page(&self, len: u64, features: PageFeatures) -> Result<RawPage> {
        self.call(Call::CreatePage, |machine| {
            if len == 0 || self.info.page_size.is_none_or(|size| !len.is_multiple_of(size)) {
                return Err(Fault { kind: FaultKind::Misuse, detail: format!("{len} bytes is not a page size") }.into());
            }
            if features.rdma && machine.config.refuses_rdma {
                return Err(Refusal::Driver(DriverErrorKind::Refused, "invalid device"));
            }
            if len > machine.free_memory() { Err(EXHAUSTED) } else { Ok(machine.memory.create(len)) }
        })
    }

    fn host_memory(&self) -> Option<HostMemory> {
        let machine = lock(&self.machine);
        let total = machine.config.host_memory?;
        Some(HostMemory { total, available: total.saturating_sub(machine.memory.used_on_host) })
    }

    fn create_host_page(&self, len: u64) -> Result<RawPage> {
        self.call(Call::CreatePage, |machine| {
            let fits = machine.memory.used_on_host.saturating_add(len) <= machine.config.host_memory.unwrap_or(0);
            if fits { Ok(machine.memory.create_in(len, true)) } else { Err(EXHAUSTED) }
        })
    }

    fn release_page(&self, page: RawPage) -> Result<()> {
        self.call(Call::ReleasePage, |machine| Ok(machine.memory.release(page)?))
    }

    fn map(&self, address: u64, len: u64, page: RawPage) -> Result<()> {
        self.call(Call::Map, |machine| Ok(machine.memory.map(address, len, page, false)?))
    }

    fn grant_access(&self, address: u64, len: u64, peers: &[u32]) -> Result<()> {
        let devices = [peers, &[self.info.ordinal]].concat();
        self.call(Call::GrantAccess, |machine| Ok(machine.memory.grant(address, len, &devices)?))
    }

    fn unmap(&self, address: u64, len: u64) -> Result<()> {
        self.call(Call::Unmap, |machine| Ok(machine.memory.unmap(address, len, &machine.order, &mut machine.faults)?))
    }

    fn export_page(&self, page: RawPage) -> Result<File> {
        self.call(Call::Share, |machine| {
            let file = File::open("/dev/null").map_err(|_| Refusal::Driver(DriverErrorKind::Other, "no descriptor"))?;
            machine.exports.insert(number_of(&file), page);
            Ok(file)
        })
    }

    fn import_page(&self, descriptor: &File) -> Result<RawPage> {
        self.call(Call::Share, |machine| {
            let unknown = Refusal::Driver(DriverErrorKind::Refused, "not an exported page");
            let page = *machine.exports.get(&number_of(descriptor)).ok_or(unknown)?;
            machine.memory.open(page)?;
            Ok(page)
        })
    }
}

#[cfg(unix)]
fn number_of(file: &File) -> i32 {
    std::os::fd::AsRawFd::as_raw_fd(file)
}

#[cfg(not(unix))]
fn number_of(_file: &File) -> i32 {
    0
}
