//! OpenCL's handles, coming in and going out.

use crate::arguments::{Pointer, Text};
use crate::handle::Handle;
use crate::pool::Pool;
use crate::status::{Out, Status, cleared, give, invalid};
use crate::synced::Guard;
use ebbflow::{Device, Error};

fn misplaced(offset: u64) -> Error {
    invalid(format!("the range starts {offset} bytes past where a cl_mem can"))
}

#[unsafe(no_mangle)]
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

#[unsafe(no_mangle)]
extern "C" fn ebbflow_pool_cl_context(pool: Handle<Pool>, context: Out<Pointer>, device: Out<Pointer>) -> Status {
    let id = cleared(device);
    give(context, || {
        let (device, id) = (pool.get()?.core.device(), id?);
        let context = device.cl_context()?;
        *id = Pointer(device.cl_device_id()?.expose_provenance());
        Ok(Pointer(context.expose_provenance()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_cl_mem(pool: Handle<Pool>, pointer: Pointer, bytes: usize, mem: Out<Pointer>) -> Status {
    give(mem, || match pool.get()?.core.device().cl_mem_at(pointer.address(), bytes as u64)? {
        (mem, 0) => Ok(Pointer(mem.into_raw()?.expose_provenance())),
        (_, offset) => Err(misplaced(offset)),
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_guard_cl_mem(guard: Handle<Guard>, mem: Out<Pointer>, offset: Out<usize>) -> Status {
    let offset = offset.map(|offset| offset.write(0));
    give(mem, || {
        let Guard::Device { guard: Some(guard), cl_mem, .. } = guard.get()? else {
            return Err(invalid("a host guard has no cl_mem"));
        };
        let found = guard.stream().device().cl_mem_at(guard.address(), guard.len() as u64)?;
        let (mem, start) = cl_mem.get_or_init(|| found);
        match offset {
            Some(offset) => *offset = *start as usize,
            None if *start != 0 => return Err(misplaced(*start)),
            None => {}
        }
        Ok(Pointer(mem.raw().expose_provenance()))
    })
}
