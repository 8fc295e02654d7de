//! Programs of pool operations under the simulator's race check, with every block's bytes checked.
#![no_main]

mod arrays;
mod blocks;
mod graphs;
mod ops;
mod refusals;

use arbitrary::{Arbitrary, Unstructured};
use ebbflow::sim::{Failure, Graph, Sim};
use ebbflow::{Amount, Arena, Config, Error, HostPool, Pool, Route, Stream};
use ops::{MIB, Op, Pick, Setup, Source};

const STREAMS: usize = 4;

/// The fields drop in order, so blocks and arrays outlive the pool's handle.
struct World {
    sim: Sim,
    pool: Pool,
    neighbour: Pool,
    host: HostPool,
    arena: Arena,
    route: Option<Route>,
    graph: Option<(Graph, Arena, &'static str)>,
    blocks: Vec<blocks::Live>,
    arrays: Vec<arrays::Array>,
    streams: Vec<Stream>,
    /// The handle behind each borrowed stream.
    borrowed: [Option<usize>; STREAMS],
    failure: Option<(u64, Failure)>,
    last_error: Option<Error>,
    byte: u8,
    is_debugged: bool,
    lacks_addresses: bool,
}

fn slot(stream: Pick) -> usize {
    stream.among(STREAMS).unwrap()
}

impl World {
    fn new(sim: &Sim, setup: &Setup) -> Option<Self> {
        let (device, settings) = (sim.device(), setup.settings());
        let pool = if setup.is_scaled_down { Pool::scaled_down } else { Pool::with_config }(device, &settings).ok()?;
        Some(Self {
            sim: sim.clone(),
            arena: pool.arena().unwrap(),
            pool,
            neighbour: Pool::with_config(device, &Config::default()).unwrap(),
            host: HostPool::pinned(device, &Config::default()).unwrap(),
            route: None,
            graph: None,
            blocks: Vec::new(),
            arrays: Vec::new(),
            streams: (0..STREAMS).map(|_| device.create_stream().unwrap()).collect(),
            borrowed: [None; STREAMS],
            failure: None,
            last_error: None,
            byte: 0,
            is_debugged: settings.debug,
            lacks_addresses: setup.device().address_space < 1 << 40,
        })
    }

    fn stream(&self, pick: Pick) -> Stream {
        self.streams[slot(pick)].clone()
    }

    fn next_byte(&mut self) -> u8 {
        self.byte = self.byte % 200 + 1;
        self.byte
    }

    /// Calls into the pool under the planned failure, which spares the program's own calls.
    fn risk<T>(&mut self, call: impl FnOnce(&mut Self) -> ebbflow::Result<T>) -> Option<T> {
        let planned = self.failure.take().inspect(|&(skip, failure)| self.sim.fail_after(None, skip, failure));
        let before = self.pool.stats();
        let result = call(self);
        let failed = planned.is_some() && !self.sim.cancel_failure();
        let after = self.pool.stats();
        let most = after.limit.unwrap_or(u64::MAX);
        assert!(after.held_bytes <= most.max(before.held_bytes), "the limit was passed");
        assert!(after.peak_held_bytes <= most.max(before.peak_held_bytes), "the limit was passed for a moment");
        match result.as_ref().err() {
            None | Some(Error::Unsupported(_) | Error::OutOfMemory(_)) => {}
            Some(Error::Driver(_)) if failed => {}
            Some(Error::PagesDropped) if self.pool.tags().iter().any(|tag| tag.is_asleep) => {}
            Some(error) => panic!("{error}"),
        }
        result.map_err(|error| self.last_error = Some(error)).ok()
    }

