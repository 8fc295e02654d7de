//! The `ebbflow` command, run as a user runs it.

mod report;

use serde_json::Value;
use std::process::Command;

const GPT2: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../traces/gpt2_small.csv.gz");
/// Three blocks on two streams, with at most 4 MiB and 1000 bytes live.
const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
1,00:00:00.1,allocate,0x1000,4194304,0x0
1,00:00:00.2,allocate,0x2000,1000,0x7
1,00:00:00.3,free,0x1000,4194304,0x7
1,00:00:00.4,allocate,0x1000,3000000,0x7
1,00:00:00.5,free,0x2000,1000,0x7
";
const PEAK_LIVE: u64 = 4_195_304;

#[derive(Debug)]
struct Outcome {
    status: i32,
    out: String,
    err: String,
}

impl Outcome {
    #[track_caller]
    fn json(&self) -> Value {
        assert_eq!((self.status, self.err.as_str()), (0, ""));
        serde_json::from_str(&self.out).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, status: i32, phrases: &[&str]) {
        assert_eq!((self.status, self.out.as_str()), (status, ""), "{self:?}");
        assert!(phrases.iter().all(|phrase| self.err.contains(phrase)), "{phrases:?} are not all in {self:?}");
    }
}

/// Runs the command in a directory where `log.csv` holds `log`.
fn run(settings: &str, log: impl AsRef<[u8]>, arguments: &[&str]) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("log.csv"), log).unwrap();
    run_in(directory.path(), settings, arguments)
}

fn run_in(directory: &std::path::Path, settings: &str, arguments: &[&str]) -> Outcome {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ebbflow"));
    let output = command.args(arguments).env("EBBFLOW_CONF", settings).current_dir(directory).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Outcome { status: output.status.code().unwrap(), out: text(output.stdout), err: text(output.stderr) }
}

fn replay(settings: &str, log: impl AsRef<[u8]>, options: &[&str]) -> Outcome {
    run(settings, log, &[&["replay", "log.csv", "--device", "sim"], options].concat())
}

#[test]
fn devices_lists_the_host_and_the_simulator_with_their_modes() {
    let outcome = run("", "", &["devices"]);
    assert_eq!((outcome.status, outcome.err.as_str()), (0, ""));
    for (name, mode) in [("device", "mode"), ("host", "chunks"), ("sim", "pages")] {
        assert!(outcome.out.lines().any(|line| line.starts_with(name) && line.contains(mode)), "{outcome:?}");
    }
}

#[test]
fn the_table_has_one_heading_and_an_aligned_row_for_each_trace() {
    let outcome = replay("", LOG, &[GPT2]);
    let lines: Vec<&str> = outcome.out.lines().collect();
    assert_eq!((outcome.status, lines.len()), (0, 3), "{outcome:?}");
    assert!(lines[0].starts_with("trace") && lines[0].contains("held/live"));
    assert_eq!(lines[1].split_whitespace().take(5).collect::<Vec<_>>(), ["log.csv", "sim", "3", "4.00", "MiB"]);
    assert!(lines[2].starts_with("gpt2_small.csv.gz"));
    assert!(lines.iter().all(|line| line.len() == lines[0].len()), "{}", outcome.out);
}

#[test]
fn json_gives_every_figure() {
    let json = replay("", LOG, &["--json"]).json();
    assert_eq!([&json["trace"], &json["device"], &json["mode"]], ["log.csv", "sim", "pages"]);
    assert_eq!([&json["passes"], &json["allocations"], &json["peak_live_bytes"]], [1, 3, PEAK_LIVE]);
    assert_eq!(json["verified"], false);
    assert!(json["peak_held_bytes"].as_u64().unwrap() >= PEAK_LIVE && json["driver_calls"].as_u64().unwrap() > 0);
    assert!(json["pages_remapped"].is_u64() && json["ns_per_call"].is_number());
}

