//! The setting that lets a pool go on in host memory.

use super::config::bytes_of;
use crate::size::GIB;
use crate::{Amount, Device, Error, Result};

/// How much host memory a pool may use when the device has no room.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Overflow {
    /// What is available to the process, less an eighth of what it could have in all.
    Auto,
    /// At most this. A percentage is of the host's memory, or of the control group's if that is less.
    UpTo(Amount),
}

impl std::str::FromStr for Overflow {
    type Err = Error;

    /// Reads `auto`, or an [`Amount`].
    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).map_err(Error::InvalidArgument)
    }
}

impl Overflow {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("auto") { Ok(Self::Auto) } else { Amount::parse(text).map(Self::UpTo) }
    }

    /// The most host memory to hold, unless no setting could give any, and what to leave available. `page_size` is that
    /// of a pool in page mode.
    pub(super) fn on(setting: Option<Self>, device: &Device, page_size: Option<u64>) -> Result<(Option<u64>, u64)> {
        let Some(setting) = setting.filter(|setting| *setting != Self::UpTo(Amount::Bytes(0))) else {
            return Ok((page_size.and_then(|_| device.host_memory()).map(|_| 0), 0));
        };
        let refused = |reason| Error::Setting { key: "overflow".into(), reason };
        let name = &device.info().name;
        let page_size =
            page_size.ok_or_else(|| refused(format!("it needs pages, and this pool on {name} has none")))?;
        let host = device.try_host_page(page_size).map_err(|error| match error {
            Error::Driver(_) | Error::Unsupported(_) => refused(format!("{name} cannot use host pages: {error}")),
            error => error,
        })?;
        let (most, headroom) = match setting {
            Self::Auto => (Some(host.available.saturating_sub(host.total / 8).max(page_size)), host.total / 8),
            Self::UpTo(amount) => (bytes_of("overflow", Some(amount), host.total)?, (host.total / 32).min(GIB)),
        };
        // A request that no host could serve is then refused before its pages are planned.
        Ok((most.map(|most| most.min(host.total)), headroom))
    }
}
