//! Amounts of memory as people give them.

use crate::size::{GIB, KIB, MIB, TIB};

/// An amount of memory: a number of bytes, or a share of the device's.
///
/// Parses from text such as `4096`, `512MiB`, `1.5GB` or `80%`. `KB`, `MB`, `GB` and `TB` are powers of
/// 1000; `KiB` or `K`, and so on, are powers of 1024. Letter case does not matter.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Amount {
    /// This many bytes.
    Bytes(u64),
    /// This percentage, from 0 to 100, of the device's memory.
    Percent(f64),
}

impl Amount {
    /// The bytes this comes to on a device with `total` bytes. Fails for a percentage out of range.
    pub fn bytes_of(self, total: u64) -> crate::Result<u64> {
        self.of(total).map_err(crate::Error::InvalidArgument)
    }

    pub(crate) fn of(self, total: u64) -> Result<u64, String> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Percent(share) if (0.0..=100.0).contains(&share) => Ok((total as f64 * share / 100.0) as u64),
            Self::Percent(share) => Err(format!("{share}% is not between 0% and 100%")),
        }
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let unreadable = || format!("{text:?} is not a size such as 4096, 512MiB, 1.5GiB or 80%");
        let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (number, unit) = text.split_at(digits);
        let value: f64 = number.parse().map_err(|_| unreadable())?;
        let unit = match unit.trim_start().to_ascii_lowercase().as_str() {
            "%" => return Self::Percent(value).of(0).map(|_| Self::Percent(value)),
            "" | "b" => 1,
            "k" | "kib" => KIB,
            "m" | "mib" => MIB,
            "g" | "gib" => GIB,
            "t" | "tib" => TIB,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "tb" => 1_000_000_000_000,
            _ => return Err(unreadable()),
        };
        let bytes = match number.parse::<u64>() {
            Ok(whole) => whole.checked_mul(unit),
            Err(_) if unit == 1 && number.contains('.') => {
                return Err(format!("{text:?} is a fraction of a byte: add a unit or a % sign"));
            }
            Err(_) => Some(value * unit as f64).filter(|&bytes| bytes < u64::MAX as f64).map(|bytes| bytes as u64),
        };
        bytes.map(Self::Bytes).ok_or_else(|| format!("{text:?} is too large"))
    }
}

impl std::str::FromStr for Amount {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        Self::parse(text).map_err(crate::Error::InvalidArgument)
    }
}

impl From<u64> for Amount {
    fn from(bytes: u64) -> Self {
        Self::Bytes(bytes)
    }
}
