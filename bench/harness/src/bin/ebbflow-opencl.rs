//! Times the pool beside the plain driver on the first OpenCL device, and prints one line of JSON for each row.
//!
//! A time is the host's, and the median of five runs after one to warm up.

use ebbflow::{Buffer, Config, Device, HostBuffer, HostPool, Pool, Stream};
use libloading::Library;
use serde_json::json;
use std::ffi::c_void;
use std::hint::black_box;
use std::ptr::{null, null_mut};
use std::time::Instant;

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;
type Handle = *mut c_void;
type Events = *const Handle;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const READ_WRITE: u64 = 1;
const RUNS: usize = 5;

/// The driver's own calls, on a stream's queue. Every handle given to them is alive, and every range within it.
struct Driver {
    context: Handle,
    queue: Handle,
    create: unsafe extern "system" fn(Handle, u64, usize, *mut c_void, *mut i32) -> Handle,
    release: unsafe extern "system" fn(Handle) -> i32,
    finish: unsafe extern "system" fn(Handle) -> i32,
    fill: unsafe extern "system" fn(Handle, Handle, *const u32, usize, usize, usize, u32, Events, *mut Handle) -> i32,
    copy: unsafe extern "system" fn(Handle, Handle, Handle, usize, usize, usize, u32, Events, *mut Handle) -> i32,
    write: unsafe extern "system" fn(Handle, Handle, u32, usize, usize, *const u8, u32, Events, *mut Handle) -> i32,
    _library: Library,
}

fn check(code: i32) -> Outcome<()> {
    if code == 0 { Ok(()) } else { Err(format!("OpenCL error {code}").into()) }
}

impl Driver {
    fn load(stream: &Stream) -> Outcome<Self> {
        // SAFETY: ebbflow has loaded the library already, and the types are the driver's.
        unsafe {
            let library = Library::new(if cfg!(windows) { "OpenCL.dll" } else { "libOpenCL.so.1" })?;
            Ok(Self {
                context: stream.device().cl_context()?,
                queue: stream.cl_queue()?,
                create: *library.get("clCreateBuffer")?,
                release: *library.get("clReleaseMemObject")?,
                finish: *library.get("clFinish")?,
                fill: *library.get("clEnqueueFillBuffer")?,
                copy: *library.get("clEnqueueCopyBuffer")?,
                write: *library.get("clEnqueueWriteBuffer")?,
                _library: library,
            })
        }
    }

    /// Lends `job` a plain buffer.
    fn with_buffer(&self, len: usize, job: impl FnOnce(Handle) -> Outcome<()>) -> Outcome<()> {
        let mut code = 0;
        // SAFETY: writes one code.
        let buffer = unsafe { (self.create)(self.context, READ_WRITE, len, null_mut(), &mut code) };
        check(code)?;
        // SAFETY: the reference is ours.
        job(buffer).and(check(unsafe { (self.release)(buffer) }))
    }

    fn finish(&self) -> Outcome<()> {
        // SAFETY: the queue is alive.
        check(unsafe { (self.finish)(self.queue) })
    }

    /// Writes four bytes and waits, which makes a lazy driver find the memory.
    fn touch(&self, buffer: Handle) -> Outcome<()> {
        // SAFETY: no buffer here is shorter than that.
        check(unsafe { (self.fill)(self.queue, buffer, &1, 4, 0, 4, 0, null(), null_mut()) })?;
        self.finish()
    }

    /// Seconds for each of `count` calls of `job`, until the queue is done. It is given a new number every time.
    fn time(&self, count: usize, mut job: impl FnMut(usize) -> Outcome<()>) -> Outcome<f64> {
        let mut seconds = Vec::new();
        for run in 0..=RUNS {
            let start = Instant::now();
            (run * count..(run + 1) * count).try_for_each(&mut job)?;
            self.finish()?;
            seconds.push(start.elapsed().as_secs_f64() / count as f64);
        }
        seconds[1..].sort_by(f64::total_cmp);
        Ok(seconds[1 + RUNS / 2])
    }
}

