//! Captured graphs. Each branch runs on a stream of its own, so that the race check sees into them.

use crate::codes::*;
use crate::driver::{Driver, driver};
use crate::streams::Work;
use crate::user_objects::UserObject;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone)]
pub enum Node {
    Work(Work),
    /// An event was recorded here.
    Mark,
    /// Waits for the mark that has this number.
    Wait(usize),
}

#[derive(Clone)]
pub struct Graph {
    /// In the order of capture, each with its branch.
    pub nodes: Vec<(usize, Node)>,
    pub branches: usize,
    pub user_objects: Vec<Arc<UserObject>>,
}

impl Graph {
    /// Whether the end of branch 0 is after all the work.
    pub fn is_joined(&self) -> bool {
        let mut awaited = vec![0; self.branches];
        awaited[0] = self.nodes.len();
        self.nodes.iter().enumerate().rev().all(|(number, (branch, node))| {
            let is_awaited = number < awaited[*branch];
            if let (Node::Wait(mark), true) = (node, is_awaited) {
                let other = &mut awaited[self.nodes[*mark].0];
                *other = (*other).max(*mark);
            }
            is_awaited || !matches!(node, Node::Work(_))
        })
    }
}

impl Driver {
    fn replay(&mut self, graph: &Graph, streams: &[Handle]) -> Result {
        let mut marks = BTreeMap::new();
        for (number, (branch, node)) in graph.nodes.iter().enumerate() {
            match node {
                Node::Work(work) => self.submit(work, streams[*branch])?,
                Node::Mark => drop(marks.insert(number, self.engine.now(streams[*branch])?)),
                Node::Wait(mark) => self.engine.wait(&marks[mark], streams[*branch])?,
            }
        }
        Ok(())
    }

    fn executable(&self, executable: Handle) -> Result<Graph> {
        self.executables.get(&executable).cloned().ok_or_else(|| dead("executable graph", executable))
    }
}

entries! {
    fn cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) {
        let mut driver = driver();
        let graph = driver.graphs.get(&graph).cloned().ok_or_else(|| dead("graph", graph))?;
        let executable = driver.new_handle();
        put(out, executable)?;
        driver.executables.insert(executable, graph);
        Ok(())
    }

    fn cuGraphUpload(executable: Handle, handle: Handle) {
        let mut driver = driver();
        driver.stream(handle)?;
        driver.executable(executable).map(drop)
    }

    fn cuGraphLaunch(executable: Handle, handle: Handle) {
        let mut driver = driver();
        let (graph, stream) = (driver.executable(executable)?, driver.stream(handle)?);
        driver.refuse_capturing(stream, STREAM_CAPTURE_UNSUPPORTED)?;
        driver.end_of(stream)?;
        let mut streams = vec![stream];
        streams.resize_with(graph.branches, || driver.engine.create_stream());
        let result = driver.replay(&graph, &streams);
        streams[1..].iter().try_for_each(|&branch| driver.engine.destroy_stream(branch))?;
        let end = driver.engine.now(stream)?;
        driver.user_objects.keep_until(end, graph.user_objects);
        result
    }

    fn cuGraphDestroy(graph: Handle) {
        driver().graphs.remove(&graph).map(drop).ok_or_else(|| dead("graph", graph))
    }

    fn cuGraphExecDestroy(executable: Handle) {
        driver().executables.remove(&executable).map(drop).ok_or_else(|| dead("executable graph", executable))
    }
}
