//! The functions that PyTorch's allocator calls. `python/ebbflow/_torch/table.h` declares the same table.
//!
//! Every pointer is one that the table returned and that has not been given back, or points to the caller's
//! output. Every stream is valid during the call.

use crate::pinned;
use crate::runtime::{self, Counted, Gpu, Library};
use crate::sharing::{self, Offer, Received};
use ebbflow::{Amount, Arena, Block, Capture, Export, HostBlock, Result, Stream};
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

const OK: c_int = 0;
const OUT_OF_MEMORY: c_int = 1;
const FAILED: c_int = 2;

pub struct Lease {
    /// Borrows from `block`, so it comes first and is dropped first.
    offer: Option<Offer>,
    block: Block,
    gpu: &'static Gpu,
    /// Streams of other GPUs that use the block, each with whether it lasts.
    foreign_users: Vec<(bool, Stream)>,
    _counted: Counted,
}

impl Drop for Lease {
    fn drop(&mut self) {
        for (lasting, stream) in &self.foreign_users {
            // If the other device cannot be waited for, it is lost, and so is its work on the block.
            let _ = if *lasting { stream.synchronize() } else { stream.device().synchronize() };
        }
    }
}

#[repr(C)]
pub struct Request {
    device: u32,
    /// Whether the stream is one of PyTorch's own, which are never destroyed.
    lasting: bool,
    stream: usize,
    bytes: u64,
    /// Null for the main one.
    arena: *const Arena,
    /// Zero for anywhere.
    address: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct Figures {
    held: u64,
    peak_held: u64,
    /// The limit, or else the device's memory.
    capacity: u64,
    total: u64,
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Runs `call`, and keeps the message of an error or a panic for `last_error`.
#[inline]
fn guarded(call: impl FnOnce() -> Result<()>) -> c_int {
    let (status, message) = match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => return OK,
        Ok(Err(ebbflow::Error::OutOfMemory(report))) => (OUT_OF_MEMORY, report.to_string()),
        Ok(Err(error)) => {
            (if crate::is_out_of_memory(&error) { OUT_OF_MEMORY } else { FAILED }, crate::describe(&error))
        }
        Err(_) => (FAILED, "an internal error, printed above".into()),
    };
    // A thread that is exiting has nowhere to keep it.
    let _ = MESSAGE.try_with(|slot| slot.replace(CString::new(message).unwrap_or_default()));
    status
}

extern "C" fn last_error() -> *const c_char {
    MESSAGE.try_with(|slot| slot.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

extern "C" fn alloc(request: &Request, lease: &mut Option<Box<Lease>>, address: &mut u64) -> c_int {
    guarded(|| {
        let gpu = Gpu::for_allocating(request.device)?;
        // SAFETY: see the module's rule. A borrowed stream is not used after this call.
        let (stream, arena) =
            unsafe { (gpu.strict_stream(Library::Torch, request.stream, request.lasting), request.arena.as_ref()) };
        let block = match (arena, request.address) {
            (None, _) => gpu.pool.alloc(request.bytes, &stream),
            (Some(arena), 0) => arena.alloc(request.bytes, &stream),
            (Some(arena), address) => arena.alloc_at(address, request.bytes, &stream),
        }?;
        *address = block.address();
        *lease = Some(Box::new(Lease {
            offer: None,
            foreign_users: Vec::new(),
            _counted: gpu.count(Library::Torch, &block),
            block,
            gpu,
        }));
        Ok(())
    })
}

/// Gives back anything that the table returned in a box.
extern "C" fn dispose<T>(thing: Option<Box<T>>) {
    guarded(|| {
        drop(thing);
        Ok(())
    });
}

extern "C" fn mark(lease: &mut Lease, device: u32, stream: usize, lasting: bool) -> c_int {
    guarded(|| {
        let gpu = Gpu::get(device)?;
        // SAFETY: see the module's rule. Marking does not keep a borrowed handle.
        let stream = unsafe { gpu.stream(stream, lasting) };
        if std::ptr::eq(gpu, lease.gpu) {
            return lease.block.mark_used_on(&stream);
        }
        // A pool fences only its own device's streams, so this one is waited for at the free.
        if lease.foreign_users.iter().all(|(_, user)| user.raw() != stream.raw() || user.device() != stream.device()) {
            lease.foreign_users.push((lasting, stream));
        }
        Ok(())
    })
}

/// Opens no pool: an open one is fenced by other calls, which makes a context on its GPU.
extern "C" fn figures(device: u32, figures: &mut Figures) -> c_int {
    *figures = Figures::default();
    guarded(|| {
        let Some(Gpu { pool, .. }) = Gpu::if_open(device) else { return Ok(()) };
        let stats = pool.stats();
        let total = pool.device().info().total_memory;
        let capacity = stats.limit.unwrap_or(total);
        *figures = Figures { held: stats.held_bytes, peak_held: stats.peak_held_bytes, capacity, total };
        Ok(())
    })
}

extern "C" fn available(device: u32, bytes: &mut u64) -> c_int {
    guarded(|| Gpu::get(device)?.pool.available_bytes().map(|available| *bytes = available))
}

extern "C" fn reset_peaks(device: u32) -> c_int {
    guarded(|| {
        Gpu::if_open(device).into_iter().for_each(Gpu::reset_peaks);
        Ok(())
    })
}

extern "C" fn trim() -> c_int {
    guarded(|| {
        crate::graphs::catch_up();
        runtime::open_gpus().try_for_each(|gpu| gpu.pool.trim().map(drop))
    })
}

/// Gives back the free memory of dropped arenas, and no other. Blocks the host until the work on it is done.
extern "C" fn trim_dropped(device: u32) -> c_int {
    guarded(|| Gpu::get(device)?.pool.trim_dropped_arenas().map(drop))
}

extern "C" fn set_fraction(device: u32, fraction: f64) -> c_int {
    let cap = (fraction != 1.0).then_some(Amount::Percent(fraction * 100.0));
    guarded(|| runtime::set_cap(Some(Library::Torch), cap, Some(device)))
}

extern "C" fn fraction(device: u32, fraction: &mut f64) -> c_int {
    guarded(|| Gpu::get(device).map(|gpu| *fraction = gpu.share_of(Some(Library::Torch))))
}

extern "C" fn grant_peer(device: u32, peer: u32) -> c_int {
    guarded(|| {
        let (pool, peer) = (&Gpu::get(device)?.pool, Gpu::get(peer)?.pool.device());
        pool.grant_peer_access(peer)?;
        sharing::grant_peer_access(pool.device(), peer)
    })
}

extern "C" fn new_arena(device: u32, out: &mut Option<Box<Arena>>) -> c_int {
    guarded(|| {
        let arena = Gpu::for_allocating(device)?.pool.arena()?;
        arena.freeze().map(|()| *out = Some(Box::new(arena)))
    })
}

extern "C" fn arena_held(arena: &Arena) -> u64 {
    arena.held_bytes()
}

extern "C" fn begin_capture(arena: &Arena, out: &mut Option<Box<Capture>>) -> c_int {
    guarded(|| arena.begin_capture(None).map(|capture| *out = Some(Box::new(capture))))
}

/// The handle's bytes last as long as the lease.
extern "C" fn share(lease: &mut Lease, handle: &mut *const u8, len: &mut usize, offset: &mut u64) -> c_int {
    guarded(|| {
        let offer = match lease.offer.take() {
            Some(offer) => offer,
            // SAFETY: the lifetime only says that the block must outlive the export, which the lease sees to.
            None => Offer::new(unsafe { std::mem::transmute::<Export<'_>, Export<'static>>(lease.block.export()?) })?,
        };
        let offer = lease.offer.insert(offer);
        (*handle, *len, *offset) = (offer.handle.as_ptr(), offer.handle.len(), offer.offset);
        Ok(())
    })
}

extern "C" fn import(
    device: u32,
    handle: *const u8,
    len: usize,
    out: &mut Option<Box<Received>>,
    address: &mut u64,
) -> c_int {
    guarded(|| {
        // SAFETY: the caller passes a string's data and length.
        let handle = unsafe { std::slice::from_raw_parts(handle, len) };
        let import = sharing::open(Gpu::get(device)?.pool.device(), handle)?;
        *address = import.address;
        *out = Some(Box::new(import));
        Ok(())
    })
}

extern "C" fn pin(device: u32, bytes: u64, out: &mut Option<Box<HostBlock>>, address: &mut *mut u8) -> c_int {
    guarded(|| {
        let block = pinned::pool_for(Library::Torch, Some(device))?.alloc(bytes)?;
        *address = block.as_ptr();
        *out = Some(Box::new(block));
        Ok(())
    })
}

/// Keeps a pinned block from being reused before the work now on `stream` is done.
extern "C" fn hold_pinned(block: &mut HostBlock, device: u32, stream: usize, lasting: bool) -> c_int {
    // SAFETY: see the module's rule.
    guarded(|| unsafe { Gpu::get(device)?.stream(stream, lasting) }.fence().map(|fence| block.hold_until(fence)))
}

extern "C" fn hold_pinned_for_device(block: &mut HostBlock, device: u32) -> c_int {
    guarded(|| Gpu::get(device)?.pool.device().fence().map(|fence| block.hold_until(fence)))
}

extern "C" fn pinned_held() -> u64 {
    pinned::open_pool().map_or(0, |pool| pool.stats().held_bytes)
}

extern "C" fn trim_pinned() -> c_int {
    guarded(|| pinned::open_pool().map_or(Ok(()), |pool| pool.trim().map(drop)))
}

#[repr(C)]
pub struct Table {
    size: usize,
    last_error: extern "C" fn() -> *const c_char,
    alloc: extern "C" fn(&Request, &mut Option<Box<Lease>>, &mut u64) -> c_int,
    free: extern "C" fn(Option<Box<Lease>>),
    mark: extern "C" fn(&mut Lease, u32, usize, bool) -> c_int,
    figures: extern "C" fn(u32, &mut Figures) -> c_int,
    available: extern "C" fn(u32, &mut u64) -> c_int,
    reset_peaks: extern "C" fn(u32) -> c_int,
    trim: extern "C" fn() -> c_int,
    trim_dropped: extern "C" fn(u32) -> c_int,
    set_fraction: extern "C" fn(u32, f64) -> c_int,
    fraction: extern "C" fn(u32, &mut f64) -> c_int,
    grant_peer: extern "C" fn(u32, u32) -> c_int,
    new_arena: extern "C" fn(u32, &mut Option<Box<Arena>>) -> c_int,
    drop_arena: extern "C" fn(Option<Box<Arena>>),
    arena_held: extern "C" fn(&Arena) -> u64,
    begin_capture: extern "C" fn(&Arena, &mut Option<Box<Capture>>) -> c_int,
    end_capture: extern "C" fn(Option<Box<Capture>>),
    share: extern "C" fn(&mut Lease, &mut *const u8, &mut usize, &mut u64) -> c_int,
    import: extern "C" fn(u32, *const u8, usize, &mut Option<Box<Received>>, &mut u64) -> c_int,
    close_import: extern "C" fn(Option<Box<Received>>),
    pin: extern "C" fn(u32, u64, &mut Option<Box<HostBlock>>, &mut *mut u8) -> c_int,
    unpin: extern "C" fn(Option<Box<HostBlock>>),
    hold_pinned: extern "C" fn(&mut HostBlock, u32, usize, bool) -> c_int,
    hold_pinned_for_device: extern "C" fn(&mut HostBlock, u32) -> c_int,
    pinned_held: extern "C" fn() -> u64,
    trim_pinned: extern "C" fn() -> c_int,
}

pub static TABLE: Table = Table {
    size: size_of::<Table>(),
    last_error,
    alloc,
    free: dispose,
    mark,
    figures,
    available,
    reset_peaks,
    trim,
    trim_dropped,
    set_fraction,
    fraction,
    grant_peer,
    new_arena,
    drop_arena: dispose,
    arena_held,
    begin_capture,
    end_capture: dispose,
    share,
    import,
    close_import: dispose,
    pin,
    unpin: dispose,
    hold_pinned,
    hold_pinned_for_device,
    pinned_held,
    trim_pinned,
};
