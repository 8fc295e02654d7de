//! How fronts in other shared objects reach the one runtime, which is in libebbflow.
//!
//! Such a front does not link the core. It [connects](connect) to the first libebbflow that the process loaded, and
//! calls its [`Table`]. The two may come from different compilers, so only C's types and conventions cross.
#![deny(improper_ctypes_definitions)]

mod loading;
mod table;
mod types;

pub use loading::{Connection, Loaded, connect};
pub use table::*;
pub use types::{Failure, Kind, List, Maybe, Object, Outcome, Slice, Str, Text};

/// Two builds work together only if they have the same. It covers the version and both interfaces.
pub const BUILD: u64 = hash(&[
    env!("CARGO_PKG_VERSION"),
    include_str!("table.rs"),
    include_str!("types.rs"),
    include_str!("../../../include/ebbflow.h"),
]);

/// FNV-1a.
const fn hash(texts: &[&str]) -> u64 {
    let (mut hash, mut rest) = (0xcbf2_9ce4_8422_2325_u64, texts);
    while let [text, later @ ..] = rest {
        let mut bytes = text.as_bytes();
        while let [byte, others @ ..] = bytes {
            (hash, bytes) = ((hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3), others);
        }
        rest = later;
    }
    hash
}
