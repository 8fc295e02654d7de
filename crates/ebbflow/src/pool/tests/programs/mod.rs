//! Random programs on the simulator, against a plain list of what is live.

mod naps;
mod refusals;

use crate::sim::{Failure, FaultKind, Graph, Sim, SimConfig};
use crate::size::{KIB, MIB};
use crate::{Amount, Arena, Block, Config, Device, Error, Mode, OutOfMemory, Overflow, Pool, Stream};
use naps::Nap;
use proptest::prelude::*;
use refusals::{Request, Source};

const STREAMS: usize = 4;

#[derive(Clone, Debug)]
enum Op {
    Alloc { stream: usize, bytes: u64, in_arena: bool, aligned: bool },
    AllocIdle { stream: usize, bytes: u64 },
    Free { pick: usize },
    FreeOn { pick: usize, stream: usize },
    ReadOn { pick: usize, stream: usize },
    Run { stream: usize, steps: u64 },
    ReplaceStream { stream: usize, borrowed: bool },
    Capture { stream: usize, sizes: Vec<u64> },
    Launch { stream: usize },
    DropGraph,
    ReplaceArena,
    DropAndRestorePages,
    Nap(Nap),
    Trim { wait: bool },
    SetLimit(Option<u64>),
    Fail { skip: u64, exhausted: bool },
}

fn size() -> impl Strategy<Value = u64> {
    prop_oneof![1..4 * KIB, 1..MIB, MIB..6 * MIB, MIB..40 * MIB, (1..12u64).prop_map(|pages| pages * 2 * MIB)]
}

fn op() -> impl Strategy<Value = Op> {
    let (stream, pick, rarely) = (|| 0..STREAMS, || 0..999usize, || prop::bool::weighted(0.1));
    prop_oneof![
        30 => (stream(), size(), rarely(), rarely())
            .prop_map(|(stream, bytes, in_arena, aligned)| Op::Alloc { stream, bytes, in_arena, aligned }),
        2 => (stream(), size()).prop_map(|(stream, bytes)| Op::AllocIdle { stream, bytes }),
        22 => pick().prop_map(|pick| Op::Free { pick }),
        4 => (pick(), stream()).prop_map(|(pick, stream)| Op::FreeOn { pick, stream }),
        6 => (pick(), stream()).prop_map(|(pick, stream)| Op::ReadOn { pick, stream }),
        8 => (stream(), 0..20u64).prop_map(|(stream, steps)| Op::Run { stream, steps }),
        2 => (stream(), any::<bool>()).prop_map(|(stream, borrowed)| Op::ReplaceStream { stream, borrowed }),
        1 => (stream(), prop::collection::vec(size(), 1..5)).prop_map(|(stream, sizes)| Op::Capture { stream, sizes }),
        2 => stream().prop_map(|stream| Op::Launch { stream }),
        1 => prop_oneof![Just(Op::DropGraph), Just(Op::ReplaceArena), Just(Op::DropAndRestorePages)],
        5 => naps::nap().prop_map(Op::Nap),
        1 => any::<bool>().prop_map(|wait| Op::Trim { wait }),
        1 => prop::option::of(40 * MIB..200 * MIB).prop_map(Op::SetLimit),
        3 => (0..12u64, any::<bool>()).prop_map(|(skip, exhausted)| Op::Fail { skip, exhausted }),
    ]
}

struct Live {
    block: Block,
    /// Where it was written, or `None` once that stream has been replaced.
    stream: Option<usize>,
    byte: u8,
    request: Request,
}

struct Program {
    sim: Sim,
    pool: Pool,
    arena: Arena,
    arenas_replaced: usize,
    streams: Vec<Stream>,
    live: Vec<Live>,
    graph: Option<(Graph, Arena)>,
    /// A failure for the next operation.
    failure: Option<(u64, Failure)>,
    /// Why the last call ran out of memory, unless that was a planned failure.
    refusal: Option<OutOfMemory>,
    has_failed: bool,
    lacks_addresses: bool,
    byte: u8,
    /// The simulator copies byte by byte, so a sleep that would keep more than this is left out.
    most_saved: u64,
}

impl Program {
    /// Runs a call into the pool under the planned failure, so that the test's own calls are spared.
    fn risk<T>(&mut self, call: impl FnOnce(&Self) -> crate::Result<T>) -> Option<T> {
        let planned = self.failure.take().inspect(|&(skip, failure)| self.sim.fail_after(None, skip, failure));
        let held = self.pool.stats().held_bytes;
        self.refusal = None;
        self.pool.engine().unwrap().tally().reset_peak();
        let result = call(self);
        let failed = planned.is_some() && !self.sim.cancel_failure();
        self.has_failed |= failed;
        let stats = self.pool.stats();
        assert!(stats.peak_held_bytes <= stats.limit.unwrap_or(u64::MAX).max(held), "the limit was passed");
        match result {
            Ok(value) => return Some(value),
            Err(Error::OutOfMemory(report)) => self.refusal = Some(*report).filter(|_| !failed),
            Err(Error::Driver(_)) if failed => {}
            Err(Error::Unsupported(_)) => {}
            Err(Error::PagesDropped) if self.pool.tags().iter().any(|tag| tag.is_asleep) => {}
            Err(error) => panic!("{error}"),
        }
        None
    }

