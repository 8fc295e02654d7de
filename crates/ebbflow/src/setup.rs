//! Makes a pool, and attaches what its settings ask of the layers above it.

use crate::pool::Policy;
use crate::{Config, Device, Pool, Result, idle};

impl Pool {
    /// A pool with the default settings and those in `EBBFLOW_CONF`. Blocks as [`Pool::with_config`] does.
    pub fn new(device: &Device) -> Result<Self> {
        Self::with_config(device, &Config::from_env()?)
    }

    /// A pool with exactly these settings. Blocks on the files of a recording, and a GPU's first pool makes the context
    /// to try whether pages work.
    pub fn with_config(device: &Device, config: &Config) -> Result<Self> {
        Self::open(device, config, Policy::USUAL)?.with_extras(config)
    }

    /// For this project's tests, which meet in a hundred megabytes what programs do in many gigabytes.
    #[doc(hidden)]
    pub fn scaled_down(device: &Device, config: &Config) -> Result<Self> {
        Self::open(device, config, Policy::SCALED_DOWN)?.with_extras(config)
    }

    fn with_extras(self, config: &Config) -> Result<Self> {
        config.idle_after.iter().try_for_each(|&wait| idle::give_back_after(&self, wait))?;
        self.recording_as_set(config)
    }

    #[cfg(feature = "trace")]
    fn recording_as_set(self, config: &Config) -> Result<Self> {
        self.record_as_set(config).map(|()| self)
    }

    #[cfg(not(feature = "trace"))]
    fn recording_as_set(self, config: &Config) -> Result<Self> {
        let unsupported = || crate::Error::Unsupported("recording needs the crate's feature `trace`".into());
        config.record.is_none().then_some(self).ok_or_else(unsupported)
    }
}
