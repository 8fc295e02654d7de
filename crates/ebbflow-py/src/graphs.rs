//! The memory of graphs whose makers know nothing of the pool. Each has an arena for as long as the driver keeps it.

use crate::runtime::{Gpu, Library, lock};
use crate::unforked::Unforked;
use ebbflow::{Arena, Block, Capture, Result, Stream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// What a graph's launches may use.
struct Graph {
    _arena: Arena,
    /// Older blocks that were freed during the capture, and perhaps during others too.
    inputs: Vec<Arc<Block>>,
    is_gone: Arc<AtomicBool>,
}

struct UnderWay {
    number: u64,
    witness: Stream,
    _capture: Capture,
    graph: Graph,
}

#[derive(Default)]
struct Graphs {
    under_way: Vec<UnderWay>,
    captured: Vec<Graph>,
}

/// Nothing calls the driver under this lock, and so nothing is dropped under it.
static GRAPHS: Unforked<Mutex<Graphs>> = Unforked::new();
static CAPTURES_FOLLOWED: AtomicU64 = AtomicU64::new(0);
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
    /// For a capture that is about to begin on `gpu`, which `arena` is of.
    pub fn new(gpu: &Gpu, arena: Arena) -> Result<Self> {
        Self::with_witness(arena, gpu.pool.device().create_stream()?)
    }

    fn with_witness(arena: Arena, witness: Stream) -> Result<Self> {
        Ok(Self { capture: arena.begin_capture(Some(&witness))?, arena, witness })
    }

    /// For once the capture has begun on `stream`. The announcement then ends with it.
    pub fn follow(self, stream: &Stream) -> Result<()> {
        self.witness.join_capture(stream)?;
        self.tie_to_graph()
    }

    fn tie_to_graph(self) -> Result<()> {
        let Self { capture, arena, witness } = self;
        let graphs = GRAPHS.get()?.unwrap_or_else(|| GRAPHS.set(Mutex::default()));
        let is_gone = Arc::new(AtomicBool::new(false));
        let graph = Graph { _arena: arena, inputs: Vec::new(), is_gone: is_gone.clone() };
        witness.run_after_graph(move || {
            is_gone.store(true, SeqCst);
            ANY_GONE.store(true, SeqCst);
        })?;
        let mut graphs = lock(graphs);
        let number = CAPTURES_FOLLOWED.fetch_add(1, SeqCst);
        graphs.under_way.push(UnderWay { number, witness, _capture: capture, graph });
        ANY_UNDER_WAY.store(true, SeqCst);
        Ok(())
    }
}

/// Follows a capture that `stream` turns out to be in already.
pub fn follow_late(gpu: &Gpu, library: Library, stream: &Stream) -> Result<()> {
    // Announcing fences earlier frees, but the pool sees that a strict stream is capturing, and spares the capture.
    let witness = gpu.pool.device().create_stream()?.strict(library.number());
    witness.join_capture(stream)?;
    Announcement::with_witness(gpu.pool.arena()?, witness)?.tie_to_graph()
}

/// Tells which captures begin later than now.
pub fn now() -> u64 {
    CAPTURES_FOLLOWED.load(SeqCst)
}

/// Frees a block that was allocated at `born`, or leaves that to the graphs whose capture has begun since and is
/// still under way: they may have recorded its address.
pub fn free(block: Block, born: u64) {
    if born == now() || !ANY_UNDER_WAY.load(SeqCst) {
        return;
    }
    catch_up();
    let (Some(graphs), block) = (GRAPHS.own(), Arc::new(block)) else { return };
    for capture in lock(graphs).under_way.iter_mut().filter(|capture| capture.number >= born) {
        capture.graph.inputs.push(block.clone());
    }
}

/// Takes back the announcements of captures that have ended, and frees the memory of graphs that are gone. May block.
#[inline]
pub fn catch_up() {
    if ANY_UNDER_WAY.load(SeqCst) || ANY_GONE.load(SeqCst) {
        GRAPHS.own().into_iter().for_each(look);
    }
}

#[cold]
fn look(graphs: &Mutex<Graphs>) {
    let mut ended: Vec<_> = lock(graphs).under_way.iter().map(|each| (each.number, each.witness.clone())).collect();
    // If the driver does not answer, the next call asks again.
    ended.retain(|(_, witness)| matches!(witness.is_capturing(), Ok(false)));
    if !ANY_GONE.swap(false, SeqCst) && ended.is_empty() {
        return;
    }
    let mut locked = lock(graphs);
    let Graphs { under_way, captured } = &mut *locked;
    let mut announcements = Vec::new();
    for each in under_way.extract_if(.., |each| ended.iter().any(|(number, _)| *number == each.number)) {
        announcements.push((each._capture, each.witness));
        captured.push(each.graph);
    }
    ANY_UNDER_WAY.store(!under_way.is_empty(), SeqCst);
    let gone: Vec<Graph> = captured.extract_if(.., |graph| graph.is_gone.load(SeqCst)).collect();
    drop(locked);
    // In this order, because no memory goes back during a capture.
    drop(announcements);
    drop(gone);
}