    fn keep(&mut self, block: Option<Block>, stream: usize, request: Request) {
        let Some(block) = block else { return self.judge_refusal(request) };
        self.byte = self.byte.wrapping_add(1);
        self.sim.write(&self.streams[stream], block.address(), block.len(), self.byte);
        self.live.push(Live { block, stream: Some(stream), byte: self.byte, request });
    }

    fn take(&mut self, pick: usize) -> Option<Block> {
        let Live { block, stream, byte, .. } = self.live.swap_remove(pick.checked_rem(self.live.len())?);
        if let Some(stream) = stream.filter(|_| !block.is_asleep()) {
            self.sim.expect(&self.streams[stream], block.address(), block.len(), byte);
        }
        Some(block)
    }

    fn apply(&mut self, op: Op) {
        match op {
            Op::Alloc { stream, bytes, in_arena, aligned } => {
                let alloc = |this: &Self| match (in_arena, aligned) {
                    (true, _) => this.arena.alloc(bytes, &this.streams[stream]),
                    (_, true) => this.pool.alloc_aligned(bytes, 4096, &this.streams[stream]),
                    _ => this.pool.alloc(bytes, &this.streams[stream]),
                };
                let (undisturbed, block) = (self.failure.is_none(), self.risk(alloc));
                match &block {
                    Some(block) => assert_eq!(block.address() % if aligned && !in_arena { 4096 } else { 512 }, 0),
                    None if undisturbed => assert!(alloc(self).is_err(), "it worked on an identical retry"),
                    None => {}
                }
                let source = if in_arena { Source::Arena(self.arenas_replaced) } else { Source::Main };
                self.keep(
                    block,
                    stream,
                    Request { bytes, alignment: if aligned && !in_arena { 4096 } else { 1 }, source },
                );
            }
            Op::AllocIdle { stream, bytes } => {
                let block = self.risk(|this| this.pool.alloc_idle(bytes));
                self.keep(block, stream, Request { bytes, alignment: 1, source: Source::Main });
            }
            Op::Free { pick } => {
                let block = self.take(pick);
                self.risk(|_| Ok(block.map(drop)));
            }
            Op::FreeOn { pick, stream } => {
                let block = self.take(pick);
                self.risk(|this| block.map_or(Ok(()), |block| block.free_on(&this.streams[stream])));
            }
            Op::ReadOn { pick, stream } => {
                let Some(pick) = pick.checked_rem(self.live.len()) else { return };
                let (live, reader) = (&mut self.live[pick], &self.streams[stream]);
                let Some(writer) = live.stream.filter(|_| !live.block.is_asleep()) else { return };
                reader.wait_for(&self.streams[writer].fence().unwrap()).unwrap();
                live.block.mark_used_on(reader).unwrap();
                self.sim.expect(reader, live.block.address(), live.block.len(), live.byte);
            }
            Op::Run { stream, steps } => self.sim.run(&self.streams[stream], steps),
            Op::ReplaceStream { stream, borrowed } => {
                self.live.iter_mut().filter(|live| live.stream == Some(stream)).for_each(|live| live.stream = None);
                self.retire_stream(stream);
                let device = self.sim.device();
                self.streams[stream] = match borrowed {
                    #[allow(unsafe_code)]
                    // SAFETY: the handle is destroyed only when the stream is replaced.
                    true => unsafe { Stream::borrow(device, self.sim.create_raw_stream()) },
                    false => device.create_stream().unwrap(),
                };
            }
            Op::Capture { stream, sizes } => self.capture(&self.streams[stream].clone(), &sizes),
            Op::Launch { stream } => {
                let Some((graph, _)) = self.graph.as_ref().filter(|(_, arena)| !naps::is_asleep(arena)) else { return };
                // A graph must not overlap its own last launch.
                self.streams[stream].wait_for(&self.sim.device().fence_all_streams().unwrap().unwrap()).unwrap();
                self.sim.launch(graph, &self.streams[stream]);
            }
            Op::DropGraph => self.graph = None,
            Op::ReplaceArena => {
                (self.arena, self.arenas_replaced) = (self.pool.arena().unwrap(), self.arenas_replaced + 1)
            }
            Op::DropAndRestorePages => {
                let Some((_, arena)) = &self.graph else { return };
                #[allow(unsafe_code)]
                // SAFETY: the graph writes its blocks before it reads them, and runs only once they are restored.
                let (arena, _) = (arena.clone(), unsafe { arena.drop_pages() });
                if self.risk(|_| arena.restore_pages()).is_none() {
                    self.graph = None;
                }
            }
            Op::Nap(nap) => self.nap(nap),
            Op::Trim { wait } => drop(self.risk(|this| if wait { this.pool.trim() } else { this.pool.trim_idle() })),
            Op::SetLimit(limit) => drop(self.risk(|this| this.pool.set_limit(limit.map(Amount::Bytes)))),
            Op::Fail { skip, exhausted } => {
                self.failure = Some((skip, if exhausted { Failure::OutOfMemory } else { Failure::Error }));
            }
        }
    }