    fn apply(&mut self, op: &Op) {
        match *op {
            Op::Alloc(stream, size) => self.alloc(stream, size.bytes(), Source::Pool),
            Op::AllocFrom(stream, size, source) => self.alloc(stream, size.bytes(), source),
            Op::Free(block) => self.free(block, None),
            Op::FreeOn(stream, block) => self.free(block, Some(stream)),
            Op::ReadOn(stream, block) => self.read_on(stream, block, true),
            Op::ReadUnnamed(stream, block) => self.read_on(stream, block, false),
            Op::Run(stream, steps) => self.sim.run(&self.stream(stream), steps.into()),
            Op::ReplaceStream(stream, borrowed) => self.replace_stream(slot(stream), borrowed),
            Op::Capture(stream, sizes, tag) => self.capture(&self.stream(stream), sizes, tag),
            Op::Launch(stream) => self.launch(&self.stream(stream)),
            Op::DropGraph => self.graph = None,
            Op::ReplaceArena => self.arena = self.pool.arena().unwrap(),
            Op::Route(stream) => self.route = stream.map(|at| self.arena.route_stream(&self.stream(at)).unwrap()),
            Op::Sleep(tag) => self.sleep(tag),
            Op::Wake(tag) => self.wake(tag),
            Op::Trim(true) => drop(self.risk(|this| this.pool.trim())),
            Op::Trim(false) => drop(self.risk(|this| this.pool.trim_idle())),
            Op::SetLimit(limit) => {
                self.risk(|this| this.pool.set_limit(limit.map(|limit| Amount::Bytes(u64::from(limit) * MIB / 2))));
            }
            Op::Occupy(share) => drop(self.sim.occupy(u64::from(share) * MIB / 4)),
            Op::ResetPeaks => self.pool.reset_peaks(),
            Op::Check => assert_eq!(self.risk(|this| this.pool.check()).unwrap_or_default(), []),
            Op::Fail(skip, true) => self.failure = Some((u64::from(skip % 32), Failure::OutOfMemory)),
            Op::Fail(skip, false) => self.failure = Some((u64::from(skip % 32), Failure::Error)),
            Op::NewArray(stream, size) => self.new_array(stream, size.bytes() as usize),
            Op::Update(stream, array, part) => self.update(stream, array, part),
            Op::Guard(stream, array) => self.toggle_guard(stream, array),
            Op::Hint(array, is_needed) => self.hint(array, is_needed),
            Op::DropArray(array) => self.drop_array(array),
            Op::Compact(budget) => {
                self.risk(|this| this.pool.compact(budget.map(ops::Size::bytes)).and(this.host.compact(None)));
            }
        }
        assert_eq!(self.sim.faults(), [], "after {op:?}");
        let in_blocks: u64 = self.blocks.iter().map(|live| live.block.len()).sum();
        let in_arrays: u64 = self.arrays.iter().map(|array| array.data.stats().device_bytes).sum();
        assert_eq!(self.pool.stats().live_bytes + self.neighbour.stats().live_bytes, in_blocks + in_arrays);
    }

    fn replace_stream(&mut self, at: usize, borrowed: bool) {
        self.blocks.iter_mut().for_each(|live| live.writer = live.writer.filter(|&writer| writer != at));
        self.arrays.iter_mut().for_each(|array| array.guard = None);
        self.borrowed[at].inspect(|&raw| self.sim.destroy_raw_stream(raw));
        self.borrowed[at] = borrowed.then(|| self.sim.create_raw_stream());
        self.streams[at] = match self.borrowed[at] {
            // SAFETY: the handle is destroyed only when the stream is replaced.
            Some(raw) => unsafe { Stream::borrow(self.sim.device(), raw) },
            None => self.sim.device().create_stream().unwrap(),
        };
    }
}

#[derive(Debug)]
struct Program(Setup, Vec<Op>);

impl Arbitrary<'_> for Program {
    fn arbitrary(bytes: &mut Unstructured<'_>) -> arbitrary::Result<Self> {
        let (setup, mut ops) = (bytes.arbitrary()?, Vec::new());
        while !bytes.is_empty() {
            ops.push(bytes.arbitrary()?);
        }
        Ok(Self(setup, ops))
    }
}

libfuzzer_sys::fuzz_target!(|program: Program| {
    let Program(setup, ops) = program;
    let sim = Sim::new(setup.device());
    if let Some(mut world) = World::new(&sim, &setup) {
        ops.iter().for_each(|op| world.apply(op));
        world.failure = None;
        world.blocks.iter().for_each(|live| world.expect(live));
        world.check_arrays();
    }
    ebbflow_fuzz::assert_clean(&sim);
});
