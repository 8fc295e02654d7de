//! Random programs, checked against a plain array.

use crate::rig::{Rig, check_property};
use ebbflow::sim::{Failure, Sim};
use ebbflow::{
    Access, Amount, Config, Device, DeviceGuard, Error, HostBlock, HostGuard, HostPool, Pool, Result, Stream, Synced,
};
use proptest::prelude::*;

use std::ops::Range;

const LONGEST: usize = 3000;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Style {
    Dropped,
    Leaked,
    /// An owned guard that stays open.
    Held,
    Tried,
}

#[derive(Clone, Debug)]
enum Op {
    Use(Access, Style),
    Release,
    Prefetch {
        to_host: bool,
    },
    Resize,
    Shrink,
    /// Enough one-value writes to overflow the bookkeeping.
    Scatter,
    Run,
    Compact,
    /// A request that fits only if the buffer is spilled.
    Squeeze,
    NotNeeded,
}

#[derive(Clone, Debug)]
struct Step {
    op: Op,
    /// A stream, or past the last one the host.
    place: usize,
    ends: (usize, usize),
    /// The device whose call fails, and how many calls go through first.
    failure: Option<(usize, u64)>,
}

fn step() -> impl Strategy<Value = Step> {
    let access = prop::sample::select(&[Access::Read, Access::Read, Access::Write, Access::Overwrite][..]);
    let style = prop::sample::select(&[Style::Dropped, Style::Dropped, Style::Leaked, Style::Held, Style::Tried][..]);
    let op = prop_oneof![
        120 => (access, style).prop_map(|(access, style)| Op::Use(access, style)),
        45 => Just(Op::Release),
        20 => any::<bool>().prop_map(|to_host| Op::Prefetch { to_host }),
        10 => Just(Op::Resize),
        6 => Just(Op::Shrink),
        1 => Just(Op::Scatter),
        10 => Just(Op::Run),
        30 => prop::sample::select(vec![Op::Compact, Op::Squeeze, Op::NotNeeded]),
    ];
    let failure = prop::option::weighted(0.25, (0..2usize, 0..16u64));
    (op, 0..9usize, (0..LONGEST, 0..LONGEST), failure).prop_map(|(op, place, ends, failure)| Step {
        op,
        place,
        ends,
        failure,
    })
}

enum Guard {
    Host(HostGuard<u32>),
    Device(DeviceGuard<'static, u32>),
}

/// The plain array, and what device work has read and should have.
struct Model {
    values: Vec<u32>,
    stamp: u32,
    host: HostPool,
    seen: Vec<(HostBlock, Vec<u32>)>,
    sims: Vec<Sim>,
}

impl Model {
    /// Only the buffer's own calls are made to fail.
    fn disarm(&self) {
        for sim in &self.sims {
            sim.cancel_failure();
        }
    }

    fn store(&mut self, range: Range<usize>) -> u32 {
        self.stamp += 1;
        self.values[range].fill(self.stamp);
        self.stamp
    }

    fn on_host(&mut self, access: Access, range: Range<usize>, values: &mut [u32]) {
        assert!(access == Access::Overwrite || *values == self.values[range.clone()], "wrong values on the host");
        values.fill(self.store(range));
    }

    fn on_device(&mut self, access: Access, range: Range<usize>, guard: &DeviceGuard<'_, u32>) {
        self.disarm();
        let (stream, count) = (guard.stream(), range.len() as u64);
        if access != Access::Overwrite && count > 0 {
            let block = self.host.alloc(4 * count).unwrap();
            // SAFETY: the guard lends the source, and the block is left alone until the devices are idle.
            unsafe { stream.download(block.as_ptr(), guard.address(), 4 * count) }.unwrap();
            self.seen.push((block, self.values[range.clone()].to_vec()));
        }
        if access != Access::Read {
            // SAFETY: the guard lends these values for writing.
            unsafe { stream.fill(guard.address(), count, self.store(range)) }.unwrap();
        }
    }

