//! What memory is for, in a user's terms.

use std::ops::{Index, IndexMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Weights,
    Gradients,
    Optimizer,
    /// With the backward pass's temporaries.
    Activations,
    /// With the loss's copies and their gradients.
    Logits,
    Caches,
    Rest,
}

impl Kind {
    pub const ALL: [Self; 7] =
        [Self::Weights, Self::Gradients, Self::Optimizer, Self::Activations, Self::Logits, Self::Caches, Self::Rest];

    pub fn name(self) -> &'static str {
        ["weights", "gradients", "optimizer state", "activations", "logits", "caches", "the rest"][self as usize]
    }

    /// One word, for style sheets and JSON.
    pub fn key(self) -> &'static str {
        ["weights", "gradients", "optimizer", "activations", "logits", "caches", "rest"][self as usize]
    }
}

/// Bytes of each kind.
#[derive(Clone, Copy, Default)]
pub struct Split([u64; Kind::ALL.len()]);

impl Split {
    pub fn of(&self, kinds: &[Kind]) -> u64 {
        kinds.iter().map(|&kind| self[kind]).fold(0, u64::saturating_add)
    }

    pub fn total(&self) -> u64 {
        self.of(&Kind::ALL)
    }

    pub fn with(mut self, kind: Kind, bytes: u64) -> Self {
        self[kind] = self[kind].saturating_add(bytes);
        self
    }

    /// The kinds that have any bytes, the largest first.
    pub fn largest_first(&self) -> Vec<Kind> {
        let mut kinds: Vec<Kind> = Kind::ALL.into_iter().filter(|&kind| self[kind] > 0).collect();
        kinds.sort_by_key(|&kind| std::cmp::Reverse(self[kind]));
        kinds
    }
}

impl Index<Kind> for Split {
    type Output = u64;

    fn index(&self, kind: Kind) -> &u64 {
        &self.0[kind as usize]
    }
}

impl IndexMut<Kind> for Split {
    fn index_mut(&mut self, kind: Kind) -> &mut u64 {
        &mut self.0[kind as usize]
    }
}
