//! The other devices that use a pool's memory.

use super::Engine;
use crate::backend::lock;
use crate::pool::books::MapSite;
use crate::{Device, Error, Result};

#[derive(Default)]
pub(super) struct Peers {
    /// Those that every mapping is opened to. They change only while the remap gate is shut.
    ordinals: Vec<u32>,
    /// Those that a fence on all streams covers.
    users: Vec<Device>,
}

impl Engine {
    pub fn peer_ordinals(&self) -> Vec<u32> {
        lock(&self.peers).ordinals.clone()
    }

    pub(super) fn users(&self) -> Vec<Device> {
        lock(&self.peers).users.clone()
    }

    pub fn add_user(&self, device: &Device) {
        let users = &mut lock(&self.peers).users;
        if !users.contains(device) {
            users.push(device.clone());
        }
    }

    pub fn open_pages_to(&self, peer: &Device) -> Result<()> {
        let (ours, theirs) = (self.device.info(), peer.info());
        if ours.kind != theirs.kind {
            return Err(Error::Unsupported(format!("{} cannot be a peer of {}", theirs.name, ours.name)));
        }
        let (_alone, mut ordinals) = (self.alone(), self.peer_ordinals());
        if theirs.ordinal == ours.ordinal || ordinals.contains(&theirs.ordinal) {
            return Ok(());
        }
        ordinals.push(theirs.ordinal);
        let books = self.lock();
        let awake = books.arenas().filter(|(_, arena)| !arena.is_asleep());
        let sites: Vec<MapSite> =
            awake.flat_map(|(_, arena)| arena.homes().map(|(site, _)| site).chain(arena.panes())).collect();
        drop(books);

        self.add_user(peer);
        for site in &sites {
            self.device.call(|backend| backend.pages()?.grant_access(site.address, site.len(), &ordinals))?;
        }
        lock(&self.peers).ordinals = ordinals;
        Ok(())
    }
}
