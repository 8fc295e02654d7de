//! RMM's log: `Thread,Time,Action,Pointer,Size,Stream`, as RMM writes it or a spreadsheet saves it.

use super::builder::Builder;
use super::cells::{self, Sizes};
use super::input::Lines;
use super::notes::Notes;
use super::origins::clip;
use super::{Complaint, Trace, foreign};
use std::borrow::Cow;
use std::io::{BufRead, Cursor, SeekFrom};

const COLUMNS: [&str; 4] = ["action", "pointer", "size", "stream"];
const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header is looked for.
const MOST_TITLE_LINES: u64 = 50;
const NO_HEADER: &str = "not an RMM log, which has the header Thread,Time,Action,Pointer,Size,Stream, \
                         nor a PyTorch snapshot, which is a pickle of protocol 2 to 5";

/// One line's fields.
struct Fields {
    delimiter: u8,
    record: csv::ByteRecord,
    /// For lines with quotes. Making one takes far longer than reading a line.
    parser: Option<csv::Reader<Cursor<Vec<u8>>>>,
}

impl Fields {
    fn new(delimiter: u8) -> Self {
        Self { delimiter, record: csv::ByteRecord::new(), parser: None }
    }

    fn split(&mut self, line: &[u8]) {
        self.record.clear();
        if !line.contains(&b'"') {
            return line.split(|&byte| byte == self.delimiter).for_each(|field| self.record.push_field(field));
        }
        let parser = self.parser.get_or_insert_with(|| {
            let mut builder = csv::ReaderBuilder::new();
            builder.has_headers(false).flexible(true).delimiter(self.delimiter).from_reader(Cursor::default())
        });
        // Reading from memory cannot fail. The first seek reads a header, so it comes before the line does.
        let _ = parser.seek_raw(SeekFrom::Start(0), csv::Position::new());
        line.clone_into(parser.get_mut().get_mut());
        let _ = parser.read_byte_record(&mut self.record);
    }

    fn get(&self, position: usize) -> Cow<'_, str> {
        let padding = |c: char| c.is_whitespace() || c == '\u{feff}' || c == '"';
        let field = self.record.get(position).unwrap_or_default();
        match std::str::from_utf8(field) {
            Ok(text) => text.trim_matches(padding).into(),
            Err(_) => String::from_utf8_lossy(field).trim_matches(padding).to_owned().into(),
        }
    }

    fn find(&self, name: &str) -> Option<usize> {
        (0..self.record.len()).find(|&position| self.get(position).eq_ignore_ascii_case(name))
    }
}

struct Reader {
    fields: Fields,
    /// Where each of [`COLUMNS`] is.
    positions: [usize; 4],
    time_position: Option<usize>,
    sizes: Sizes,
    /// Requests so far.
    rows: u64,
    builder: Builder,
    notes: Notes,
}

/// Leaves `lines` at the header, and returns it with the position of each of [`COLUMNS`].
fn find_header(lines: &mut Lines<impl BufRead>) -> Result<(Fields, [usize; 4]), Complaint> {
    let mut nearest = (0, 1, COLUMNS[0]);
    while lines.number < MOST_TITLE_LINES && lines.advance()? {
        for delimiter in DELIMITERS {
            let mut fields = Fields::new(delimiter);
            fields.split(&lines.line);
            let found = COLUMNS.map(|name| fields.find(name));
            match found.iter().position(Option::is_none) {
                None => return Ok((fields, found.map(Option::unwrap_or_default))),
                Some(missing) if found.iter().flatten().count() > nearest.0 => {
                    nearest = (found.iter().flatten().count(), lines.number, COLUMNS[missing]);
                }
                Some(_) => {}
            }
        }
    }
    Err(match nearest {
        (0, ..) => (Some(1), NO_HEADER.into()),
        (_, line, missing) => (Some(line), format!("the header has no {missing} column")),
    })
}

impl Reader {
    fn add_row(&mut self, lines: &Lines<impl BufRead>) -> Result<(), String> {
        if lines.line.is_empty() {
            return Ok(());
        }
        self.fields.split(&lines.line);
        let (fields, builder) = (&self.fields, &mut self.builder);
        let row = self.positions.map(|position| fields.get(position));
        let is_blank = row[0].is_empty() && (0..fields.record.len()).all(|position| fields.get(position).is_empty());
        if is_blank || row[0].eq_ignore_ascii_case(COLUMNS[0]) {
            return Ok(());
        }
        let field = |index: usize| match &*row[index] {
            "" => Err(format!("there is no {} in {:?}", COLUMNS[index], clip(&String::from_utf8_lossy(&lines.line)))),
            value => Ok(value),
        };
        let action = field(0)?;
        let [is_alloc, is_free, is_failure] =
            ["allocate", "free", "allocate failure"].map(|name| action.eq_ignore_ascii_case(name));
        if !(is_alloc || is_free || is_failure) {
            return Err(format!("the action {:?} is not allocate, free or allocate failure", clip(action)));
        }
        let pointer = if is_failure { 0 } else { cells::handle("pointer", field(1)?)? };
        let (bytes, stream) = (self.sizes.read(field(2)?)?, cells::handle("stream", field(3)?)?);
        let known = &builder.trace.context.stream_handles;
        let is_start_of = |&whole: &u64| stream != 0 && (1..16).any(|digits| whole >> (4 * digits) == stream);
        if !lines.complete && !known.contains(&stream) && known.iter().any(is_start_of) {
            return Err("the stream is the start of another".into());
        }
        self.rows += 1;
        let (origin, account) = self.notes.for_row(self.rows, pointer, bytes, builder);
        builder.tick(|before| cells::time(&fields.get(self.time_position?), before));
        match () {
            () if is_alloc => builder.alloc(pointer, bytes, stream, origin),
            () if is_free => builder.free(pointer, bytes, stream),
            () => builder.refuse(bytes, stream, origin, account),
        }
    }
}

/// `head` is a copy of the first bytes.
pub(super) fn read(input: impl BufRead, head: &[u8], notes: Notes) -> Result<Trace, Complaint> {
    let mut lines = Lines::new(input);
    let name_it = |complaint| foreign::complaint(head).map_or(complaint, |cause| (None, cause));
    let (fields, positions) = find_header(&mut lines).map_err(name_it)?;
    // Where commas part the fields, they are not the decimal mark.
    let sizes = Sizes { grouper: (fields.delimiter == b',').then_some(','), rounded: false };
    let time_position = fields.find("time");
    let mut reader = Reader { fields, positions, time_position, sizes, rows: 0, builder: Builder::default(), notes };
    if lines.number > 1 {
        reader.builder.note(format!("the header is on line {}; what is above it is skipped", lines.number));
    }
    let mut first_rounded = None;
    while lines.advance()? {
        match reader.add_row(&lines) {
            Ok(()) => {}
            Err(cause) if lines.complete => return Err((Some(lines.number), cause)),
            Err(cause) => reader.builder.note(format!("line {} is cut off and is skipped: {cause}", lines.number)),
        }
        first_rounded = first_rounded.or(reader.sizes.rounded.then_some(lines.number));
    }
    if let Some(line) = first_rounded {
        reader.builder.note(format!("sizes with an exponent, first on line {line}, may have lost their last digits"));
    }
    reader.notes.finish(&mut reader.builder);
    Ok(reader.builder.finish())
}
