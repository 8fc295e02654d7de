//! Guards of synced buffers whose addresses go to other libraries' arrays.

use crate::lock;
use crate::status::invalid;
use ebbflow::runtime::Gpu;
use ebbflow::{Access, DeviceGuard, HostGuard, KeepAlive, Result, Stream, Synced};
use std::ops::Range;
use std::sync::Mutex;

/// CUDA's handle for a different stream on each thread.
const PER_THREAD: usize = 2;

enum Open {
    Host { _guard: HostGuard<u8> },
    Device(Lent),
}

/// A device guard, and the other streams that its address has gone to.
struct Lent {
    guard: DeviceGuard<'static, u8>,
    to_default: bool,
    /// To a stream that may be dead by the end, or that is not the one where its owner works.
    to_unknown: bool,
}

impl Lent {
    unsafe fn share(&mut self, consumer: Option<usize>) -> Result<()> {
        let own = self.guard.stream();
        let Some(handle) = consumer else {
            self.to_unknown = true;
            return Ok(());
        };
        if own.raw() == PER_THREAD {
            // This may not be the thread that took the guard.
            self.to_unknown = true;
            return own.device().synchronize();
        }
        // SAFETY: a consumer's handle is valid during its call, and it is not kept.
        let consumer = unsafe { Stream::borrow(own.device(), handle) };
        if consumer.raw() != own.raw() {
            consumer.wait_for(&own.fence()?)?;
            *(if consumer.raw() == 0 { &mut self.to_default } else { &mut self.to_unknown }) = true;
        }
        Ok(())
    }

    fn end(self) -> Result<()> {
        let own = self.guard.stream().clone();
        if self.to_unknown {
            // Dropping a guard puts later accesses after all streams, but only if its own is borrowed.
            return if own.raw() == 0 { own.device().synchronize() } else { Ok(()) };
        }
        if self.to_default {
            own.wait_for(&own.device().default_stream().fence()?)?;
        }
        self.guard.end_on(&own)
    }
}

/// A claim on some bytes until `end`. Their memory stays allocated for as long as this lives.
pub struct Guard {
    open: Mutex<Option<Open>>,
    pub memory: KeepAlive,
}

impl Guard {
    /// The guard and its address, on `device` or with none on the host.
    ///
    /// # Safety
    /// `stream` is valid until the guard ends.
    pub unsafe fn open(
        synced: &Synced<u8>,
        access: &str,
        span: Range<usize>,
        device: Option<u32>,
        stream: usize,
    ) -> Result<(u64, Self)> {
        let access = match access {
            "read" => Access::Read,
            "write" => Access::Write,
            "overwrite" => Access::Overwrite,
            _ => return Err(invalid(format!("no access {access:?}"))),
        };
        let (address, memory, open) = if let Some(device) = device {
            let gpu = Gpu::for_allocating(device)?;
            // Borrowed even if the pool knows it as one of PyTorch's, because `Lent::end` relies on that.
            // SAFETY: passed on to the caller. A guard's drop does not use it.
            let stream = unsafe { Stream::borrow(gpu.pool.device(), stream) };
            let guard = synced.device_guard(access, span, &gpu.pool, &stream)?;
            (guard.address(), guard.keep_alive(), Open::Device(Lent { guard, to_default: false, to_unknown: false }))
        } else {
            let guard = synced.host_guard(access, span)?;
            (guard.address(), guard.keep_alive(), Open::Host { _guard: guard })
        };
        Ok((address, Self { open: Mutex::new(Some(open)), memory }))
    }

    /// Orders `consumer` with the guard. Returns false unless that is open on a device.
    ///
    /// # Safety
    /// `consumer` is valid during this call.
    pub unsafe fn share(&self, consumer: Option<usize>) -> Result<bool> {
        match &mut *lock(&self.open) {
            // SAFETY: passed on to the caller.
            Some(Open::Device(lent)) => unsafe { lent.share(consumer) }.map(|()| true),
            _ => Ok(false),
        }
    }

    pub fn end(&self) -> Result<()> {
        let open = lock(&self.open).take();
        if let Some(Open::Device(lent)) = open { lent.end() } else { Ok(()) }
    }
}
