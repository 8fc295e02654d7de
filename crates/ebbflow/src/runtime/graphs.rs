//! The memory of graphs whose makers know nothing of the pool. Each has an arena for as long as the driver keeps it.

use super::library::Library;
use super::raw_pool::RawPool;
use super::unforked::Unforked;
use crate::sync::{Arc, SpinLock, process_wide};
use crate::{Arena, Block, Capture, Device, Error, Pool, Result, Stream};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

/// What a graph's launches may use.
struct Graph {
    arena: Arena,
    /// The device, if the arena is the pool's own and has no tag, so that a later capture there may have it.
    spare_on: Option<Device>,
    /// Older blocks that were freed during the capture, and perhaps during others too.
    inputs: Vec<Arc<Block>>,
    is_gone: Arc<AtomicBool>,
}

struct UnderWay {
    number: u32,
    witness: Stream,
    _capture: Capture,
    graph: Graph,
}

#[derive(Default)]
struct Graphs {
    under_way: Vec<UnderWay>,
    captured: Vec<Graph>,
}

process_wide!(GRAPHS: Unforked<SpinLock<Graphs>> = Unforked::new());
static CAPTURES_FOLLOWED: AtomicU32 = AtomicU32::new(0);
static ANY_UNDER_WAY: AtomicBool = AtomicBool::new(false);
static ANY_GONE: AtomicBool = AtomicBool::new(false);

/// A capture that the pool has been told of. Dropping it takes that back.
pub struct Announcement {
    capture: Capture,
    arena: Arena,
    /// Our own stream in the capture. The program may destroy any of its own without telling us.
    witness: Stream,
}

impl Announcement {
    /// For a capture that is about to begin on the device of `pool`, which `arena` is of. Blocks as
    /// [`Arena::begin_capture`] does.
    pub fn new(pool: &Pool, arena: Arena) -> Result<Self> {
        Self::with_witness(arena, pool.device().create_stream()?)
    }

    fn with_witness(arena: Arena, witness: Stream) -> Result<Self> {
        Ok(Self { capture: arena.begin_capture(Some(&witness))?, arena, witness })
    }

    /// For once the capture has begun on `stream`. The announcement then ends with it. Does not block.
    pub fn follow(self, stream: &Stream) -> Result<()> {
        self.witness.join_capture(stream)?;
        self.tie_to_graph(None)
    }

    fn tie_to_graph(self, spare_on: Option<Device>) -> Result<()> {
        let Self { capture, arena, witness } = self;
        let graphs = GRAPHS.get()?.unwrap_or_else(|| GRAPHS.set(SpinLock::new(Graphs::default())));
        let is_gone = Arc::new(AtomicBool::new(false));
        let graph = Graph { arena, spare_on, inputs: Vec::new(), is_gone: is_gone.clone() };
        witness.run_after_graph(move || {
            is_gone.store(true, SeqCst);
            ANY_GONE.store(true, SeqCst);
        })?;
        capture.end_with(&witness);
        let mut graphs = graphs.lock();
        let number = CAPTURES_FOLLOWED.fetch_add(1, SeqCst);
        graphs.under_way.push(UnderWay { number, witness, _capture: capture, graph });
        ANY_UNDER_WAY.store(true, SeqCst);
        Ok(())
    }
}

/// Calls `alloc`, and again if `stream` turns out to be in a capture, which is followed from then on.
pub(super) fn following(
    pool: &Pool,
    library: Library,
    stream: &Stream,
    alloc: impl Fn() -> Result<Block>,
) -> Result<Block> {
    match alloc() {
        Err(Error::Capturing(_)) if stream.is_capturing()? => follow_late(pool, library, stream).and_then(|()| alloc()),
        result => result,
    }
}

fn follow_late(pool: &Pool, library: Library, stream: &Stream) -> Result<()> {
    // Announcing fences earlier frees, but the pool sees that a strict stream is capturing, and spares the capture.
    let witness = pool.device().create_stream()?.strict(library.number());
    witness.join_capture(stream)?;
    let device = (!RawPool::may_be_tagged()).then(|| pool.device().clone());
    let arena = device.as_ref().and_then(take_spare_arena).map_or_else(|| pool.arena(), Ok)?;
    Announcement::with_witness(arena, witness)?.tie_to_graph(device)
}

