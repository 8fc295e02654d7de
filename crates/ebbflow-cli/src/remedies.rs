//! What to do about a shortage, with figures. A run stops where it fails, so each figure is a bound.

use crate::kinds::{Kind, Split};
use ebbflow::Bytes;

const BY_BATCH: [Kind; 3] = [Kind::Activations, Kind::Logits, Kind::Caches];
/// A remedy that saves less than one part in this many is not worth a sentence.
const NEGLIGIBLE: u64 = 20;

/// The run's worst moment.
pub struct Need {
    /// What was live, with the request that failed.
    pub split: Split,
    /// The most that was ever live besides activations. No checkpointing goes below it.
    pub without_activations: u64,
    /// How many bytes were lacking, if any were.
    pub short: Option<u64>,
}

impl Need {
    fn is_worth(&self, saving: u64) -> bool {
        saving > 0 && saving >= self.split.total() / NEGLIGIBLE
    }

    fn batch(&self) -> Option<String> {
        let scaled = Some(self.split.of(&BY_BATCH)).filter(|&bytes| self.is_worth(bytes))?;
        Some(match self.short {
            None => format!("Half the batch would save at most {}.", Bytes(scaled / 2)),
            Some(short) => match (100.0 * scaled.saturating_sub(short) as f64 / scaled as f64).floor() {
                0.0 => format!("No smaller batch would fit: only {} depends on it.", Bytes(scaled)),
                share => format!("At most {}% of the batch would fit.", share.min(99.0)),
            },
        })
    }

    fn checkpointing(&self) -> Option<String> {
        let saving = self.split.total().saturating_sub(self.without_activations).min(self.split[Kind::Activations]);
        let verdict = if self.short.is_some_and(|short| saving < short) { ", which is not enough" } else { "" };
        let sentence = format!("Activation checkpointing would save at most {}{verdict}.", Bytes(saving));
        self.is_worth(saving).then_some(sentence)
    }

    /// For the largest kind, if the other remedies do not reach it.
    fn largest(&self) -> Option<String> {
        let kind = *self.split.largest_first().first()?;
        let bytes = self.split[kind];
        Some(match kind {
            Kind::Weights => format!("Weights of half the width would save at most {}.", Bytes(bytes / 2)),
            Kind::Optimizer => format!("An 8-bit optimizer would save at most {}.", Bytes(bytes / 4 * 3)),
            Kind::Logits => format!("Computing the loss in chunks would save at most {}.", Bytes(bytes)),
            _ => return None,
        })
    }

    /// Changes to the program, a sentence each.
    pub fn remedies(&self) -> Vec<String> {
        [self.batch(), self.checkpointing(), self.largest()].into_iter().flatten().collect()
    }
}

/// The remedy that needs no change to the program.
pub fn overflow(short: u64) -> String {
    format!("At least {} of overflow into host memory would get past it, more slowly", Bytes(short))
}
