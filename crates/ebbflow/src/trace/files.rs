//! Which files make up a trace or a recording, so that no output replaces an input.

use super::Trace;
use crate::Config;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// Numbered files that a recording tries before giving up.
pub(super) const MOST_FILES: u32 = 10_000;

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Where a recording puts the notes of `log`.
pub(super) fn notes_for(log: &Path) -> PathBuf {
    with_suffix(log, ".notes")
}

/// The notes that `run.csv` or `run.csv.gz` has: `run.csv.notes`, gzipped or not.
pub(super) fn notes_of(log: &Path) -> Option<PathBuf> {
    let unzipped = log.extension().filter(|end| end.eq_ignore_ascii_case("gz")).map(|_| log.with_extension(""));
    let plain = [Some(log), unzipped.as_deref()].into_iter().flatten().map(notes_for);
    plain.flat_map(|notes| [notes.clone(), with_suffix(&notes, ".gz")]).find(|path| path.is_file())
}

/// `run.csv`, `run.2.csv` and so on.
pub(super) fn numbered(first: &Path) -> impl Iterator<Item = PathBuf> {
    (1..=MOST_FILES).map(move |number| {
        let mut extension = OsString::from(number.to_string());
        first.extension().iter().for_each(|end| extension.extend([".".as_ref(), *end]));
        if number == 1 { first.into() } else { first.with_extension(extension) }
    })
}

/// The same for all names of one regular file.
fn identity(path: &Path) -> Option<impl PartialEq + use<>> {
    let metadata = path.metadata().ok().filter(std::fs::Metadata::is_file);
    #[cfg(unix)]
    return metadata.map(|it| (std::os::unix::fs::MetadataExt::dev(&it), std::os::unix::fs::MetadataExt::ino(&it)));
    #[cfg(not(unix))]
    metadata.and(path.canonicalize().ok())
}

impl Trace {
    /// The first of `outputs` that is one of `traces` or their notes, under any name. Blocks on the files.
    pub fn find_input_among(
        traces: &[impl AsRef<Path>],
        outputs: impl IntoIterator<Item = PathBuf>,
    ) -> Option<PathBuf> {
        let files = traces.iter().flat_map(|trace| [Some(trace.as_ref().into()), notes_of(trace.as_ref())]).flatten();
        let inputs: Vec<_> = files.filter_map(|path| identity(&path)).collect();
        outputs.into_iter().find(|output| identity(output).is_some_and(|output| inputs.contains(&output)))
    }
}

impl Config {
    /// Every file that the recording in these settings could replace, whichever number it gets. Blocks on the files.
    pub fn recording_files(&self) -> impl Iterator<Item = PathBuf> {
        let logs = self.record.iter().flat_map(|first| numbered(first));
        logs.filter(|log| self.overwrite || !log.exists()).flat_map(|log| [log.clone(), notes_for(&log)])
    }
}