/// That of a graph which is gone. A program that allocates only in captures gives no chance to free it.
fn take_spare_arena(device: &Device) -> Option<Arena> {
    let is_spare = |graph: &mut Graph| graph.spare_on.as_ref() == Some(device) && graph.is_gone.load(SeqCst);
    let spare = GRAPHS.own()?.lock().captured.extract_if(.., is_spare).next();
    spare.map(|graph| graph.arena)
}

/// Tells which captures begin later than now.
#[inline(always)]
pub(super) fn now() -> u32 {
    CAPTURES_FOLLOWED.load(SeqCst)
}

/// Whether a capture that began after `born` may be under way.
#[inline(always)]
pub(super) fn may_use(born: u32) -> bool {
    born != now() && ANY_UNDER_WAY.load(SeqCst)
}

/// Frees a block that was allocated at `born`, or leaves that to the graphs whose capture has begun since and is
/// still under way: they may have recorded its address.
pub(super) fn free(mut block: Block, born: u32) {
    if !may_use(born) {
        return;
    }
    // A free may come from a collector, in a capture that is not yet known.
    catch_up_unless(|| true);
    if !may_use(born) {
        return;
    }
    block.let_go_of_marks();
    let (Some(graphs), block) = (GRAPHS.own(), Arc::new(block)) else { return };
    for capture in graphs.lock().under_way.iter_mut().filter(|capture| capture.number >= born) {
        capture.graph.inputs.push(block.clone());
    }
}

/// Takes back the announcements of captures that have ended, and frees the memory of graphs that are gone. May block.
#[inline]
pub fn catch_up() {
    catch_up_unless(|| false);
}

/// The same, but keeps the graphs' memory if the caller `may_be_capturing`: freeing it fences all streams.
#[inline(always)]
pub(super) fn catch_up_unless(may_be_capturing: impl Fn() -> bool) {
    if is_behind() {
        GRAPHS.own().into_iter().for_each(|graphs| look(graphs, &may_be_capturing));
    }
}

/// Whether [`catch_up`] may have anything to do.
#[inline(always)]
pub(super) fn is_behind() -> bool {
    ANY_UNDER_WAY.load(SeqCst) || ANY_GONE.load(SeqCst)
}

#[cold]
fn look(graphs: &SpinLock<Graphs>, may_be_capturing: &dyn Fn() -> bool) {
    // In this order, because no memory goes back during a capture.
    if ANY_UNDER_WAY.load(SeqCst) {
        end_announcements(graphs);
    }
    if ANY_GONE.load(SeqCst) && !may_be_capturing() && ANY_GONE.swap(false, SeqCst) {
        let gone: Vec<Graph> = graphs.lock().captured.extract_if(.., |graph| graph.is_gone.load(SeqCst)).collect();
        drop(gone);
    }
}

fn end_announcements(graphs: &SpinLock<Graphs>) {
    let mut ended: Vec<_> = graphs.lock().under_way.iter().map(|each| (each.number, each.witness.clone())).collect();
    // If the driver does not answer, the next call asks again.
    ended.retain(|(_, witness)| matches!(witness.is_capturing(), Ok(false)));
    let mut locked = graphs.lock();
    let Graphs { under_way, captured } = &mut *locked;
    let mut announcements = Vec::new();
    for each in under_way.extract_if(.., |each| ended.iter().any(|(number, _)| *number == each.number)) {
        // It may have gone while it still counted as under way.
        ANY_GONE.fetch_or(each.graph.is_gone.load(SeqCst), SeqCst);
        announcements.push((each._capture, each.witness));
        captured.push(each.graph);
    }
    ANY_UNDER_WAY.store(!under_way.is_empty(), SeqCst);
    drop(locked);
    drop(announcements);
}
