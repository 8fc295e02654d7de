//! The real `cuda` backend over other machines' drivers.

use crate::driver::{call, in_own_process, open, usage};
use crate::failures::{pools, work};
use ebbflow::{Buffer, Device, Error, HostBuffer, Mode, Pool};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// Runs `body` once for each of `quirks`, on a device of 4 GiB.
fn with_each(test: &str, quirks: &[&str], body: impl Fn(&Device)) {
    for quirk in quirks {
        let settings = [("EBBFLOW_STANDIN_QUIRKS", *quirk), ("EBBFLOW_STANDIN_MEMORY", "4294967296")];
        let output = in_own_process(&format!("quirks::{test}"), &settings, || {
            body(&Device::cuda(0).unwrap());
            println!("the body ran");
        });
        let ran = String::from_utf8_lossy(&output.stdout).contains("the body ran");
        assert!(output.status.success() && ran, "{quirk}: {output:?}");
    }
}

fn works_and_gives_all_back(device: &Device, mode: Mode) {
    let (pool, host) = pools(device, "limit=40MiB");
    work(&pool, &host).unwrap();
    assert_eq!((pool.mode(), pool.stats().pages_remapped > 0), (mode, mode == Mode::Pages));
    drop((pool, host));
    assert_eq!(usage().0[..5], [0; 5]);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn rdma_that_is_refused_late_is_done_without() {
    with_each("rdma_that_is_refused_late_is_done_without", &["rdma_access_refused", "rdma_map_refused"], |device| {
        works_and_gives_all_back(device, Mode::Pages);
        let block = pools(device, "").0.alloc(4 * MIB, &device.default_stream()).unwrap();
        block.export().unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn pages_that_never_work_give_way_to_chunks() {
    with_each("pages_that_never_work_give_way_to_chunks", &["pages_refused", "page_access_refused"], |device| {
        works_and_gives_all_back(device, Mode::Chunks);
        assert!(matches!(Pool::with_config(device, &"mode=pages".parse().unwrap()), Err(Error::Unsupported(_))));
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_full_device_is_not_taken_for_one_without_pages() {
    with_each("a_full_device_is_not_taken_for_one_without_pages", &["rdma_access_refused"], |device| {
        open();
        let mut all = 0u64;
        assert_eq!(call!(cuMemAlloc_v2(&raw mut all, 4 * GIB)), 0);
        let (pool, stream) = (pools(device, "").0, device.default_stream());
        assert!(matches!(pool.alloc(MIB, &stream), Err(Error::OutOfMemory(_))));
        assert_eq!(call!(cuMemFree_v2(all)), 0);
        assert_eq!(Buffer::from_slice(&pool, &[1, 2], &stream).unwrap().to_vec().unwrap(), [1, 2]);
        assert_eq!(pool.mode(), Mode::Pages);
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn the_page_cache_of_an_integrated_device_counts_as_free() {
    with_each("the_page_cache_of_an_integrated_device_counts_as_free", &["integrated"], |device| {
        for settings in ["", "mode=chunks", "headroom=128MiB"] {
            let (pool, stream) = (pools(device, settings).0, device.default_stream());
            let _block = pool.alloc(GIB, &stream).unwrap();
            assert!(matches!(pool.alloc(3 * GIB + 2 * MIB, &stream), Err(Error::OutOfMemory(_))));
        }
        let pool = pools(device, "").0;
        let _block = pool.alloc(96 * MIB, &device.default_stream()).unwrap();
        // SAFETY: the block is not used meanwhile.
        unsafe { pool.sleep() }.unwrap();
        pool.wake().unwrap();
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn memory_is_pinned_without_registering_or_a_numa_node() {
    let quirks = ["no_host_register", "host_register_refused", "no_numa_node"];
    with_each("memory_is_pinned_without_registering_or_a_numa_node", &quirks, |device| {
        works_and_gives_all_back(device, Mode::Pages);
        let (pool, host) = pools(device, "");
        let pinned = || usage().0[2];
        let block = HostBuffer::<u8>::zeroed(&host, 4 * MIB as usize).unwrap();
        assert!(block.is_pinned() && pinned() == host.stats().held_bytes);
        drop(block);
        // Unpinning that fails is tried again, in the same way.
        call!(ebbflow_standin_interrupt(c"cuMemFreeHost".as_ptr(), fail_this_call as *const ()));
        let _ = host.trim();
        host.trim().unwrap();
        assert_eq!(pinned(), 0);

        let values = vec![7u8; 16 * MIB as usize];
        let staged = Buffer::from_slice(&pool, &values, &device.default_stream()).unwrap();
        assert_eq!(pinned(), 32 * MIB);
        // SAFETY: the buffer is not used meanwhile.
        unsafe { pool.sleep() }.unwrap();
        pool.wake().unwrap();
        assert!(staged.to_vec().unwrap() == values);
    });
}

extern "C" fn fail_this_call() {
    call!(ebbflow_standin_fail(0, 999));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn host_pages_need_no_numa_node() {
    with_each("host_pages_need_no_numa_node", &["", "no_numa_node"], |device| {
        let (pool, stream) = (pools(device, "limit=4MiB,overflow=auto").0, device.default_stream());
        let values: Vec<u32> = (0..2 << 20).collect();
        assert!(Buffer::from_slice(&pool, &values, &stream).unwrap().to_vec().unwrap() == values);
        assert_eq!(pool.stats().peak_overflow_bytes, 4 * MIB);
    });
}

#[test]
#[ignore = "needs the stand-in driver"]
fn host_pages_that_are_refused_late_are_refused_at_the_start() {
    with_each("host_pages_that_are_refused_late_are_refused_at_the_start", &["host_pages_refused"], |device| {
        assert!(matches!(Pool::with_config(device, &"overflow=1GiB".parse().unwrap()), Err(Error::Setting { .. })));
        works_and_gives_all_back(device, Mode::Pages);
    });
}
