//! Memory that passes from one stream to another.

use crate::rig::*;
use ebbflow::sim::{FaultKind, Sim};
use ebbflow::{Access, Config, HostPool, Stream, Synced};

const PER_THREAD_HANDLE: usize = 2;

fn reuse_after_a_failed_request(sim: &Sim) {
    let (pool, [first, second, third]) = (pool(sim.device(), "limit=64MiB"), streams(sim.device()));
    let stall = sim.stall(&first);
    drop(filled(sim, &pool, 64 * MIB, &first, 0xAA));
    refused(pool.alloc(65 * MIB, &second));
    let block = filled(sim, &pool, 64 * MIB, &third, 0xBB);
    sim.run_all();
    drop(stall);
    sim.run_all();
    expect(sim, &third, &block, 0xBB);
}

#[test]
fn a_failed_request_leaves_the_order_between_other_streams_intact() {
    on_sim(reuse_after_a_failed_request);
}

#[test]
fn the_simulator_notices_when_that_order_is_lost() {
    let sim = sim_with(|_| {});
    sim.ignore_waits();
    reuse_after_a_failed_request(&sim);
    let kinds: Vec<_> = sim.faults().iter().map(|fault| fault.kind).collect();
    assert!(kinds.contains(&FaultKind::Race) && kinds.contains(&FaultKind::WrongData), "{kinds:?}");
}

#[test]
fn order_carries_through_a_stream_that_never_touched_the_memory() {
    on_sim(|sim| {
        let (pool, [first, second, third]) = (pool(sim.device(), "limit=64MiB"), streams(sim.device()));
        let stall = sim.stall(&first);
        drop(filled(sim, &pool, 64 * MIB, &first, 0xAA));
        drop(pool.alloc(48 * MIB, &second).unwrap());
        let block = filled(sim, &pool, 64 * MIB, &third, 0xBB);
        drop(stall);
        expect(sim, &third, &block, 0xBB);
    });
}

#[test]
fn no_stream_waits_for_another_while_there_is_room() {
    on_sim(|sim| {
        let (pool, [first, second]) = (pool(sim.device(), ""), streams(sim.device()));
        let _stall = sim.stall(&first);
        drop(filled(sim, &pool, 64 * MIB, &first, 1));
        let _block = filled(sim, &pool, 64 * MIB, &second, 2);
        second.synchronize().unwrap();
        assert_eq!(pool.stats().stream_waits, 0);
    });
}

#[test]
fn a_new_stream_with_a_dead_streams_handle_is_another_stream() {
    for names_the_stream in [false, true] {
        on_sim(move |sim| {
            let (pool, raw) = (pool(sim.device(), "limit=8MiB"), sim.create_raw_stream());
            let stream = borrowed(sim, raw);
            let stall = sim.stall(&stream);
            let block = filled(sim, &pool, 8 * MIB, &stream, 1);
            if names_the_stream {
                block.free_on(&stream).unwrap()
            } else {
                drop(block)
            }
            sim.destroy_raw_stream(raw);

            assert_eq!(sim.create_raw_stream(), raw);
            let block = filled(sim, &pool, 8 * MIB, &stream, 2);
            sim.run_all();
            drop(stall);
            expect(sim, &stream, &block, 2);
            sim.destroy_raw_stream(raw);
        });
    }
}

#[test]
fn short_lived_streams_leave_nothing_behind() {
    for borrows in [false, true] {
        on_sim(move |sim| {
            let pool = pool(sim.device(), "");
            for round in 0..10_000 {
                let raw = borrows.then(|| sim.create_raw_stream());
                let stream = raw.map_or_else(|| sim.device().create_stream().unwrap(), |raw| borrowed(sim, raw));
                drop(filled(sim, &pool, 8 * MIB, &stream, round as u8));
                raw.into_iter().for_each(|raw| sim.destroy_raw_stream(raw));
                if round % 10 == 0 {
                    sim.run_all();
                }
            }
            let usage = sim.usage();
            assert!(usage.events < 100 && usage.streams < 100, "{usage:?}");
            assert!(pool.stats().peak_held_bytes <= 48 * MIB, "{:?}", pool.stats());
        });
    }
}

#[test]
fn dropped_streams_are_let_go_even_if_memory_never_runs_short() {
    on_sim(|sim| {
        let pool = pool(sim.device(), "");
        for _ in 0..200 {
            let [stream] = streams(sim.device());
            (0..100).for_each(|_| drop(pool.alloc(KIB, &stream).unwrap()));
        }
        assert!(sim.usage().streams < 50, "{:?}", sim.usage());
    });
}

#[test]
fn dropped_streams_are_let_go_even_if_they_never_allocate() {
    on_sim(|sim| {
        let (pool, [own]) = (pool(sim.device(), "max_idle=0"), streams(sim.device()));
        let _keeps_the_page = pool.alloc(KIB, &own).unwrap();
        for _ in 0..200 {
            let [visitor] = streams(sim.device());
            pool.alloc(KIB, &own).unwrap().mark_used_on(&visitor).unwrap();
        }
        assert!(sim.usage().streams < 50, "{:?}", sim.usage());
    });
}

