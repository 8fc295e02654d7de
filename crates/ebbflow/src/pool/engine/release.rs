//! Gives idle memory and unused addresses back to the driver.

use super::Engine;
use crate::Result;
use crate::backend::device::Tenant;
use crate::pool::books::{ArenaId, HeapId, Heaps, Idle, MAIN_ARENA, Mode, Scope};
use crate::sync::RwLockReadGuard;

/// Proof that the remap gate is held open.
type Gate<'a> = RwLockReadGuard<'a, ()>;

impl Engine {
    /// Releases idle pages and chunks until `wanted` bytes are gone or none is left. Returns how many went.
    /// Only the release of a chunk can block the host.
    pub fn release(&self, which: Heaps, wanted: u64) -> u64 {
        self.release_memory(&self.remapping(), Idle::new(which, wanted))
    }

    /// Releases all that has turned out idle, down to the reserve. Returns how many bytes went.
    pub fn release_spare(&self) -> Result<u64> {
        self.poll(Scope::Everything)?;
        let reserve = self.lock().account().reserve();
        let released = self.release(Heaps::All, self.tally.held().saturating_sub(reserve));
        self.device.retry_leftovers().map(|()| released)
    }

    /// Releases the idle pages that are too large for the room that is left, before small blocks pin them. The pool
    /// grows back in smaller ones. Returns how many bytes went.
    pub fn release_large_pages(&self) -> u64 {
        let books = self.lock();
        let (above, spare) = (books.largest_page(), books.account().held().saturating_sub(books.account().reserve()));
        drop(books);
        self.release_memory(&self.remapping(), Idle { above, with_chunks: false, ..Idle::new(Heaps::All, spare) })
    }

    /// The opposite, after waiting for the work on freed blocks: the pool grows back in the largest that it would use.
    pub fn release_small_pages(&self) -> Result<u64> {
        self.wait_for_frees()?;
        let (below, heaps) = (self.lock().largest_page() / 2, Heaps::Only(MAIN_ARENA));
        Ok(self.release_memory(&self.remapping(), Idle { below, with_chunks: false, ..Idle::new(heaps, u64::MAX) }))
    }

    /// Like `release`, for the host pages of all arenas but one.
    pub(super) fn release_on_host(&self, except: ArenaId, wanted: u64) -> u64 {
        let idle = Idle::new(Heaps::Except(HeapId::overflow(except)), wanted);
        self.release_memory(&self.remapping(), Idle { is_on_host: true, ..idle })
    }

    /// Releases all that is idle in `which`, and forgets what is then unused. Returns the bytes released.
    pub fn release_all(&self, which: Heaps) -> u64 {
        self.release_everything(&self.remapping(), which, true)
    }

    /// Releases the idle memory of closed arenas, unless that would have to wait.
    pub fn release_closed(&self) {
        if let Ok(gate) = self.remap_gate.try_read() {
            self.release_everything(&gate, Heaps::Closed, self.may_spare_chunks());
        }
    }

    /// Releases what is over the idle ceiling, unless that would have to wait for another thread, as for a sleep.
    pub(super) fn release_excess(&self, excess: u64) {
        if let Ok(gate) = self.remap_gate.try_read() {
            self.release_memory(&gate, Idle { is_thorough: false, ..Idle::new(Heaps::All, excess) });
        }
    }

    /// Before growing past the budget, releases what `which` holds to no purpose, if that is much. Returns false
    /// if chunks had to stay because the device is busy.
    pub(super) fn release_before_growing(&self, which: Heaps, wanted: u64, peak_live: u64) -> Result<bool> {
        let books = self.lock();
        let spare = self.tally.held().saturating_sub(books.account().reserve());
        let least = if self.settings.mode == Mode::Off { 0 } else { self.settings.policy.worth_releasing(peak_live) };
        if spare == 0 || !books.could_release(which, least) {
            return Ok(true);
        }
        let may_exchange = books.may_exchange_chunks() || self.settings.mode == Mode::Off;
        drop(books);
        self.poll(Scope::Everything)?;
        let with_chunks = may_exchange && self.may_spare_chunks();
        self.release_memory(
            &self.remapping(),
            Idle { with_chunks, is_thorough: false, ..Idle::new(which, wanted.min(spare)) },
        );
        Ok(with_chunks || !may_exchange)
    }

