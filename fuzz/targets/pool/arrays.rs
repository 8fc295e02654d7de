//! Synced arrays, which the pool may move and spill. Only their ends and middle are used, which keeps copies short.

use crate::World;
use crate::ops::Pick;
use ebbflow::{Access, DeviceGuard, Pool, Synced};
use std::ops::Range;

const PARTS: usize = 3;

pub struct Array {
    /// Open on the first part.
    pub guard: Option<DeviceGuard<'static, u8>>,
    pub data: Synced<u8>,
    bytes: [u8; PARTS],
}

impl Array {
    fn part(&self, part: usize) -> Range<usize> {
        let len = (self.data.len() / 4).min(64);
        let start = (self.data.len() - len) * part / (PARTS - 1);
        start..start + len
    }
}

impl World {
    /// Arrays have no tag, and may not be used while they are asleep.
    fn awake_array(&self, pick: Pick) -> Option<usize> {
        pick.among(self.arrays.len()).filter(|_| !self.is_asleep(Pool::UNTAGGED))
    }

    pub fn new_array(&mut self, stream: Pick, len: usize) {
        self.arrays.push(Array { guard: None, data: Synced::new(&self.host, len).unwrap(), bytes: [0; PARTS] });
        if !self.is_asleep(Pool::UNTAGGED) {
            (0..PARTS).for_each(|part| self.rewrite(Some(stream), self.arrays.len() - 1, part));
        }
    }

    pub fn update(&mut self, stream: Option<Pick>, array: Pick, part: Pick) {
        if let Some((at, part)) = self.awake_array(array).zip(part.among(PARTS)) {
            self.rewrite(stream, at, part);
        }
    }

    fn rewrite(&mut self, stream: Option<Pick>, at: usize, part: usize) {
        let (new, stream, array) = (self.next_byte(), stream.map(|stream| self.stream(stream)), &mut self.arrays[at]);
        array.guard.take_if(|_| part == 0);
        let (range, old) = (array.part(part), array.bytes[part]);
        let done = self.risk(|Self { arrays, pool, sim, .. }| {
            let Some(stream) = &stream else {
                let mut values = arrays[at].data.write(range)?;
                assert!(values.iter().all(|&value| value == old), "wrong values on the host");
                values.fill(new);
                return Ok(());
            };
            let guard = arrays[at].data.write_on(range, pool, stream)?;
            sim.expect(stream, guard.address(), guard.len() as u64, old);
            sim.write(stream, guard.address(), guard.len() as u64, new);
            Ok(())
        });
        self.arrays[at].bytes[part] = done.map_or(old, |()| new);
    }

    /// Opens a guard, or reads through the open one and ends it.
    pub fn toggle_guard(&mut self, stream: Pick, array: Pick) {
        let Some(at) = self.awake_array(array) else { return };
        if let Some(guard) = self.arrays[at].guard.take() {
            return self.sim.expect(guard.stream(), guard.address(), guard.len() as u64, self.arrays[at].bytes[0]);
        }
        let (stream, range) = (self.stream(stream), self.arrays[at].part(0));
        self.arrays[at].guard =
            self.risk(|this| this.arrays[at].data.device_guard(Access::Read, range, &this.pool, &stream));
    }

    pub fn hint(&mut self, array: Pick, is_needed: bool) {
        let Some(at) = self.awake_array(array) else { return };
        // Bringing in all of a long array would be slow.
        match is_needed && self.arrays[at].data.len() < 1 << 16 {
            true => self.risk(|this| this.arrays[at].data.hint_needed_soon(&this.pool)),
            false => self.risk(|this| this.arrays[at].data.hint_not_needed()),
        };
    }

    pub fn drop_array(&mut self, array: Pick) {
        let array = array.among(self.arrays.len()).map(|at| self.arrays.remove(at));
        self.risk(|_| Ok(array.map(drop)));
    }

    pub fn check_arrays(&mut self) {
        let awake = if self.is_asleep(Pool::UNTAGGED) { 0 } else { self.arrays.len() };
        (0..awake * PARTS).for_each(|each| self.rewrite(None, each / PARTS, each % PARTS));
    }
}