    fn retire_stream(&self, stream: usize) {
        if self.streams[stream].is_borrowed() {
            self.sim.destroy_raw_stream(self.streams[stream].raw());
        }
    }

    fn capture(&mut self, stream: &Stream, sizes: &[u64]) {
        let arena = self.pool.arena().unwrap();
        let Some(capture) = self.risk(|_| arena.begin_capture(Some(stream))) else { return };
        self.sim.begin_capture(stream);
        let mut previous = None;
        for &bytes in sizes {
            let Some(block) = self.risk(|this| this.pool.alloc(bytes, stream)) else { continue };
            self.sim.write(stream, block.address(), bytes, bytes as u8);
            if let Some(block) = previous.replace(block) {
                self.sim.expect(stream, block.address(), block.len(), block.len() as u8);
            }
        }
        drop(previous);
        self.graph = Some((self.sim.end_capture(stream), arena));
        drop(capture);
    }
}

type Open = fn(&Device, &Config) -> crate::Result<Pool>;

fn policy() -> impl Strategy<Value = Open> {
    prop_oneof![Just(Pool::with_config as Open), Just(Pool::scaled_down as Open)]
}

/// Runs `ops`, frees everything, and returns the device.
fn run(config: SimConfig, open: Open, settings: &Config, ops: Vec<Op>, prepare: impl FnOnce(&mut Program)) -> Sim {
    let (lacks_addresses, sim) = (config.largest_reservation < u64::MAX, Sim::new(config));
    let pool = open(sim.device(), settings).unwrap();
    let streams = (0..STREAMS).map(|_| sim.device().create_stream().unwrap()).collect();
    let arena = pool.arena().unwrap();
    let mut program = Program {
        sim: sim.clone(),
        pool,
        arena,
        arenas_replaced: 0,
        streams,
        live: Vec::new(),
        graph: None,
        failure: None,
        refusal: None,
        has_failed: false,
        lacks_addresses,
        byte: 0,
        most_saved: MIB / 4,
    };
    prepare(&mut program);
    for op in ops {
        program.apply(op);
        program.pool.check_books();
        let stats = program.pool.stats();
        assert_eq!(stats.live_bytes, program.live.iter().map(|live| live.block.len()).sum::<u64>());
        assert_eq!((stats.held_bytes, stats.overflow_held_bytes), (sim.usage().memory, sim.usage().on_host));
        assert!(stats.overflow_held_bytes <= program.pool.engine().unwrap().settings().overflow.unwrap_or(0));
    }
    while program.take(0).is_some() {}
    program.graph = None;
    program.pool.trim().unwrap();
    assert_eq!((program.pool.stats().held_bytes, sim.usage().memory, sim.usage().on_host), (0, 0, 0));
    (0..STREAMS).for_each(|stream| program.retire_stream(stream));
    drop(program);
    sim.run_all();
    sim
}

fn device() -> impl Strategy<Value = SimConfig> {
    let memory = prop_oneof![Just(1u64 << 32), 80 * MIB..300 * MIB];
    let addresses = prop_oneof![4 => Just(u64::MAX), 1 => Just(32 * MIB)];
    (memory, addresses, prop::bool::weighted(0.2)).prop_map(|(memory, largest_reservation, runs_at_once)| SimConfig {
        memory,
        largest_reservation,
        runs_at_once,
        ..SimConfig::default()
    })
}

fn settings() -> impl Strategy<Value = Config> {
    let mode = prop_oneof![6 => Just(Mode::Pages), 2 => Just(Mode::Chunks), 1 => Just(Mode::Off)];
    let overflow = prop::option::weighted(0.4, 2 * MIB..200 * MIB);
    let sometimes = |bytes| prop::option::weighted(0.2, Just(Amount::Bytes(bytes)));
    (mode, prop::option::of(48 * MIB..200 * MIB), sometimes(8 * MIB), sometimes(16 * MIB), overflow).prop_map(
        |(mode, limit, max_idle, headroom, overflow)| Config {
            overflow: overflow.filter(|_| mode == Mode::Pages).map(|bytes| Overflow::UpTo(Amount::Bytes(bytes))),
            mode: Some(mode),
            limit: limit.map(Amount::Bytes),
            max_idle,
            headroom,
            ..Config::default()
        },
    )
}

