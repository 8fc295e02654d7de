//! A pool's settings, from code or from `EBBFLOW_CONF`.

use super::Overflow;
use crate::pool::books::{Mode, Policy, Settings};
use crate::{Amount, Device, Error, Result};
use std::path::PathBuf;
use std::time::Duration;

const VARIABLE: &str = "EBBFLOW_CONF";
const KEYS: &str =
    "limit, headroom, reserve, max_idle, idle_after, overflow, mode, spill, record, sites, overwrite, listen and debug";

/// A pool's settings. The defaults suit most programs.
///
/// ```
/// let config: ebbflow::Config = "limit=16GiB,headroom=5%".parse()?;
/// assert_eq!(config.limit, Some(ebbflow::Amount::Bytes(16 << 30)));
/// # Ok::<(), ebbflow::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The most that the pool holds. The driver's own overhead, such as its context, is not counted.
    pub limit: Option<Amount>,
    /// Memory that the pool leaves free on the device, for other libraries.
    pub headroom: Option<Amount>,
    /// Memory taken when the pool is made, and kept until it is trimmed or needed elsewhere.
    pub reserve: Option<Amount>,
    /// The most free memory that the pool keeps. For a GPU shared with other processes. The pool has no thread,
    /// so memory whose work is unfinished at its free goes at a later free, or at a trim.
    pub max_idle: Option<Amount>,
    /// Free memory beyond the reserve goes back once the pool has had no request for this long. It starts a thread,
    /// and costs a busy pool nothing. Host pools ignore it.
    pub idle_after: Option<Duration>,
    /// The most host memory that serves requests which would otherwise fail. Kernels use it in place, more slowly.
    /// It needs pages, and a device that can make them on the host.
    pub overflow: Option<Overflow>,
    /// `None` picks pages where the device has them, else chunks.
    pub mode: Option<Mode>,
    /// Whether unguarded [`Synced`](crate::Synced) data goes to the host when the alternative is to run out.
    pub spill: bool,
    /// A file to [record](crate::Pool::record) the requests to. If another pool has it, a number is added to the name.
    pub record: Option<PathBuf>,
    /// Whether that recording keeps call sites.
    pub sites: bool,
    /// Whether it replaces a file from an earlier process. If not, a number is added to the name.
    pub overwrite: bool,
    /// Whether `ebbflow top` can reach the process's default pools, which Python and C have. `None` leaves that to the
    /// program. Other pools ignore it.
    pub listen: Option<bool>,
    /// Whether blocks get guard bytes, freed ones get poison, and leaks are listed at exit.
    pub debug: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            limit: None,
            headroom: None,
            reserve: None,
            max_idle: None,
            idle_after: None,
            overflow: None,
            mode: None,
            spill: true,
            record: None,
            sites: false,
            overwrite: true,
            listen: None,
            debug: false,
        }
    }
}

impl Config {
    /// The defaults, changed by whatever the environment variable `EBBFLOW_CONF` sets.
    pub fn from_env() -> Result<Self> {
        std::env::var_os(VARIABLE).map_or_else(|| Ok(Self::default()), |text| text.to_string_lossy().parse())
    }

