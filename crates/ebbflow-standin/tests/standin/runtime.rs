//! The default pools beside other libraries' captures and contexts. Each test has a process of its own.

use crate::driver::{call, in_own_process, make, open, usage};
use ebbflow::Synced;
use ebbflow::runtime::{self, Announcement, Gpu, Library, UntrackedBlock};

const MIB: u64 = 1 << 20;

fn with_gpu(test: &str, body: impl FnOnce(&'static Gpu, usize)) {
    let output = in_own_process(&format!("runtime::{test}"), &[], || {
        open();
        body(Gpu::get(0).unwrap(), make!(cuStreamCreate(1)) as usize);
    });
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// Captures `body` as a library that says nothing of it, and gives the graph.
fn capture(stream: usize, body: impl FnOnce()) -> u64 {
    let mut graph = 0u64;
    assert_eq!(call!(cuStreamBeginCapture_v2(stream, 0)), 0);
    body();
    assert_eq!(call!(cuStreamEndCapture(stream, &raw mut graph)), 0);
    graph
}

fn alloc(gpu: &Gpu, stream: usize) -> u64 {
    // SAFETY: the tests destroy no stream.
    unsafe { gpu.alloc_for(Library::Cupy, MIB, Some(stream)) }.unwrap()
}

fn free(gpu: &Gpu, address: u64) {
    drop(gpu.free_for(Library::Cupy, address).unwrap());
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_destroyed_graphs_memory_does_not_go_back_during_the_next_capture() {
    with_gpu("a_destroyed_graphs_memory_does_not_go_back_during_the_next_capture", |gpu, stream| {
        for collected in [0; 20].map(|_| alloc(gpu, stream)) {
            let graph = capture(stream, || {
                free(gpu, collected);
                free(gpu, alloc(gpu, stream));
            });
            assert_eq!(call!(cuGraphDestroy(graph)), 0);
        }
        assert!(gpu.pool.stats().held_bytes <= 24 * MIB, "the next capture takes it over");
        gpu.raw().trim().unwrap();
        assert_eq!(gpu.pool.stats().held_bytes, 0);
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_followed_capture_is_seen_to_end_with_no_later_allocation() {
    with_gpu("a_followed_capture_is_seen_to_end_with_no_later_allocation", |gpu, stream| {
        let _data = Synced::<u8>::new(runtime::pool_for_synced().unwrap(), 4096).unwrap();
        capture(stream, || free(gpu, alloc(gpu, stream)));
        gpu.pool.compact(None).unwrap();
        for _ in 0..50 {
            drop(UntrackedBlock::new(4 * MIB).unwrap());
            gpu.pool.device().synchronize().unwrap();
        }
        assert!(runtime::pinned_stats().unwrap().held_bytes <= 16 * MIB);
        assert!(runtime::trim_host().unwrap() > 0);
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_freed_block_that_a_graph_keeps_does_not_keep_its_streams() {
    with_gpu("a_freed_block_that_a_graph_keeps_does_not_keep_its_streams", |gpu, stream| {
        let (input, side) = (alloc(gpu, stream), make!(cuStreamCreate(1)) as usize);
        // SAFETY: the tests destroy no stream.
        let origin = unsafe {
            gpu.raw().register(side).and_then(|()| gpu.raw().mark_used_on(input, side)).unwrap();
            gpu.stream(stream, false)
        };
        let announcement = Announcement::new(&gpu.pool, gpu.pool.arena().unwrap()).unwrap();
        capture(stream, || {
            announcement.follow(&origin).unwrap();
            free(gpu, input);
        });
        // SAFETY: no other call is given the stream.
        unsafe { gpu.raw().unregister(side) }.unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_marked_block_may_be_freed_in_a_capture_that_is_not_known() {
    with_gpu("a_marked_block_may_be_freed_in_a_capture_that_is_not_known", |gpu, stream| {
        let (marked, side) = (alloc(gpu, stream), make!(cuStreamCreate(1)) as usize);
        // SAFETY: the tests destroy no stream.
        unsafe { gpu.raw().register(side).and_then(|()| gpu.raw().mark_used_on(marked, side)) }.unwrap();
        capture(stream, || _ = alloc(gpu, stream));
        capture(stream, || free(gpu, marked));
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_chunk_in_a_pool_of_pages_is_known_to_end_with_its_context() {
    extern "C" fn refuse_addresses() {
        call!(ebbflow_standin_fail(0, 2));
        call!(ebbflow_standin_interrupt(c"cuMemAddressReserve".as_ptr(), refuse_addresses as *const ()));
    }
    with_gpu("a_chunk_in_a_pool_of_pages_is_known_to_end_with_its_context", |gpu, _| {
        assert!(runtime::before_release(0).unwrap().is_some());
        call!(ebbflow_standin_interrupt(c"cuMemAddressReserve".as_ptr(), refuse_addresses as *const ()));
        // SAFETY: no stream is named.
        unsafe { gpu.free_as_driver(gpu.alloc_as_driver(8 * MIB, None).unwrap(), None) }.unwrap();
        assert!(runtime::before_release(0).unwrap().is_none());
        assert!(!runtime::notice_reset(0).unwrap());
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn what_a_reset_has_unpinned_is_not_given_out_as_pinned() {
    with_gpu("what_a_reset_has_unpinned_is_not_given_out_as_pinned", |_, _| {
        let pool = runtime::pinned_pool().unwrap().pool();
        let mut block = pool.alloc(8 * MIB).unwrap();
        for _ in 0..2 {
            let absence = runtime::before_reset(0).unwrap();
            assert_eq!(call!(cuDevicePrimaryCtxReset_v2(0)), 0);
            assert!(runtime::notice_reset(0).unwrap());
            drop((absence, block));
            open();
            block = pool.alloc(8 * MIB).unwrap();
            assert_eq!(usage().0[2], 8 * MIB);
        }
        drop(block);
        runtime::trim_host().unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    });
}
