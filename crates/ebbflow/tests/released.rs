//! A program written for 227ea92. It must keep working as it is, so never update it.

use ebbflow::{Buffer, Cause, Config, Device, Error, HostPool, Pool, Result, Synced};

#[test]
fn a_program_written_for_227ea92() -> Result<()> {
    let device = Device::host();
    let pool = Pool::with_config(&device, &"limit=64MiB".parse::<Config>()?)?;
    let (stream, other) = (device.create_stream()?, device.create_stream()?);
    assert_eq!(Buffer::<f32>::zeroed(&pool, 1024, &stream)?.to_vec()?, [0.0; 1024]);

    let mut block = pool.alloc(40 << 20, &stream)?;
    block.mark_used_on(&other)?;
    let refused = pool.alloc(40 << 20, &stream);
    assert!(matches!(refused, Err(Error::OutOfMemory(account)) if matches!(account.cause, Cause::Limit)));
    block.free_on(&other)?;

    let mut data = Synced::<u32>::new(&HostPool::pinned(&device, &Config::default())?, 1000)?;
    data.write(..)?.fill(1);
    let guard = data.overwrite_on(..10, &pool, &stream)?;
    // SAFETY: the guard lends these values to `stream`.
    unsafe { stream.fill(guard.address(), 10, 2u32) }?;
    drop(guard);
    assert_eq!(data.read(9..11)?[..], [2, 1]);
    assert_eq!(data.stats().downloaded_bytes, 4);
    drop(data);

    pool.trim()?;
    let stats = pool.stats();
    assert_eq!((stats.live_bytes, stats.held_bytes, stats.peak_live_bytes), (0, 0, 40 << 20));
    Ok(())
}
