//! Scratch memory.

use crate::arguments::{Pointer, RawStream};
use crate::exported::{apply, exported};
use crate::handle::{Handle, Shared};
use crate::lock;
use crate::pool::Pool;
use crate::status::{Out, Status, give, run};
use ebbflow::Stream;
use std::sync::{Arc, Mutex};

struct Workspace {
    core: Mutex<ebbflow::Workspace>,
    /// Keeps a registered stream from being unregistered.
    _stream: Arc<Stream>,
    pool: Shared<Pool>,
}

#[apply(exported)]
extern "C" fn ebbflow_workspace_create(
    pool: Handle<Pool>,
    stream: RawStream,
    workspace: Out<Handle<Workspace>>,
) -> Status {
    give(workspace, || {
        let pool = pool.share()?;
        let stream = pool.stream(stream);
        let core = Mutex::new(ebbflow::Workspace::new(pool.core(), &stream)?);
        Ok(Handle::new(Workspace { core, _stream: stream, pool }))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_workspace_reserve(workspace: Handle<Workspace>, bytes: usize, pointer: Out<Pointer>) -> Status {
    give(pointer, || {
        let workspace = workspace.get()?;
        workspace.pool.raw.for_allocating()?;
        lock(&workspace.core).reserve(bytes as u64).map(Pointer::at)
    })
}

#[apply(exported)]
extern "C" fn ebbflow_workspace_size(workspace: Handle<Workspace>, bytes: Out<usize>) -> Status {
    give(bytes, || Ok(lock(&workspace.get()?.core).len() as usize))
}

#[apply(exported)]
extern "C" fn ebbflow_workspace_available(workspace: Handle<Workspace>, bytes: Out<u64>) -> Status {
    give(bytes, || lock(&workspace.get()?.core).available_bytes())
}

#[apply(exported)]
extern "C" fn ebbflow_workspace_clear(workspace: Handle<Workspace>) -> Status {
    run(|| workspace.get().map(|workspace| lock(&workspace.core).release()))
}

#[apply(exported)]
extern "C" fn ebbflow_workspace_destroy(workspace: Handle<Workspace>) {
    workspace.release();
}