#[test]
fn the_per_thread_handle_is_one_stream_on_each_thread() {
    on_sim(|sim| {
        let (pool, stream) = (pool(sim.device(), "limit=8MiB"), borrowed(sim, PER_THREAD_HANDLE));
        let stall = sim.stall(&stream);
        drop(filled(sim, &pool, 8 * MIB, &stream, 1));
        std::thread::scope(|scope| {
            scope.spawn(|| expect(sim, &stream, &filled(sim, &pool, 8 * MIB, &stream, 2), 2));
        });
        assert_eq!(pool.stats().stream_waits, 1);
        drop(stall);
    });
}

#[test]
fn a_guard_on_the_per_thread_handle_may_end_on_another_thread() {
    on_sim(|sim| {
        let (pool, stream) = (pool(sim.device(), ""), borrowed(sim, PER_THREAD_HANDLE));
        let data = Synced::<u8>::new(&HostPool::plain(&Config::default()).unwrap(), 1000).unwrap();
        let guard = data.device_guard(Access::Overwrite, .., &pool, &stream).unwrap();
        sim.write(&stream, guard.address(), 1000, 7);
        std::thread::scope(|scope| drop(scope.spawn(|| guard.end_on(&stream).unwrap())));
        assert_eq!(data.read(..).unwrap()[..], [7; 1000]);
    });
}

#[test]
fn an_adopted_stream_lives_until_its_frees_are_done_with() {
    struct Owner(Sim, usize);
    impl Drop for Owner {
        fn drop(&mut self) {
            self.0.destroy_raw_stream(self.1);
        }
    }
    on_sim(|sim| {
        let (pool, raw) = (pool(sim.device(), ""), sim.create_raw_stream());
        // SAFETY: the owner is what destroys the stream.
        let stream = unsafe { Stream::adopt(sim.device(), raw, Owner(sim.clone(), raw)) };
        drop(filled(sim, &pool, 8 * MIB, &stream, 1));
        drop(stream);
        assert_eq!(sim.usage().streams, 1);
        pool.trim().unwrap();
        assert_eq!(sim.usage().streams, 0);
    });
}

fn hand_over(sim: &Sim, pool: &ebbflow::Pool, producer: &Stream, consumer: &Stream, byte: u8) {
    let mut block = filled(sim, pool, 256 * MIB, producer, byte);
    consumer.wait_for(&producer.fence().unwrap()).unwrap();
    expect(sim, consumer, &block, byte);
    block.mark_used_on(consumer).unwrap();
}

#[test]
fn a_host_that_runs_ahead_of_two_streams_holds_about_twice_the_live_peak() {
    for settings in ["limit=2GiB", "", "mode=chunks"] {
        on_sim(move |sim| {
            let (pool, [producer, consumer]) = (pool(sim.device(), settings), streams(sim.device()));
            let _stalls = (sim.stall(&producer), sim.stall(&consumer));
            (0..200).for_each(|round| hand_over(sim, &pool, &producer, &consumer, round));
            assert!(pool.stats().peak_held_bytes <= (2 * 256 + 32) * MIB, "{:?}", pool.stats());
        });
    }
}

#[test]
fn a_stalled_stream_holds_back_only_its_own_block() {
    on_sim(|sim| {
        let (pool, [producer, consumer, stalled]) = (pool(sim.device(), "limit=2GiB"), streams(sim.device()));
        let _stall = sim.stall(&stalled);
        let mut small = pool.alloc(MIB, &producer).unwrap();
        write(sim, &stalled, &small, 1);
        small.mark_used_on(&stalled).unwrap();
        drop(small);
        for round in 0..200 {
            hand_over(sim, &pool, &producer, &consumer, round);
            consumer.synchronize().unwrap();
        }
        assert_eq!(pool.stats().peak_held_bytes, 258 * MIB);
    });
}

#[test]
fn a_block_with_no_stream_is_idle_when_given_and_waits_for_all_when_freed() {
    on_sim(|sim| {
        let (pool, [first, second]) = (pool(sim.device(), "limit=8MiB"), streams(sim.device()));
        drop(filled(sim, &pool, 8 * MIB, &first, 1));
        write(sim, &second, &pool.alloc_idle(8 * MIB).unwrap(), 2);
        let mut block = filled(sim, &pool, 8 * MIB, &first, 3);
        second.wait_for(&first.fence().unwrap()).unwrap();
        expect(sim, &second, &block, 3);
        block.mark_used_everywhere();
        drop(block);
        expect(sim, &first, &filled(sim, &pool, 8 * MIB, &first, 4), 4);
    });
}

#[test]
fn a_free_on_another_stream_waits_for_both() {
    on_sim(|sim| {
        let (pool, [first, second]) = (pool(sim.device(), "limit=8MiB"), streams(sim.device()));
        filled(sim, &pool, 8 * MIB, &first, 1).free_on(&second).unwrap();
        expect(sim, &second, &filled(sim, &pool, 8 * MIB, &second, 2), 2);
        assert_eq!(pool.stats().stream_waits, 1);
    });
}
