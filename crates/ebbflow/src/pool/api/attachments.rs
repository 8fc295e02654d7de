//! Where the crate's higher layers attach to a pool: recordings, host pools, synced buffers, offloaders
//! and the runtime.

use super::Pool;
use crate::backend::stream::StreamKey;
use crate::pool::books::{MAIN_ARENA, Settings};
use crate::pool::engine::{Holdback, Mark, MoveLock, Observer, Reclaimer, Spares, Wanted};
use crate::pool::pack::{self, Movable, MoveBudget};
use crate::pool::share::{Export, Whereabouts};
use crate::sync::{Arc, Weak};
use crate::{Block, Device, Result, Stream};

impl Pool {
    /// Shows `observer` the requests from now on, for as long as it lives. If `adopt` is set, the pool keeps it alive.
    #[cfg_attr(not(feature = "trace"), allow(dead_code))]
    pub(crate) fn observe(&self, observer: Arc<dyn Observer>, adopt: bool) -> Result<()> {
        self.engine().map(|engine| engine.observe(observer, adopt))
    }

    pub(crate) fn set_holdback(&self, holdback: Weak<dyn Holdback>) -> Result<()> {
        self.engine().map(|engine| engine.hooks().set_holdback(holdback))
    }

    pub(crate) fn set_spares(&self, spares: Weak<dyn Spares>) -> Result<()> {
        self.engine().map(|engine| engine.hooks().set_spares(spares))
    }

    /// Whether blocks may be moved to host pages. A recording or debug mode would take the moves for the program's own.
    pub(crate) fn can_offload(&self) -> bool {
        let can = |settings: &Settings| settings.overflows() && settings.spills;
        self.engine().is_ok_and(|engine| can(engine.settings()) && !engine.hooks().sees_requests())
    }

    /// Has the pool grow in large pages however full it is, or ends that. Returns their size.
    pub(crate) fn prefer_large_pages(&self, prefers: bool) -> Result<u64> {
        let mut books = self.engine()?.lock();
        books.prefer_large_pages(prefers);
        Ok(books.largest_page())
    }

    /// Blocks the host until the work on freed blocks is done. Returns how many bytes went.
    pub(crate) fn release_small_pages(&self) -> Result<u64> {
        self.engine()?.release_small_pages()
    }

    /// Live bytes that have the device's memory behind them.
    pub(crate) fn resident_bytes(&self) -> u64 {
        self.engine().map_or(0, |engine| engine.lock().resident_live())
    }

    /// In page mode too, once addresses have run out.
    pub(crate) fn has_chunks(&self) -> bool {
        self.engine().is_ok_and(|engine| engine.lock().has_chunks())
    }

    pub(crate) fn pages_remapped(&self) -> u64 {
        self.engine().map_or(0, |engine| engine.lock().account().counts().pages_remapped)
    }

    /// Like [`Pool::alloc`], or with no stream [`Pool::alloc_idle`], in the main arena whatever the routes say.
    pub(crate) fn alloc_unrouted(&self, bytes: u64, stream: Option<&Stream>) -> Result<Block> {
        self.engine()?.alloc(Wanted { arena: Some(MAIN_ARENA), ..Wanted::new(bytes, stream) })
    }

    /// A block that is wholly on the device, unless that would take relief.
    pub(crate) fn alloc_on_device(&self, bytes: u64, stream: &Stream) -> Result<Option<Block>> {
        match self.try_hit(bytes, stream.key(), stream.lane_hint()) {
            None => self.engine()?.miss(&Wanted::new(bytes, Some(stream)))?.serve_on_device(),
            hit => Ok(hit),
        }
    }

    /// The same, or one that is wholly on host pages, for a second copy of a block of the main arena. It does not count
    /// as live.
    pub(crate) fn alloc_copy(&self, bytes: u64, stream: &Stream, is_on_host: bool) -> Result<Option<Block>> {
        let wanted = Wanted { arena: Some(MAIN_ARENA), ..Wanted::new(bytes, Some(stream)) };
        let miss = self.engine()?.miss(&wanted)?.uncounted();
        if is_on_host { miss.serve_on_host() } else { miss.serve_on_device() }
    }

    /// Has each fence on all streams cover `device` too.
    pub(crate) fn add_user(&self, device: &Device) -> Result<()> {
        self.engine().map(|engine| engine.add_user(device))
    }

    /// The pool's reclaimer, which `make` gives if there is none yet.
    pub(crate) fn reclaimer<R: Reclaimer>(&self, make: impl FnOnce() -> R) -> Result<Arc<R>> {
        self.engine()?.hooks().reclaimer_or(make)
    }

    pub(crate) fn peek_at_stream(&self, raw: usize) -> Option<StreamKey> {
        self.engine().ok()?.device().peek_at_stream(raw)
    }

    /// The half of [`Block::mark_used_on`](crate::Block::mark_used_on) that may call the driver.
    pub(crate) fn mark_for(&self, stream: &Stream) -> Result<Mark> {
        self.engine()?.mark_for(stream)
    }

    /// The half of [`Block::export`](crate::Block::export) that takes the pool's lock.
    pub(crate) fn export(&self, block: Whereabouts) -> Result<Export<'static>> {
        block.export(self.engine()?)
    }

    pub(crate) fn lock_moves(&self) -> Result<MoveLock<'_>> {
        Ok(self.engine()?.hooks().lock_moves())
    }

    /// Packs `blocks` in the order of `stream`, which is kept alive and gets the memory that is left. Does not wait.
    pub(crate) fn pack(&self, blocks: &mut impl Movable, stream: &Stream, budget: &mut MoveBudget) -> Result<()> {
        pack::pack(self.engine()?, blocks, stream, budget)
    }

    /// Waits for the work on freed blocks, and releases what is then wholly free beyond the reserve.
    pub(crate) fn release_spare(&self) -> Result<u64> {
        let engine = self.engine()?;
        engine.wait_for_all_frees()?;
        engine.release_spare()
    }

    /// For work that the program has not asked for: see `Engine::refuse_unannounced_capture`.
    pub(crate) fn refuse_unannounced_capture(&self) -> Result<()> {
        self.engine()?.refuse_unannounced_capture()
    }
}