    fn through(&mut self, access: Access, range: Range<usize>, guard: &mut Guard) {
        match guard {
            Guard::Device(guard) => self.on_device(access, range, guard),
            Guard::Host(guard) => match guard.as_mut_slice() {
                Some(values) => self.on_host(access, range, values),
                None => assert!(guard[..] == self.values[range], "wrong values on the host"),
            },
        }
    }
}

struct World {
    data: Synced<u32>,
    model: Model,
    places: Vec<(Pool, Stream)>,
    held: Vec<(Access, Range<usize>, Guard)>,
}

fn end<G>(guard: G, style: Style) {
    if style == Style::Leaked { std::mem::forget(guard) } else { drop(guard) }
}

impl World {
    fn arm(&self, step: &Step) {
        if let Some((sim, skip)) = step.failure.and_then(|(at, skip)| Some((self.model.sims.get(at)?, skip))) {
            sim.fail_after(None, skip, Failure::Error);
        }
    }

    fn clashes(&self, access: Access, range: &Range<usize>) -> bool {
        self.held.iter().any(|(held, other, _)| {
            (*held != Access::Read || access != Access::Read) && other.start.max(range.start) < other.end.min(range.end)
        })
    }

    fn touch(&mut self, access: Access, style: Style, range: Range<usize>, place: usize) -> Result<()> {
        let clashes = self.clashes(access, &range);
        let (data, model, at) = (&mut self.data, &mut self.model, range.clone());
        match (self.places.get(place), style, access) {
            (place, Style::Held | Style::Tried, _) => {
                let mut guard = match (place, style) {
                    (None, Style::Held) => Guard::Host(data.host_guard(access, at)?),
                    (None, _) => Guard::Host(data.try_host_guard(access, at)?),
                    (Some((pool, stream)), Style::Held) => Guard::Device(data.device_guard(access, at, pool, stream)?),
                    (Some((pool, stream)), _) => Guard::Device(data.try_device_guard(access, at, pool, stream)?),
                };
                model.through(access, range.clone(), &mut guard);
                match (guard, place) {
                    (guard, _) if style == Style::Held => self.held.push((access, range, guard)),
                    (Guard::Device(guard), Some((_, stream))) => guard.end_on(stream)?,
                    _ => {}
                }
            }
            (None, _, Access::Read) => {
                let guard = data.read(at)?;
                assert!(guard[..] == model.values[range], "wrong values on the host");
                end(guard, style);
            }
            (None, ..) => {
                let mut guard = if access == Access::Write { data.write(at) } else { data.overwrite(at) }?;
                model.on_host(access, range, &mut guard);
                end(guard, style);
            }
            (Some((pool, stream)), ..) => {
                let guard = match access {
                    Access::Read => data.read_on(at, pool, stream),
                    Access::Write => data.write_on(at, pool, stream),
                    _ => data.overwrite_on(at, pool, stream),
                }?;
                model.on_device(access, range, &guard);
                end(guard, style);
            }
        }
        assert!(!clashes, "two clashing guards were open");
        Ok(())
    }

    fn attempt(&mut self, step: &Step, range: Range<usize>) -> Result<()> {
        let (pool, stream) = self.places[step.place % self.places.len()].clone();
        match step.op {
            Op::Use(access, style) => self.touch(access, style, range, step.place)?,
            Op::Release if self.held.is_empty() => {}
            Op::Release => {
                let (access, range, mut guard) = self.held.swap_remove(step.ends.0 % self.held.len());
                self.model.through(access, range, &mut guard);
                self.arm(step);
            }
            Op::Prefetch { to_host: true } => self.data.prefetch_to_host(range, &stream)?,
            Op::Prefetch { to_host: false } => self.data.prefetch_to_device(range, &pool, &stream)?,
            Op::Resize => {
                self.data.resize(step.ends.0)?;
                self.model.values.resize(step.ends.0, 0);
            }
            Op::Shrink => self.data.shrink_to_fit()?,
            Op::Scatter => {
                for at in (step.ends.0 % 2..self.data.len()).step_by(2) {
                    if !self.clashes(Access::Overwrite, &(at..at + 1)) {
                        self.touch(Access::Overwrite, Style::Dropped, at..at + 1, step.place)?;
                    }
                }
            }
            Op::Compact => drop((pool.compact(None)?, self.model.host.compact(None)?)),
            Op::Squeeze => {
                let block = pool.set_limit(Some(Amount::Bytes(2 << 20))).and_then(|()| pool.alloc(2 << 20, &stream));
                pool.set_limit(None)?;
                block?;
            }
            Op::NotNeeded => self.data.hint_not_needed()?,
            Op::Run => {
                let sim = self.model.sims.iter().find(|sim| sim.device() == stream.device());
                sim.inspect(|sim| sim.run(&stream, step.ends.0 as u64 % 8));
            }
        }
        Ok(())
    }

