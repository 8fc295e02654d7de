//! All that Rust and PyTorch's allocator class share. The class is compiled against [`header`].

use super::Lease;
use super::cpp::{Cpp, named, room_for, shared_struct, shared_table, structure};
use super::finding::{self, Finder, Question};
use super::offload::{self, RawHolder, RawStorage};
use crate::bridge::sharing::Received;
use ebbflow::runtime::{Operation, Use};
use ebbflow::{Arena, Capture, HostBlock};
use std::mem::{MaybeUninit, offset_of};

/// How a call went. `last_error` has the words for a failure, which are only ever shown.
#[repr(i32)]
#[derive(Clone, Copy, Debug)]
pub enum Status {
    Ok,
    OutOfMemory,
    Failed,
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct RawStream(pub usize);

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Address(pub u64);

named!(Status = "Status", RawStream = "cudaStream_t", Address = "void*", Lease = "Lease");
named!(Arena = "Arena", Capture = "Capture", Received = "Import", HostBlock = "Pinned");
named!(Operation = "Operation", Use = "Use", RawHolder = "Holder*", RawStorage = "c10::StorageImpl*");
named!(Finder = "Finder", Question<'_> = "Question");

shared_struct! {
    struct Request {
        device: u32,
        /// Whether the stream is one of PyTorch's own, which are never destroyed.
        lasting: bool,
        stream: RawStream,
        bytes: u64,
        /// Null for the main one.
        arena: *const Arena,
        /// Zero for anywhere.
        address: Address,
    }
}

shared_struct! {
    #[derive(Default)]
    struct Figures {
        held: u64,
        peak_held: u64,
        /// The limit, or else the device's memory.
        capacity: u64,
        total: u64,
    }
}

shared_struct! {
    /// How an operation starts.
    struct Start {
        device: u32,
        lasting: bool,
        may_move: bool,
        stream: RawStream,
        name: u64,
    }
}

shared_struct! {
    /// What offloading asks of PyTorch's side. The last four are a [`ebbflow::runtime::Holder`]'s.
    struct Front {
        /// An offloader has been armed, or has stood down.
        follow_pool: extern "C" fn(),
        hold: extern "C" fn(RawStorage) -> RawHolder,
        forget: extern "C" fn(RawHolder),
        open: extern "C" fn(RawHolder) -> *mut Lease,
        close: extern "C" fn(RawHolder, Address),
        watch: extern "C" fn(RawHolder) -> bool,
        unwatch: extern "C" fn(RawHolder) -> bool,
    }
}

shared_table! {
    last_error: fn() -> *const u8 = super::last_error,
    alloc: fn(&Request, &mut MaybeUninit<Lease>, &mut Address) -> Status = super::alloc,
    free: fn(&mut MaybeUninit<Lease>) -> () = super::free,
    mark: fn(&mut Lease, u32, RawStream, bool) -> Status = super::mark,
    figures: fn(u32, &mut Figures) -> Status = super::figures,
    available: fn(u32, &mut u64) -> Status = super::available,
    reset_peaks: fn(u32) -> Status = super::reset_peaks,
    trim: fn() -> Status = super::trim,
    trim_dropped: fn(u32) -> Status = super::trim_dropped,
    set_fraction: fn(u32, f64) -> Status = super::set_fraction,
    fraction: fn(u32, &mut f64) -> Status = super::fraction,
    grant_peer: fn(u32, u32) -> Status = super::grant_peer,
    new_arena: fn(u32, &mut Option<Box<Arena>>) -> Status = super::new_arena,
    drop_arena: fn(Option<Box<Arena>>) -> () = super::dispose,
    arena_held: fn(&Arena) -> u64 = super::arena_held,
    begin_capture: fn(&Arena, &mut Option<Box<Capture>>) -> Status = super::begin_capture,
    end_capture: fn(Option<Box<Capture>>) -> () = super::dispose,
    share: fn(&mut Lease, &mut *const u8, &mut usize, &mut u64) -> Status = super::share,
    import: fn(u32, *const u8, usize, &mut Option<Box<Received>>, &mut Address) -> Status = super::import,
    close_import: fn(Option<Box<Received>>) -> () = super::dispose,
    set_finder: fn(Finder) -> () = finding::set_finder,
    answer: fn(&mut Question, &mut Lease) -> () = finding::answer,
    pin: fn(u32, u64, &mut Option<Box<HostBlock>>, &mut Address) -> Status = super::pin,
    unpin: fn(Option<Box<HostBlock>>) -> () = super::dispose,
    hold_pinned: fn(&mut HostBlock, u32, RawStream, bool) -> Status = super::hold_pinned,
    hold_pinned_for_device: fn(&mut HostBlock, u32) -> Status = super::hold_pinned_for_device,
    pinned_held: fn() -> u64 = super::pinned_held,
    trim_pinned: fn() -> Status = super::trim_pinned,
    connect_offloading: fn(&'static Front) -> () = offload::connect,
    can_offload: fn() -> bool = offload::can_offload,
    is_offloading: fn() -> bool = offload::is_offloading,
    offloading: fn(u32, &mut u64, &mut u64) -> bool = offload::figures,
    follow: fn(&mut Lease, RawStream, RawStorage) -> u64 = offload::follow,
    notice_stream: fn(u32, RawStream, bool) -> () = offload::notice_stream,
    recall: fn(u32, *const Lease, bool) -> () = offload::recall,
    keep: fn(&mut Lease) -> () = offload::keep,
    begin_operation: fn(&Start, *const Use, usize, &mut Option<Box<Operation>>) -> () = offload::begin,
    add_uses: fn(&mut Operation, *const Use, usize, bool) -> () = offload::add_uses,
    alloc_for: fn(&mut Operation, &Request, &mut MaybeUninit<Lease>, &mut Address) -> Status = offload::alloc,
    end_operation: fn(Option<Box<Operation>>) -> () = super::dispose,
}

/// The C++ declarations of everything above, which `python/ebbflow/_torch/table.h` includes.
pub fn header() -> String {
    let statuses = [Status::Ok, Status::OutOfMemory, Status::Failed].map(|it| format!("k{it:?} = {}", it as i32));
    let mut text = format!("enum Status : std::int32_t {{ {} }};\n", statuses.join(", "));
    text += "struct Question;\nusing Finder = void (*)(void*, Question*);\n";
    let opaque =
        [Arena::name(), Capture::name(), Received::name(), HostBlock::name(), Operation::name(), "Holder".into()];
    text.extend(opaque.map(|it| format!("struct {it};\n")));
    let usage = [
        ("std::uint64_t id".into(), "id", offset_of!(Use, id)),
        ("bool writes".into(), "writes", offset_of!(Use, writes)),
    ];
    text.extend([room_for::<Lease>(), structure::<Use>(&usage), Request::declaration(), Figures::declaration()]);
    text.extend([Start::declaration(), Front::declaration(), Table::declaration()]);
    text
}
