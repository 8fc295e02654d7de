//! Shared by the unit tests.

use proptest::test_runner::{Config, RngSeed};

/// Settings for a property test that runs the same `cases` every time. `PROPTEST_CASES` asks for more.
#[cfg_attr(feature = "check-locks", allow(dead_code))]
pub fn seeded(cases: u32) -> Config {
    let cases = std::env::var("PROPTEST_CASES").ok().and_then(|text| text.parse().ok()).unwrap_or(cases);
    Config { cases, rng_seed: RngSeed::Fixed(0x0ebb_f10e), failure_persistence: None, ..Config::default() }
}
