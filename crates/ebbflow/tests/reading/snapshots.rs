use super::pickles::{Item, dict, list, number, pickle, text};
use super::*;
use ebbflow::Cause;
use ebbflow::trace::{Event, Source};

const MIB: u64 = 1 << 20;

/// Addresses and sizes are in MiB.
fn entry(action: &str, address: u64, size: u64, stream: u64) -> Item {
    let place = if action == "oom" { "device_free" } else { "addr" };
    dict(&[
        ("action", text(action)),
        (place, number(address * MIB)),
        ("size", number(size * MIB)),
        ("stream", number(stream)),
    ])
}

fn segment(device: u64, address: u64, size: u64, blocks: &[(u64, u64)]) -> Item {
    let block = |&(address, size): &(u64, u64)| {
        dict(&[("address", number(address * MIB)), ("size", number(size * MIB)), ("state", text("active_allocated"))])
    };
    let blocks = list(&blocks.iter().map(block).collect::<Vec<_>>());
    dict(&[
        ("device", number(device)),
        ("address", number(address * MIB)),
        ("total_size", number(size * MIB)),
        ("blocks", blocks),
    ])
}

fn snapshot(segments: &[Item], histories: &[&[Item]]) -> Vec<u8> {
    let histories: Vec<Item> = histories.iter().map(|history| list(history)).collect();
    pickle(dict(&[("segments", list(segments)), ("device_traces", list(&histories))]))
}

/// Each segment's holes at the peak, in MiB.
fn holes(trace: &Trace) -> Vec<Vec<(u64, u64)>> {
    trace.context().segments.iter().map(|it| it.holes.iter().map(|(at, len)| (at / MIB, len / MIB)).collect()).collect()
}

#[test]
fn the_snapshot_that_pytorch_wrote_has_its_peak_its_stacks_and_its_failure() {
    let bytes = sample("torch_snapshot.pickle");
    for trace in [read(&bytes).unwrap(), read(gzip(&bytes)).unwrap()] {
        let context = trace.context();
        assert_eq!((context.source, context.peak_live, context.inherited), (Source::Snapshot, 688_334_160, 0));
        assert_eq!((trace.streams(), context.held.last().unwrap().1), (2, 245_366_784));
        assert_eq!(context.refusals[0].account.unwrap().cause, Cause::DeviceFull);
        let Event::Alloc { origin, .. } = trace.events()[0] else { panic!("it starts with a free") };
        let frame = trace.origin(origin).stack[4];
        assert_eq!((&*frame.file, frame.line, &*frame.function), ("train.py", 4, "<module>"));
    }
}

#[test]
fn a_history_that_starts_mid_run_inherits_blocks_and_segments() {
    let history = [entry("alloc", 130, 5, 0), entry("free_completed", 200, 20, 0), entry("segment_free", 200, 20, 0)];
    let trace = read(snapshot(&[segment(0, 100, 40, &[(100, 10), (130, 5)])], &[&history])).unwrap();
    let context = trace.context();
    assert_eq!((context.inherited, context.peak_live, context.held[0]), (2, 35 * MIB, (0, 60 * MIB)));
    assert_eq!(holes(&trace), [vec![(10, 20), (35, 5)], vec![]]);
    assert_noted(&trace, "mid-run");
}

#[test]
fn without_a_history_the_live_blocks_are_the_peak() {
    let segments = [segment(0, 100, 40, &[(110, 10)])];
    for bytes in [snapshot(&segments, &[&[]]), pickle(list(&segments))] {
        let trace = read(bytes).unwrap();
        assert_eq!((trace.context().peak_live, holes(&trace)), (10 * MIB, vec![vec![(0, 10), (20, 20)]]));
        assert_noted(&trace, "no history");
    }
}

#[test]
fn of_several_gpus_the_one_that_ran_out_is_taken_unless_another_is_chosen() {
    let busy = [entry("alloc", 1, 1, 0), entry("alloc", 2, 1, 0), entry("alloc", 3, 1, 0)];
    let bytes =
        snapshot(&[segment(3, 9, 9, &[(9, 9)])], &[&busy, &[], &[entry("alloc", 1, 7, 0), entry("oom", 0, 9, 0)]]);
    let peak = |gpu| read_gpu(&bytes, gpu).map(|trace| trace.context().peak_live / MIB);
    assert_eq!([None, Some(0), Some(3)].map(|gpu| peak(gpu).unwrap()), [7, 3, 9]);
    assert_noted(&read(&bytes).unwrap(), "GPUs 0, 2, 3; this is GPU 2");
    assert!(peak(Some(1)).unwrap_err().cause.contains("nothing on GPU 1"));
}

#[test]
fn an_expandable_segment_is_held_where_it_is_mapped() {
    let history = [
        entry("segment_map", 0, 20, 0),
        entry("segment_map", 20, 60, 0),
        entry("segment_unmap", 40, 20, 0),
        entry("alloc", 10, 20, 0),
    ];
    let trace = read(snapshot(&[], &[&history])).unwrap();
    assert_eq!(holes(&trace), [vec![(0, 10), (30, 10)], vec![(0, 20)]]);
    assert_eq!(trace.context().held.last(), Some(&(0, 60 * MIB)));
    assert_noted(&trace, "expandable");
}

#[test]
fn a_block_is_live_until_its_free_completes_if_the_history_says_when() {
    let history = [
        entry("alloc", 0, 8, 0),
        entry("free_requested", 0, 8, 0),
        entry("alloc", 8, 4, 0),
        entry("free_completed", 0, 8, 0),
    ];
    let late = read(snapshot(&[], &[&history])).unwrap();
    assert_noted(&late, "until their free completed: 1");
    let skipped = read(snapshot(&[], &[&history[..3]])).unwrap();
    assert_eq!([late, skipped].map(|trace| trace.context().peak_live / MIB), [12, 8]);

    let no_frees = read(snapshot(&[], &[&[entry("alloc", 0, 8, 0), entry("alloc", 0, 4, 0)]])).unwrap();
    assert_eq!(no_frees.context().peak_live, 8 * MIB);
    assert_noted(&no_frees, "used again: 1");
    assert_noted(&no_frees, "what PyTorch held is unknown");
}

#[test]
fn each_failure_has_its_cause() {
    let cause = |device_free, size, stream| {
        let history =
            [entry("segment_alloc", 0, 300, 0), entry("alloc", 100, 100, 0), entry("oom", device_free, size, stream)];
        read(snapshot(&[], &[&history])).unwrap().context().refusals[0].account.unwrap().cause
    };
    assert_eq!(cause(10, 150, 0), Cause::Fragmented);
    assert_eq!(cause(10, 50, 7), Cause::Withheld);
    assert_eq!(cause(10, 211, 0), Cause::DeviceFull);
    assert_eq!(cause(9000, 211, 0), Cause::Limit);
}
