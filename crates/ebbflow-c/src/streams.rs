//! Registering streams, and calls on them.

use crate::arguments::{Pointer, RawStream};
use crate::exported::{apply, exported};
use crate::handle::Handle;
use crate::pool::Pool;
use crate::status::{Out, Status, give, invalid, run};
use std::ffi::c_void;

#[apply(exported)]
extern "C" fn ebbflow_stream_register(pool: Handle<Pool>, stream: RawStream) -> Status {
    // SAFETY: the header asks the same of the caller.
    run(|| unsafe { pool.get()?.raw.register(stream.0) })
}

#[apply(exported)]
extern "C" fn ebbflow_stream_create(pool: Handle<Pool>, stream: Out<RawStream>) -> Status {
    give(stream, || pool.get()?.raw.create_stream().map(RawStream))
}

#[apply(exported)]
extern "C" fn ebbflow_stream_unregister(pool: Handle<Pool>, stream: RawStream) -> Status {
    // SAFETY: the header asks the same of the caller.
    run(|| unsafe { pool.get()?.raw.unregister(stream.0) })
}

#[apply(exported)]
extern "C" fn ebbflow_stream_synchronize(pool: Handle<Pool>, stream: RawStream) -> Status {
    run(|| pool.get()?.stream(stream).synchronize())
}

type Job = Option<extern "C" fn(*mut c_void)>;

#[apply(exported)]
extern "C" fn ebbflow_stream_run_on_host(pool: Handle<Pool>, stream: RawStream, job: Job, data: Pointer) -> Status {
    run(|| {
        let job = job.ok_or_else(|| invalid("the job is null"))?;
        pool.get()?.stream(stream).run_on_host(move || job(data.on_host()))
    })
}