    fn take(&mut self, step: &Step) {
        let [a, b] = [step.ends.0, step.ends.1].map(|end| end % (self.data.len() + 1));
        let range = if step.ends.1.is_multiple_of(5) { 0..self.data.len() } else { a.min(b)..a.max(b) };
        self.arm(step);
        let mut result = self.attempt(step, range.clone());
        self.model.disarm();
        if matches!(result, Err(Error::Driver(_))) && step.failure.is_some() && step.ends.0.is_multiple_of(2) {
            result = self.attempt(step, range);
            assert!(!matches!(result, Err(Error::Driver(_))), "a retry failed: {result:?}");
        }
        match (result, &step.op) {
            (Ok(()), _) | (Err(Error::WouldBlock(_)), Op::Use(_, Style::Tried)) => {}
            (Err(Error::OutOfMemory(_)), Op::Squeeze) => {}
            (Err(Error::Driver(_)), _) if step.failure.is_some() && !self.model.sims.is_empty() => {}
            // An owned guard to write also clashes with a leaked guard to read.
            (Err(Error::Guarded), Op::Use(Access::Write | Access::Overwrite, Style::Held | Style::Tried)) => {}
            (Err(Error::Guarded), _) if !self.held.is_empty() => {}
            (Err(error), _) => panic!("{error:?}"),
        }
    }
}

/// Each pool's device gets two streams of ebbflow's and a borrowed one.
fn run(steps: &[Step], pools: &[Pool], host: &HostPool, sims: Vec<Sim>) {
    let lenders: Vec<_> = pools.iter().map(|pool| pool.device().create_stream().unwrap()).collect();
    let mut places = Vec::new();
    for (pool, lender) in pools.iter().zip(&lenders) {
        // SAFETY: the lender outlives the world.
        places.push((pool.clone(), unsafe { Stream::borrow(pool.device(), lender.raw()) }));
        places.extend([(); 2].map(|()| (pool.clone(), pool.device().create_stream().unwrap())));
    }
    let model = Model { values: vec![0; LONGEST], stamp: 0, host: host.clone(), seen: Vec::new(), sims };
    let mut world = World { data: Synced::new(host, LONGEST).unwrap(), model, places, held: Vec::new() };
    steps.iter().for_each(|step| world.take(step));

    let World { data, model, places, held } = world;
    drop(held);
    if steps.len().is_multiple_of(2) {
        assert!(data.read(..).unwrap()[..] == model.values, "wrong values at the end");
    }
    drop(data);
    // Whatever reuses the memory must not race with the buffer's last work.
    for (pool, stream) in &places {
        drop(ebbflow::Buffer::<u32>::zeroed(pool, LONGEST, stream).unwrap());
    }
    pools.iter().for_each(|pool| pool.device().synchronize().unwrap());
    for (block, expected) in &model.seen {
        // SAFETY: the download into the whole block is done.
        let seen = unsafe { std::slice::from_raw_parts(block.as_ptr().cast::<u32>(), expected.len()) };
        assert!(seen == expected, "wrong values on a device");
    }
}

fn check(cases: u32, test: impl Fn(&[Step])) {
    check_property(cases, prop::collection::vec(step(), 1..60), |steps| test(steps));
}

fn check_on(cases: u32, devices: [Device; 2]) {
    let host = HostPool::pinned(&devices[0], &Config::default()).unwrap();
    let pools = devices.map(|device| Pool::with_config(&device, &Config::default()).unwrap());
    check(cases, |steps| run(steps, &pools, &host, Vec::new()));
}

#[test]
fn random_programs_match_an_array_with_no_race_while_calls_fail() {
    check(300, |steps| {
        let rigs = [Rig::new(0), Rig::new(1)];
        let (pools, sims) = (rigs.each_ref().map(|rig| rig.pool.clone()), rigs.each_ref().map(|rig| rig.sim.clone()));
        run(steps, &pools, &rigs[0].host, sims.into());
        rigs.iter().for_each(Rig::finish);
    });
}

#[test]
fn random_programs_match_an_array_on_the_host() {
    check_on(60, [Device::host(), Device::host()]);
}

#[test]
#[ignore = "needs a GPU"]
fn random_programs_match_an_array_on_cuda() {
    check_on(200, [Device::cuda(0).unwrap(), Device::cuda(1).unwrap_or_else(|_| Device::host())]);
}
