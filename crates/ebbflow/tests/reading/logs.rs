use super::*;

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

fn log() -> String {
    String::from_utf8(sample("rmm_cupy.csv")).unwrap()
}

fn each_row(change: impl Fn(Vec<&str>) -> String) -> String {
    log().lines().map(|line| change(line.split(',').collect()) + "\n").collect()
}

fn with_sizes(delimiter: &str, change: impl Fn(&str) -> String) -> String {
    each_row(|row| {
        let size = if row[4] == "Size" { row[4].into() } else { change(row[4]) };
        let mut row: Vec<&str> = row;
        row[4] = &size;
        row.join(delimiter)
    })
}

fn grouped(digits: &str, mark: &str) -> String {
    digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect::<Vec<_>>().join(mark)
}

#[test]
fn the_log_that_rmm_wrote_has_its_peak_its_failure_and_its_times() {
    let trace = read(log()).unwrap();
    let context = trace.context();
    assert_eq!((context.peak_live, &context.stream_handles[..]), (8_107_976_607, &[0, 0xb88eac0][..]));
    assert_eq!((context.refused, context.refusals[0].bytes, context.refusals[0].account), (1, 128 << 30, None));
    assert_eq!(context.clock.last(), Some(&(430, 4_064_033)));
}

#[test]
fn the_log_reads_the_same_after_a_spreadsheet_or_windows() {
    let (log, original) = (log(), read(log()).unwrap());
    let utf16 = |unit: fn(u16) -> [u8; 2]| format!("\u{feff}{log}").encode_utf16().flat_map(unit).collect::<Vec<u8>>();
    let texts = [
        format!("\u{feff}Memory, run 3\r\n\r\n{}\r\n,,,,,\r\n", log.replace('\n', "\r\n")),
        format!("sep=;\n{}", log.replace(',', ";").to_uppercase()),
        log.trim_end().into(),
        each_row(|row| row.into_iter().rev().collect::<Vec<_>>().join("\t")),
        each_row(|row| format!("\"{}\"", row.join("\", \""))),
        each_row(|row| format!("{},43:47.4,{}", row[0], row[2..].join(","))).replacen("43:47.4", "Time", 1),
        log.replace(",0\n", ",0.00\n"),
        with_sizes(",", |size| format!("{size}.0")),
        with_sizes(";", |size| format!("{size},00")),
        with_sizes(",", |size| format!("\"{}.00\"", grouped(size, ","))),
        with_sizes(";", |size| grouped(size, ".")),
        with_sizes(";", |size| grouped(size, "\u{a0}")),
        with_sizes(",", |size| format!("{:E}", size.parse::<f64>().unwrap())),
    ];
    let others = [utf16(u16::to_le_bytes), gzip(&utf16(u16::to_be_bytes))];
    for (index, bytes) in texts.into_iter().map(String::into_bytes).chain(others).enumerate() {
        let trace = read(bytes).unwrap_or_else(|error| panic!("{index}: {error}"));
        assert!(trace.events() == original.events(), "{index}");
        assert_eq!(trace.context().refusals, original.context().refusals, "{index}");
    }
}

#[test]
fn a_size_that_may_be_rounded_is_noted_and_one_in_doubt_is_refused() {
    let row = |size| format!("{HEADER}1,0,allocate,0x10,{size},0\n");
    let trace = read(row("2.4E+07")).unwrap();
    assert_eq!(trace.context().peak_live, 24_000_000);
    assert_noted(&trace, "line 2, may have lost");
    assert_refused(row("24.000"), "line 2: the size \"24.000\" may be 24 or 24000");
    for size in ["1.5", "-8", "1.25E+01", "NaN", "1e400", "0.512", "12 34", "18446744073709551616", "."] {
        assert_refused(row(size), "not a whole number of bytes");
    }
}

#[test]
fn a_log_cut_anywhere_in_its_last_line_loses_that_line_at_most() {
    let log = log();
    let end = log.find("0x7f88cbe30000,400000,0\n990,11:43:51.430680").unwrap();
    let end = log[..end].rfind('\n').unwrap();
    let whole = read(&log[..end]).unwrap();
    for cut in log[..end].rfind('\n').unwrap() + 2..end {
        let trace = read(&log[..cut]).unwrap();
        // A stream cut after its first character is the null stream, and nothing shows otherwise.
        if !log[..cut].ends_with(",0") {
            assert!(trace.events() == &whole.events()[..whole.events().len() - 1], "{}", &log[cut - 30..cut]);
            assert_noted(&trace, "cut off");
        }
    }
}

#[test]
fn the_clock_runs_on_past_midnight() {
    let rows = "1,23:59:59.5,allocate,0x1,8,0\n2,23:59:59.4,allocate,0x2,8,0\n1,00:00:01.0,free,0x1,8,0\n";
    assert_eq!(read(format!("{HEADER}{rows}")).unwrap().context().clock, [(0, 0), (1, 0), (2, 1_500_000)]);
}

#[test]
fn notes_are_found_beside_a_gzipped_log() {
    let notes = "ebbflow-notes\t1\ndevice\tcuda:1\t1000\t-\nrow\t1\t16\t8\t0\t0\n";
    std::fs::write(scratch(".csv.gz"), gzip(format!("{HEADER}1,0,allocate,0x10,8,0\n").as_bytes())).unwrap();
    for (suffix, bytes) in [(".csv.notes", notes.into()), (".csv.notes.gz", gzip(notes.as_bytes()))] {
        std::fs::write(scratch(suffix), bytes).unwrap();
        assert_eq!(Trace::read(scratch(".csv.gz")).unwrap().context().capacity, Some(1000));
        std::fs::remove_file(scratch(suffix)).unwrap();
    }
}

#[test]
fn logs_past_the_limits_are_refused() {
    assert_refused(format!("{HEADER}{}", "x".repeat(2 << 20)), "line 2: the line is longer");
    assert_refused(format!("{HEADER}1,0,allocate,1,{0},0\n1,0,allocate,2,{0},0\n", u64::MAX), "64 bits");
    let blank = gzip(format!("{}\n", " ".repeat(1_000_000)).as_bytes());
    assert_refused([gzip(HEADER.as_bytes()), blank.repeat(1000)].concat(), "600 times its size");
    assert_refused(b"PK\x03\x04", "zip archive");
}

#[test]
fn well_known_files_are_named_with_what_to_give_instead() {
    let files: [(&[u8], &str); 8] = [
        (b"{\n  \"schemaVersion\": 1,\n  \"traceEvents\": [", "a profiler trace is not a trace: give a snapshot"),
        (b"[{\"ph\": \"X\", \"name\": \"aten::mm\"}]", "a profiler trace"),
        (b"{\"segments\": []}", "a JSON file"),
        (b"SQLite format 3\0", "an SQLite database"),
        (b"\x40\0\0\0\0\0\0\0{\"w\":{\"data_offsets\":[0,4]}}", "a model's weights"),
        (b"Mon Jan 1\n| NVIDIA-SMI 580.1 |\n", "nvidia-smi"),
        (b"ebbflow-notes\t1\n", "the log beside it"),
        (b"<!doctype html><p>base64</p>", "no snapshot in it"),
    ];
    for (bytes, name) in files {
        assert_refused(bytes, name);
        assert_refused(gzip(bytes), name);
    }
    assert_refused(b"<html>\"base64\": \"gAJ9!!!!\"", "Invalid symbol");
}