fn print(row: &str, ours: f64, plain: f64) {
    let micros = |seconds: f64| (seconds * 1e9).round() / 1e3;
    println!("{}", json!({ "row": row, "ebbflow_us": micros(ours), "plain_us": micros(plain) }));
}

/// Takes and frees a `cl_mem`. With `fresh`, no length comes again soon, so each needs a new sub-buffer.
fn allocate(driver: &Driver, pool: &Pool, stream: &Stream, len: usize, fresh: bool, used: bool) -> Outcome<()> {
    let (count, length) = (if used { 200 } else { 20_000 }, |turn: usize| len - if fresh { turn % 4000 } else { 0 });
    let job = |buffer: Handle| if used { driver.touch(buffer) } else { Ok(_ = black_box(buffer)) };
    let ours = driver.time(count, |turn| job(pool.alloc(length(turn) as u64, stream)?.cl_mem()?.raw()))?;
    let plain = driver.time(count, |turn| driver.with_buffer(length(turn), job))?;
    let (lengths, use_) = (if fresh { "new lengths" } else { "one length" }, if used { "used once" } else { "unused" });
    print(&format!("allocate and free {} KiB, {lengths}, {use_}", len / KIB), ours, plain);
    Ok(())
}

fn upload(driver: &Driver, pool: &Pool, stream: &Stream) -> Outcome<()> {
    let bytes = vec![7u8; 256 * MIB];
    let mut pinned = HostBuffer::from_slice(&HostPool::pinned(pool.device(), &Config::default())?, &bytes)?;
    let mut target = Buffer::zeroed(pool, bytes.len(), stream)?;
    let ours = driver.time(1, |_| Ok(target.upload(&mut pinned)?))?;
    if target.to_vec()? != bytes {
        return Err("the upload is wrong".into());
    }
    driver.with_buffer(bytes.len(), |buffer| {
        let Driver { write, queue, .. } = *driver;
        // SAFETY: the call blocks until it has read the bytes.
        let job = |_| check(unsafe { write(queue, buffer, 1, 0, bytes.len(), bytes.as_ptr(), 0, null(), null_mut()) });
        driver.time(1, job).map(|plain| print("upload 256 MiB, pinned beside pageable", ours, plain))
    })
}

fn copy_many(driver: &Driver, pool: &Pool, stream: &Stream) -> Outcome<()> {
    const COUNT: usize = 20_000;
    const LEN: usize = 4 * KIB;
    let bytes: Vec<u8> = (0..COUNT * LEN).map(|at| (at % 251) as u8).collect();
    let (source, target) =
        (Buffer::from_slice(pool, &bytes, stream)?, Buffer::<u8>::zeroed(pool, bytes.len(), stream)?);
    let offsets = || (0..bytes.len()).step_by(LEN);
    let copies: Vec<_> =
        offsets().map(|at| (target.address() + at as u64, source.address() + at as u64, LEN as u64)).collect();
    // SAFETY: the ranges are apart, and within two buffers of this stream.
    let ours = driver.time(1, |_| Ok(unsafe { stream.copy_many(&copies) }?))?;
    if target.to_vec()? != bytes {
        return Err("the copies are wrong".into());
    }
    let (Driver { copy, queue, .. }, from, to) = (driver, source.cl_mem()?, target.cl_mem()?);
    // SAFETY: as above.
    let one = |at| check(unsafe { copy(*queue, from.raw(), to.raw(), at, at, LEN, 0, null(), null_mut()) });
    print("20,000 copies of 4 KiB", ours, driver.time(1, |_| offsets().try_for_each(one))?);
    Ok(())
}

fn main() -> Outcome<()> {
    let device = Device::opencl(0)?;
    let (pool, stream) = (Pool::new(&device)?, device.create_stream()?);
    let driver = Driver::load(&stream)?;
    println!("{}", json!({ "device": device.info().model }));
    for used in [false, true] {
        for (len, fresh) in [(4 * KIB, false), (MIB, false), (64 * MIB, false), (MIB, true)] {
            allocate(&driver, &pool, &stream, len, fresh, used)?;
        }
    }
    upload(&driver, &pool, &stream)?;
    copy_many(&driver, &pool, &stream)
}
