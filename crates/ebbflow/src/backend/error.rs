//! What can go wrong, and the account that comes with running out of memory.

use crate::size::Bytes;
use std::fmt;

/// The result of a call into ebbflow.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The pool stays usable after any of these, unless the device itself is lost.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// There is not enough memory for the request.
    #[error("out of memory: {0}")]
    OutOfMemory(Box<OutOfMemory>),
    /// No amount of free memory would make the request possible.
    #[error("{requested} bytes is more than one block can hold ({largest} bytes)")]
    TooLarge {
        /// The bytes asked for.
        requested: u128,
        /// The largest block the device can have.
        largest: u64,
    },
    /// An argument makes no sense.
    #[error("{0}")]
    InvalidArgument(String),
    /// A setting is unknown or has a bad value.
    #[error("setting {key:?}: {reason}")]
    Setting {
        /// The setting's name as it was given.
        key: String,
        /// What is wrong with it.
        reason: String,
    },
    /// The driver or the device is missing.
    #[error("{0}")]
    Unavailable(String),
    /// The device, or the pool's mode, cannot do this.
    #[error("not supported: {0}")]
    Unsupported(String),
    /// A driver call failed.
    #[error(transparent)]
    Driver(#[from] DriverError),
    /// A stream or fence belongs to another device.
    #[error("the stream or fence belongs to another device")]
    WrongDevice,
    /// The call would ruin a graph capture, or hand a graph memory that nothing keeps for it.
    #[error("not possible during graph capture: {0}")]
    Capturing(&'static str),
    /// The memory is asleep.
    #[error("the memory is asleep; wake it first")]
    PagesDropped,
    /// Another process may still be using the memory.
    #[error("the memory is exported to another process")]
    Exported,
    /// An open guard of a [`Synced`](crate::Synced) buffer rules the call out.
    #[error("another guard is open on these values")]
    Guarded,
    /// The call would move memory that is anchored or adopted.
    #[error("the memory is anchored or adopted, and cannot move")]
    Anchored,
    /// A stream cannot be unregistered yet.
    #[error("a block, workspace or capture is still on the stream")]
    StreamInUse,
    /// A `try_` call would have had to wait. Try again once this fence has passed.
    #[error("queued work is still using the memory")]
    WouldBlock(crate::Fence),
    /// An out-of-memory handler panicked, with this message.
    #[error("the out-of-memory handler panicked: {0}")]
    HandlerPanicked(String),
    /// A recording could not be written.
    #[error("cannot record to {path:?}: {cause}")]
    Recording {
        /// The log.
        path: std::path::PathBuf,
        /// The system's words for it.
        cause: String,
    },
    /// The device was opened before this process was forked.
    #[error("this process was forked after the device was opened; start workers by spawning, or fork earlier")]
    Forked,
    /// The process is exiting and the driver has shut down.
    #[error("the driver has shut down")]
    ShutDown,
}

impl Error {
    pub(crate) fn driver_kind(&self) -> Option<DriverErrorKind> {
        match self {
            Self::Driver(error) => Some(error.kind),
            _ => None,
        }
    }

    pub(crate) fn is_exhausted(&self) -> bool {
        self.driver_kind() == Some(DriverErrorKind::Exhausted)
    }
}

/// A failed driver call.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{call} failed: {message}")]
#[non_exhaustive]
pub struct DriverError {
    /// The function that failed.
    pub call: &'static str,
    /// The driver's own code, or 0 if it has none.
    pub code: i32,
    /// The driver's words for it.
    pub message: String,
    pub(crate) kind: DriverErrorKind,
}

/// What the pool may do about a [`DriverError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DriverErrorKind {
    /// No memory or address space is left: ask for less, or make room.
    Exhausted,
    /// The options were refused: ask for plainer ones.
    Refused,
    Other,
}

impl DriverErrorKind {
    pub(crate) fn error(self, call: &'static str, code: i32, message: impl Into<String>) -> Error {
        Error::Driver(DriverError { call, code, message: message.into(), kind: self })
    }
}

/// Why a request could not be served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// Live blocks and the request together exceed the pool's limit.
    Limit,
    /// Live blocks and the request together exceed what the device can give, after headroom.
    DeviceFull,
    /// Enough is free, but only in scraps between live blocks.
    Fragmented,
    /// Enough is free, but it is kept for graphs or other arenas, or waits for a capture to end.
    Withheld,
}

