//! RMM's log: `Thread,Time,Action,Pointer,Size,Stream`, as RMM writes it or a spreadsheet saves it.

use super::{Builder, Complaint, Trace};
use std::io::{BufRead, BufReader, Cursor, Read};

const COLUMNS: [&str; 4] = ["action", "pointer", "size", "stream"];
const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header is looked for.
const MOST_TITLE_LINES: u64 = 50;
const LONGEST_LINE: u64 = 1 << 20;

struct Header {
    delimiter: u8,
    /// Where each of [`COLUMNS`] is.
    positions: [usize; 4],
    line: u64,
}

fn split(line: &[u8], delimiter: u8, fields: &mut csv::ByteRecord) {
    fields.clear();
    if !line.contains(&b'"') {
        return line.split(|&byte| byte == delimiter).for_each(|field| fields.push_field(field));
    }
    let mut reader = csv::ReaderBuilder::new().has_headers(false).delimiter(delimiter).from_reader(Cursor::new(line));
    // Reading from memory cannot fail.
    let _ = reader.read_byte_record(fields);
}

fn text(field: &[u8]) -> &str {
    std::str::from_utf8(field).unwrap_or("\u{fffd}").trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}

/// Lines ended by LF, CRLF or CR, with a bound on their length.
struct Lines<R> {
    input: R,
    line: Vec<u8>,
    number: u64,
    /// Whether the last line had its ending.
    complete: bool,
    after_return: bool,
}

impl<R: BufRead> Lines<R> {
    fn advance(&mut self) -> Result<bool, Complaint> {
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

fn find_header(lines: &mut Lines<impl BufRead>) -> Result<Header, Complaint> {
    let mut fields = csv::ByteRecord::new();
    let mut nearest = (0, 1, COLUMNS[0]);
    while lines.number < MOST_TITLE_LINES && lines.advance()? {
        for delimiter in DELIMITERS {
            split(&lines.line, delimiter, &mut fields);
            let found = COLUMNS.map(|name| fields.iter().position(|field| text(field).eq_ignore_ascii_case(name)));
            match found.iter().position(Option::is_none) {
                None => {
                    return Ok(Header {
                        delimiter,
                        positions: found.map(Option::unwrap_or_default),
                        line: lines.number,
                    });
                }
                Some(missing) if found.iter().flatten().count() > nearest.0 => {
                    nearest = (found.iter().flatten().count(), lines.number, COLUMNS[missing]);
                }
                Some(_) => {}
            }
        }
    }
    Err(match nearest {
        (0, ..) => (Some(1), "not an RMM log: expected the header Thread,Time,Action,Pointer,Size,Stream".into()),
        (_, line, missing) => (Some(line), format!("the header has no {missing} column")),
    })
}

/// A pointer or stream handle. Both are hexadecimal, with or without `0x`.
fn handle(column: &str, value: &str) -> Result<u64, String> {
    if value.eq_ignore_ascii_case("(nil)") {
        return Ok(0);
    }
    let digits = value.strip_prefix("0x").or(value.strip_prefix("0X")).unwrap_or(value);
    u64::from_str_radix(digits, 16).map_err(|_| format!("the {column} {value:?} is not a hexadecimal number"))
}

fn add_row(builder: &mut Builder, row: [Option<&str>; 4]) -> Result<(), String> {
    let field =
        |index: usize| row[index].filter(|value| !value.is_empty()).ok_or_else(|| format!("no {}", COLUMNS[index]));
    let action = field(0)?;
    if action.eq_ignore_ascii_case("allocate failure") {
        builder.failures += 1;
        return Ok(());
    }
    let add = match () {
        () if action.eq_ignore_ascii_case("allocate") => Builder::alloc,
        () if action.eq_ignore_ascii_case("free") => Builder::free,
        () => return Err(format!("the action {action:?} is not allocate, free or allocate failure")),
    };
    let size = field(2)?;
    let bytes = size.parse().map_err(|_| format!("the size {size:?} is not a number of bytes in plain digits"))?;
    add(builder, handle("pointer", field(1)?)?, bytes, handle("stream", field(3)?)?)
}

pub(super) fn read(input: impl Read) -> Result<Trace, Complaint> {
    let mut lines =
        Lines { input: BufReader::new(input), line: Vec::new(), number: 0, complete: true, after_return: false };
    let header = find_header(&mut lines)?;
    let (mut builder, mut fields) = (Builder::default(), csv::ByteRecord::new());
    if header.line > 1 {
        builder.trace.notes.push(format!("the header is on line {}; what is above it is skipped", header.line));
    }
    while lines.advance()? {
        split(&lines.line, header.delimiter, &mut fields);
        let row = header.positions.map(|position| fields.get(position).map(text));
        let repeats_header = row[0].is_some_and(|action| action.eq_ignore_ascii_case(COLUMNS[0]));
        if repeats_header || fields.iter().all(|field| text(field).is_empty()) {
            continue;
        }
        if !lines.complete && row.iter().any(|field| field.is_none_or(str::is_empty)) {
            builder.trace.notes.push(format!("line {} is cut off and is skipped", lines.number));
            break;
        }
        add_row(&mut builder, row).map_err(|cause| (Some(lines.number), cause))?;
    }
    Ok(builder.finish())
}
