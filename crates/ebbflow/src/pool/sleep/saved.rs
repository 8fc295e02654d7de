//! The host's copy of sleeping pages.

use crate::backend::lock;
use crate::size::{GIB, MIB};
use crate::sync::{Arc, Mutex};
use crate::{Amount, Config, Device, DeviceKind, HostBlock, HostPool, Mode, Result, Stream};
use std::collections::BTreeMap;
use std::ops::Range;

/// The most that is pinned at once, so that pinning overlaps the downloads.
const SHELF: u64 = GIB;
/// What is left of the host's memory. Without a check, running out would get the process killed.
const HOST_HEADROOM: u64 = 64 * MIB;

/// Pinned memory that several pages share.
struct Shelf {
    block: Option<HostBlock>,
    /// Unpinning for a GPU is slow and may wait for it, so a thread does that.
    is_slow_to_free: bool,
}

impl Drop for Shelf {
    fn drop(&mut self) {
        /// Taking turns leaves gaps for the program's own calls to the driver.
        static TURN: Mutex<()> = Mutex::new(());
        let Some(block) = self.block.take().filter(|_| self.is_slow_to_free) else { return };
        // If the thread cannot start, the block is dropped here.
        let _ = std::thread::Builder::new().name("ebbflow-free".into()).spawn(move || {
            let _turn = lock(&TURN);
            drop(block);
        });
    }
}

/// Some bytes of one page. Never drop it under a pool's lock, or while a copy may be using it.
#[derive(Clone)]
pub(in crate::pool) struct Saved {
    home: Range<u64>,
    shelf: Arc<Shelf>,
    offset: u64,
}

/// By the home address of their page.
pub(super) type SavedPages = BTreeMap<u64, Saved>;

/// A page's home address, and the part of the page to save.
pub(super) type Part = (u64, Range<u64>);

#[allow(unsafe_code)]
impl Saved {
    pub fn len(&self) -> u64 {
        self.home.end - self.home.start
    }

    fn host(&self) -> *mut u8 {
        self.shelf
            .block
            .as_ref()
            .map_or(std::ptr::null_mut(), |block| block.as_ptr().wrapping_add(self.offset as usize))
    }

    /// Queues a download of each part, and adds it to `saved`. Blocks the host to pin memory.
    ///
    /// # Safety
    /// No other work may use the parts. They must stay mapped, and `saved` alive, until the stream has finished.
    pub(super) unsafe fn download(stream: &Stream, mut parts: &[Part], saved: &mut SavedPages) -> Result<()> {
        let pool = pinned_pool(stream.device())?;
        let is_slow_to_free = stream.device().info().kind == DeviceKind::Cuda;
        while !parts.is_empty() {
            let (mut count, mut len) = (0, 0);
            while let Some((_, part)) = parts.get(count).filter(|_| len < SHELF) {
                (count, len) = (count + 1, len + (part.end - part.start));
            }
            let (shelf, mut offset) = (Arc::new(Shelf { block: Some(pool.alloc(len)?), is_slow_to_free }), 0);
            for (page, home) in parts.split_off(..count).unwrap_or_default() {
                let part = saved.entry(*page).or_insert(Self { home: home.clone(), shelf: shelf.clone(), offset });
                offset += part.len();
                // SAFETY: the caller vouches for the device's bytes, and the host's are this part's alone.
                unsafe { stream.download(part.host(), home.start, part.len()) }?;
            }
        }
        Ok(())
    }

    /// Queues putting the bytes back.
    ///
    /// # Safety
    /// No other work may use the page. It must stay mapped, and this alive, until the stream has finished.
    pub(super) unsafe fn upload(&self, stream: &Stream) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { stream.upload(self.home.start, self.host(), self.len()) }
    }
}

/// A pool that unpins each block as it is freed.
fn pinned_pool(device: &Device) -> Result<HostPool> {
    let config = Config { mode: Some(Mode::Off), headroom: Some(Amount::Bytes(HOST_HEADROOM)), ..Config::default() };
    HostPool::pinned(device, &config)
}