proptest! {
    #![proptest_config(crate::testing::seeded(1500))]

    #[test]
    fn no_program_races_or_leaks(config in device(), open in policy(), settings in settings(), ops in prop::collection::vec(op(), 0..150)) {
        let sim = run(config, open, &settings, ops, |_| ());
        assert_clean(&sim);
    }
}

fn assert_clean(sim: &Sim) {
    assert_eq!(sim.faults(), []);
    let usage = sim.usage();
    assert_eq!((usage.pages, usage.mappings, usage.addresses, usage.pinned), (0, 0, 0, 0));
}

#[test]
fn the_race_check_fires_when_the_pools_wait_is_removed() {
    let alloc = |stream| Op::Alloc { stream, bytes: 32 * MIB, in_arena: false, aligned: false };
    let settings = Config { limit: Some(Amount::Bytes(32 * MIB)), ..Config::default() };
    let faults = |prepare: fn(&mut Program)| {
        let sim = run(
            SimConfig::default(),
            Pool::with_config,
            &settings,
            vec![alloc(0), Op::Free { pick: 0 }, alloc(1)],
            prepare,
        );
        sim.faults().into_iter().map(|fault| fault.kind).collect::<Vec<_>>()
    };
    assert_eq!(faults(|_| ()), []);
    assert!(faults(|program| program.sim.ignore_waits()).contains(&FaultKind::Race));
}

#[test]
fn the_simulator_objects_to_an_unmap_under_pending_work() {
    let sim = Sim::new(SimConfig::default());
    let pool = Pool::with_config(sim.device(), &Config::default()).unwrap();
    let [marked, unmarked] = [(); 2].map(|()| sim.device().create_stream().unwrap());
    let block = pool.alloc(MIB, &marked).unwrap();
    sim.write(&unmarked, block.address(), MIB, 1);
    drop(block);
    pool.trim().unwrap();
    assert_eq!(sim.faults().into_iter().map(|fault| fault.kind).collect::<Vec<_>>(), [FaultKind::UnmapInUse]);
}

/// The last request once failed, and then worked on an identical retry.
#[test]
fn a_request_short_of_addresses_looks_again_after_releasing_memory() {
    let a = |stream, bytes| Op::Alloc { stream, bytes, in_arena: false, aligned: false };
    let f = |pick| Op::Free { pick };
    #[rustfmt::skip]
    let ops = vec![
        Op::AllocIdle { stream: 0, bytes: 163329 },
        Op::Alloc { stream: 2, bytes: 5149697, in_arena: false, aligned: true }, f(0), f(0),
        Op::Alloc { stream: 0, bytes: 4874753, in_arena: false, aligned: true }, a(2, 2097153), a(2, 4194304),
        Op::ReadOn { pick: 0, stream: 0 }, Op::AllocIdle { stream: 0, bytes: 1918465 }, a(0, 2561), a(0, 345089),
        f(39), a(0, 11117057), f(163), a(0, 1), Op::AllocIdle { stream: 0, bytes: 12582912 }, a(0, 513), f(19),
        f(633), a(2, 1975809), Op::FreeOn { pick: 673, stream: 0 }, a(1, 25028611), a(1, 1787), f(184), f(23),
        a(0, 847702), a(2, 3177863), a(1, 154859), a(1, 3323006), a(1, 283958), a(1, 997891), a(1, 12582912),
        a(0, 41800577), f(355), a(0, 1048577), a(0, 4347905), f(45), f(855), a(0, 1), a(0, 1),
        Op::Capture { stream: 0, sizes: vec![1, 4993025, 5492225] }, f(43),
        Op::Alloc { stream: 0, bytes: 1, in_arena: true, aligned: false }, f(475), a(0, 1), a(0, 12582912), f(678),
        a(0, 1), f(484), a(0, 4331009), f(525), Op::FreeOn { pick: 578, stream: 0 }, f(250), a(0, 39845889),
        a(0, 8388608), f(80), a(0, 23068673), a(0, 1), f(497), f(555),
        Op::Alloc { stream: 0, bytes: 16777217, in_arena: true, aligned: false }, a(0, 1),
        Op::Alloc { stream: 0, bytes: 1, in_arena: true, aligned: false }, f(163), f(177), a(0, 31877633),
    ];
    let device = SimConfig { memory: 1 << 32, largest_reservation: 32 * MIB, ..SimConfig::default() };
    let settings = "limit=168MiB,max_idle=8MiB".parse().unwrap();
    assert_eq!(run(device, Pool::with_config, &settings, ops, |_| ()).faults(), []);
}