    /// The settings in bytes. On a GPU, the first call that may use pages tries whether they work.
    pub(super) fn on(&self, device: &Device, policy: Policy) -> Result<Settings> {
        let info = device.info();
        let bytes = |key, amount| bytes_of(key, amount, info.total_memory);
        let wants_pages = matches!(self.mode, None | Some(Mode::Pages));
        let page_size = info.page_size.filter(|_| wants_pages && device.usable_page_features().is_some());
        let mode = match (self.mode, page_size) {
            (Some(Mode::Pages), None) => return Err(Error::Unsupported(format!("{} cannot map pages", info.name))),
            (Some(mode), _) => mode,
            (None, Some(_)) => Mode::Pages,
            (None, None) => Mode::Chunks,
        };
        let (limit, reserve) = (bytes("limit", self.limit)?, bytes("reserve", self.reserve)?.unwrap_or(0));
        if reserve > limit.unwrap_or(u64::MAX) || reserve > 0 && mode == Mode::Off {
            let reason = "it is more than the limit, or pooling is off".into();
            return Err(Error::Setting { key: "reserve".into(), reason });
        }
        let (overflow, host_headroom) = Overflow::on(self.overflow, device, page_size)?;
        let usual_headroom = overflow.filter(|&most| most > 0).map(|_| policy.headroom_for_overflow(info.total_memory));
        Ok(Settings {
            overflow,
            host_headroom,
            mode,
            alignment: info.alignment,
            granule: page_size.unwrap_or(Settings::default().granule),
            largest_block: info.largest_block,
            total_memory: info.total_memory,
            limit,
            reserve,
            headroom: bytes("headroom", self.headroom)?.or(usual_headroom).unwrap_or(0),
            max_idle: if mode == Mode::Off { Some(0) } else { bytes("max_idle", self.max_idle)? },
            spills: self.spill,
            policy,
        })
    }

    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let amount = || if value.eq_ignore_ascii_case("none") { Ok(None) } else { Amount::parse(value).map(Some) };
        match key.to_ascii_lowercase().as_str() {
            "limit" => self.limit = amount()?,
            "headroom" => self.headroom = amount()?,
            "reserve" => self.reserve = amount()?,
            "max_idle" => self.max_idle = amount()?,
            "overflow" if value.eq_ignore_ascii_case("none") => self.overflow = None,
            "overflow" => self.overflow = Some(Overflow::parse(value)?),
            "idle_after" if value.eq_ignore_ascii_case("none") => self.idle_after = None,
            "idle_after" => self.idle_after = Some(duration(value)?),
            "listen" => self.listen = Some(switch(value)?),
            "spill" => self.spill = switch(value)?,
            "record" => {
                self.record = Some(value.into()).filter(|_| !value.is_empty() && !value.eq_ignore_ascii_case("none"))
            }
            "sites" => self.sites = switch(value)?,
            "overwrite" => self.overwrite = switch(value)?,
            "debug" => self.debug = switch(value)?,
            "mode" => {
                self.mode = match value.to_ascii_lowercase().as_str() {
                    "auto" => None,
                    "pages" => Some(Mode::Pages),
                    "chunks" => Some(Mode::Chunks),
                    "off" => Some(Mode::Off),
                    _ => return Err(format!("{value:?} is not one of auto, pages, chunks and off")),
                }
            }
            _ => return Err(format!("unknown; the settings are {KEYS}")),
        }
        Ok(())
    }
}

fn duration(value: &str) -> Result<Duration, String> {
    let text = value.to_ascii_lowercase();
    let units = [("ms", 0.001), ("s", 1.0), ("min", 60.0), ("m", 60.0), ("h", 3600.0)];
    let seconds =
        units.iter().find_map(|(unit, each)| Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * each));
    let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).filter(|time| !time.is_zero());
    time.ok_or_else(|| format!("{value:?} is not a time above zero, such as 500ms, 30s, 5min or 1h"))
}

fn switch(value: &str) -> Result<bool, String> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => Err(format!("{value:?} is neither true nor false")),
    }
}

impl std::str::FromStr for Config {
    type Err = Error;

    /// Reads `key=value` pairs separated by commas. If a key comes twice, the last one counts. `\,` is a comma
    /// within a value.
    fn from_str(text: &str) -> Result<Self> {
        let mut config = Self::default();
        let mut last = ' ';
        let pairs = text.split(|next| std::mem::replace(&mut last, next) != '\\' && next == ',');
        for pair in pairs.map(str::trim).filter(|pair| !pair.is_empty()) {
            let (key, outcome) = match pair.split_once('=') {
                Some((key, value)) => (key.trim(), config.set(key.trim(), &value.trim().replace("\\,", ","))),
                None => (pair, Err("expected key=value".into())),
            };
            outcome.map_err(|reason| Error::Setting { key: key.into(), reason })?;
        }
        Ok(config)
    }
}

/// The bytes that the setting `key` comes to on a device with `total` bytes.
pub(super) fn bytes_of(key: &str, amount: Option<Amount>, total: u64) -> Result<Option<u64>> {
    amount.map(|amount| amount.of(total)).transpose().map_err(|reason| Error::Setting { key: key.into(), reason })
}
