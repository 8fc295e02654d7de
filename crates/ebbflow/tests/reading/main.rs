//! Reading logs and snapshots: real ones, rewritten ones and damaged ones.
#![cfg(feature = "trace")]

mod damage;
mod logs;
mod pickles;
mod snapshots;

use ebbflow::trace::{ReadError, ReadOptions, Trace};
use std::io::{Read, Write};
use std::path::PathBuf;

/// A file from `traces/samples`, unpacked.
fn sample(name: &str) -> Vec<u8> {
    let file = std::fs::File::open(format!("{}/../../traces/samples/{name}.gz", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(file).read_to_end(&mut bytes).unwrap();
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A file of this test's own.
fn scratch(suffix: &str) -> PathBuf {
    let test = std::thread::current().name().unwrap().replace(':', "_");
    PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(test + suffix)
}

fn read_gpu(bytes: impl AsRef<[u8]>, gpu: Option<u32>) -> Result<Trace, ReadError> {
    std::fs::write(scratch(""), bytes).unwrap();
    let mut options = ReadOptions::default();
    options.gpu = gpu;
    Trace::read_with(scratch(""), options)
}

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, ReadError> {
    read_gpu(bytes, None)
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, phrase: &str) {
    let message = read(bytes).map(|trace| trace.events().len()).unwrap_err().to_string();
    assert!(message.contains(phrase), "{phrase:?} is not in {message:?}");
}

#[track_caller]
fn assert_noted(trace: &Trace, phrase: &str) {
    assert!(trace.notes().iter().any(|note| note.contains(phrase)), "{phrase:?} is not in {:?}", trace.notes());
}
