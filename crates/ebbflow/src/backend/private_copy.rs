//! A forked child's own copy of pinned bytes. It shares those with its parent, so no slice of them can be lent.

use super::host::memory::{Allocation, pointer};
use crate::Result;
use crate::error::DriverErrorKind;

pub(crate) struct PrivateCopy {
    address: u64,
    _memory: Allocation,
}

impl PrivateCopy {
    /// Takes no lock that a thread of the parent could have held.
    ///
    /// # Safety
    /// `from` must be mapped for `len` bytes, which no thread of this process is writing.
    pub unsafe fn of(from: *const u8, len: usize, alignment: usize) -> Result<Self> {
        let refused =
            || DriverErrorKind::Exhausted.error("copying pinned memory for a forked child", 0, "out of memory");
        let memory = Allocation::new(len as u64 + alignment as u64).ok_or_else(refused)?;
        let address = memory.address().next_multiple_of(alignment as u64);
        // SAFETY: the new memory has `len` bytes from `address` on, and the caller vouches for the old.
        unsafe { pointer(address).copy_from_nonoverlapping(from, len) };
        Ok(Self { address, _memory: memory })
    }

    pub fn as_ptr(&self) -> *mut u8 {
        pointer(self.address)
    }
}
