//! Chooses what leaves a device that is short of memory, and when it comes back. It is plain data, and moves nothing.
//!
//! Whatever will be needed last goes first. `Synced` buffers have only a [`Rhythm`] to say when that is. A framework
//! also reports its operations, which make a [`Script`], and once that repeats itself there is a [`Plan`].

mod gaps;
mod pages;
mod plan;
mod rhythm;
mod room;
mod script;

pub use pages::Exchanges;
pub use plan::{Plan, Standing};
pub use rhythm::Rhythm;
pub use room::{Excess, Room};
pub use script::{Id, Script, Time};
