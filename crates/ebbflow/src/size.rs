//! Byte counts as people read them.

use std::fmt;

pub(crate) const KIB: u64 = 1 << 10;
pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const GIB: u64 = 1 << 30;
pub(crate) const TIB: u64 = 1 << 40;

/// Displays a byte count in binary units, such as `1.50 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(TIB, "TiB"), (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")];
        f.pad(&match units.into_iter().find(|&(unit, _)| self.0 >= unit) {
            Some((unit, name)) => format!("{:.2} {name}", self.0 as f64 / unit as f64),
            None => format!("{} B", self.0),
        })
    }
}
