//! Host memory from the system allocator, where memory checkers can see it.

use crate::size::MIB;
use std::alloc::Layout;

pub(super) const ALIGNMENT: u64 = 512;
const HUGE_PAGE: u64 = 2 * MIB;

pub(in crate::backend) struct Allocation {
    address: usize,
    layout: Layout,
}

impl Allocation {
    pub fn new(len: u64) -> Option<Self> {
        let alignment = if len >= HUGE_PAGE { HUGE_PAGE } else { ALIGNMENT };
        let layout = Layout::from_size_align(usize::try_from(len.max(1)).ok()?, alignment as usize).ok()?;
        // SAFETY: the layout's size is not zero.
        let pointer = unsafe { std::alloc::alloc(layout) };
        if pointer.is_null() {
            return None;
        }
        #[cfg(target_os = "linux")]
        if len >= HUGE_PAGE {
            // SAFETY: the range is ours, and the advice changes no contents. It is fine for it to be refused.
            unsafe { libc::madvise(pointer.cast(), (len - len % HUGE_PAGE) as usize, libc::MADV_HUGEPAGE) };
        }
        Some(Self { address: pointer.expose_provenance(), layout })
    }

    pub fn address(&self) -> u64 {
        self.address as u64
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: this is the pointer and layout that `new` allocated.
        unsafe { std::alloc::dealloc(pointer(self.address()), self.layout) };
    }
}

pub(in crate::backend) fn pointer(address: u64) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}
