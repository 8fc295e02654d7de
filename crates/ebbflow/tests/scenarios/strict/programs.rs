//! Random programs that are right only by what PyTorch's and CuPy's own allocators guarantee.
//!
//! They use blocks on other streams with no mark, and order that use only before the next allocation by the same
//! library on the block's own stream. The simulator's race check does the rest.

use super::library;
use crate::rig::*;
use ebbflow::sim::{Call, FaultKind, Graph, Sim};
use ebbflow::{Amount, Arena, Block, Contents, Error, Fence, Pool, Stream};
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use std::collections::BTreeMap;

/// The last one never allocates, so the pool never hears of it.
const STREAMS: usize = 4;

/// A library and a stream. Library 0 is a program that keeps the Rust interface's own rule.
type Owner = (u8, usize);

#[derive(Clone, Copy, Debug)]
enum Place {
    Main,
    PrivatePool,
    Tag,
}

#[derive(Clone, Debug)]
enum Op {
    /// With `first_on`, the host waits for the owner's stream beforehand, and another stream writes with no wait.
    Alloc {
        owner: Owner,
        bytes: u64,
        place: Place,
        first_on: Option<usize>,
    },
    ReadOn {
        pick: usize,
        stream: usize,
        marked: bool,
    },
    Free {
        pick: usize,
    },
    Run {
        stream: usize,
        steps: u64,
    },
    ReplaceStream {
        stream: usize,
    },
    Graph {
        owner: Owner,
        bytes: u64,
        launch_on: usize,
    },
    ReplacePrivatePool,
    Trim {
        wait: bool,
    },
    SetLimit(Option<u64>),
    Nap,
}

fn op() -> impl Strategy<Value = Op> {
    let (stream, pick) = (|| 0..STREAMS, || 0..999usize);
    let owner = || (prop_oneof![1 => Just(0u8), 6 => Just(1u8), 3 => Just(2u8)], 0..STREAMS - 1);
    let size = || prop_oneof![1..MIB, MIB..6 * MIB, MIB..40 * MIB, Just(8 * MIB)];
    let place = prop_oneof![10 => Just(Place::Main), 1 => Just(Place::PrivatePool), 1 => Just(Place::Tag)];
    prop_oneof![
        30 => (owner(), size(), place, prop::option::weighted(0.1, stream()))
            .prop_map(|(owner, bytes, place, first_on)| Op::Alloc { owner, bytes, place, first_on }),
        25 => (pick(), stream(), prop::bool::weighted(0.2))
            .prop_map(|(pick, stream, marked)| Op::ReadOn { pick, stream, marked }),
        26 => pick().prop_map(|pick| Op::Free { pick }),
        12 => (stream(), 0..30u64).prop_map(|(stream, steps)| Op::Run { stream, steps }),
        1 => stream().prop_map(|stream| Op::ReplaceStream { stream }),
        1 => (owner(), size(), stream()).prop_map(|(owner, bytes, launch_on)| Op::Graph { owner, bytes, launch_on }),
        2 => any::<bool>().prop_map(|wait| Op::Trim { wait }),
        1 => prop::option::of(40 * MIB..200 * MIB).prop_map(Op::SetLimit),
        1 => prop_oneof![Just(Op::Nap), Just(Op::ReplacePrivatePool)],
    ]
}

struct Live {
    block: Block,
    owner: Owner,
    /// Zero for a block of the tag, once it has slept.
    byte: u8,
    written: Fence,
    /// The end of each use that has no mark.
    unmarked: Vec<Fence>,
}

struct Program<'a> {
    sim: &'a Sim,
    is_strict: bool,
    pool: Pool,
    private_pool: Arena,
    tag: Arena,
    streams: Vec<Stream>,
    raw_streams: Vec<usize>,
    live: Vec<Live>,
    /// What each owner waits for before its next allocation.
    owed: BTreeMap<Owner, Vec<Fence>>,
    graph: Option<(Graph, Arena)>,
    byte: u8,
}