/// Where every byte was when a request failed:
/// `held = live + padding + cached + pending + withheld`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct OutOfMemory {
    /// The device's name, such as `cuda:0`.
    pub device: String,
    /// The main reason.
    pub cause: Cause,
    /// The bytes asked for.
    pub requested: u64,
    /// Physical bytes the pool has from the driver.
    pub held: u64,
    /// Bytes in live blocks, before rounding.
    pub live: u64,
    /// Bytes lost to rounding live blocks up, and any on their way to or from the driver.
    pub padding: u64,
    /// Free bytes that the request was allowed to use.
    pub cached: u64,
    /// Free bytes that work on other streams may still be using.
    pub pending: u64,
    /// Free bytes in other arenas.
    pub withheld: u64,
    /// The longest stretch of `cached` bytes.
    pub largest_hole: u64,
    /// The pool's limit, which does not count the driver's own overhead.
    pub limit: Option<u64>,
    /// Bytes the pool leaves free on the device.
    pub headroom: u64,
    /// Bytes the driver has free, if it could say.
    pub device_free: Option<u64>,
    /// The device's memory.
    pub device_total: u64,
    /// The most host memory that the pool may [overflow](crate::Config::overflow) into: 0 if that is off, and `None` if
    /// this kind of pool cannot.
    pub overflow_limit: Option<u64>,
    /// Bytes of live blocks that are there. They are in none of the figures above.
    pub overflow_live: u64,
    /// Bytes that the pool has there, live or not.
    pub overflow_held: u64,
}

impl OutOfMemory {
    /// The most that the pool could have held.
    pub(crate) fn ceiling(&self) -> u64 {
        let room = self.device_free.map(|free| free.saturating_sub(self.headroom));
        room.map_or(self.device_total, |room| self.held.saturating_add(room)).min(self.limit.unwrap_or(u64::MAX))
    }

    /// [`Cause::DeviceFull`] in words, which call the device full only if under a sixteenth of it is unused.
    fn shortage(&self) -> String {
        let used = self.live.saturating_add(self.padding);
        let unused = match self.device_free {
            Some(free) => self.held.saturating_add(free),
            None => self.device_total,
        };
        let left = self.ceiling().saturating_sub(used);
        match () {
            () if self.requested > self.device_total => "it is larger than the whole device".into(),
            () if unused.saturating_sub(used) <= self.device_total / 16 => "the device is full".into(),
            () if self.requested > left => format!("only {} is left for the pool", Bytes(left)),
            () => "the driver gives no more memory".into(),
        }
    }
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cause = match self.cause {
            Cause::Limit => "it does not fit under the pool's limit",
            Cause::DeviceFull => &self.shortage(),
            Cause::Fragmented => "free memory is fragmented into scraps between live blocks",
            Cause::Withheld => "free memory is kept for graphs or other arenas",
        };
        write!(f, "cannot allocate {} on {}: {cause}. ", Bytes(self.requested), self.device)?;
        write!(
            f,
            "The pool holds {}: {} live, {} padding, {} cached (largest hole {}), {} pending on other streams, \
             {} free in other arenas. ",
            Bytes(self.held),
            Bytes(self.live),
            Bytes(self.padding),
            Bytes(self.cached),
            Bytes(self.largest_hole),
            Bytes(self.pending),
            Bytes(self.withheld),
        )?;
        if let Some(limit) = self.limit {
            write!(f, "Its limit is {}. ", Bytes(limit))?;
        }
        if self.headroom > 0 {
            write!(f, "It leaves {} of headroom. ", Bytes(self.headroom))?;
        }
        match self.device_free {
            Some(free) => write!(f, "The device has {} free of {}.", Bytes(free), Bytes(self.device_total))?,
            None => write!(f, "The device has {} in all.", Bytes(self.device_total))?,
        }
        match self.overflow_limit {
            None => Ok(()),
            Some(0) => write!(f, " The setting overflow=auto would put what does not fit in host memory."),
            Some(limit) => write!(
                f,
                " On the host it holds {} of the {} that the setting overflow allows, with {} live.",
                Bytes(self.overflow_held),
                Bytes(limit),
                Bytes(self.overflow_live),
            ),
        }
    }
}
