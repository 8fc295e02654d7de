//! Seeded choices. The threads' timing still differs from run to run.

pub struct Dice(pub u64);

impl Dice {
    /// SplitMix64.
    fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.roll() % end as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    /// Never zero, which a verdict could not tell from no mismatch.
    pub fn seed(&mut self) -> u64 {
        self.roll() | 1
    }

    /// From 1 to `most`, spread over twelve powers of two.
    pub fn size(&mut self, most: u64) -> u64 {
        1 + self.roll() % (most >> self.below(12)).max(1)
    }

    pub fn take<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.swap_remove(self.below(items.len())))
    }
}
