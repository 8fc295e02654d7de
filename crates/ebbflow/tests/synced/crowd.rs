//! Many buffers whose contents can be checked, on any device.

use ebbflow::{HostPool, Pool, Result, Stream, Synced};

/// A seeded stream of numbers.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }
}

/// Holds its tag in the first half and the complement in the second, so that a shift shows.
pub struct Tagged {
    pub data: Synced<u32>,
    pub tag: u32,
}

impl Tagged {
    pub fn on_device(host: &HostPool, pool: &Pool, stream: &Stream, bytes: usize, tag: u32) -> Result<Self> {
        let mut tagged = Self { data: Synced::new(host, bytes / 4)?, tag };
        tagged.write_on(pool, stream, tag).map(|()| tagged)
    }

    pub fn on_host(host: &HostPool, bytes: usize, tag: u32) -> Result<Self> {
        let mut data = Synced::new(host, bytes / 4)?;
        let mut values = data.overwrite(..)?;
        let (first, second) = values.split_at_mut(bytes / 8);
        first.fill(tag);
        second.fill(!tag);
        drop(values);
        Ok(Self { data, tag })
    }

    pub fn write_on(&mut self, pool: &Pool, stream: &Stream, tag: u32) -> Result<()> {
        let guard = self.data.write_on(.., pool, stream)?;
        let (len, half) = (guard.len() as u64, guard.len() as u64 / 2);
        // SAFETY: the guard lends these values to the stream.
        unsafe {
            stream.fill(guard.address(), half, tag).and(stream.fill(guard.address() + 4 * half, len - half, !tag))
        }?;
        self.tag = tag;
        Ok(())
    }

    pub fn address_on(&self, pool: &Pool, stream: &Stream) -> u64 {
        self.data.read_on(.., pool, stream).unwrap().address()
    }

    fn matches(&self, values: &[u32]) -> bool {
        let (first, second) = values.split_at(values.len() / 2);
        first.iter().all(|&value| value == self.tag) && second.iter().all(|&value| value == !self.tag)
    }

    pub fn check(&self) {
        assert!(self.matches(&self.data.read(..).unwrap()), "buffer {} is wrong on the host", self.tag);
    }

    /// Reads the device's own copy, whatever the host has.
    pub fn check_on(&self, pool: &Pool, stream: &Stream) {
        let (guard, mut values) = (self.data.read_on(.., pool, stream).unwrap(), vec![0u32; self.data.len()]);
        // SAFETY: the guard lends the source, and the target is as long and is left alone until the stream is done.
        unsafe { stream.download(values.as_mut_ptr().cast(), guard.address(), 4 * values.len() as u64) }.unwrap();
        stream.synchronize().unwrap();
        assert!(self.matches(&values), "buffer {} is wrong on the device", self.tag);
    }
}

/// Makes `count` buffers of 1 to 256 KiB, and drops a random half.
pub fn random_half(count: u32, mut make: impl FnMut(usize, u32) -> Result<Tagged>) -> Vec<Tagged> {
    let mut dice = Dice(1);
    let mut all: Vec<_> = (0..count).map(|tag| make(1024 + 4 * dice.below(255 * 256 + 1), tag).unwrap()).collect();
    for _ in 0..count / 2 {
        all.swap_remove(dice.below(all.len()));
    }
    all
}

pub fn drop_alternate<T>(items: &mut Vec<T>) {
    let mut keep = true;
    items.retain(|_| {
        keep = !keep;
        keep
    });
}
