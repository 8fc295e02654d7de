//! Tests that only the stand-in driver can run. They share its state, so they run one at a time.

mod driver;
mod failures;
mod quirks;
mod rules;
mod runtime;
mod threads;
