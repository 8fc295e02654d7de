//! The stand-in refuses what the real driver does, and notices what the real one lets pass.

use crate::driver::{call, in_own_process, make, open, take_faults};
use ebbflow::{Buffer, Device, Pool};

const PAGE: u64 = 2 << 20;
/// A `CUmemAllocationProp` and a `CUmemAccessDesc` for the first device.
static PROPERTIES: [u32; 8] = [1, 0, 1, 0, 0, 0, 0, 0];
static ACCESS: [u32; 3] = [1, 0, 3];

#[test]
#[ignore = "needs the stand-in driver"]
fn a_race_fails_the_process_and_says_why() {
    let output = in_own_process("rules::a_race_fails_the_process_and_says_why", &[], || {
        open();
        let address = make!(cuMemAlloc_v2(64));
        (0..2).for_each(|_| assert_eq!(call!(cuMemsetD8Async(address, 1, 64, make!(cuStreamCreate(1)))), 0));
    });
    assert_eq!(output.status.code(), Some(70));
    assert!(String::from_utf8_lossy(&output.stderr).contains("Race"), "{output:?}");
}

#[test]
#[ignore = "needs the stand-in driver"]
fn the_legacy_stream_orders_blocking_streams_only() {
    open();
    for flags in [0, 1] {
        let (address, stream) = (make!(cuMemAlloc_v2(64)), make!(cuStreamCreate(flags)));
        [stream, 0, stream].iter().for_each(|&on| assert_eq!(call!(cuMemsetD8Async(address, 1, 64, on)), 0));
        assert_eq!(take_faults(), 2 * flags);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn pages_map_whole_and_unmap_only_when_idle() {
    open();
    let address = make!(cuMemAddressReserve(4 * PAGE, 0, 0, 0));
    let page = make!(cuMemCreate(2 * PAGE, &raw const PROPERTIES, 0));
    assert_eq!(call!(cuMemMap(address + 4096, 2 * PAGE, 0, page, 0)), 1);
    assert_eq!(call!(cuMemMap(address, PAGE, 0, page, 0)), 1);
    assert_eq!(call!(cuMemMap(address, 2 * PAGE, 0, page, 0)), 0);
    assert_eq!(call!(cuMemsetD8Async(address, 1, 64, 0)), 1);
    assert_eq!(call!(cuMemUnmap(address, PAGE)), 1);
    assert_eq!(take_faults(), 4);

    assert_eq!(call!(cuMemSetAccess(address, 2 * PAGE, &raw const ACCESS, 1)), 0);
    assert_eq!((call!(cuMemsetD8Async(address, 1, 64, 0)), take_faults()), (0, 0));
    assert_eq!((call!(cuMemUnmap(address, 2 * PAGE)), take_faults()), (0, 1));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn calls_need_a_context_and_live_handles() {
    open();
    let (stream, mut address) = (make!(cuStreamCreate(1)), 0u64);
    assert_eq!([call!(cuStreamDestroy_v2(stream)), call!(cuStreamSynchronize(stream))], [0, 400]);
    assert_eq!([call!(cuCtxSetCurrent(0)), call!(cuMemAlloc_v2(&raw mut address, 64))], [0, 201]);
    assert_eq!(take_faults(), 1);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn forbidden_calls_ruin_a_capture() {
    open();
    let (stream, event, mut out) = (make!(cuStreamCreate(0)), make!(cuEventCreate(2)), 0u64);
    let out = &raw mut out;
    let forbidden: [(&dyn Fn() -> i32, i32); 5] = [
        (&|| call!(cuMemAlloc_v2(out, 64)), 900),
        (&|| call!(cuCtxSynchronize()), 900),
        (&|| call!(cuStreamSynchronize(stream)), 900),
        (&|| call!(cuEventRecord(event, 0)), 906),
        (&|| call!(cuEventRecord(event, stream)) + call!(cuEventQuery(event)), 907),
    ];
    for (attempt, code) in forbidden {
        assert_eq!(call!(cuStreamBeginCapture_v2(stream, 0)), 0);
        assert_eq!([attempt(), call!(cuStreamEndCapture(stream, out))], [code, 901]);
    }
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_graphs_branches_must_join_and_are_checked_for_races() {
    open();
    let ([origin, branch], event) = ([0; 2].map(|_| make!(cuStreamCreate(1))), make!(cuEventCreate(2)));
    let order =
        |from: u64, to: u64| assert_eq!(call!(cuEventRecord(event, from)) + call!(cuStreamWaitEvent(to, event, 0)), 0);
    let (address, mut graph) = (make!(cuMemAlloc_v2(64)), 0u64);
    for (joins, code) in [(false, 904), (true, 0)] {
        assert_eq!(call!(cuStreamBeginCapture_v2(origin, 0)), 0);
        order(origin, branch);
        [origin, branch].iter().for_each(|&on| assert_eq!(call!(cuMemsetD8Async(address, 1, 64, on)), 0));
        if joins {
            order(branch, origin);
        }
        assert_eq!(call!(cuStreamEndCapture(origin, &raw mut graph)), code);
    }
    assert_eq!((call!(cuGraphLaunch(make!(cuGraphInstantiateWithFlags(graph, 0)), origin)), take_faults()), (0, 1));
}

#[test]
#[ignore = "needs the stand-in driver"]
fn managed_memory_is_the_hosts_too() {
    open();
    let address = make!(cuMemAllocManaged(8, 1));
    assert_eq!([call!(cuMemsetD16Async(address, 0x0102, 4, 0)), call!(cuStreamSynchronize(0))], [0, 0]);
    // SAFETY: the memory is managed, and its work is done.
    assert_eq!(unsafe { (address as *const [u16; 4]).read() }, [0x0102; 4]);
    assert_eq!(call!(cuMemFree_v2(address)), 0);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn another_devices_kernels_reach_a_pool_only_once_it_is_opened_to_them() {
    let devices = [0, 1].map(|ordinal| Device::cuda(ordinal).unwrap());
    let [ours, theirs] = devices.each_ref().map(Device::default_stream);
    // Opening any pool opens all chunks, so chunks go first.
    for settings in ["mode=chunks", ""] {
        let pool = Pool::with_config(&devices[0], &settings.parse().unwrap()).unwrap();
        let buffer = Buffer::from_slice(&pool, &[0u64; 2], &ours).unwrap();
        // SAFETY: within the buffer, which is idle. The stand-in refuses what the device cannot reach.
        let fill = || unsafe { theirs.fill(buffer.address(), 2, 7u64) }.and_then(|()| theirs.synchronize());
        assert!(fill().is_err() && take_faults() == 1, "{settings}");
        pool.grant_peer_access(&devices[1]).unwrap();
        fill().unwrap();
        assert_eq!(buffer.to_vec().unwrap(), [7, 7]);
    }
}
