//! The table of live blocks, for fronts whose callers keep only an address.

use super::library::{Library, Usage};
use crate::sync::SpinLock;
use crate::{Error, Result};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::ops::Range;

/// What the table needs to know of a block.
pub(super) trait Live {
    fn bytes(&self) -> u64;
    fn library(&self) -> Library;
}

/// Hashing is faster, so a table is sorted only once somebody asks about an interior pointer.
enum Map<T> {
    Hashed(FxHashMap<u64, T>),
    Sorted(BTreeMap<u64, T>),
}

macro_rules! either {
    ($map:expr, $each:ident => $action:expr) => {
        match $map {
            Map::Hashed($each) => $action,
            Map::Sorted($each) => $action,
        }
    };
}

struct Table<T> {
    map: Map<T>,
    usage: [Usage; Library::COUNT],
}

pub(super) struct Pointers<T>(SpinLock<Table<T>>);

#[cold]
fn unknown(address: u64) -> Error {
    Error::InvalidArgument(format!("no live block of this pool starts at {address:#x}"))
}

impl<T: Live> Pointers<T> {
    pub fn hashed() -> Self {
        Self::with(Map::Hashed(FxHashMap::default()))
    }

    pub fn sorted() -> Self {
        Self::with(Map::Sorted(BTreeMap::new()))
    }

    fn with(map: Map<T>) -> Self {
        Self(SpinLock::new(Table { map, usage: Default::default() }))
    }

    /// No two live blocks start at one address.
    #[inline(always)]
    pub fn add(&self, address: u64, block: T) {
        let (library, bytes) = (block.library(), block.bytes());
        // It is built in the table, since a copy of what was just written field by field stalls the processor.
        let (block, mut table) = (ManuallyDrop::new(block), self.0.lock());
        table.usage[library as usize].add(bytes);
        either!(&mut table.map, map => _ = map.entry(address).or_insert_with(|| ManuallyDrop::into_inner(block)));
    }

    /// Takes out one of `library`'s blocks, and gives it to `then` with the table unlocked. Returning it instead would
    /// cost the same stall.
    #[inline(always)]
    pub fn take<R>(&self, address: u64, library: Library, then: impl FnOnce(T) -> Result<R>) -> Result<R> {
        let mut table = self.0.lock();
        either!(&mut table.map, map => {
            let Some(block) = map.remove(&address) else { return Err(unknown(address)) };
            if block.library() != library {
                map.insert(address, block);
                return Err(Error::InvalidArgument(format!("the block at {address:#x} is another library's to free")));
            }
            table.usage[library as usize].live_bytes -= block.bytes();
            drop(table);
            then(block)
        })
    }

    /// Runs `action` on a block, under the table's lock.
    pub fn change<R>(&self, address: u64, action: impl FnOnce(&mut T) -> R) -> Result<R> {
        let changed = either!(&mut self.0.lock().map, map => map.get_mut(&address).map(action));
        changed.ok_or_else(|| unknown(address))
    }

    /// The block that `address` lies in.
    pub fn find(&self, address: u64) -> Option<Range<u64>> {
        let map = &mut self.0.lock().map;
        if let Map::Hashed(hashed) = map {
            *map = Map::Sorted(std::mem::take(hashed).into_iter().collect());
        }
        let Map::Sorted(sorted) = map else { return None };
        let (&start, block) = sorted.range(..=address).next_back()?;
        Some(start..start + block.bytes()).filter(|range| range.contains(&address))
    }

    /// Whether a block starts at `address`. With `may_wait` unset, there is no answer if the table is locked.
    pub fn has(&self, address: u64, may_wait: bool) -> Option<bool> {
        let table = if may_wait { self.0.lock() } else { self.0.try_lock()? };
        Some(either!(&table.map, map => map.contains_key(&address)))
    }

    pub fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        either!(&self.0.lock().map, map => map.values().any(test))
    }

    pub fn usage(&self, library: Library) -> Usage {
        self.0.lock().usage[library as usize]
    }

    pub fn free_all(&self) {
        let blocks = std::mem::replace(&mut self.0.lock().map, Map::Sorted(BTreeMap::new()));
        drop(blocks);
    }
}
