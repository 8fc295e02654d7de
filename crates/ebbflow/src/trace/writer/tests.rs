//! What the writer writes, the reader reads, whatever has happened to the files.

use super::*;
use crate::sim::{Sim, SimConfig};
use crate::trace::{Event, Source, Trace};
use crate::{Cause, Error, Pool};
use std::fs;
use std::path::PathBuf;

const SITE: [Call<'_>; 2] = [("mo\tdel.py", 7, "for\\ward"), ("train.py", 90, "<module>")];
const PLAIN: Row<'_> =
    Row { thread: 1, action: Action::Allocate, address: 0x1000, size: 64, stream: 0, tag: None, site: &[], held: None };

struct Folder(PathBuf);

impl Folder {
    fn new(name: &str) -> Self {
        let path = std::env::temp_dir().join(format!("ebbflow-writer-{}-{name}", std::process::id()));
        fs::create_dir_all(&path).unwrap();
        Self(path)
    }

    fn log(&self) -> PathBuf {
        self.0.join("run.csv")
    }

    fn notes(&self) -> PathBuf {
        self.0.join("run.csv.notes")
    }

    fn writer(&self) -> Writer {
        Writer::create(&self.log(), "cuda:0", 8 << 30, Some(4 << 20)).unwrap()
    }

    /// Three allocations of which two are tagged, a free and a failure.
    fn record(&self) {
        let sim = Sim::new(SimConfig::default());
        let pool = Pool::with_config(sim.device(), &"limit=4MiB".parse().unwrap()).unwrap();
        let Err(Error::OutOfMemory(account)) = pool.alloc_idle(5 << 20) else { panic!("it fits") };
        let writer = self.writer();
        writer.write(&Row { tag: Some("a\nb,\"c\""), site: &SITE, held: Some(2 << 20), ..PLAIN });
        writer.write(&Row { address: 0x2000, stream: 0x70, held: Some(2 << 20), ..PLAIN });
        writer.write(&Row { action: Action::Free, ..PLAIN });
        writer.write(&Row { tag: Some("kv"), size: 100, held: Some(4 << 20), ..PLAIN });
        writer.write(&Row { action: Action::Failure(Some(&account)), size: 5 << 20, site: &SITE, ..PLAIN });
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

fn tags(trace: &Trace) -> Vec<&str> {
    let tag = |event: &Event| match *event {
        Event::Alloc { origin, .. } => Some(trace.origin(origin).tag.unwrap_or("")),
        _ => None,
    };
    trace.events().iter().filter_map(tag).collect()
}

#[test]
fn a_recording_reads_back_and_its_log_has_six_columns() {
    let folder = Folder::new("back");
    folder.record();
    let log = fs::read_to_string(folder.log()).unwrap();
    assert!(log.lines().all(|line| line.split(',').count() == 6) && log.lines().count() == 6, "{log}");
    let trace = Trace::read(folder.log()).unwrap();
    let (context, refusal) = (trace.context(), trace.context().refusals[0]);
    assert_eq!(tags(&trace), ["a\nb,\"c\"", "", "kv"]);
    assert_eq!((context.source, context.device.as_deref()), (Source::Recording, Some("cuda:0")));
    assert_eq!((context.capacity, &context.held[..]), (Some(4 << 20), &[(0, 2 << 20), (3, 4 << 20)][..]));
    assert_eq!(refusal.account.map(|it| (it.cause, it.room)), Some((Cause::Limit, 4 << 20)));
    let stack = trace.origin(refusal.origin).stack;
    assert_eq!(stack.iter().map(|it| (&*it.file, it.line, &*it.function)).collect::<Vec<_>>(), SITE);
    assert!(!context.clock.is_empty());
}

#[test]
fn files_cut_at_any_byte_still_read_and_name_nothing_wrongly() {
    let folder = Folder::new("cut");
    folder.record();
    let whole = Trace::read(folder.log()).unwrap();
    for (path, from) in [(folder.notes(), 0), (folder.log(), 39)] {
        let bytes = fs::read(&path).unwrap();
        for len in from..=bytes.len() {
            fs::write(&path, &bytes[..len]).unwrap();
            let trace = Trace::read(folder.log()).unwrap();
            assert!(tags(&trace).iter().zip(tags(&whole)).all(|(&tag, right)| tag.is_empty() || tag == right), "{len}");
        }
    }
}

#[test]
fn notes_of_another_run_or_a_later_version_are_left_out_and_new_kinds_are_skipped() {
    let folder = Folder::new("stale");
    folder.record();
    let notes = fs::read_to_string(folder.notes()).unwrap();
    for (from, to, says) in [("4096\t100", "4096\t101", "does not match"), ("notes\t1", "notes\t2", "newer")] {
        fs::write(folder.notes(), notes.replace(from, to)).unwrap();
        let trace = Trace::read(folder.log()).unwrap();
        assert_eq!((tags(&trace), trace.context().source, trace.context().capacity), (vec![""; 3], Source::Log, None));
        assert!(trace.notes()[0].contains(says), "{:?}", trace.notes());
    }
    fs::write(folder.notes(), notes.replace("\nheld", "\tmore\nweather\tfine\nheld")).unwrap();
    assert_eq!(tags(&Trace::read(folder.log()).unwrap())[2], "kv");
}

#[test]
fn memory_is_bounded_however_many_tags_there_are() {
    let (folder, count) = (Folder::new("many"), u64::from(MOST_NUMBERS) + 10);
    let writer = folder.writer();
    for number in 0..count {
        writer.write(&Row { address: number + 1, tag: Some(&number.to_string()), ..PLAIN });
    }
    let state = lock(&writer.state);
    assert!(state.tags.numbers.len() == 10 && state.log.1.capacity() <= 2 * FLUSH_AT_BYTES);
    drop(state);
    drop(writer);
    let trace = Trace::read(folder.log()).unwrap();
    assert!(tags(&trace).into_iter().eq((0..count).map(|number| number.to_string())));
}

#[test]
fn rows_reach_the_file_without_a_flush_or_a_drop() {
    let folder = Folder::new("killed");
    let writer = folder.writer();
    writer.write(&Row { tag: Some("last"), ..PLAIN });
    let has_arrived = |_| {
        std::thread::sleep(FLUSH_EVERY / 4);
        tags(&Trace::read(folder.log()).unwrap()) == ["last"]
    };
    assert!((0..1000).any(has_arrived));
}

#[test]
fn a_failed_write_ends_the_recording_and_is_reported() {
    let folder = Folder::new("failed");
    let writer = folder.writer();
    lock(&writer.state).log.0 = File::open(folder.log()).unwrap();
    writer.write(&PLAIN);
    assert!(writer.flush().is_err() && writer.flush().is_err());
    assert!(Writer::create(&folder.0.join("no/such.csv"), "sim", 0, None).is_err());
}
