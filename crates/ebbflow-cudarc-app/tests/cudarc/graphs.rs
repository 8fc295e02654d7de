//! Graphs in arenas.

use crate::rig::*;
use cudarc::driver::CudaContext;
use ebbflow::cudarc::Graph;
use ebbflow::{Arena, Buffer, Error, HostBuffer, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Captures filling a temporary with `byte` and copying it to `result`.
fn through_scratch(rig: &Rig, arena: &Arena, result: &mut Buffer<u8>, byte: u8) -> Graph {
    let record = || copy(&rig.stream, result, &rig.filled(16 * MIB, byte));
    Graph::capture(arena, &rig.stream, record).unwrap().0
}

fn launch(graph: &Graph) {
    // SAFETY: each test keeps its results on the graphs' one stream until it has read them.
    unsafe { graph.launch() }.unwrap();
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_keeps_its_addresses_until_its_last_replay_ends() {
    let rig = Rig::new("");
    let mut results = [0; 3].map(|_| rig.filled(16 * MIB, 0));
    let record = || {
        let scratch = [1, 2, 3].map(|byte| rig.filled(16 * MIB, byte));
        results.iter_mut().zip(&scratch).try_for_each(|(result, scratch)| copy(&rig.stream, result, scratch))
    };
    let (graph, ()) = Graph::capture(&rig.pool.arena().unwrap(), &rig.stream, record).unwrap();

    let outside = rig.filled(1024 * MIB, 9);
    rig.pool.trim().unwrap();
    rig.pool.compact(None).unwrap();
    assert_eq!(graph.arena().held_bytes(), 48 * MIB as u64);
    (0..1000).for_each(|_| launch(&graph));
    drop(graph);
    rig.pool.trim().unwrap();

    assert!(results.iter().zip(1..).all(|(result, byte)| holds(result, byte)));
    for start in (0..outside.len()).step_by(MIB) {
        let sample = outside.lend(&rig.stream).unwrap().narrow(start..start + 1).unwrap();
        assert_eq!(rig.stream.clone_dtoh(&sample).unwrap(), [9]);
    }
    drop((results, outside));
    rig.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn graphs_share_an_arena_that_lasts_as_long_as_the_last_of_them() {
    let context = CudaContext::new(0).unwrap();
    for (stream, reuses) in [(context.new_stream().unwrap(), true), (context.per_thread_stream(), false)] {
        let rig = Rig::on(stream, "");
        let (arena, [mut a, mut b]) = (rig.pool.arena().unwrap(), [0; 2].map(|_| rig.filled(16 * MIB, 0)));
        let (first, second) = (through_scratch(&rig, &arena, &mut a, 1), through_scratch(&rig, &arena, &mut b, 2));
        assert!(!reuses || arena.held_bytes() == 16 * MIB as u64);
        launch(&first);
        drop((first, arena));
        rig.pool.trim().unwrap();
        launch(&second);
        assert!(holds(&a, 1) && holds(&b, 2));
        drop((second, a, b));
        rig.finish();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn memory_is_lent_between_the_branches_of_a_capture_but_not_across_its_edge() {
    let rig = Rig::new("");
    let outsider = rig.context.new_stream().unwrap();
    let elsewhere = Buffer::<u8>::zeroed(&rig.pool, 8, &ebbflow::cudarc::stream(&outsider).unwrap()).unwrap();
    let record = || -> Result<_> {
        let (branch, mut result) = (rig.stream.fork()?, rig.filled(MIB, 0));
        assert!(matches!(elsewhere.lend(&rig.stream), Err(Error::Capturing(_))));
        assert!(matches!(result.lend(&outsider), Err(Error::Capturing(_))));
        copy(&branch, &mut result, &rig.filled(MIB, 1))?;
        Ok((result, rig.filled(MIB, 2), branch))
    };
    let (graph, (result, reused, _)) = Graph::capture(&rig.pool.arena().unwrap(), &rig.stream, record).unwrap();
    launch(&graph);
    assert!(holds(&result, 1) && holds(&reused, 2));
}

#[test]
#[ignore = "needs a GPU"]
fn running_out_does_not_ruin_a_capture() {
    let rig = Rig::new("limit=64MiB");
    let record = || -> Result<_> {
        let result = rig.filled(16 * MIB, 2);
        assert!(matches!(Buffer::<u8>::zeroed(&rig.pool, 50 * MIB, &rig.ours), Err(Error::OutOfMemory(_))));
        rig.pool.trim()?;
        Ok(result)
    };
    let (graph, result) = Graph::capture(&rig.pool.arena().unwrap(), &rig.stream, record).unwrap();
    launch(&graph);
    assert!(holds(&result, 2));
    drop((graph, result));
    rig.finish();
}

#[test]
#[ignore = "needs a GPU"]
fn a_capture_that_fails_or_panics_gives_everything_back() {
    let rig = Rig::new("limit=64MiB");
    let (stream, pinned) = (&rig.stream, HostBuffer::from_slice(&rig.host_pool(), &[1u8]).unwrap());
    let capture = |spoil: &dyn Fn(Buffer<u8>) -> Result<()>| {
        Graph::capture(&rig.pool.arena().unwrap(), stream, || spoil(rig.filled(16 * MIB, 1)))
    };
    let too_much = capture(&|_| rig.pool.alloc(1 << 30, &rig.ours).map(drop));
    assert!(matches!(too_much, Err(Error::OutOfMemory(_))));
    let host_copy = capture(&|mut buffer| Ok(stream.memcpy_htod(&pinned, &mut buffer.lend_mut(stream)?)?));
    assert!(matches!(host_copy, Err(Error::Driver(error)) if error.code == 900));
    assert!(catch_unwind(AssertUnwindSafe(|| capture(&|_| std::panic::resume_unwind(Box::new(()))))).is_err());
    assert!(
        Graph::capture(&rig.pool.arena().unwrap(), &rig.context.default_stream(), || Result::<()>::Ok(())).is_err()
    );

    assert!(holds(&rig.filled(64 * MIB, 3), 3));
    rig.finish();
}