fn frozen(pool: &Pool) -> Arena {
    let arena = pool.arena().unwrap();
    arena.freeze().unwrap();
    arena
}

impl Program<'_> {
    fn stream_of(&self, (number, stream): Owner) -> Stream {
        let stream = &self.streams[stream];
        if self.is_strict && number > 0 { stream.strict(library(number)) } else { stream.clone() }
    }

    /// Runs a call that needs no wait natively, unless memory runs out.
    fn without_waiting<T>(&self, owner: Owner, call: impl FnOnce() -> T) -> T {
        let waits = || [Call::WaitOnHost, Call::WaitOnStream].map(|call| self.sim.calls(Some(call)));
        let (before, result) = (waits(), call());
        if self.is_strict && owner.0 > 0 {
            assert_eq!(waits()[1], before[1], "a stream was made to wait");
            assert!(waits()[0] == before[0] || self.pool.stats().limit.is_some(), "the host was made to wait");
        }
        result
    }

    fn alloc(&mut self, owner: Owner, bytes: u64, place: Place, first_on: Option<usize>) {
        let (own, first_on) = (self.stream_of(owner), first_on.filter(|_| owner.0 > 0));
        self.owed.remove(&owner).into_iter().flatten().for_each(|fence| own.wait_for(&fence).unwrap());
        first_on.iter().for_each(|_| own.synchronize().unwrap());
        let block = self.without_waiting(owner, || match place {
            Place::Main => self.pool.alloc(bytes, &own),
            Place::PrivatePool => self.private_pool.alloc(bytes, &own),
            Place::Tag => self.tag.alloc(bytes, &own),
        });
        let block = match block {
            Err(Error::OutOfMemory(_) | Error::PagesDropped) => return,
            block => block.unwrap(),
        };
        let writer = &self.streams[first_on.unwrap_or(owner.1)];
        self.byte = self.byte % 255 + 1;
        write(self.sim, writer, &block, self.byte);
        let written = writer.fence().unwrap();
        let unmarked = first_on.map(|_| written.clone()).into_iter().collect();
        self.live.push(Live { block, owner, byte: self.byte, written, unmarked });
    }

    fn free(&mut self, pick: usize) {
        let Some(pick) = pick.checked_rem(self.live.len()) else { return };
        let Live { block, owner, unmarked, .. } = self.live.swap_remove(pick);
        self.owed.entry(owner).or_default().extend(unmarked);
        self.without_waiting(owner, || drop(block));
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Alloc { owner, bytes, place, first_on } => self.alloc(owner, bytes, place, first_on),
            Op::ReadOn { pick, stream, marked } => {
                let Some(pick) = pick.checked_rem(self.live.len()) else { return };
                let (live, reader) = (&mut self.live[pick], &self.streams[stream]);
                if live.block.is_asleep() {
                    return;
                }
                reader.wait_for(&live.written).unwrap();
                expect(self.sim, reader, &live.block, live.byte);
                match marked || live.owner.0 == 0 {
                    true => live.block.mark_used_on(reader).unwrap(),
                    false => live.unmarked.push(reader.fence().unwrap()),
                }
            }
            Op::Free { pick } => self.free(pick),
            Op::Run { stream, steps } => self.sim.run(&self.streams[stream], steps),
            Op::ReplaceStream { stream } => {
                let old = self.streams[stream].raw();
                if self.raw_streams.extract_if(.., |raw| *raw == old).count() > 0 {
                    self.sim.destroy_raw_stream(old);
                }
                let raw = self.sim.create_raw_stream();
                self.raw_streams.push(raw);
                self.streams[stream] = borrowed(self.sim, raw);
            }
            Op::Graph { owner, bytes, launch_on } => self.graph(owner, bytes, launch_on),
            Op::ReplacePrivatePool => self.private_pool = frozen(&self.pool),
            Op::Trim { wait } => drop(if wait { self.pool.trim() } else { self.pool.trim_idle() }.unwrap()),
            Op::SetLimit(limit) => self.pool.set_limit(limit.map(Amount::Bytes)).unwrap(),
            Op::Nap => {
                // SAFETY: the program leaves sleeping blocks alone.
                if unsafe { self.pool.sleep_tags(&["scratch"]) }.is_ok() {
                    self.live.iter_mut().filter(|live| live.block.is_asleep()).for_each(|live| live.byte = 0);
                    let _ = self.pool.wake();
                }
            }
        }
    }

    /// Captures a graph, during which another owner allocates, and launches it once.
    fn graph(&mut self, owner: Owner, bytes: u64, launch_on: usize) {
        let (own, arena) = (self.stream_of(owner), self.pool.arena().unwrap());
        let capture = arena.begin_capture(Some(&own)).unwrap();
        self.sim.begin_capture(&own);
        self.pool.alloc(bytes, &own).iter().for_each(|block| write(self.sim, &own, block, 1));
        drop(self.pool.alloc(bytes, &self.stream_of((owner.0, (owner.1 + 1) % (STREAMS - 1)))));
        let graph = self.sim.end_capture(&own);
        drop(capture);
        self.sim.launch(&graph, &self.streams[launch_on]);
        self.graph = Some((graph, arena));
    }
}

