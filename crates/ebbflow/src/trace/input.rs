//! From a file to its bytes and lines: gzip, UTF-16, and the limits on size.

use super::Complaint;
use crate::size::{Bytes, GIB, MIB};
use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;
use std::rc::Rc;

const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const LARGEST_TEXT: u64 = 32 * GIB;
const LARGEST_PICKLE: u64 = 2 * GIB;
/// Real traces shrink 5 to 50 times, and a run of one byte 1,000 times.
const MOST_INFLATION: u64 = 600;
const ANY_INFLATION_UP_TO: u64 = 32 * MIB;
const LONGEST_LINE: u64 = MIB;
const BUFFER: usize = 1 << 16;
const HEAD: u64 = 4096;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Text,
    Pickle,
}

pub(super) struct Input<'a> {
    pub format: Format,
    /// A copy of the first bytes, which tell what the file is.
    pub head: Vec<u8>,
    pub bytes: BufReader<Box<dyn Read + 'a>>,
}

/// Tells `check` how many bytes have passed, and fails if it does.
struct Metered<R, F> {
    input: R,
    passed: u64,
    check: F,
}

impl<R: Read, F: FnMut(u64) -> Result<(), String>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        self.passed += count as u64;
        (self.check)(self.passed).map(|()| count).map_err(io::Error::other)
    }
}

/// UTF-16 as UTF-8, which is how PowerShell and Excel's "Unicode text" save. A log's values are all ASCII, so it
/// does no harm that a surrogate pair may be split between two reads.
struct Utf16<R> {
    input: R,
    unit: fn([u8; 2]) -> u16,
    decoded: Cursor<String>,
}

impl<R: Read> Read for Utf16<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.decoded.fill_buf()?.is_empty() {
            let mut raw = Vec::new();
            (&mut self.input).take(BUFFER as u64).read_to_end(&mut raw)?;
            let units: Vec<u16> = raw.chunks_exact(2).map(|pair| (self.unit)([pair[0], pair[1]])).collect();
            self.decoded = Cursor::new(String::from_utf16_lossy(&units));
        }
        self.decoded.read(buffer)
    }
}

/// The first `count` bytes, and all of them again. A pipe may hand over one at a time.
fn peek<'a>(mut input: impl Read + 'a, count: u64) -> io::Result<(Vec<u8>, Box<dyn Read + 'a>)> {
    let mut start = Vec::new();
    (&mut input).take(count).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(input))))
}

pub(super) fn open<'a>(path: &Path, progress: Option<&'a dyn Fn(f64)>) -> io::Result<Input<'a>> {
    let file = File::open(path)?;
    let (len, stored) = (file.metadata()?.len(), Rc::new(Cell::new(0)));
    let counter = stored.clone();
    let count = move |passed| {
        counter.set(passed);
        progress.iter().for_each(|progress| progress(passed as f64 / len.max(passed).max(1) as f64));
        Ok(())
    };
    let (mut start, mut bytes) = peek(Metered { input: file, passed: 0, check: count }, 2)?;
    if start == GZIP_MAGIC {
        (start, bytes) = peek(flate2::read::MultiGzDecoder::new(bytes), 2)?;
    }
    let (format, largest) = match start[..] {
        [0x80, _] => (Format::Pickle, LARGEST_PICKLE),
        _ => (Format::Text, LARGEST_TEXT),
    };
    let limit = move |passed: u64| match () {
        () if passed.max(len) > largest => Err(format!("the trace is larger than the limit of {}", Bytes(largest))),
        () if passed > ANY_INFLATION_UP_TO && passed / MOST_INFLATION > stored.get() => {
            Err(format!("the file unpacks to more than the limit of {MOST_INFLATION} times its size"))
        }
        () => Ok(()),
    };
    let input = Metered { input: bytes, passed: 0, check: limit };
    let bytes: Box<dyn Read> = match start[..] {
        [0xff, 0xfe] => Box::new(Utf16 { input, unit: u16::from_le_bytes, decoded: Cursor::default() }),
        [0xfe, 0xff] => Box::new(Utf16 { input, unit: u16::from_be_bytes, decoded: Cursor::default() }),
        _ => Box::new(input),
    };
    let (head, bytes) = peek(bytes, HEAD)?;
    Ok(Input { format, head, bytes: BufReader::with_capacity(BUFFER, bytes) })
}

/// Lines ended by LF, CRLF or CR, with a bound on their length.
pub(super) struct Lines<R> {
    input: R,
    pub line: Vec<u8>,
    pub number: u64,
    /// Whether the last line had its ending.
    pub complete: bool,
    after_return: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(input: R) -> Self {
        Self { input, line: Vec::new(), number: 0, complete: true, after_return: false }
    }

    pub fn advance(&mut self) -> Result<bool, Complaint> {
        self.line.clear();
        self.number += 1;
        self.complete = false;
        while !self.complete {
            let bytes = self.input.fill_buf().map_err(|error| (Some(self.number), error.to_string()))?;
            let Some(&first) = bytes.first() else { return Ok(!self.line.is_empty()) };
            if std::mem::take(&mut self.after_return) && first == b'\n' {
                self.input.consume(1);
                continue;
            }
            let end = bytes.iter().position(|&byte| byte == b'\n' || byte == b'\r');
            self.line.extend_from_slice(&bytes[..end.unwrap_or(bytes.len())]);
            (self.complete, self.after_return) = (end.is_some(), end.is_some_and(|end| bytes[end] == b'\r'));
            let used = end.map_or(bytes.len(), |end| end + 1);
            self.input.consume(used);
            if self.line.len() as u64 > LONGEST_LINE {
                return Err((Some(self.number), format!("the line is longer than {LONGEST_LINE} bytes")));
            }
        }
        Ok(true)
    }
}
