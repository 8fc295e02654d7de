//! Carries a default pool over the end of its GPU's primary context, with its limit, its figures and its recording.

use super::gpus::Gpu;
use super::host_pools::{open_pinned_pool, trim_host};
use super::library::Library;
use crate::backend::background;
use crate::backend::turnstile::Pause;
use crate::{Device, Mode, Result};

/// While it lives, ebbflow has no hold on the context, its own threads do not call the driver, and no other device's
/// pool uses the context's events.
struct Absence {
    device: Device,
    /// The device's resets, if it held the context.
    held_at: Option<u32>,
    _pauses: [Pause; 2],
}

impl Absence {
    fn new(device: Device, pause: Pause) -> Self {
        let pauses = [pause, device.pause_peers()];
        // A hold that stays only keeps the context from ending at the program's release.
        let held_at = device.hold_context(false).unwrap_or(false).then(|| device.resets());
        Self { device, held_at, _pauses: pauses }
    }
}

impl Drop for Absence {
    fn drop(&mut self) {
        if self.held_at == Some(self.device.resets()) {
            // The next call that needs the context tries again.
            let _ = self.device.hold_context(true);
        }
    }
}

/// Gives back what is free on a GPU that is about to be reset. Keep the result until [`notice_reset`] has been called,
/// or the reset has failed. Blocks as [`crate::Pool::trim`] does.
pub fn before_reset(ordinal: u32) -> Result<impl Send + Sync + use<>> {
    let (device, pause) = (Device::cuda(ordinal)?, background::pause());
    // A reset is how programs leave a broken context, so it goes ahead even if the memory cannot be given back.
    let _ = (super::trim(Some(ordinal)), trim_host());
    Ok(Absence::new(device, pause))
}

/// Lets the program's next release end the context if it is the last, as it would with no pool. Gives nothing if
/// ebbflow has callers of its own that need the context. Keep the result as for [`before_reset`].
pub fn before_release(ordinal: u32) -> Result<Option<impl Send + Sync + use<>>> {
    let (device, gpu) = (Device::cuda(ordinal)?, Gpu::if_open(ordinal));
    let serves_only_the_driver = |gpu: &Gpu| {
        let is_unused = |(library, _)| library == Library::Driver || gpu.usage(library).allocations == 0;
        gpu.pool.mode() == Mode::Pages && !gpu.pool.has_chunks() && Library::ALL.into_iter().all(is_unused)
    };
    let is_needed = !gpu.is_none_or(serves_only_the_driver)
        || device.tenants().len() > usize::from(gpu.is_some())
        || device.keeps_streams()
        || open_pinned_pool().is_some();
    Ok((!is_needed).then(|| Absence::new(device, background::pause())))
}

/// Says that a GPU's primary context has been destroyed. Returns whether its pool can go on, which it cannot if it
/// still had chunks or streams. Makes no context.
pub fn notice_reset(ordinal: u32) -> Result<bool> {
    let device = Device::cuda(ordinal)?;
    device.notice_reset();
    let has_chunks = |gpu: &Gpu| match gpu.pool.mode() {
        Mode::Pages => gpu.pool.has_chunks(),
        _ => gpu.pool.stats().held_bytes > 0,
    };
    Ok(!device.keeps_streams() && !Gpu::if_open(ordinal).is_some_and(has_chunks))
}