#[derive(Clone, Debug)]
struct Case {
    settings: &'static str,
    has_fence_on_all_streams: bool,
    ops: Vec<Op>,
}

fn case() -> impl Strategy<Value = Case> {
    let settings =
        prop::sample::select(&["", "", "limit=96MiB", "mode=chunks", "mode=chunks,limit=128MiB", "max_idle=8MiB"]);
    (settings, prop::bool::weighted(0.75), prop::collection::vec(op(), 0..150))
        .prop_map(|(settings, has_fence_on_all_streams, ops)| Case { settings, has_fence_on_all_streams, ops })
}

fn faults(case: Case, is_strict: bool) -> Vec<FaultKind> {
    let sim = sim_with(|config| config.has_fence_on_all_streams = case.has_fence_on_all_streams);
    let pool = pool(sim.device(), case.settings);
    let mut program = Program {
        sim: &sim,
        is_strict,
        private_pool: frozen(&pool),
        tag: pool.tag("scratch", Contents::Discard).unwrap(),
        pool: pool.clone(),
        streams: streams::<STREAMS>(sim.device()).into(),
        raw_streams: Vec::new(),
        live: Vec::new(),
        owed: BTreeMap::new(),
        graph: None,
        byte: 0,
    };
    case.ops.into_iter().for_each(|op| program.apply(op));
    drop(program);
    pool.trim().unwrap();
    assert_eq!(sim.usage().memory, 0);
    sim.run_all();
    sim.faults().into_iter().map(|fault| fault.kind).collect()
}

fn runner() -> TestRunner {
    let config = ProptestConfig { cases: 1000, failure_persistence: None, ..ProptestConfig::default() };
    TestRunner::new_with_rng(config, TestRunner::deterministic().new_rng())
}

#[test]
fn programs_that_are_right_on_their_own_allocator_are_right_on_strict_streams() {
    let is_clean = |case| {
        prop_assert_eq!(faults(case, true), []);
        Ok(())
    };
    runner().run(&case(), is_clean).unwrap();
}

#[test]
fn the_same_programs_race_and_lose_their_memory_on_plain_streams() {
    let mut runner = runner();
    let found: Vec<_> = (0..200).map(|_| faults(case().new_tree(&mut runner).unwrap().current(), false)).collect();
    let count = |kind| found.iter().filter(|faults| faults.contains(&kind)).count();
    assert!(count(FaultKind::Race) >= 40 && count(FaultKind::UnmapInUse) >= 40);
}
