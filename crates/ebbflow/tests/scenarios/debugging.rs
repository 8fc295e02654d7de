//! Debug mode: guard bytes, poison and leaks.

use crate::rig::*;
use ebbflow::sim::Failure;
use ebbflow::{Block, Buffer, Cause, Contents, Device, Error, Finding, HostPool, Misuse, Pool, Stream};

fn poke(stream: &Stream, address: u64) {
    // SAFETY: it is not, on purpose. The byte is within the pool's memory, and debug mode is to notice.
    unsafe { stream.fill(address, 1, 1u8) }.unwrap();
}

fn brief(findings: &[Finding]) -> Vec<(Misuse, i64, Option<&str>)> {
    findings.iter().map(|finding| (finding.misuse, finding.offset, finding.tag.as_deref())).collect()
}

fn tagged(pool: &Pool, tag: &str, bytes: u64, stream: &Stream) -> Block {
    pool.tag(tag, Contents::Keep).unwrap().alloc(bytes, stream).unwrap()
}

fn each_fault_is_reported_with_its_tag(device: &Device, mode: &str) {
    let (pool, [stream]) = (pool(device, &format!("debug=true,mode={mode}")), streams(device));
    for (tag, bytes, offset, misuse) in [
        ("over", 1000, 1000, Misuse::Overrun),
        ("odd", 1001, 1001, Misuse::Overrun),
        ("far", 2 * MIB, 2 * MIB as i64 + 99, Misuse::Overrun),
        ("under", 1000, -1, Misuse::Underrun),
    ] {
        let block = tagged(&pool, tag, bytes, &stream);
        poke(&stream, block.address().wrapping_add_signed(offset));
        drop(block);
        assert_eq!(brief(&pool.check().unwrap()), [(misuse, offset, Some(tag))]);
    }

    let address = tagged(&pool, "stale", 3 * MIB + 3, &stream).address();
    poke(&stream, address + 3 * MIB + 2);
    assert_eq!(pool.stats().live_bytes, 0);
    assert_eq!(brief(&pool.check().unwrap()), [(Misuse::WriteAfterFree, 3 * MIB as i64 + 2, Some("stale"))]);

    let kept = tagged(&pool, "kept", 1000, &stream);
    poke(&stream, kept.address() + 1000);
    assert_eq!(brief(&pool.check().unwrap()), [(Misuse::Overrun, 1000, Some("kept"))]);
    assert_eq!(brief(&pool.leaks().unwrap()), [(Misuse::Leak, 0, Some("kept"))]);
    drop(kept);
    assert_eq!((pool.check().unwrap(), pool.leaks().unwrap()), (vec![], vec![]));
}

#[test]
fn each_fault_is_reported_with_its_tag_without_a_gpu() {
    for mode in ["pages", "chunks", "off"] {
        on_sim(move |sim| each_fault_is_reported_with_its_tag(sim.device(), mode));
    }
    each_fault_is_reported_with_its_tag(&Device::host(), "auto");
}

#[test]
#[cfg(feature = "opencl")]
fn each_fault_is_reported_with_its_tag_on_opencl() {
    each_fault_is_reported_with_its_tag(&Device::opencl(0).unwrap(), "auto");
}

#[test]
#[ignore = "needs a GPU"]
fn each_fault_is_reported_with_its_tag_on_cuda() {
    each_fault_is_reported_with_its_tag(&Device::cuda(0).unwrap(), "auto");
}

#[test]
fn an_untagged_fault_names_the_line_that_allocated() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "debug=true"), streams(sim.device()));
        let (buffer, line) = (Buffer::<u32>::zeroed(&pool, 10, &stream).unwrap(), line!());
        poke(&stream, buffer.address() + 40);
        let text = pool.check().unwrap()[0].to_string();
        assert!(text.contains("past the end, to byte 40") && text.ends_with(&format!("{}:{line}", file!())), "{text}");
    });
}

