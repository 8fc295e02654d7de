//! Out-of-memory handlers, which call back into the pool.

use crate::rig::*;
use ebbflow::{Block, Device, Error, Pool, Verdict};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

fn free_and_allocate_in_a_handler(device: &Device) {
    let (pool, stream) = (pool(device, "limit=64MiB"), device.default_stream());
    let fillers: VecDeque<Block> = (0..64).map(|_| pool.alloc(MIB, &stream).unwrap()).collect();
    let fillers = Arc::new(Mutex::new(fillers));
    let _hook = pool.on_out_of_memory({
        let (pool, fillers) = (pool.clone(), fillers.clone());
        move |report| {
            let mut fillers = fillers.lock().unwrap();
            let count = fillers.len().min(16);
            fillers.drain(..count);
            drop(fillers);
            // Another thread may have taken the room already.
            drop(pool.alloc(4 * KIB, &stream));
            assert!(pool.stats().held_bytes <= report.limit.unwrap());
            Verdict::Retry
        }
    });
    let blocks: Vec<Block> = std::thread::scope(|scope| {
        let threads = [0; 8].map(|_| scope.spawn(|| pool.alloc(6 * MIB, &device.create_stream().unwrap()).unwrap()));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    assert_disjoint(blocks.iter().chain(fillers.lock().unwrap().iter()));
    assert_eq!(pool.stats().peak_held_bytes, 64 * MIB);
}

#[test]
fn a_handler_may_free_allocate_and_read_figures_on_many_threads() {
    for _ in 0..20 {
        on_sim(|sim| free_and_allocate_in_a_handler(sim.device()));
        without_hanging(|| free_and_allocate_in_a_handler(&Device::host()));
    }
}

fn counting(pool: &Pool, verdict: Verdict) -> (ebbflow::Hook, Arc<AtomicUsize>) {
    let calls = Arc::new(AtomicUsize::new(0));
    let counter = calls.clone();
    let handler = move |_: &_| {
        counter.fetch_add(1, Relaxed);
        verdict
    };
    (pool.on_out_of_memory(handler), calls)
}

#[test]
fn a_handler_that_frees_nothing_is_retried_a_bounded_number_of_times() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=8MiB"), streams(sim.device()));
        let (_passes, passed) = counting(&pool, Verdict::Pass);
        let (retries, retried) = counting(&pool, Verdict::Retry);
        refused(pool.alloc(9 * MIB, &stream));
        assert_eq!((passed.load(Relaxed), retried.load(Relaxed)), (16, 16));

        drop(retries);
        refused(pool.alloc(9 * MIB, &stream));
        assert_eq!((passed.load(Relaxed), retried.load(Relaxed)), (17, 16));
    });
}

#[test]
fn a_panic_in_a_handler_is_an_error_and_the_pool_goes_on() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=8MiB"), streams(sim.device()));
        let hook = pool.on_out_of_memory(|_| panic!("no luck"));
        let result = pool.alloc(9 * MIB, &stream);
        assert!(matches!(&result, Err(Error::HandlerPanicked(text)) if text == "no luck"), "{result:?}");

        drop(hook);
        let (_hook, calls) = counting(&pool, Verdict::Pass);
        refused(pool.alloc(9 * MIB, &stream));
        assert_eq!(calls.load(Relaxed), 1);
        filled(sim, &pool, 8 * MIB, &stream, 1);
    });
}

#[test]
fn a_handler_can_raise_the_limit_and_its_own_failures_call_no_handler() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "limit=8MiB"), streams(sim.device()));
        let (inner, inner_stream) = (pool.clone(), stream.clone());
        let _hook = pool.on_out_of_memory(move |report| {
            refused(inner.alloc(GIB, &inner_stream));
            inner.set_limit(Some(report.requested.into())).unwrap();
            Verdict::Retry
        });
        filled(sim, &pool, 32 * MIB, &stream, 1);
        assert_eq!(pool.stats().limit, Some(32 * MIB));
    });
}
