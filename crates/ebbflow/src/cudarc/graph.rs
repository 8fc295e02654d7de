//! Graphs that keep their arena.

use crate::backend::CaptureState;
use crate::{Arena, Error, Result, Stream};
use cudarc::driver::sys::{CUgraphInstantiate_flags, CUstream, CUstreamCaptureMode};
use cudarc::driver::{CudaGraph, CudaStream, result};
use std::fmt;
use std::sync::Arc;

/// Captured work, and the arena that its memory is in.
///
/// The arena's memory goes back to the driver after its last graph and its last clone are dropped, once the launches
/// have ended. Dropping does not wait for that.
pub struct Graph {
    graph: CudaGraph,
    arena: Arena,
}

/// Ends the driver's capture, if an error or a panic has left it running.
struct Recording(Stream);

impl Drop for Recording {
    fn drop(&mut self) {
        if self.0.capture_state(self.0.device()).is_ok_and(|state| state == CaptureState::None) {
            return;
        }
        // cudarc's own call does nothing while an error is recorded on its context.
        // SAFETY: the stream is alive, and nothing else knows of the graph.
        unsafe {
            if let Ok(graph) = result::stream::end_capture(self.0.raw() as CUstream)
                && !graph.is_null()
            {
                let _ = result::graph::destroy(graph);
            }
        }
    }
}

impl Graph {
    /// Captures the work that `record` queues on `stream`, and on streams forked from it. Their allocations from
    /// the arena's pool go to `arena`. If `record` fails or panics, the capture is abandoned.
    ///
    /// It blocks the host as [`Arena::begin_capture`] does, and while the driver builds the graph.
    pub fn capture<R, E: From<Error>>(
        arena: &Arena,
        stream: &Arc<CudaStream>,
        record: impl FnOnce() -> Result<R, E>,
    ) -> Result<(Self, R), E> {
        let ours = super::stream(stream)?;
        let _announced = arena.begin_capture(Some(&ours))?;
        stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).map_err(Error::from)?;
        let _recording = Recording(ours);
        let made = record()?;
        let graph = stream.end_capture(CUgraphInstantiate_flags(0)).map_err(Error::from)?;
        let graph = graph.ok_or(Error::Capturing("the capture gave no graph"))?;
        Ok((Self { graph, arena: arena.clone() }, made))
    }

    /// Queues the work on the stream that it was captured on. Does not block.
    ///
    /// # Safety
    /// All memory from outside the arena that the work uses must still be allocated at the same address, and its
    /// other uses must be ordered with this stream. No other graph of the arena may run at the same time.
    pub unsafe fn launch(&self) -> Result<()> {
        Ok(self.graph.launch()?)
    }

    /// The arena, for capturing more graphs into.
    pub fn arena(&self) -> &Arena {
        &self.arena
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph(in {:?})", self.arena)
    }
}