#[test]
fn a_correct_program_has_no_findings_and_never_waits_for_a_stalled_stream() {
    on_sim(|sim| {
        let (pool, [a, b]) = (pool(sim.device(), "debug=true"), streams(sim.device()));
        let raw = sim.create_raw_stream();
        // SAFETY: it is destroyed after its last use.
        let borrowed = unsafe { Stream::borrow(sim.device(), raw) };
        let stall = sim.stall(&b);
        for round in 0..1200u64 {
            let stream = [&a, &a, &b, &borrowed][round as usize % 4];
            let mut block = pool.alloc_aligned(1 + round * 777, 1 << (round % 13), stream).unwrap();
            assert!(block.address().is_multiple_of(512.max(1 << (round % 13))));
            write(sim, stream, &block, round as u8);
            match round % 7 {
                0 => block.mark_used_on(&a).unwrap(),
                1 => block.free_on(stream).unwrap(),
                _ => sim.run(stream, u64::MAX),
            }
        }
        drop((pool.alloc_idle(100), stall));
        sim.destroy_raw_stream(raw);
        assert_eq!(pool.check().unwrap(), []);
        pool.trim().unwrap();
        assert_eq!(pool.stats().held_bytes, 0);
    });
}

#[test]
fn the_quarantine_gives_way_at_the_limit_and_the_account_still_adds_up() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "debug=true,limit=64MiB"), streams(sim.device()));
        (0..8).for_each(|round| drop(filled(sim, &pool, 60 * MIB, &stream, round)));
        let _kept = checkerboard(sim, &pool, 250, 256 * KIB, &stream);
        let report = refused(pool.alloc(16 * MIB, &stream));
        assert_eq!((report.cause, report.live, report.limit), (Cause::Fragmented, 125 * 256 * KIB, Some(64 * MIB)));
    });
}

#[test]
fn graphs_and_sleep_cause_no_false_findings() {
    on_sim(|sim| {
        let (pool, [stream]) = (pool(sim.device(), "debug=true"), streams(sim.device()));
        let (arena, outside) = (pool.arena().unwrap(), filled(sim, &pool, KIB, &stream, 1));
        let capture = arena.begin_capture(Some(&stream)).unwrap();
        sim.begin_capture(&stream);
        drop((filled(sim, &pool, MIB, &stream, 2), outside));
        let graph = sim.end_capture(&stream);
        drop(capture);
        sim.launch(&graph, &stream);

        let lost = pool.tag("lost", Contents::Discard).unwrap().alloc(KIB, &stream).unwrap();
        // SAFETY: nothing is queued until the wake.
        unsafe { pool.sleep() }.and_then(|()| pool.wake()).unwrap();
        drop(lost);
        assert_eq!(pool.check().unwrap(), []);
    });
}

#[test]
fn a_block_may_outlive_its_pool_and_any_call_may_fail() {
    on_sim(|sim| {
        for skip in 0..80 {
            let (pool, [stream]) = (pool(sim.device(), "debug=true"), streams(sim.device()));
            sim.fail_after(None, skip, Failure::Error);
            let [first, second] = [(); 2].map(|()| pool.alloc(KIB, &stream));
            drop(first);
            assert!(pool.check().is_ok_and(|findings| findings.is_empty()) || !sim.cancel_failure());
            sim.cancel_failure();
            drop(pool);
            drop(second);
        }
    });
}

#[test]
fn host_pools_work_in_debug_mode() {
    let host = HostPool::plain(&"debug=true".parse().unwrap()).unwrap();
    for round in 0..50 {
        let buffer = ebbflow::HostBuffer::from_slice(&host, &vec![round; 1000 * round]).unwrap();
        assert!(buffer.as_slice().unwrap().iter().all(|&value| value == round));
    }
    host.trim().unwrap();
    assert_eq!(host.stats().held_bytes, 0);
}

#[test]
fn checking_needs_debug_mode() {
    assert!(matches!(pool(&Device::host(), "").check(), Err(Error::Unsupported(_))));
}

