//! Joins PyTorch's operators and storages to the pools' offloaders. `offload.h` is the other side, and makes these
//! calls with its lock for the device held.

use super::table::{Address, Front, RawStream, Request, Start, Status};
use super::{Lease, Users, guarded, lease_of};
use ebbflow::runtime::{self, Gpu, Library, Operation, Recall, Use};
use ebbflow::{Block, Config};
use std::mem::MaybeUninit;
use std::sync::OnceLock;

static FRONT: OnceLock<&Front> = OnceLock::new();

/// A `c10::StorageImpl*`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct RawStorage(usize);

/// What [`Front::hold`] gave.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct RawHolder(usize);

struct Holder(&'static Front, RawHolder);

impl runtime::Holder for Holder {
    fn with_block(&mut self, action: &mut dyn FnMut(&mut Block)) -> bool {
        // SAFETY: a lease stays where it is until `close`, and only the caller of the offloader has it meanwhile.
        let Some(lease) = (unsafe { (self.0.open)(self.1).as_mut() }) else { return false };
        action(&mut lease.block);
        (self.0.close)(self.1, Address(lease.block.address()));
        true
    }

    fn watch(&mut self) -> bool {
        (self.0.watch)(self.1)
    }

    fn unwatch(&mut self) -> bool {
        (self.0.unwatch)(self.1)
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        (self.0.forget)(self.1);
    }
}

pub extern "C" fn connect(front: &'static Front) {
    FRONT.get_or_init(|| front);
}

/// A block has overflowed.
#[cold]
pub fn arm(gpu: &Gpu) {
    if let Some(front) = FRONT.get().filter(|_| gpu.offloader.arm()) {
        (front.follow_pool)();
    }
}

/// Whether the settings may let tensors move. It opens no pool.
pub extern "C" fn can_offload() -> bool {
    Config::from_env().is_ok_and(|config| config.overflow.is_some() && config.spill)
}

pub extern "C" fn is_offloading() -> bool {
    runtime::open_gpus().any(|gpu| gpu.offloader.is_armed())
}

/// Zero if the block stays put.
pub extern "C" fn follow(lease: &mut Lease, RawStream(stream): RawStream, storage: RawStorage) -> u64 {
    let mut id = None;
    guarded(|| {
        let (Lease { users, block, gpu, .. }, Some(&front)) = (lease, FRONT.get()) else { return Ok(()) };
        let Users { ticket, offer: None, streams } = &mut **users.get_or_insert_default() else { return Ok(()) };
        // SAFETY: a stream that is not known to last comes back as borrowed, and the offloader does not use those.
        let stream = unsafe { gpu.strict_stream(Library::Torch, stream, false) };
        let hold = || Box::new(Holder(front, (front.hold)(storage))) as _;
        id = streams.is_empty().then(|| gpu.offloader.follow(ticket, block, &stream, hold)).flatten();
        Ok(())
    });
    id.unwrap_or(0)
}

pub extern "C" fn keep(lease: &mut Lease) {
    guarded(|| {
        lease.users.iter().filter_map(|users| users.ticket.as_ref()).for_each(|ticket| ticket.keep());
        Ok(())
    });
}

/// With no lease it recalls all. The offloader may ask for the lease again, so this keeps no reference to it.
pub extern "C" fn recall(device: u32, lease: *const Lease, makes_room: bool) {
    guarded(|| {
        let one = if makes_room { Recall::MakingRoom } else { Recall::IfAllFits };
        // SAFETY: the caller keeps the lease alive.
        let lease = unsafe { lease.as_ref() };
        let which = lease.map_or(Some(Recall::All), |lease| Some(one(lease.users.as_ref()?.ticket.as_ref()?.id())));
        Gpu::if_open(device).zip(which).inspect(|(gpu, which)| gpu.offloader.recall(*which));
        Ok(())
    });
}

pub extern "C" fn notice_stream(device: u32, RawStream(stream): RawStream, lasting: bool) {
    guarded(|| {
        // SAFETY: the stream is the current one.
        Gpu::if_open(device).inspect(|gpu| gpu.offloader.notice_stream(&unsafe { gpu.stream(stream, lasting) }));
        Ok(())
    });
}

/// Gives no operation unless the device's offloader is armed.
pub extern "C" fn begin(start: &Start, uses: *const Use, count: usize, out: &mut Option<Box<Operation>>) {
    guarded(|| {
        let Some(gpu) = Gpu::if_open(start.device).filter(|gpu| gpu.offloader.is_armed()) else { return Ok(()) };
        // SAFETY: the stream is the current one until the operation ends, and the caller passes an array.
        let (stream, uses) = unsafe { (gpu.stream(start.stream.0, start.lasting), slice(uses, count)) };
        *out = Some(Box::new(gpu.offloader.begin(start.name, &stream, uses, start.may_move)));
        FRONT.get().filter(|_| !gpu.offloader.is_armed()).inspect(|front| (front.follow_pool)());
        Ok(())
    });
}

pub extern "C" fn add_uses(operation: &mut Operation, uses: *const Use, count: usize, may_move: bool) {
    guarded(|| {
        // SAFETY: the caller passes an array.
        operation.add(unsafe { slice(uses, count) }, may_move);
        Ok(())
    });
}

unsafe fn slice<'a>(uses: *const Use, count: usize) -> &'a [Use] {
    // SAFETY: passed on to the caller. An empty array may have no address.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(uses, count) } }
}

pub extern "C" fn alloc(
    operation: &mut Operation,
    request: &Request,
    lease: &mut MaybeUninit<Lease>,
    address: &mut Address,
) -> Status {
    guarded(|| {
        let gpu = Gpu::for_allocating(request.device)?;
        // SAFETY: the stream is valid during the call, and the offloader keeps no borrowed one.
        let stream = unsafe { gpu.strict_stream(Library::Torch, request.stream.0, request.lasting) };
        let (block, ticket) = operation.alloc(request.bytes, &stream)?;
        let users = ticket.map(|ticket| Box::new(Users { ticket: Some(ticket), offer: None, streams: Vec::new() }));
        *address = Address(lease.write(lease_of(gpu, block, users)).block.address());
        Ok(())
    })
}

/// Whether the device's offloader is armed, and the bytes that it has written back and fetched.
pub extern "C" fn figures(device: u32, written_back: &mut u64, fetched: &mut u64) -> bool {
    let figures = Gpu::if_open(device).map(|gpu| gpu.offloader.stats()).unwrap_or_default();
    (*written_back, *fetched) = (figures.written_back, figures.fetched);
    figures.is_armed
}
