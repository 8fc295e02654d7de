//! What has been set for the default pools: their mode, and each source's cap.

use super::gpus::{Gpu, open_gpus};
use super::library::Library;
use super::outside;
use crate::sync::{SpinLock, process_wide};
use crate::{Amount, Config, Error, Mode, Result};
use std::collections::BTreeMap;

/// Who set a cap: a library, or with `None` the user.
pub type Source = Option<Library>;

struct Settings {
    mode: Option<Mode>,
    /// By source and device. One for a device comes before one for all, and `None` lifts the cap.
    caps: BTreeMap<(Source, Option<u32>), Option<Amount>>,
}

process_wide!(SETTINGS: SpinLock<Settings> = SpinLock::new(Settings { mode: None, caps: BTreeMap::new() }));

impl Settings {
    fn cap(&self, source: Source, ordinal: u32) -> Option<Option<Amount>> {
        self.caps.get(&(source, Some(ordinal))).or(self.caps.get(&(source, None))).copied()
    }
}

/// The lowest cap on a device with `total` bytes. The user's starts as the `configured` one.
pub(super) fn lowest(ordinal: u32, total: u64, configured: Option<Amount>) -> Option<u64> {
    let settings = SETTINGS.lock();
    let libraries = Library::ALL.map(|(library, _)| settings.cap(Some(library), ordinal).flatten());
    let caps = libraries.into_iter().chain([settings.cap(None, ordinal).unwrap_or(configured)]).flatten();
    caps.filter_map(|cap| cap.bytes_of(total).ok()).min()
}

/// What that cap leaves for the device's pool.
pub(super) fn pool_limit(ordinal: u32, total: u64, configured: Option<Amount>) -> Option<Amount> {
    let cap = lowest(ordinal, total, configured)?;
    Some(Amount::Bytes(cap.saturating_sub(outside::usage(ordinal).live_bytes)))
}

pub(super) fn mode() -> Option<Mode> {
    SETTINGS.lock().mode
}

/// Sets the mode of pools yet to open, and checks the environment. Does not block.
pub fn configure(mode: Option<&str>) -> Result<()> {
    Config::from_env()?;
    let Some(mode) = mode else { return Ok(()) };
    let mode = format!("mode={}", mode.replace(',', ";")).parse::<Config>()?.mode;
    if let Some(gpu) = open_gpus().find(|gpu| mode.is_some_and(|mode| mode != gpu.pool.mode())) {
        let open = gpu.pool.mode();
        return Err(Error::Unsupported(format!(
            "changing the mode of a pool in use ({open}); set it before first use"
        )));
    }
    SETTINGS.lock().mode = mode;
    Ok(())
}

/// Sets one source's cap, on one device or all. A pool's limit is the lowest. Blocks the host if memory has to go back.
pub fn set_cap(source: Source, cap: Option<Amount>, device: Option<u32>) -> Result<()> {
    cap.map(|cap| cap.bytes_of(0)).transpose()?;
    let mut settings = SETTINGS.lock();
    settings.caps.retain(|(other, _), _| device.is_some() || *other != source);
    settings.caps.insert((source, device), cap);
    drop(settings);
    open_gpus().try_for_each(Gpu::apply_caps)
}

impl Gpu {
    pub(super) fn apply_caps(&self) -> Result<()> {
        let wanted = || pool_limit(self.ordinal, self.pool.device().info().total_memory, self.configured_limit);
        loop {
            let limit = wanted();
            let applied = self.pool.set_limit(limit);
            // Otherwise this may have overwritten another thread's later limit.
            if wanted() == limit {
                return applied;
            }
        }
    }

    /// The share of the device that `source` has capped the pool at. Does not block.
    pub fn share_of(&self, source: Source) -> f64 {
        match SETTINGS.lock().cap(source, self.ordinal).flatten() {
            Some(Amount::Percent(percent)) => percent / 100.0,
            Some(Amount::Bytes(bytes)) => bytes as f64 / self.pool.device().info().total_memory as f64,
            None => 1.0,
        }
    }
}