    /// Whether chunks may go although nobody needs that. Freeing one waits for the device, and so for collectives.
    fn may_spare_chunks(&self) -> bool {
        let books = self.lock();
        let must_ask = books.timelines().has_met_strict() && books.has_chunks();
        drop(books);
        !must_ask || self.settings.mode == Mode::Off || self.is_quiet()
    }

    fn release_memory(&self, _: &Gate<'_>, idle: Idle) -> u64 {
        let with_chunks = idle.with_chunks && self.device.can_free_chunks();
        let (surplus, mut release) = self.lock().begin_release(Idle { with_chunks, ..idle });
        let mut released = surplus.held();
        drop(surplus);
        // Chunks go slowly. If a capture begins meanwhile the rest come back, where they would else be held and unused.
        while self.device.can_free_chunks()
            && let Some(chunk) = release.next_chunk()
        {
            released += chunk.len();
        }
        self.lock().end_release(release);
        released
    }

    fn release_everything(&self, gate: &Gate<'_>, which: Heaps, with_chunks: bool) -> u64 {
        let released = self.release_memory(gate, Idle { with_chunks, ..Idle::new(which, u64::MAX) });
        self.release_memory(gate, Idle { is_on_host: true, ..Idle::new(which, u64::MAX) });
        let addresses = self.lock().take_addresses(which);
        drop(addresses);
        self.forget_unused();
        released
    }

    /// Keeps an arena's views within bounds. Those still in use are fenced now, and go at a later call.
    pub(super) fn release_spare_views(&self, arena: ArenaId) {
        let is_due = || self.lock().has_too_many_views(arena);
        let release = || {
            let _gate = self.remapping();
            let views = self.lock().take_spare_views(arena);
            drop(views);
        };
        is_due().then(release);
        // A poll makes holes idle by the device's timing, which keeps a program that repeats itself from settling.
        // A failure here costs only addresses, and the next call that needs the driver reports it.
        if is_due() && self.poll(Scope::Everything).is_ok() {
            release();
        }
    }

    /// Unmaps every unused view and frees every empty region. Returns whether there were any.
    pub(super) fn release_addresses(&self) -> bool {
        let _gate = self.remapping();
        let addresses = self.lock().take_addresses(Heaps::All);
        addresses.has_addresses()
    }

    fn forget_unused(&self) {
        let timelines = self.lock().forget_unused();
        drop(timelines);
    }

    /// Lets go of streams that are no longer used, once there are many.
    pub(super) fn forget_unused_if_due(&self) -> Result<()> {
        let is_due = self.lock().has_many_lanes();
        if is_due {
            self.poll(Scope::Everything)?;
            self.forget_unused();
        }
        Ok(())
    }

    /// Has the device's other pools release `wanted` bytes, and returns how many they did.
    pub(super) fn ask_neighbours(&self, wanted: u64, wait: bool) -> u64 {
        let mut released = 0;
        for tenant in self.device.tenants() {
            if released < wanted && !std::ptr::addr_eq(&*tenant, self) {
                released += tenant.release_for_neighbour(wanted - released, wait);
            }
        }
        released
    }
}

impl Tenant for Engine {
    fn live(&self) -> (u64, u64) {
        let books = self.lock();
        (books.account().live(), books.account().reported_peak())
    }

    fn notice_capture(&self) {
        // Unlocking turns the quick path off.
        drop(self.lock());
    }

    fn release_for_neighbour(&self, wanted: u64, wait: bool) -> u64 {
        let held = self.tally.held();
        // If this fails, what was idle before can still go, and the asker meets the failure itself.
        let _ = if wait { self.wait_for_all_frees() } else { self.poll(Scope::Everything) };
        // Under an idle ceiling, those frees have released memory already.
        let gone = held.saturating_sub(self.tally.held());
        gone + self.release(Heaps::All, wanted.saturating_sub(gone))
    }
}
