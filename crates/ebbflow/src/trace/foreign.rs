//! Well-known files that are no trace, and what to give instead.

/// How to get a file that can be read.
pub(super) const ADVICE: &str = "give a snapshot from torch.cuda.memory._record_memory_history() and \
    _dump_snapshot(\"run.pickle\"), or a recording from ebbflow run --record run.csv --sites";
const UNPACK: &str = "unpack it first; only gzip is read as it is";

/// How the file starts, its name, and the advice.
const BY_START: [(&[u8], &str, &str); 13] = [
    (b"PK\x03\x04", "a zip archive", "save a workbook as CSV, or a snapshot with torch.cuda.memory._dump_snapshot"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook", "save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "a Zstandard archive", UNPACK),
    (b"\xfd7zXZ", "an xz archive", UNPACK),
    (b"BZh9", "a bzip2 archive", UNPACK),
    (b"ebbflow-notes", "a recording's notes", "give the log beside it, whose name lacks .notes"),
    (b"version https://git-lfs", "a Git LFS pointer", "fetch the file itself with git lfs pull"),
    (b"NVIDIA Tegra Profiler", "an Nsight Systems report", ADVICE),
    (b"NVR\0", "an Nsight Compute report", ADVICE),
    (b"SQLite format 3", "an SQLite database, such as a profiler exports,", ADVICE),
    (b"\x93NUMPY", "a NumPy array", ADVICE),
    (b"\x89PNG", "a picture", ADVICE),
    (b"GGUF", "a model's weights", ADVICE),
];

/// What the start of the file has in it, and its name.
const BY_PHRASE: [(&str, &str); 10] = [
    ("\"traceEvents\"", "a profiler trace"),
    ("\"deviceProperties\"", "a profiler trace"),
    ("\"ph\":", "a profiler trace"),
    ("\"data_offsets\"", "a model's weights"),
    ("brain.Event:", "a TensorBoard log"),
    ("PyTorch CUDA memory summary", "the table from torch.cuda.memory_summary()"),
    ("NVIDIA-SMI", "the output of nvidia-smi"),
    ("memory.used [MiB]", "the output of nvidia-smi"),
    ("Traceback (most recent call last)", "a program's error message"),
    ("<svg", "a picture"),
];

/// What to say of an unreadable file that starts with `head`, if it is of a known kind.
pub(super) fn complaint(head: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(head);
    let by_start = BY_START.iter().find(|known| head.starts_with(known.0)).map(|known| (known.1, known.2));
    let by_phrase = || BY_PHRASE.iter().find(|known| text.contains(known.0)).map(|known| (known.1, ADVICE));
    let is_json = ["{", "[{", "[[", "[\n"].iter().any(|start| first_text(&text).starts_with(start));
    let (name, advice) = by_start.or_else(by_phrase).or(is_json.then_some(("a JSON file", ADVICE)))?;
    Some(format!("{name} is not a trace: {advice}"))
}

/// Without a byte-order mark or blank lines.
pub(super) fn first_text(text: &str) -> &str {
    text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}')
}
