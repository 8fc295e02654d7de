//! Debug mode: guard bytes around blocks, poison in freed ones, and a list of leaks at exit.
//!
//! A freed block waits in quarantine. Its guards are checked once its work is done, and its poison when newer blocks
//! push it out. None of that makes the host or any of the caller's streams wait for another stream.
#![allow(unsafe_code)]

mod fault;
mod probe;
mod quarantine;

pub use fault::{Finding, Misuse};

use super::engine::{Block, Engine, Inspector, Origin};
use crate::backend::fence::Blocking;
use crate::backend::stream::StreamKey;
use crate::backend::{exit, lock};
use crate::sync::{Arc, Mutex, OnceLock, Weak};
use crate::{Device, Error, Fence, Result, Stream};
use probe::GuardedRange;
use quarantine::{Held, Quarantine};
use slab::Slab;

/// Findings kept for [`Pool::check`]. All are printed.
const MOST_FINDINGS: usize = 1024;

/// A block in the ledger.
#[derive(Clone)]
struct Entry {
    range: GuardedRange,
    origin: Origin,
    /// The stream that it was allocated on.
    stream: Option<Stream>,
    /// After this, its guards are in place.
    ready: Option<Fence>,
    /// The pool's count of sleeps when they were written. Sleep may discard them.
    sleeps: u64,
}

#[derive(Default)]
struct Ledger {
    live: Slab<Entry>,
    /// Blocks that have not reached the quarantine yet, because another thread is in there.
    freed: Vec<Held>,
    findings: Vec<Finding>,
}

pub(super) struct Debug {
    /// What goes through this handle is not charged to the pool.
    device: Device,
    ledger: Mutex<Ledger>,
    quarantine: Mutex<Quarantine>,
    /// For blocks whose own stream is not at hand.
    spare_stream: OnceLock<Stream>,
}

impl Debug {
    pub fn new(device: &Device) -> Self {
        let (ledger, quarantine, spare_stream) = Default::default();
        Self { device: device.clone(), ledger, quarantine, spare_stream }
    }
}

impl Inspector for Debug {
    /// Writes a new block's guards, and returns its entry.
    fn admit(
        &self,
        engine: &Engine,
        block: &Block,
        guard: u64,
        stream: Option<&Stream>,
        origin: &Origin,
    ) -> Result<usize> {
        // A sleep may have come since the block was placed. Any later one waits for the guards.
        let awake = engine.remapping();
        let guard = if block.is_asleep() { 0 } else { guard };
        let range = GuardedRange { address: block.address(), bytes: block.len(), guard };
        let (sleeps, mut ready) = (engine.lock().account().counts().sleeps, None);
        if guard > 0 {
            let own = stream.map_or_else(|| self.device.create_stream(), |stream| Ok(stream.clone()))?;
            // SAFETY: the block is new, and either is ordered on this stream or is idle and is freed after all.
            unsafe { range.write_guards(&own) }?;
            ready = Some(own.fence()?);
            ready.iter().filter(|_| stream.is_none()).try_for_each(Fence::wait)?;
        }
        drop(awake);
        // Looking is tried again at the next request.
        let _ = self.inspect(engine, false);
        Ok(lock(&self.ledger).live.insert(Entry {
            range,
            origin: origin.clone(),
            stream: stream.cloned(),
            ready,
            sleeps,
        }))
    }

    /// Takes a freed block into quarantine, and leaves an empty one in its place. `last_user` is valid now.
    fn hold(&self, engine: &Engine, block: &mut Block, entry: usize, last_user: Option<&Stream>) {
        let Some(mut entry) = lock(&self.ledger).live.try_remove(entry) else { return };
        if entry.range.guard == 0 || !block.can_move() {
            return;
        }
        let poisoned = self.poison(engine, block, &entry, last_user).ok();
        // Its owner may want the stream back before the block leaves the quarantine.
        entry.stream = None;
        let held = Held::new(block.take_as_freed(), entry, poisoned);
        lock(&self.ledger).freed.push(held);
        let is_closed = engine.lock().account().is_closed();
        if is_closed { self.empty(engine) } else { drop(self.inspect(engine, false)) }
    }

