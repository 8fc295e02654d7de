//! The cudarc feature. All but `blas` also runs on the stand-in driver, whose race check sees a missing wait.

mod adopting;
mod blas;
mod failures;
mod features;
mod graphs;
mod lending;
mod rig;
