//! What libcnmem shares with the process's pools: their limit, their figures and their captures.
//!
//! With no libebbflow in the process or beside this library, there are none to share with.

use crate::{Result, Status};
use ebbflow_bridge::{Maybe, Table};
use std::ffi::c_int;
use std::sync::OnceLock;

fn table() -> Option<&'static Table> {
    static TABLE: OnceLock<Option<&'static Table>> = OnceLock::new();
    *TABLE.get_or_init(|| ebbflow_bridge::connect(".").ok().map(|connection| connection.table))
}

/// Bytes that count against a device's limit until this is dropped.
pub struct Charge {
    device: u32,
    bytes: u64,
}

impl Charge {
    /// `total` is the device's memory. Blocks if its pool has to give memory back.
    pub fn new(device: c_int, total: u64, bytes: u64) -> Result<Self> {
        let device = device as u32;
        match table().map_or(Ok(true), |table| table.charge(device, total, bytes)) {
            Ok(true) => Ok(Self { device, bytes }),
            Ok(false) => Err(Status::OutOfMemory),
            Err(_) => Err(Status::CudaError),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        // The bytes are refunded even if the pool then fails to release its own.
        let _ = table().map(|table| table.refund(self.device, self.bytes));
    }
}

/// Has the device's pool give its free memory back, which blocks. Returns whether there was any.
pub fn make_room(device: c_int) -> bool {
    table().is_some_and(|table| table.trim(Maybe::Some(device as u32)).is_ok_and(|bytes| bytes > 0))
}

/// Fails if waiting for the whole device would ruin a capture that another front has announced.
pub fn refuse_capture(device: c_int) -> Result<()> {
    let is_capturing = table().is_some_and(|table| table.is_capturing(device as u32).unwrap_or(false));
    if is_capturing { Err(Status::CudaError) } else { Ok(()) }
}
