//! Buffers that the pool may move or spill at any time.

use crate::checker::{Lane, matches};
use crate::dice::Dice;
use crate::driver::Span;
use crate::tally::fault;
use crate::{Outcome, Soak};
use ebbflow::Synced;

pub struct Mirror<'a> {
    soak: &'a Soak,
    values: Synced<u8>,
    seed: u64,
}

impl<'a> Mirror<'a> {
    pub fn new(lane: &Lane<'a>, len: u64, seed: u64) -> Outcome<Self> {
        let (soak, mut values) = (lane.soak, Synced::new(&lane.soak.host, len as usize)?);
        let guard = values.overwrite_on(.., &soak.pool, &lane.stream)?;
        lane.write(Span { address: guard.address(), len, seed })?;
        drop(guard);
        Ok(Self { soak, values, seed })
    }

    pub fn bytes(&self) -> u64 {
        self.values.len() as u64
    }

    pub fn check(&self, lane: &Lane<'_>) -> Outcome<()> {
        let guard = self.values.read_on(.., &self.soak.pool, &lane.stream)?;
        lane.check(Span { address: guard.address(), len: self.bytes(), seed: self.seed })
    }

    pub fn check_on_host(&self) -> Outcome<()> {
        if !matches(&self.values.read(..)?, self.seed) {
            fault(&self.soak.tally.wrong, format_args!("wrong bytes on the host, in a mirror of {}", self.bytes()));
        }
        self.soak.tally.done.checks_on_the_host.add(1);
        Ok(())
    }

    fn rewrite(&mut self, lane: &Lane<'_>, seed: u64) -> Outcome<()> {
        let len = self.bytes();
        let guard = self.values.write_on(.., &self.soak.pool, &lane.stream)?;
        let span = Span { address: guard.address(), len, seed: std::mem::replace(&mut self.seed, seed) };
        lane.check(span)?;
        lane.write(Span { seed, ..span })
    }

    pub fn visit(&mut self, lane: &Lane<'_>, dice: &mut Dice) -> Outcome<()> {
        match dice.below(16) {
            0 => self.check_on_host(),
            1 => Ok(self.values.hint_needed_soon(&self.soak.pool)?),
            2 => Ok(self.values.hint_not_needed()?),
            3..9 => self.rewrite(lane, dice.seed()),
            _ => self.check(lane),
        }
    }
}

impl Drop for Mirror<'_> {
    fn drop(&mut self) {
        self.soak.tally.done.spills.add(self.values.stats().spills);
    }
}
