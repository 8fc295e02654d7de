//! The real `cuda` backend, while the driver fails under it.

use crate::driver::{call, in_own_process, make, open, take_faults, usage};
use ebbflow::{Buffer, Config, Device, Error, HostBuffer, HostPool, Pool, Result, Synced};

const MIB: u64 = 1 << 20;
const OUT_OF_MEMORY: i32 = 2;
const DEINITIALIZED: i32 = 4;
const UNKNOWN: i32 = 999;

/// Grows, gathers, crosses streams, copies, launches, pins and trims, and checks what it reads.
pub fn work(pool: &Pool, host: &HostPool) -> Result<()> {
    let (first, second) = (pool.device().create_stream()?, pool.device().create_stream()?);
    let zeroed = |mebibytes: u64, stream| Buffer::<u8>::zeroed(pool, (mebibytes * MIB) as usize, stream);
    let (a, b, c) = (zeroed(8, &first)?, zeroed(8, &first)?, zeroed(8, &first)?);
    drop((a, c));
    drop((zeroed(16, &second)?, b));

    let mut values = Buffer::from_slice(pool, &[1u64, 2, 3], &first)?;
    values.move_to(&second)?;
    values.fill_range(1..2, 0x0102_0304_0506_0708)?;
    let mut landing = HostBuffer::zeroed(host, 3)?;
    values.download(&mut landing)?;
    assert_eq!(landing.as_slice()?, [1, 0x0102_0304_0506_0708, 3]);

    let mut synced = Synced::<u32>::new(host, 2)?;
    synced.write(..)?.copy_from_slice(&[4, 5]);
    drop(synced.write_on(.., pool, &first)?);
    assert_eq!(*synced.read(..)?, [4, 5]);
    drop((pool.alloc_idle(MIB)?, pool.arena()?.alloc(MIB, &second)?));
    pool.trim().map(drop)
}

pub fn pools(device: &Device, settings: &str) -> (Pool, HostPool) {
    let pool = Pool::with_config(device, &settings.parse().unwrap()).unwrap();
    (pool, HostPool::pinned(device, &Config::default()).unwrap())
}

#[test]
#[ignore = "needs the stand-in driver"]
fn every_call_fails_in_turn_with_nothing_leaked_and_the_pool_still_usable() {
    open();
    let context = make!(cuCtxCreate_v2(0, 0));
    for (settings, code) in [("limit=40MiB", UNKNOWN), ("limit=40MiB", OUT_OF_MEMORY), ("mode=chunks", UNKNOWN)] {
        for skip in 0.. {
            let (before, modules) = usage();
            // SAFETY: the context is destroyed last. A device of its own gives back its events too.
            let device = unsafe { Device::cuda_current() }.unwrap();
            let (pool, host) = pools(&device, settings);
            call!(ebbflow_standin_fail(skip, code));
            let outcome = work(&pool, &host);
            let was_reached = call!(ebbflow_standin_cancel_failure()) == 0;
            let case = format!("{settings}, call {skip}, code {code}: {outcome:?}");
            match outcome {
                Err(Error::Driver(error)) => assert_eq!(error.code, code, "{case}"),
                Err(Error::OutOfMemory(_)) => assert_eq!(code, OUT_OF_MEMORY, "{case}"),
                other => assert!(other.is_ok(), "{case}"),
            }

            work(&pool, &host).expect(&case);
            host.trim().expect(&case);
            pool.trim().expect(&case);
            drop((pool, host, device));
            assert_eq!((usage(), take_faults()), ((before, modules + 1), 0), "{case}");
            if !was_reached {
                assert!(skip > 100, "{case}");
                break;
            }
        }
    }
    assert_eq!(call!(cuCtxDestroy_v2(context)), 0);
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_driver_that_shuts_down_gives_typed_errors_and_quiet_drops() {
    let output = in_own_process("failures::a_driver_that_shuts_down_gives_typed_errors_and_quiet_drops", &[], || {
        let device = Device::cuda(0).unwrap();
        let (pool, host) = pools(&device, "");
        let buffer = Buffer::<u8>::zeroed(&pool, 100, &device.create_stream().unwrap()).unwrap();
        call!(ebbflow_standin_fail(50, DEINITIALIZED));
        assert!(matches!(work(&pool, &host), Err(Error::ShutDown)));
        assert!(matches!(buffer.to_vec(), Err(Error::ShutDown)));
    });
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
#[ignore = "needs the stand-in driver"]
fn a_driver_that_cannot_start_is_unavailable() {
    let settings = [("EBBFLOW_STANDIN_FAIL", "1")];
    let output = in_own_process("failures::a_driver_that_cannot_start_is_unavailable", &settings, || {
        assert!(matches!(Device::cuda(0), Err(Error::Unavailable(words)) if words.contains("cuInit")));
    });
    assert!(output.status.success(), "{output:?}");
}
