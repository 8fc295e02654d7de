//! Exit and fork. Each test runs itself again in a process of its own.

use crate::rig::*;
use ebbflow::{Access, Block, Buffer, Config, Device, Error, HostBuffer, HostPool, HostRead, Pool, Stream, Synced};
use std::cell::RefCell;
use std::io::{Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

const CHILD: &str = "EBBFLOW_TEST_CHILD";
const RAN: &str = "the child ran";
const AT_ONCE: usize = 8;
/// Half leave by returning, and half by `exit`.
pub const EXITS: usize = 400;

/// Runs `body` in `runs` processes, each with its number. `test` is the calling test's full name.
pub fn in_own_processes(test: &str, runs: usize, body: impl FnOnce(usize)) {
    if let Some(run) = own_run() {
        return body(run);
    }
    for first in (0..runs).step_by(AT_ONCE) {
        let children: Vec<_> = (first..runs).take(AT_ONCE).map(|run| spawn(test, run)).collect();
        children.into_iter().for_each(|child| assert_eq!(finish(child), ""));
    }
}

/// What `body` prints to standard error in a process of its own.
pub fn stderr_of(test: &str, body: impl FnOnce()) -> String {
    if own_run().is_some() {
        body();
        std::process::exit(0);
    }
    finish(spawn(test, 0))
}

/// This process's number, if it is a child.
fn own_run() -> Option<usize> {
    let run = std::env::var(CHILD).ok()?;
    println!("{RAN}");
    // SAFETY: takes no pointer. The signal ends a child that hangs.
    unsafe { libc::alarm(60) };
    run.parse().ok()
}

fn spawn(test: &str, run: usize) -> Child {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([test, "--exact", "--include-ignored", "--nocapture"]).env(CHILD, run.to_string());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains(RAN) && output.status.success(), "{output:?}");
    String::from_utf8_lossy(&output.stderr).into()
}

/// Runs `body` in a forked copy of this process, and checks that it ends well.
fn in_fork(body: impl FnOnce()) {
    expect_success(fork(body));
}

fn fork(body: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the child runs only `body`, and the C library keeps its heap usable across a fork.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        // SAFETY: neither call takes a pointer. The signal ends a child that hangs.
        unsafe {
            libc::alarm(30);
            libc::_exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
        }
    }
    child
}

fn expect_success(child: libc::pid_t) {
    let mut status = -1;
    // SAFETY: writes one integer.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
}

/// A pinned host side full of `byte`, with its upload queued.
fn mirror(pool: &Pool, stream: &Stream, byte: u8) -> Synced<u8> {
    let mut mirror = Synced::new(&HostPool::pinned(pool.device(), &Config::default()).unwrap(), 64 << 10).unwrap();
    mirror.overwrite(..).unwrap().fill(byte);
    mirror.prefetch_to_device(.., pool, stream).unwrap();
    mirror
}

/// Leaves blocks and mirrors in a global, a thread-local and an exit handler, with work queued. Odd runs call `exit`.
pub fn leave_with_work_queued(open: fn() -> Device, run: usize) {
    static POOL: OnceLock<Pool> = OnceLock::new();
    static NEVER_DROPPED: OnceLock<Synced<u8>> = OnceLock::new();
    static DROPPED_LAST: Mutex<Option<(Buffer<u8>, Synced<u8>)>> = Mutex::new(None);
    thread_local!(static BLOCK: RefCell<Option<Block>> = const { RefCell::new(None) });
    extern "C" fn at_exit() {
        DROPPED_LAST.lock().unwrap().take();
    }
    // SAFETY: the handler is a plain function. Registered before the driver's, it runs after the driver has gone.
    unsafe { libc::atexit(at_exit) };

    let device = open();
    let (global, [stream]) = (POOL.get_or_init(|| pool(&device, "")), streams(&device));
    BLOCK.set(Some(global.alloc(MIB, &stream).unwrap()));
    stream.run_on_host(|| std::thread::sleep(Duration::from_millis(20))).unwrap();
    let dropped_early = pool(&device, "");
    let buffer = Buffer::zeroed(&dropped_early, 2 << 20, &stream).unwrap();
    *DROPPED_LAST.lock().unwrap() = Some((buffer, mirror(&dropped_early, &stream, 1)));
    drop(dropped_early);
    NEVER_DROPPED.get_or_init(|| mirror(global, &stream, 2));
    let _on_the_stack = (Buffer::<u8>::zeroed(global, 2 << 20, &stream).unwrap(), mirror(global, &stream, 3));
    if run % 2 == 1 {
        std::process::exit(0);
    }
}

