//! A host pool as an allocator for Rust's collections.
#![allow(unsafe_code)]

use super::HostPool;
use crate::backend::lock;
use allocator_api2::alloc::{AllocError, Allocator, Layout};
use std::ptr::NonNull;

/// Every allocation takes up a multiple of 512 bytes, so this suits arrays rather than small boxes. It blocks as
/// [`HostPool::alloc`] does.
// SAFETY: each block is kept, by what all clones share, until it is deallocated or the last clone is dropped.
unsafe impl Allocator for HostPool {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        let mut start = std::ptr::without_provenance_mut(layout.align());
        if layout.size() > 0 {
            let block = self.alloc_aligned(layout.size() as u64, layout.align() as u64).map_err(|_| AllocError)?;
            start = block.as_ptr();
            lock(&self.lent).insert(start.addr(), block);
        }
        NonNull::new(std::ptr::slice_from_raw_parts_mut(start, layout.size())).ok_or(AllocError)
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        if layout.size() > 0 && self.shared.pool.device().check_process().is_ok() {
            let block = lock(&self.lent).remove(&start.addr().get());
            drop(block);
        }
    }
}
