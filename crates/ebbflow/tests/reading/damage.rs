//! Seeded damage to real files: each is read or refused, and what is read holds together.

use super::*;
use ebbflow::trace::Event;

/// More can be asked for, to fuzz.
fn rounds() -> u64 {
    std::env::var("EBBFLOW_DAMAGE_ROUNDS").map_or(400, |rounds| rounds.parse().unwrap())
}

fn damaged(original: &[u8], seed: u64) -> Vec<u8> {
    let (mut state, mut bytes) = (seed, original.to_vec());
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 33) as usize % bound.max(1)
    };
    for _ in 0..=below(3) {
        let (at, from) = (below(bytes.len()), below(original.len()));
        let (end, piece) = (bytes.len().min(at + 1 + below(8)), &original[from..original.len().min(from + below(80))]);
        match below(6) {
            0 => drop(bytes.drain(at..end)),
            1 => drop(bytes.splice(at..at, piece.iter().copied())),
            2 => bytes[at..end].fill([0, b'9', 0x7f, 0xff][below(4)]),
            3 => bytes[at] = original[from],
            _ => bytes[at] ^= 1 << below(8),
        }
    }
    bytes
}

fn assert_sound(trace: &Trace) {
    let (mut sizes, mut live, mut peak) = (vec![0; trace.slots()], 0, 0);
    for event in trace.events() {
        let (slot, stream, bytes) = match *event {
            Event::Alloc { slot, stream, bytes, .. } => (slot, stream, bytes),
            Event::Free { slot, stream, .. } => (slot, stream, 0),
            _ => unreachable!(),
        };
        let before = std::mem::replace(&mut sizes[slot as usize], bytes);
        assert!((before == 0) != (bytes == 0) && (stream as usize) < trace.streams());
        live = live - before + bytes;
        peak = live.max(peak);
    }
    assert_eq!(peak, trace.context().peak_live);
    let segments = &trace.context().segments;
    assert!(segments.iter().all(|segment| segment.holes.iter().all(|(at, len)| at + len <= segment.len)));
}

/// Returns how many of the damaged files were read.
fn survives(original: &[u8], read: impl Fn(Vec<u8>) -> Result<Trace, ReadError>) -> u64 {
    (0..rounds()).filter_map(|seed| read(damaged(original, seed)).ok()).inspect(assert_sound).count() as u64
}

#[test]
fn a_damaged_log() {
    assert!((1..rounds()).contains(&survives(&sample("rmm_cupy.csv")[..4000], read)));
}

#[test]
fn a_damaged_snapshot() {
    assert!((1..rounds()).contains(&survives(&sample("torch_snapshot.pickle"), read)));
}

#[test]
fn a_damaged_gzip() {
    assert!(survives(&gzip(&sample("torch_snapshot.pickle")), read) < rounds() / 10);
}

#[test]
fn damaged_notes_never_stop_the_log() {
    let log = "Action,Pointer,Size,Stream\nallocate,0x10,8,0\nallocate,0x20,9,0\nallocate failure,,70,0\n";
    let notes = "ebbflow-notes\t1\ndevice\tcuda:0\t99\t50\ntag\t1\tk\\tv\nsite\t1\ta.py\t3\tf\tb.py\t4\tg\n\
                 row\t1\t16\t8\t1\t1\nheld\t1\t40\nrow\t2\t32\t9\t0\t1\nrow\t3\t0\t70\t1\t0\n\
                 account\t3\tlimit\t40\t17\t3\t20\t0\t0\t20\t50\t0\t59\n";
    let with_notes = |notes| std::fs::write(scratch(".notes"), notes).map(|()| read(log)).unwrap();
    assert_eq!(survives(notes.as_bytes(), with_notes), rounds());
}
