//! Random programs of many buffers and plain blocks under a tight limit, with calls failing.

use crate::crowd::Tagged;
use crate::rig::{KIB, Rig, check_property};
use ebbflow::sim::Failure;
use ebbflow::{Access, Block, DeviceGuard, Error, Result, Stream};
use proptest::prelude::*;

const LIMIT: u64 = 10 << 20;

#[derive(Clone, Copy, Debug)]
enum Op {
    Make,
    Drop,
    Write,
    Read,
    Hold,
    Release,
    Block,
    FreeBlock,
    Soon,
    Later,
    Compact,
    CompactHost,
    Trim,
    Run,
}

/// What to do, to which buffer, on which stream, with which size, and after how many calls one fails.
type Step = (Op, usize, usize, usize, Option<u64>);

fn step() -> impl Strategy<Value = Step> {
    use Op::*;
    let common = prop::sample::select(&[Make, Make, Make, Drop, Write, Read][..]);
    let rare = prop::sample::select(
        &[Hold, Release, Block, FreeBlock, Soon, Later, Compact, Compact, CompactHost, Trim, Run][..],
    );
    let size = prop_oneof![1..64 * KIB, 64 * KIB..700 * KIB, 700 * KIB..3500 * KIB];
    (prop_oneof![common, rare], 0..64usize, 0..3usize, size, prop::option::weighted(0.2, 0..40u64))
}

struct World<'a> {
    rig: &'a Rig,
    /// Each holds one byte throughout, the lowest of its tag.
    buffers: Vec<Tagged>,
    guards: Vec<(DeviceGuard<'static, u32>, u8)>,
    blocks: Vec<(Block, Stream, u8)>,
    stamp: u8,
}

impl World<'_> {
    /// Only ebbflow's own calls are made to fail.
    fn write(&mut self, at: usize, stream: &Stream) -> Result<()> {
        let (rig, each) = (self.rig, &mut self.buffers[at]);
        let guard = each.data.overwrite_on(.., &rig.pool, stream)?;
        rig.sim.write(stream, guard.address(), 4 * guard.len() as u64, self.stamp);
        drop(guard);
        each.tag = self.stamp.into();
        Ok(())
    }

    fn expect(&self, guard: &DeviceGuard<'_, u32>, byte: u8) {
        self.rig.sim.expect(guard.stream(), guard.address(), 4 * guard.len() as u64, byte);
    }

    fn attempt(&mut self, &(op, at, _, size, _): &Step, stream: &Stream) -> Result<()> {
        let Rig { pool, host, sim, .. } = self.rig;
        let index = at % self.buffers.len().max(1);
        self.stamp = self.stamp.wrapping_add(1);
        match (op, self.buffers.get(index)) {
            (Op::Make, _) => {
                self.buffers.push(Tagged { data: ebbflow::Synced::new(host, size.div_ceil(4))?, tag: 0 });
                self.write(self.buffers.len() - 1, stream)?;
            }
            (Op::Drop, Some(_)) => drop(self.buffers.swap_remove(index)),
            (Op::Write, Some(_)) => self.write(index, stream)?,
            (Op::Read, Some(each)) => self.expect(&each.data.read_on(.., pool, stream)?, each.tag as u8),
            (Op::Hold, Some(each)) => {
                self.guards.push((each.data.device_guard(Access::Read, .., pool, stream)?, each.tag as u8))
            }
            (Op::Release, _) => self.guards.pop().iter().for_each(|(guard, byte)| self.expect(guard, *byte)),
            (Op::Block, _) => {
                let block = pool.alloc(size as u64, stream)?;
                sim.write(stream, block.address(), block.len(), self.stamp);
                self.blocks.push((block, stream.clone(), self.stamp));
            }
            (Op::FreeBlock, _) if !self.blocks.is_empty() => {
                let (block, stream, byte) = self.blocks.swap_remove(at % self.blocks.len());
                sim.expect(&stream, block.address(), block.len(), byte);
            }
            (Op::Soon, Some(each)) => each.data.hint_needed_soon(pool)?,
            (Op::Later, Some(each)) => each.data.hint_not_needed()?,
            (Op::Compact, _) => drop(pool.compact((at % 2 == 0).then_some(size as u64))?),
            (Op::CompactHost, _) => drop(host.compact(None)?),
            (Op::Trim, _) => drop(pool.trim()?),
            _ => sim.run(stream, at as u64 % 8),
        }
        Ok(())
    }
}

fn run(steps: &[Step], settings: &str) {
    let rig = Rig::with(0, &format!("limit={LIMIT},{settings}"));
    let lender = rig.pool.device().create_stream().unwrap();
    // SAFETY: the lender outlives the world.
    let streams = [rig.a.clone(), rig.b.clone(), unsafe { Stream::borrow(rig.pool.device(), lender.raw()) }];
    let mut world = World { rig: &rig, buffers: Vec::new(), guards: Vec::new(), blocks: Vec::new(), stamp: 0 };
    for step @ &(_, _, stream, _, failure) in steps {
        failure.inspect(|&skip| rig.sim.fail_after(None, skip, Failure::Error));
        let result = world.attempt(step, &streams[stream]);
        rig.sim.cancel_failure();
        let is_pinned_down = !world.guards.is_empty() || !world.blocks.is_empty();
        match result {
            Ok(()) => {}
            Err(Error::Driver(_) | Error::OutOfMemory(_)) if failure.is_some() => {}
            Err(Error::OutOfMemory(_) | Error::Guarded) if is_pinned_down => {}
            Err(error) => panic!("{error}"),
        }
        assert!(rig.pool.stats().peak_held_bytes <= LIMIT);
    }
    world.guards.clear();
    world.blocks.clear();
    for each in &world.buffers {
        world.expect(&each.data.read_on(.., &rig.pool, &rig.a).unwrap(), each.tag as u8);
    }
    drop(world);
    assert_eq!(rig.pool.check().unwrap_or_default(), []);
    rig.finish();
    rig.pool.trim().unwrap();
    assert_eq!(rig.pool.stats().held_bytes, 0);
}

#[test]
fn random_programs_under_pressure_lose_nothing_in_pages() {
    check_property(40, prop::collection::vec(step(), 1..120), |steps| run(steps, "mode=pages"));
}

#[test]
fn random_programs_under_pressure_lose_nothing_in_chunks() {
    check_property(40, prop::collection::vec(step(), 1..120), |steps| run(steps, "mode=chunks"));
}

#[test]
fn random_programs_under_pressure_lose_nothing_in_debug_mode() {
    check_property(20, prop::collection::vec(step(), 1..80), |steps| run(steps, "debug=true"));
}
