//! Recording a pool's requests, and reading them back.

use crate::rig::*;
use ebbflow::trace::{Event, Trace};
use ebbflow::{Cause, Config, Contents, Device, Error, HostPool, Pool, Synced};
use std::path::PathBuf;

/// An empty folder, which goes when this is dropped.
struct Folder(PathBuf);

impl Folder {
    fn new(name: &str) -> Self {
        let path = std::env::temp_dir().join(format!("ebbflow-{}-{name}", std::process::id()));
        std::fs::create_dir_all(&path).unwrap();
        Self(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

/// The size, tag and innermost line of each allocation.
fn allocations(trace: &Trace) -> Vec<(u64, Option<&str>, Option<u32>)> {
    let describe = |event: &Event| match *event {
        Event::Alloc { bytes, origin, .. } => {
            let origin = trace.origin(origin);
            Some((bytes, origin.tag, origin.stack.first().map(|frame| frame.line)))
        }
        _ => None,
    };
    trace.events().iter().filter_map(describe).collect()
}

#[test]
fn a_recording_has_what_happened_while_it_ran_with_tags_sites_and_failures() {
    on_sim(|sim| {
        let (folder, pool, [a, b]) = (Folder::new("whole"), pool(sim.device(), "limit=8MiB"), streams(sim.device()));
        let earlier = pool.alloc(7, &a).unwrap();
        drop(pool.alloc(100, &a));
        let recording = pool.record_with_sites(folder.0.join("run.csv")).unwrap();
        let (first, line) = (pool.alloc(100, &a).unwrap(), line!());
        let second = pool.tag("cache", Contents::Keep).unwrap().alloc(3 * MIB, &b).unwrap();
        refused(pool.alloc(6 * MIB, &a));
        drop((earlier, first));
        let path = recording.path().to_owned();
        recording.finish().unwrap();
        drop((second, pool.alloc(5, &a)));

        let log = std::fs::read_to_string(&path).unwrap();
        assert!(log.starts_with("Thread,Time,Action,Pointer,Size,Stream\n") && log.lines().count() == 5, "{log}");
        let trace = Trace::read(&path).unwrap();
        assert_eq!(allocations(&trace), [(100, None, Some(line)), (3 * MIB, Some("cache"), Some(line + 1))]);
        assert_eq!((trace.streams(), trace.notes().len()), (2, 1), "{:?}", trace.notes());
        assert_eq!(trace.context().refusals[0].account.as_ref().unwrap().cause, Cause::Limit);
    });
}

#[test]
fn a_recording_agrees_with_the_pool_under_threads_and_compaction() {
    let (folder, device) = (Folder::new("threads"), Device::host());
    let (pool, host) = (pool(&device, ""), HostPool::plain(&Config::default()).unwrap());
    let recording = pool.record(folder.0.join("run.csv")).unwrap();
    std::thread::scope(|scope| {
        for stream in streams::<4>(&device) {
            let pool = &pool;
            scope.spawn(move || (1..2000).for_each(|bytes| drop(pool.alloc(bytes, &stream).unwrap())));
        }
    });
    let (stream, mut all) = (device.default_stream(), Vec::new());
    for _ in 0..64 {
        all.push(Synced::<u8>::new(&host, 200_000).unwrap());
        drop(all.last().unwrap().read_on(.., &pool, &stream).unwrap());
    }
    let kept: Vec<_> = all.into_iter().step_by(2).collect();
    let moved = pool.compact(None).unwrap().moved_blocks;
    drop((kept, recording));

    let trace = Trace::read(folder.0.join("run.csv")).unwrap();
    assert!(moved > 0 && trace.notes().is_empty(), "{:?}", trace.notes());
    assert_eq!(trace.events().len() as u64, 2 * (pool.stats().allocations + moved));
    assert_eq!(trace.context().peak_live, pool.stats().peak_live_bytes);
}

#[test]
fn pools_that_are_set_to_record_never_share_a_file() {
    let (folder, device) = (Folder::new("a,b"), Device::host());
    let setting = |name: &str| format!("record={}", folder.0.join(name).to_str().unwrap().replace(',', "\\,"));
    std::fs::write(folder.0.join("old.csv"), "precious").unwrap();
    for (bytes, settings) in
        [(1, setting("run.csv")), (2, setting("run.csv")), (3, setting("old.csv") + ",overwrite=false")]
    {
        HostPool::plain(&settings.parse().unwrap()).unwrap().alloc(9).unwrap();
        pool(&device, &settings).alloc(bytes, &device.default_stream()).unwrap();
    }
    for (bytes, name) in [(1, "run.csv"), (2, "run.2.csv"), (3, "old.2.csv")] {
        assert_eq!(allocations(&Trace::read(folder.0.join(name)).unwrap()), [(bytes, None, None)]);
    }
    assert_eq!(std::fs::read_to_string(folder.0.join("old.csv")).unwrap(), "precious");
}

#[test]
fn a_file_that_cannot_be_had_is_an_error_and_the_pool_goes_on() {
    let (folder, device) = (Folder::new("errors"), Device::host());
    let (pool, path) = (pool(&device, ""), folder.0.join("run.csv"));
    let _recording = pool.record(&path).unwrap();
    for bad in [path, folder.0.join("no/such.csv"), folder.0.clone()] {
        assert!(matches!(pool.record(&bad), Err(Error::Recording { path, .. }) if path == bad));
    }
    let config = format!("record={}", folder.0.join("no/such.csv").display()).parse().unwrap();
    assert!(matches!(Pool::with_config(&device, &config), Err(Error::Recording { .. })));
    pool.alloc(1, &device.default_stream()).unwrap();
}

#[test]
fn the_quick_path_comes_back_after_a_recording() {
    on_sim(|sim| {
        let (folder, pool, [stream]) = (Folder::new("quick"), pool(sim.device(), ""), streams(sim.device()));
        drop(pool.record(folder.0.join("run.csv")).unwrap());
        drop(pool.alloc(KIB, &stream));
        let calls = sim.calls(None);
        (0..100).for_each(|_| drop(pool.alloc(KIB, &stream)));
        assert_eq!(sim.calls(None), calls);
    });
}

#[test]
#[cfg(unix)]
fn an_exit_with_the_pool_alive_loses_no_row() {
    let folder = Folder::new("exit");
    // The child has another number, and so another folder.
    let printed = crate::process::stderr_of("recording::an_exit_with_the_pool_alive_loses_no_row", || {
        let (device, path) = (Device::host(), folder.0.join("run.csv"));
        eprint!("{}", folder.0.display());
        let pool = pool(&device, &format!("record={}", path.display()));
        let _blocks = [1, 2, 3].map(|bytes| pool.alloc(bytes, &device.default_stream()));
        std::process::exit(0);
    });
    assert_eq!(Trace::read(Folder(printed.into()).0.join("run.csv")).unwrap().context().peak_live, 6);
}
