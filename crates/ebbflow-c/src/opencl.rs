//! OpenCL's handles, coming in and going out.

use crate::arguments::{Pointer, Text};
use crate::exported::{apply, exported};
use crate::handle::Handle;
use crate::lock;
use crate::pool::Pool;
use crate::status::{Out, Status, cleared, give, invalid};
use crate::synced::Guard;
use ebbflow::Device;
use ebbflow::opencl::ClMem;

#[apply(exported)]
unsafe extern "C" fn ebbflow_pool_create_opencl(
    context: Pointer,
    device: Pointer,
    settings: Text,
    pool: Out<Handle<Pool>>,
) -> Status {
    give(pool, || {
        // SAFETY: the caller passes valid handles or null.
        let device = unsafe { Device::opencl_in(context.on_host(), device.on_host()) }?;
        Pool::new(&device, &settings.read()).map(Handle::new)
    })
}

#[apply(exported)]
extern "C" fn ebbflow_pool_cl_context(pool: Handle<Pool>, context: Out<Pointer>, device: Out<Pointer>) -> Status {
    let id = cleared(device);
    give(context, || {
        let (device, id) = (pool.get()?.core().device(), id?);
        let context = device.cl_context()?;
        *id = Pointer(device.cl_device_id()?.expose_provenance());
        Ok(Pointer(context.expose_provenance()))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_cl_mem(
    pool: Handle<Pool>,
    pointer: Pointer,
    bytes: usize,
    mem: Out<Pointer>,
    offset: Out<usize>,
) -> Status {
    let offset = cleared(offset);
    give(mem, || {
        let (offset, (mem, start)) = (offset?, pool.get()?.core().device().cl_mem_at(pointer.address(), bytes as u64)?);
        let mem = mem.into_raw()?;
        *offset = start as usize;
        Ok(Pointer(mem.expose_provenance()))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_guard_cl_mem(guard: Handle<Guard>, mem: Out<Pointer>, offset: Out<usize>) -> Status {
    let offset = offset.map(|offset| offset.write(0));
    give(mem, || {
        let Guard::Device { guard: Some(guard), cl_mems, .. } = guard.get()? else {
            return Err(invalid("a host guard has no cl_mem"));
        };
        let mem = match offset {
            Some(offset) => {
                let (mem, start) = guard.cl_mem_with_offset()?;
                *offset = start as usize;
                mem
            }
            None => guard.cl_mem()?,
        };
        let (raw, mut kept) = (mem.raw(), lock(cl_mems));
        if kept.iter().all(|kept| kept.raw() != raw) {
            // SAFETY: only the lifetime changes, and the guard drops these before it ends.
            kept.push(unsafe { std::mem::transmute::<ClMem<'_>, ClMem<'static>>(mem) });
        }
        Ok(Pointer(raw.expose_provenance()))
    })
}
