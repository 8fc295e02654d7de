//! An RMM log, and after a form feed its notes.
#![no_main]

use ebbflow_fuzz::{read_trace, scratch};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut parts = bytes.splitn(2, |&byte| byte == b'\x0c');
    let log = parts.next().unwrap_or_default();
    match parts.next() {
        Some(notes) => std::fs::write(scratch("trace.notes"), notes).unwrap(),
        None => drop(std::fs::remove_file(scratch("trace.notes"))),
    }
    read_trace(log, None);
});
