//! Compaction and spilling against guards and drops.

use super::{PAGE, Rig, explore, race};
use crate::backend::lock;
use crate::sync::Mutex;
use crate::{Config, HostPool, Stream, Synced, Verdict};

/// Only this many bytes of an array are used, which keeps copies short.
const USED: usize = 16;

/// An array and the byte that it holds.
struct Array(Synced<u8>, u8);

impl Rig {
    /// Runs `test` with a host pool and a stream, and lets the transfers finish.
    fn with_host(&self, test: impl FnOnce(&HostPool, &Stream)) {
        let host = HostPool::pinned(self.sim.device(), &Config::default()).unwrap();
        test(&host, &self.stream());
        host.trim().unwrap();
        assert_eq!(host.stats().held_bytes, 0);
    }

    fn array(&self, host: &HostPool, bytes: u64, stream: &Stream, byte: u8) -> Array {
        let mut data = Synced::new(host, bytes as usize).unwrap();
        let guard = data.overwrite_on(..USED, &self.pool, stream).unwrap();
        self.sim.write(stream, guard.address(), USED as u64, byte);
        drop(guard);
        Array(data, byte)
    }

    /// Reads each array in turn, on a new stream.
    fn read(&self, arrays: &[&Array]) {
        let stream = self.stream();
        for Array(data, byte) in arrays {
            let guard = data.read_on(..USED, &self.pool, &stream).unwrap();
            self.sim.expect(&stream, guard.address(), USED as u64, *byte);
        }
    }
}

impl Array {
    fn read_on_host(&self) {
        assert_eq!(self.0.read(..USED).unwrap()[..], [self.1; USED]);
    }
}

#[test]
fn two_threads_spill_each_others_arrays() {
    explore(&["limit=4M"], |rig| {
        rig.with_host(|host, stream| {
            let [a, b, c, d] = [1, 2, 3, 4].map(|byte| rig.array(host, PAGE, stream, byte));
            race(&[&|| rig.read(&[&a, &b, &a]), &|| rig.read(&[&c, &d, &c])]);
        });
    });
}

#[test]
fn an_array_that_another_thread_looks_at_is_still_spilled() {
    explore(&["limit=2M"], |rig| {
        rig.with_host(|host, stream| {
            let array = rig.array(host, PAGE, stream, 1);
            let look = || (0..20).for_each(|_| assert!(!array.0.is_anchored()));
            race(&[&|| rig.churn(&[PAGE], 2), &look, &|| assert!(host.compact(None).is_ok())]);
            array.read_on_host();
        });
    });
}

#[test]
fn threads_that_want_the_same_side_share_the_last_memory() {
    explore(&["limit=2M"], |rig| {
        rig.with_host(|host, _| {
            let mut data = Synced::new(host, PAGE as usize).unwrap();
            data.overwrite(..USED).unwrap().fill(1);
            let array = Array(data, 1);
            race(&[&|| rig.read(&[&array]), &|| rig.read(&[&array]), &|| rig.read(&[&array])]);
        });
    });
}

#[test]
fn nobody_waits_for_a_thread_whose_handler_waits_for_them() {
    explore(&["limit=2M"], |rig| {
        rig.with_host(|host, stream| {
            let (data, _all) = (Synced::<u8>::new(host, USED).unwrap(), rig.alloc(PAGE, stream, 1));
            let (cache, main) = (std::sync::Arc::new(Mutex::new(())), crate::sync::thread::current().id());
            let theirs = cache.clone();
            let _hook = rig.pool.on_out_of_memory(move |_| {
                drop((crate::sync::thread::current().id() != main).then(|| lock(&theirs)));
                Verdict::Pass
            });
            let ask = || assert!(matches!(data.read_on(.., &rig.pool, stream), Err(crate::Error::OutOfMemory(_))));
            crate::sync::thread::scope(|scope| {
                scope.spawn(ask);
                let _held = lock(&cache);
                ask();
            });
        });
    });
}

#[test]
fn an_array_that_is_being_dropped_makes_room() {
    explore(&["limit=2M"], |rig| {
        rig.with_host(|host, stream| {
            let array = Mutex::new(Some(rig.array(host, PAGE, stream, 1)));
            race(&[&|| rig.churn(&[PAGE], 2), &|| drop(lock(&array).take())]);
        });
    });
}

#[test]
fn two_threads_bring_back_the_same_array() {
    explore(&["limit=2M"], |rig| {
        rig.with_host(|host, stream| {
            let [a, b] = [1, 2].map(|byte| rig.array(host, PAGE, stream, byte));
            race(&[&|| rig.read(&[&a]), &|| rig.read(&[&a]), &|| b.0.hint_not_needed().unwrap()]);
            b.read_on_host();
        });
    });
}

#[test]
fn arrays_shrink_while_others_are_spilled() {
    explore(&["limit=10M"], |rig| {
        rig.with_host(|host, stream| {
            let (long, other) =
                (Mutex::new(rig.array(host, 2 * PAGE, stream, 1)), rig.array(host, 3 * PAGE, stream, 2));
            let shrink = || {
                let data = &mut lock(&long).0;
                data.resize(PAGE as usize).and_then(|()| data.shrink_to_fit()).unwrap();
            };
            race(&[&shrink, &|| rig.churn(&[2 * PAGE], 3)]);
            rig.read(&[&lock(&long), &other]);
        });
    });
}

#[test]
fn compaction_races_with_guards_drops_and_requests() {
    explore(&["limit=8M", "mode=chunks"], |rig| {
        rig.with_host(|host, stream| {
            let mut arrays: Vec<_> = (0..6).map(|byte| rig.array(host, PAGE / 3, stream, byte)).collect();
            arrays.retain(|array| array.1 % 2 == 1);
            let doomed = Mutex::new(arrays.pop());
            let compact = || rig.pool.compact(None).and(host.compact(None)).map(drop).unwrap();
            let leave = || {
                arrays[1].read_on_host();
                drop(lock(&doomed).take());
            };
            race(&[&compact, &|| rig.read(&[&arrays[0], &arrays[1]]), &leave, &|| rig.churn(&[PAGE / 3, PAGE], 9)]);
            rig.read(&[&arrays[0], &arrays[1]]);
        });
    });
}

#[test]
fn two_devices_compact_and_spill_the_same_arrays() {
    explore(&["limit=4M"], |rig| {
        let other = Rig::new(&crate::sim::Sim::new(Default::default()), "limit=4M");
        rig.with_host(|host, stream| {
            let [a, b] = [1, 2].map(|byte| rig.array(host, PAGE, stream, byte));
            other.read(&[&b, &a]);
            let squeeze = |rig: &Rig| {
                rig.pool.compact(None).unwrap();
                rig.churn(&[2 * PAGE], 3);
            };
            race(&[&|| squeeze(rig), &|| squeeze(&other), &|| a.0.hint_not_needed().unwrap()]);
            rig.read(&[&a, &b]);
        });
        assert_eq!(other.sim.faults(), []);
    });
}
