//! Takes unguarded sides off a device that is short of memory, and the hints that steer it.

use super::forecast::Hint;
use super::residents::{Residents, Unguarded};
use super::uses::Frontier;
use super::{Synced, waiting};
use crate::pool::ToSpill;
use crate::{Error, Pool, Result, Stream};
use bytemuck::Pod;
use std::cmp::Reverse;

/// Choosing looks at every buffer, so each time up to this fraction of their bytes goes.
const BATCH: u64 = 128;

/// Hints for programs whose buffers do not all fit on the device. They change when data moves, never its values,
/// and last until the next device guard.
impl<T: Pod> Synced<T> {
    /// Starts bringing all values into `pool`, on a stream of the pool's own so that it overlaps other work, and
    /// puts this buffer last in line to be spilled. Blocks and fails as [`Synced::prefetch_to_device`] does.
    pub fn hint_needed_soon(&self, pool: &Pool) -> Result<()> {
        self.prefetch_to_device(.., pool, Residents::of(pool, false)?.inbound()?)
    }

    /// Puts this buffer first in line to be spilled, and starts writing back what only a device has, so that
    /// spilling it will cost nothing. It stays where it is until the room is needed. Blocks the host only to
    /// allocate the host's side, or for another device.
    pub fn hint_not_needed(&self) -> Result<()> {
        waiting(|| {
            let mut state = self.lock()?;
            state.forecast.hint = Hint::Later;
            for side in 0..state.sides.len() {
                let pool = state.sides[side].memory.pool().cloned();
                if let Some(pool) = pool.filter(|_| state.leases.is_empty()) {
                    state.write_back(side, Residents::of(&pool, false)?.outbound()?)?;
                }
            }
            Ok(())
        })
    }
}

impl Residents {
    /// Frees the sides that will be needed last, unless all of them together would not be enough.
    pub fn evict(&self, shortage: ToSpill, heir: Option<&Stream>) -> Result<bool> {
        let (buffers, now) = (self.all(), self.clock.now());
        let weigh = |buffer| {
            let mut each = self.unguarded(buffer)?;
            let bytes = each.side().memory.spillable_bytes()?;
            Some((Reverse(each.state.forecast.rank(&self.clock, now)), bytes, buffer))
        };
        let mut ranked: Vec<_> = buffers.iter().filter_map(weigh).collect();
        let total: u64 = ranked.iter().map(|(_, bytes, _)| bytes).sum();
        if total < shortage.least {
            return Ok(false);
        }
        ranked.sort_by_key(|(rank, ..)| *rank);
        let mut freed = 0;
        for (Reverse((hint, _)), bytes, buffer) in ranked {
            if freed >= shortage.wanted && (freed + bytes > total / BATCH || hint == Hint::Soon) {
                break;
            }
            match self.unguarded(buffer).map(|each| self.evict_one(each, heir)) {
                Some(Ok(())) => freed += bytes,
                // It is in use after all, or the host has no room for it, or it waits for another device.
                None | Some(Err(Error::OutOfMemory(_) | Error::WouldBlock(_) | Error::Capturing(_))) => {}
                Some(Err(error)) => return Err(error),
            }
        }
        Ok(freed > 0)
    }

    fn evict_one(&self, mut each: Unguarded<'_>, heir: Option<&Stream>) -> Result<()> {
        each.state.write_back(each.side, self.outbound()?)?;
        // A plain free would wait for all that its streams have queued since, and the transfers would not overlap it.
        if let Some(heir) = heir.filter(|heir| !heir.is_borrowed()) {
            let mut uses = Frontier::default();
            uses.extend(each.side().last_uses()?);
            uses.hold_back(heir)?;
            each.side().memory.with_block(|block| block.hand_over(heir));
        }
        each.state.moved.spills += 1;
        let side = each.state.sides.remove(each.side);
        each.state.retire(side);
        Ok(())
    }
}
