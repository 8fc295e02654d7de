//! `ebbflow report`

use super::*;
use std::fmt::Write;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../traces/samples");
const MIB: u64 = 1 << 20;

/// A log from rows of action, pointer, MiB and stream.
fn log(rows: impl IntoIterator<Item = (&'static str, u64, u64, u64)>) -> String {
    let mut log = String::from("Action,Pointer,Size,Stream\n");
    for (action, pointer, size, stream) in rows {
        writeln!(log, "{action},{pointer:#x},{},{stream:#x}", size * MIB).unwrap();
    }
    log
}

/// The summary and the page.
fn report(log: impl AsRef<[u8]>, notes: Option<&str>, options: &[&str]) -> (String, String) {
    let directory = tempfile::tempdir().unwrap();
    let [trace, page] = ["run.csv", "run.html"].map(|name| directory.path().join(name).to_str().unwrap().to_owned());
    std::fs::write(&trace, log).unwrap();
    notes.iter().for_each(|notes| std::fs::write(format!("{trace}.notes"), notes).unwrap());
    let outcome = run("", "", &[&["report", &trace, "-o", &page], options].concat());
    assert!(outcome.status == 0 && !outcome.err.contains('\r'), "{outcome:?}");
    (outcome.out, std::fs::read_to_string(page).unwrap())
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    phrases.iter().for_each(|phrase| assert!(text.contains(phrase), "{phrase:?} is not in {text}"));
}

#[test]
fn both_samples_replay_to_their_known_peaks() {
    for (name, peak) in [("rmm_cupy.csv.gz", 8_107_976_607u64), ("torch_snapshot.pickle.gz", 688_334_160)] {
        let outcome = run("", "", &["replay", &format!("{SAMPLES}/{name}"), "--device", "sim", "--json"]);
        assert_eq!(serde_json::from_str::<Value>(&outcome.out).unwrap()["peak_live_bytes"], peak);
    }
}

#[test]
fn the_snapshot_is_explained_in_its_first_line() {
    let (summary, page) = report(std::fs::read(format!("{SAMPLES}/torch_snapshot.pickle.gz")).unwrap(), None, &[]);
    assert_says(
        summary.lines().next().unwrap(),
        &["128.00 GiB from train.py", "had only 78.38 GiB", "would not have helped"],
    );
    assert_says(
        &page,
        &[
            "Really full",
            "688,334,160 bytes",
            "adam.py:178",
            "stream 0x1d40c800",
            "PyTorch held",
            "None: nothing grows",
        ],
    );
}

#[test]
fn the_figures_agree_with_replay_and_the_least_limit_is_the_least() {
    let (summary, page) = report(std::fs::read(GPT2).unwrap(), None, &[]);
    let held = run("", "", &["replay", GPT2, "--device", "sim", "--json"]).json()["peak_held_bytes"].as_u64().unwrap();
    assert_says(&summary, &[&format!("ebbflow would hold {}", ebbflow::Bytes(held))]);
    let least: u64 = page.split("limit=").nth(1).unwrap().split("MiB").next().unwrap().parse().unwrap();
    let status = |limit| run("", "", &["replay", GPT2, "--device", "sim", "--limit", &format!("{limit}MiB")]).status;
    assert_eq!([least, least - 2].map(status), [0, 1]);
}

#[test]
fn a_plain_log_gets_a_likely_cause_and_a_sure_one_with_the_memory() {
    let failing = |size, stream| {
        let allocs = (1..=4).map(|pointer| ("allocate", pointer, 100, 0));
        log(allocs.chain([("free", 1, 100, 0), ("free", 3, 100, 0), ("allocate failure", 0, size, stream)]))
    };
    let first_line = |log, options: &[&str]| report(log, None, options).0.lines().next().unwrap().to_owned();
    assert_says(&first_line(failing(150, 0), &[]), &["probably fragmented", "would have served it"]);
    assert_says(&first_line(failing(150, 9), &[]), &["probably stranded on another stream", "would have served it"]);
    assert_says(&first_line(failing(300, 0), &[]), &["probably really full", "only if"]);
    let (summary, _) = report(failing(300, 0), None, &["--memory", "450MiB"]);
    assert_says(&summary, &["was really full", "would not have helped", "At least 50.00 MiB of overflow"]);
}

#[test]
fn blocks_that_pile_up_are_a_leak_and_weights_are_not() {
    let weights = (1..=40).map(|pointer| ("allocate", pointer, 7, 0));
    let step = |step: u64| [("allocate", 100, 9, 0), ("allocate", 200 + step, 3, 0), ("free", 100, 9, 0)];
    let (summary, page) = report(log(weights.chain((0..100).flat_map(step))), None, &[]);
    assert_says(&summary, &["leak in blocks of 3.00 MiB: it grows by 3.00 MiB a repeat, to 300.00 MiB"]);
    assert!(!page.contains("blocks of 7.00 MiB"));
}

#[test]
fn layers_that_keep_more_than_they_free_are_no_leak() {
    let layer = |layer: u64| [("allocate", 200 + layer, 12, 0), ("allocate", 100, 3, 0), ("free", 100, 3, 0)];
    assert!(!report(log((0..40).flat_map(layer)), None, &[]).0.contains("leak"));
}

#[test]
fn a_recording_that_held_more_than_its_requests_explain_gets_no_firm_limit() {
    let notes = format!("ebbflow-notes\t1\nrow\t1\t1\t{}\t0\t0\nheld\t1\t{}\n", 4 * MIB, 64 * MIB);
    let (summary, page) = report(log([("allocate", 1, 4, 0)]), Some(&notes), &[]);
    assert_says(&summary, &["limit of 4.00 MiB or more", "held 60.00 MiB more than the simulated one"]);
    assert!(!summary.contains("would hold") && !page.contains("would hold"));
}

#[test]
fn a_request_too_large_to_simulate_still_counts_in_the_least_limit() {
    let (summary, _) = report(log([("allocate", 1, 4, 0), ("allocate failure", 0, 1 << 30, 0)]), None, &[]);
    assert_says(&summary, &["1024.00 TiB or more"]);
}

#[test]
fn a_recording_shows_its_tags_sites_and_account_and_they_stay_text() {
    let notes = format!(
        "ebbflow-notes\t1\ndevice\t<u>gpu\t{0}\t-\ntag\t1\t<script>\x1b[2J\u{202e}\nsite\t1\t<b>.py\t7\t\"f\"\n\
         row\t1\t1\t{1}\t1\t1\nheld\t1\t{1}\nrow\t2\t0\t{0}\t1\t1\naccount\t2\tlimit\t{1}\t{1}\t0\t0\t0\t0\t0\t{0}\t0\t-\n",
        8 * MIB,
        4 * MIB,
    );
    let (summary, page) = report(log([("allocate", 1, 4, 0), ("allocate failure", 0, 8, 0)]), Some(&notes), &[]);
    assert_says(
        &summary,
        &["<script>\\u{1b}[2J\\u{202e}", "<b>.py:7", "up to a limit", "Raise the limit to 12.00 MiB"],
    );
    assert_says(&page, &["&#60;script&#62;", "&#60;b&#62;.py:7 in &#34;f&#34;", "&#60;u&#62;gpu", "<th>Tag</th>"]);
    assert!(!summary.contains('\x1b') && ["<script", "<b>", "<u>", "\x1b"].iter().all(|raw| !page.contains(raw)));
}

#[test]
fn the_page_does_not_grow_with_the_trace() {
    let rows =
        |step: u64| [("allocate", 1, 1 + step % 7, 0), ("allocate failure", 0, 99, 0), ("free", 1, 1 + step % 7, 0)];
    let (_, page) = report(log((0..30_000).flat_map(rows)), None, &[]);
    assert!(
        page.len() < 100_000 && page.contains("29,900 more failures") && page.contains("event 59,999"),
        "{}",
        page.len()
    );
}

#[test]
fn a_trace_with_no_allocations_has_a_report() {
    assert_says(&report(log([]), None, &[]).0, &["no allocations"]);
    assert_says(&report(log([("allocate failure", 0, 1, 0)]), None, &[]).0, &["nothing was live"]);
}

#[test]
fn bad_requests_for_a_report_exit_with_2() {
    let report = |log: &str, options: &[&str]| run("", log, &[&["report", "log.csv"], options].concat());
    report(LOG, &["-o", "./log.csv"]).assert_fails(2, &["the trace itself"]);
    report(LOG, &["-o", "no/page.html"]).assert_fails(2, &["no/page.html", "folder"]);
    report(LOG, &["--memory", "50%"]).assert_fails(2, &["in bytes"]);
    report(LOG, &["--memory", "1MiB"]).assert_fails(2, &["had 4.00 MiB live"]);
    report(LOG, &["--gpu", "1"]).assert_fails(2, &["no GPUs to choose from"]);
    report(&log([("allocate", 1, 1 << 30, 0)]), &[]).assert_fails(2, &["log.csv", "past the limit"]);
}