#[test]
fn overflow_finishes_what_does_not_fit_and_says_so_once_at_each_end() {
    replay("", LOG, &["--limit", "2MiB"]).assert_fails(1, &["overflow=auto"]);
    let done = replay("", LOG, &["--limit", "2MiB", "--overflow", "auto", "--passes", "2", "--verify", "--json"]);
    let (json, lines): (Value, Vec<_>) = (serde_json::from_str(&done.out).unwrap(), done.err.lines().collect());
    assert!(json["peak_overflow_bytes"].as_u64() >= Some(PEAK_LIVE - (2 << 20)) && json["overflow_bytes"].is_u64());
    assert!(
        matches!(lines[..], [first, last] if first.contains("is full") && last.contains("peak overflow")),
        "{done:?}"
    );
}

#[test]
fn with_several_passes_the_counts_are_those_of_the_last() {
    let json = replay("", LOG.replace("0x7", "0x0"), &["--json", "--passes", "3"]).json();
    assert_eq!([&json["passes"], &json["allocations"], &json["driver_calls"]], [3, 3, 0]);
}

#[test]
fn a_real_trace_verifies_on_the_simulator_under_a_tight_limit() {
    let free = run("", "", &["replay", GPT2, "--device", "sim", "--json"]).json();
    let limit = free["peak_live_bytes"].as_u64().unwrap() / 10 * 11;
    let options = ["replay", GPT2, "--device", "sim", "--json", "--verify", "--limit", &limit.to_string()];
    let json = run("", "", &options).json();
    assert_eq!((&json["verified"], &json["allocations"]), (&Value::Bool(true), &free["allocations"]));
    assert!(json["peak_held_bytes"].as_u64().unwrap() <= limit);
}

#[test]
fn a_log_verifies_on_real_memory() {
    let outcome = run("", LOG, &["replay", "log.csv", "--device", "host", "--verify", "--passes", "2"]);
    assert!(
        outcome.status == 0 && outcome.out.contains(" host ") && outcome.out.contains("no wrong byte"),
        "{outcome:?}"
    );
}

#[test]
fn running_out_of_memory_exits_with_1_and_the_account() {
    replay("", LOG, &["--limit", "2MiB"])
        .assert_fails(1, &["log.csv", "out of memory", "4.00 MiB", "limit is 2.00 MiB"]);
}

#[test]
fn the_environment_configures_the_pool_and_the_limit_option_overrides_it() {
    replay("limit=2MiB", LOG, &[]).assert_fails(1, &["out of memory"]);
    assert_eq!(replay("limit=2MiB,mode=chunks", LOG, &["--json", "--limit", "1GiB"]).json()["mode"], "chunks");
}

#[test]
fn a_bad_setting_exits_with_2_and_names_the_variable_and_the_key() {
    replay("limt=1G", LOG, &[]).assert_fails(2, &["EBBFLOW_CONF", "limt"]);
    replay("limit=lots", LOG, &[]).assert_fails(2, &["EBBFLOW_CONF", "limit", "lots"]);
    replay("record=/dev/null/log.csv", LOG, &[]).assert_fails(2, &["EBBFLOW_CONF", "/dev/null/log.csv"]);
}

#[test]
fn bad_arguments_exit_with_2() {
    run("", "", &[]).assert_fails(2, &["Usage"]);
    run("", "", &["replay"]).assert_fails(2, &["TRACE"]);
    run("", "", &["replay", "missing.csv", "--device", "sim"]).assert_fails(2, &["missing.csv"]);
    run("", LOG, &["replay", "log.csv", "--device", "tpu"]).assert_fails(2, &["tpu", "cuda:N"]);
    run("", LOG, &["replay", "log.csv", "--device", "cuda:999"]).assert_fails(2, &["no "]);
    replay("", LOG, &["--passes", "0"]).assert_fails(2, &["--passes"]);
    replay("", LOG, &["--limit", "lots"]).assert_fails(2, &["--limit", "512MiB"]);
    replay("", LOG, &["--limit", "50%"]).assert_fails(2, &["percentage"]);
}