/// Forks before the device is opened, and then again and again while another thread keeps taking the pools' locks.
pub fn fork_early_and_late(open: fn() -> Device, forks: usize) {
    in_fork(|| {
        let device = open();
        let buffer = Buffer::from_slice(&pool(&device, ""), &[1, 2, 3], &device.default_stream()).unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3]);
    });

    let device = open();
    let (busy, [stream]) = (pool(&device, ""), streams(&device));
    let (host, values) = (HostPool::pinned(&device, &Config::default()).unwrap(), vec![7u8; 4 << 20]);
    let mut inherited = Some((
        Buffer::from_slice(&busy, &values, &stream).unwrap(),
        HostBuffer::from_slice(&host, &values).unwrap(),
        mirror(&busy, &stream, 8),
        busy.arena().unwrap(),
    ));
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                drop((busy.alloc(KIB, &stream).unwrap(), host.alloc(KIB).unwrap()));
            }
        });
        let child = |inherited: Option<(Buffer<u8>, _, _, _)>| {
            let calls = device.stats().driver_calls;
            assert!(matches!(inherited.as_ref().unwrap().0.to_vec(), Err(Error::Forked)));
            drop(inherited);
            assert!(matches!(busy.alloc(KIB, &stream), Err(Error::Forked)));
            assert!(matches!(host.alloc(KIB), Err(Error::Forked)));
            assert!(matches!(busy.trim(), Err(Error::Forked)));
            assert!(matches!(Pool::new(&device), Err(Error::Forked)));
            assert_eq!((busy.stats().live_bytes, device.stats().driver_calls), (0, calls));
        };
        let outcome = catch_unwind(AssertUnwindSafe(|| (0..forks).for_each(|_| in_fork(|| child(inherited.take())))));
        done.store(true, Relaxed);
        outcome.unwrap();
    });
    let (on_device, on_host, mirror, _) = inherited.unwrap();
    assert!(on_device.to_vec().unwrap() == values && on_host.as_slice().unwrap() == values);
    // Writing on the device makes the next read come from there.
    drop(mirror.device_guard(Access::Write, .., &busy, &stream).unwrap());
    assert!(mirror.read(..).unwrap().iter().all(|&byte| byte == 8));
}

/// Runs `meanwhile` in this process while a forked child is between its two halves.
fn around_fork<T>(first: impl FnOnce() -> T, meanwhile: impl FnOnce(), second: impl FnOnce(T)) {
    let (mut parent, mut child) = std::os::unix::net::UnixStream::pair().unwrap();
    let forked = fork(move || {
        let kept = first();
        child.write_all(&[0]).and_then(|()| child.read_exact(&mut [0])).unwrap();
        second(kept);
    });
    parent.read_exact(&mut [0]).unwrap();
    meanwhile();
    parent.write_all(&[0]).unwrap();
    expect_success(forked);
}

/// The bytes of memory that a child would share with this process, and so not copy.
fn shared_bytes() -> u64 {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps.lines().filter_map(|line| line.split_once(" rw-s ")?.0.split_once('-'));
    let number = |hex| u64::from_str_radix(hex, 16).unwrap();
    ranges.map(|(start, end)| number(end) - number(start)).sum()
}

/// A fork copies pinned memory unless that is shared. Goes through pools, staging and sleep.
fn all_pinned_memory_is_shared(device: &Device) {
    let (pool, [stream]) = (pool(device, ""), streams(device));
    let mut before = shared_bytes();
    let mut expect_more = |bytes| {
        let now = shared_bytes();
        assert!(now >= std::mem::replace(&mut before, now) + bytes, "{bytes}");
    };
    let host = HostPool::pinned(device, &Config::default()).unwrap();
    let _blocks = [KIB, 21 * MIB + 1].map(|bytes| host.alloc(bytes).unwrap());
    expect_more(host.stats().held_bytes);
    let _staged = Buffer::from_slice(&pool, &vec![1u8; 16 << 20], &stream).unwrap();
    expect_more(32 * MIB);
    // SAFETY: the buffer is not used again.
    unsafe { pool.sleep() }.unwrap();
    expect_more(16 * MIB);
}

/// Nothing that a child does with safe code reaches its parent's pinned bytes, or the other way round.
fn a_child_has_its_own_synced_values(device: &Device) {
    for settings in ["", "debug=1", "mode=off"] {
        let host = HostPool::pinned(device, &settings.parse().unwrap()).unwrap();
        let [data, dropped] = [(); 2].map(|()| Synced::<u8>::new(&host, 5000).unwrap());
        let fill =
            |data: &Synced<u8>, byte| data.host_guard(Access::Write, ..).unwrap().as_mut_slice().unwrap().fill(byte);
        let holds = |data: &Synced<u8>, byte| data.read(..).unwrap()[..] == [byte; 5000];
        fill(&data, 1);
        fill(&dropped, 1);
        let mut dropped = Some(dropped);
        let change_the_childs = |seen: HostRead<u8>| {
            assert!(seen[..] == [1; 5000]);
            drop((seen, dropped.take()));
            fill(&data, 3);
            assert!(holds(&data, 3));
        };
        around_fork(|| data.read(..).unwrap(), || fill(&data, 2), change_the_childs);
        assert!(holds(&data, 2) && holds(&dropped.unwrap(), 1));

        let mut open = Some(data.host_guard(Access::Write, ..10).unwrap());
        in_fork(|| {
            assert!(matches!(data.read(10..), Err(Error::Forked)));
            drop(open.take());
            assert!(holds(&data, 2));
        });
    }
}