    fn let_go(&self, engine: &Engine) -> Result<bool> {
        self.inspect(engine, true)
    }

    fn close(&self, engine: &Engine) {
        self.empty(engine);
    }
}

impl Debug {
    /// Queues the poison after all use of the block, and returns a fence after that.
    fn poison(&self, engine: &Engine, block: &Block, entry: &Entry, last_user: Option<&Stream>) -> Result<Fence> {
        // A free does not wait for another thread's sleep. The block then goes without poison.
        let _awake = engine.try_remapping().ok_or(Error::PagesDropped)?;
        if self.device.is_capturing() || !block.can_move() {
            return Err(Error::Capturing("poisoning"));
        }
        // On the block's only stream, the poison comes before any later write from there, and so cannot hide it.
        let books = engine.lock();
        let (owner, was_replayed) =
            (books.owner_of(block.lane()), books.arena(books.arena_of(block.lane())).was_replayed());
        drop(books);
        let own = match last_user {
            _ if block.is_marked() || was_replayed || owner.is_some_and(StreamKey::is_strict) => None,
            Some(last) => (Some(engine.identify(last)?.key) == owner).then_some(last),
            None => entry.stream.as_ref().filter(|own| !own.is_borrowed()),
        };
        let stream = match (own, self.spare_stream.get()) {
            (Some(stream), _) | (None, Some(stream)) => stream,
            (None, None) => self.device.create_stream().map(|stream| self.spare_stream.get_or_init(|| stream))?,
        };
        stream.refuse_capture("poisoning")?;
        match own {
            Some(_) => entry.ready.iter().try_for_each(|ready| stream.wait_for(ready))?,
            None => {
                stream.wait_for(&engine.fence_everywhere(Blocking::Allowed)?.ok_or(Error::Capturing("poisoning"))?)?
            }
        }
        // SAFETY: the stream follows all use of the block, and the quarantine waits for it.
        unsafe { entry.range.poison(stream) }?;
        stream.fence()
    }

    fn report(&self, entry: &Entry, faults: impl IntoIterator<Item = (Misuse, i64)>) {
        for (misuse, offset) in faults {
            let finding = Finding::new(misuse, (entry.range.address, entry.range.bytes), offset, &entry.origin);
            crate::backend::notice::warn(format_args!("on {:?}, {finding}", self.device));
            let findings = &mut lock(&self.ledger).findings;
            findings.extend((findings.len() < MOST_FINDINGS).then_some(finding));
        }
    }

    pub fn leaks(&self) -> Vec<Finding> {
        let leak =
            |Entry { range, origin, .. }: &Entry| Finding::new(Misuse::Leak, (range.address, range.bytes), 0, origin);
        lock(&self.ledger).live.iter().map(|(_, entry)| leak(entry)).collect()
    }

    pub fn check(&self, engine: &Engine) -> Result<Vec<Finding>> {
        self.device.synchronize()?;
        self.inspect(engine, true)?;
        self.inspect_live(engine, &mut lock(&self.quarantine))?;
        Ok(std::mem::take(&mut lock(&self.ledger).findings))
    }

    /// Has the pool's faults and leaks printed when the process exits.
    pub fn report_at_exit(self: &Arc<Self>, engine: &Arc<Engine>) {
        exit::at_exit(LastReport(Arc::downgrade(self), Arc::downgrade(engine)));
    }
}

struct LastReport(Weak<Debug>, Weak<Engine>);

impl exit::ExitHook for LastReport {
    fn is_moot(&self) -> bool {
        self.1.strong_count() == 0
    }

    fn run(&self) {
        if let Some((debug, engine)) = self.0.upgrade().zip(self.1.upgrade()) {
            // The driver may be gone already, and the leaks are known without it.
            let _ = debug.inspect_at_exit(&engine);
            fault::list_leaks(&debug.device.info().name, debug.leaks());
        }
    }
}