#[test]
#[cfg(unix)]
fn leaks_and_unchecked_faults_are_printed_at_exit() {
    let test = "debugging::leaks_and_unchecked_faults_are_printed_at_exit";
    let printed = crate::process::stderr_of(test, || {
        let device = Device::host();
        let (pool, [stream]) = (pool(&device, "debug=true"), streams(&device));
        std::mem::forget([1000, 24].map(|bytes| tagged(&pool, "bad\nname", bytes, &stream)));
        let address = tagged(&pool, "stale", 1000, &stream).address();
        poke(&stream, address);
        std::process::exit(0);
    });
    let lines: Vec<_> = printed.lines().collect();
    assert!(
        lines[0].contains("a write after the free, to byte 0") && lines[0].contains("tagged \"stale\""),
        "{printed}"
    );
    assert!(lines[2].contains("in 2 blocks, tagged \"bad\\nname\", allocated at") && lines.len() == 3, "{printed}");
}

#[test]
fn the_quarantine_gives_way_on_a_full_device_to_a_neighbour_and_to_a_wake() {
    on_sim_with(
        |device| device.memory = 64 * MIB,
        |sim| {
            let (own, other, [stream]) =
                (pool(sim.device(), "debug=true"), pool(sim.device(), ""), streams(sim.device()));
            let address = own.alloc(63 * MIB, &stream).unwrap().address();
            poke(&stream, address + 5);
            stream.synchronize().unwrap();
            drop(own.alloc(40 * MIB, &stream).unwrap());
            drop(other.alloc(40 * MIB, &stream).unwrap());
            assert_eq!(brief(&own.check().unwrap()), [(Misuse::WriteAfterFree, 5, None)]);

            let _weights = own.tag("weights", Contents::Discard).unwrap().alloc(40 * MIB, &stream).unwrap();
            // SAFETY: nothing uses the block.
            unsafe { own.sleep_tags(&["weights"]) }.unwrap();
            drop(own.alloc(40 * MIB, &stream).unwrap());
            own.wake().unwrap();
        },
    );
}

#[test]
fn a_block_that_leaves_the_quarantine_does_not_touch_its_old_stream() {
    on_sim(|sim| {
        let (pool, raw) = (pool(sim.device(), "debug=true"), sim.create_raw_stream());
        // SAFETY: the pool has no free left to fence on it when it is destroyed.
        drop(pool.alloc(KIB, &unsafe { Stream::adopt(sim.device(), raw, ()) }).unwrap());
        sim.run_all();
        sim.destroy_raw_stream(raw);
        pool.trim().unwrap();
    });
}

#[test]
fn poison_waits_for_a_dead_stream_whose_handle_the_free_names() {
    on_sim(|sim| {
        let (pool, raw) = (pool(sim.device(), "debug=true"), sim.create_raw_stream());
        let stream = borrowed(sim, raw);
        let block = pool.alloc(MIB, &stream).unwrap();
        let stall = sim.stall(&stream);
        sim.write(&stream, block.address(), MIB, 1);
        sim.destroy_raw_stream(raw);

        assert_eq!(sim.create_raw_stream(), raw);
        block.free_on(&stream).unwrap();
        sim.run_all();
        drop(stall);
        assert_eq!(pool.check().unwrap(), []);
        sim.destroy_raw_stream(raw);
    });
}

#[test]
fn poison_waits_for_the_last_replay_of_a_graph() {
    on_sim(|sim| {
        let (pool, [stream, replayer]) = (pool(sim.device(), "debug=true"), streams(sim.device()));
        let arena = pool.arena().unwrap();
        let input = arena.alloc(MIB, &stream).unwrap();
        write(sim, &stream, &input, 1);
        stream.synchronize().unwrap();
        let capture = arena.begin_capture(Some(&stream)).unwrap();
        sim.begin_capture(&stream);
        expect(sim, &stream, &input, 1);
        sim.launch(&sim.end_capture(&stream), &replayer);
        drop((capture, arena, input));
        assert_eq!(brief(&pool.check().unwrap()), []);
    });
}