#[test]
fn a_fork_copies_no_pinned_memory_and_safe_code_shares_none() {
    in_own_processes("process::a_fork_copies_no_pinned_memory_and_safe_code_shares_none", 1, |_| {
        let sim = sim_with(|_| {});
        all_pinned_memory_is_shared(sim.device());
        a_child_has_its_own_synced_values(sim.device());
    });
}

/// Named so that it is run with the other tests of the real driver.
mod gpu {
    #[test]
    #[ignore = "needs a GPU"]
    fn a_fork_copies_no_pinned_memory_and_safe_code_shares_none() {
        super::in_own_processes("process::gpu::a_fork_copies_no_pinned_memory_and_safe_code_shares_none", 1, |_| {
            let device = ebbflow::Device::cuda(0).unwrap();
            super::all_pinned_memory_is_shared(&device);
            super::a_child_has_its_own_synced_values(&device);
        });
    }
}

#[test]
fn compaction_leaves_what_a_forked_child_has_yet_to_copy() {
    in_own_processes("process::compaction_leaves_what_a_forked_child_has_yet_to_copy", 1, |_| {
        let host = HostPool::pinned(sim_with(|_| {}).device(), &Config::default()).unwrap();
        let scattered = || -> Vec<_> {
            let filled = |byte| {
                let mut data = Synced::<u8>::new(&host, 512 << 10).unwrap();
                data.write(..).unwrap().fill(byte);
                (data, byte)
            };
            (0..32).map(filled).collect::<Vec<_>>().into_iter().skip(1).step_by(2).collect()
        };
        let older = scattered();
        let check = |()| assert!(older.iter().all(|(data, byte)| data.read(..).unwrap().iter().all(|it| it == byte)));
        let compact = || {
            let _newer = scattered();
            assert!(host.compact(None).unwrap().moved_blocks > 0);
        };
        around_fork(|| (), compact, check);
    });
}

#[test]
fn a_forked_child_can_write_what_its_parent_has_uploaded() {
    in_own_processes("process::a_forked_child_can_write_what_its_parent_has_uploaded", 1, |_| {
        let sim = sim_with(|_| {});
        let (pool, [stream]) = (pool(sim.device(), ""), streams(sim.device()));
        let mut data = Synced::<u8>::new(&HostPool::pinned(sim.device(), &Config::default()).unwrap(), 99).unwrap();
        data.write(..).unwrap().fill(7);
        let address = data.read_on(.., &pool, &stream).unwrap().address();
        in_fork(|| {
            data.write(1..).unwrap().fill(8);
            assert_eq!(data.read(..2).unwrap()[..], [7, 8]);
        });
        sim.expect(&stream, address, 99, 7);
        sim.run_all();
        assert_eq!(sim.faults(), []);
    });
}

#[test]
fn a_forked_child_has_its_own_host_buffer() {
    in_own_processes("process::a_forked_child_has_its_own_host_buffer", 1, |_| {
        let host = HostPool::pinned(sim_with(|_| {}).device(), &Config::default()).unwrap();
        let values = RefCell::new(HostBuffer::from_slice(&host, &[1u64; 999]).unwrap());
        let fill = |value| values.borrow_mut().as_mut_slice().unwrap().fill(value);
        let holds = |value| values.borrow().as_slice().unwrap() == [value; 999];
        let change_the_childs = |held: bool| {
            assert!(held && holds(1));
            fill(3);
            assert!(holds(3));
        };
        around_fork(|| holds(1), || fill(2), change_the_childs);
        assert!(holds(2));
    });
}

#[test]
fn exit_with_live_blocks_and_queued_work_is_quiet() {
    in_own_processes("process::exit_with_live_blocks_and_queued_work_is_quiet", EXITS, |run| {
        leave_with_work_queued(Device::host, run);
    });
}

#[test]
fn a_forked_child_gets_errors_and_leaves_the_parents_memory_alone() {
    in_own_processes("process::a_forked_child_gets_errors_and_leaves_the_parents_memory_alone", 1, |_| {
        fork_early_and_late(Device::host, 30);
        fork_early_and_late(|| sim_with(|_| {}).device().clone(), 30);
    });
}

#[test]
fn a_forked_child_does_not_wait_for_a_synced_buffer_that_another_thread_was_using() {
    let test = "process::a_forked_child_does_not_wait_for_a_synced_buffer_that_another_thread_was_using";
    in_own_processes(test, 1, |_| {
        let data = Synced::<u8>::new(&HostPool::plain(&Config::default()).unwrap(), 1).unwrap();
        let mut guard = Some(data.host_guard(Access::Read, ..).unwrap());
        in_fork(|| assert_eq!(data.read(..).unwrap()[..], [0]));
        let done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    drop(data.read(..).unwrap());
                }
            });
            let mut child = || {
                drop(guard.take().map(|guard| guard.keep_alive()));
                data.set_anchored(data.stats().host_bytes > 0);
                assert!(matches!(data.read(..).as_deref(), Ok([0]) | Err(Error::Forked)));
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| (0..30).for_each(|_| in_fork(&mut child))));
            done.store(true, Relaxed);
            outcome.unwrap();
        });
    });
}
