//! What a pool is given when it is made, in bytes.

use super::policy::Policy;
use std::fmt;

/// How a pool gets memory from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Pages, which can be gathered from several holes to serve one request.
    Pages,
    /// Plain allocations, split and merged. For memory that MPI, UCX or legacy IPC will register.
    Chunks,
    /// One plain allocation for each block and no reuse, so that memory checkers see every block.
    Off,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pages => "pages",
            Self::Chunks => "chunks",
            Self::Off => "off",
        })
    }
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub mode: Mode,
    pub alignment: u64,
    /// The smallest page, or the step that chunks grow by.
    pub granule: u64,
    pub largest_block: u64,
    pub total_memory: u64,
    /// The first limit. The account has the present one.
    pub limit: Option<u64>,
    /// Likewise.
    pub reserve: u64,
    pub headroom: u64,
    pub max_idle: Option<u64>,
    pub spills: bool,
    /// The most that it holds on host pages. `None` if this kind of pool has none.
    pub overflow: Option<u64>,
    /// The host memory that those leave available.
    pub host_headroom: u64,
    pub policy: Policy,
}

impl Settings {
    pub fn overflows(&self) -> bool {
        self.overflow.is_some_and(|most| most > 0)
    }
}

/// Chunks, with no limit, on a device of no size.
impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Chunks,
            alignment: 512,
            granule: 2 << 20,
            largest_block: 0,
            total_memory: 0,
            limit: None,
            reserve: 0,
            headroom: 0,
            max_idle: None,
            spills: false,
            overflow: None,
            host_headroom: 0,
            policy: Policy::USUAL,
        }
    }
}