#[test]
fn a_bad_log_exits_with_2_and_gives_file_line_and_cause() {
    let cases = [
        (String::new(), "line 1:", "not an RMM log"),
        (LOG.replace("Size", "Bytes"), "line 1:", "no size column"),
        (LOG.replace("3000000", "2.5"), "line 5:", "\"2.5\""),
        (LOG.replace("free,0x2000", "release,0x2000"), "line 6:", "\"release\""),
        (LOG.replace("allocate,0x2000", "allocate,here"), "line 3:", "hexadecimal"),
        (LOG.replace("allocate,0x2000", "allocate,0x1000"), "line 3:", "allocated again"),
        (LOG.replace("free,0x2000,1000", "free,0x2000,999"), "line 6:", "size 999"),
    ];
    for (log, line, cause) in cases {
        replay("", &log, &[]).assert_fails(2, &["log.csv", line, cause]);
        replay("", log.replace('\n', "\r\n"), &[]).assert_fails(2, &["log.csv", line, cause]);
    }
}

#[test]
fn a_log_saved_by_a_spreadsheet_reads_the_same() {
    let logs = [
        LOG.replace('\n', "\r\n"),
        format!("\u{feff}{LOG}"),
        LOG.replace(',', ";"),
        LOG.replace(',', "\t"),
        format!("\u{feff}\"{}\"", LOG.trim_end().replace(',', "\";\"").replace('\n', "\"\r\n\"")),
    ];
    for log in logs {
        let json = replay("", &log, &["--json"]).json();
        assert_eq!([&json["allocations"], &json["peak_live_bytes"]], [3, PEAK_LIVE], "{log}");
    }
}

#[test]
fn gzip_is_told_by_its_contents_and_a_cut_off_file_is_refused() {
    let gzipped = std::fs::read(GPT2).unwrap();
    assert!(replay("", &gzipped, &["--json"]).json()["allocations"].as_u64().unwrap() > 2000);
    replay("", &gzipped[..gzipped.len() / 2], &[]).assert_fails(2, &["log.csv", "line"]);
}

#[test]
fn rows_that_are_skipped_are_noted_on_stderr() {
    let outcome = replay("", format!("{LOG}1,0,free,0x9000,8,0x0\n1,0,allocate,0x5"), &["--json"]);
    assert_eq!((outcome.status, outcome.out.lines().count()), (0, 1));
    assert!(
        outcome.err.contains("no allocation before them") && outcome.err.contains("line 8 is cut off"),
        "{outcome:?}"
    );
}

#[test]
#[cfg(unix)]
fn no_output_replaces_an_input_under_any_name() {
    const NOTES: &str = "notes";
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    std::fs::write(path("log.csv"), LOG).unwrap();
    std::fs::write(path("log.csv.notes"), NOTES).unwrap();
    std::os::unix::fs::symlink("log.csv", path("soft")).unwrap();
    for name in ["hard", "later.2.csv", "other.notes"] {
        std::fs::hard_link(path("log.csv"), path(name)).unwrap();
    }
    let run = |settings: &str, arguments: &[&str]| run_in(directory.path(), settings, arguments);
    let replay = |settings: &str| run(settings, &["replay", "--device", "sim", "log.csv", "log.csv"]);
    for name in ["log.csv", "./log.csv", "soft", "hard", "log.csv.notes"] {
        run("", &["report", "log.csv", "-o", name]).assert_fails(2, &[name, "the trace itself"]);
        replay(&format!("record={name}")).assert_fails(2, &[name, "being replayed"]);
    }
    replay("record=later.csv").assert_fails(2, &["later.2.csv"]);
    replay("record=other,overwrite=false").assert_fails(2, &["other.notes"]);
    assert_eq!(replay("record=log.csv,overwrite=false").status, 0);
    assert!(path("log.3.csv").exists());
    assert_eq!(["log.csv", "log.csv.notes"].map(|name| std::fs::read_to_string(path(name)).unwrap()), [LOG, NOTES]);
}

#[test]
fn a_block_of_a_pebibyte_is_refused_on_every_device() {
    let log = format!("Thread,Time,Action,Pointer,Size,Stream\n1,0,allocate,0x1,{},0\n", 1u64 << 50);
    replay("", &log, &[]).assert_fails(2, &["log.csv", "past the limit of 16"]);
    run("", &log, &["report", "log.csv"]).assert_fails(2, &["log.csv", "past the limit of 16"]);
    replay("", &log, &["--limit", "1GiB"]).assert_fails(1, &["log.csv"]);
    run("", &log, &["replay", "log.csv", "--device", "host", "--verify"]).assert_fails(1, &["log.csv"]);
}
