//! Arenas, through which graph captures are announced.

use crate::arguments::RawStream;
use crate::exported::{apply, exported};
use crate::handle::{Handle, Shared};
use crate::lock;
use crate::pool::Pool;
use crate::status::{Out, Status, give, invalid, run};
use ebbflow::{Capture, Stream};
use std::sync::{Arc, Mutex};

struct Arena {
    capture: Mutex<Option<(Capture, Arc<Stream>)>>,
    core: ebbflow::Arena,
    pool: Shared<Pool>,
}

#[apply(exported)]
extern "C" fn ebbflow_arena_create(pool: Handle<Pool>, arena: Out<Handle<Arena>>) -> Status {
    give(arena, || {
        let pool = pool.share()?;
        Ok(Handle::new(Arena { capture: Mutex::default(), core: pool.core().arena()?, pool }))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_arena_begin_capture(arena: Handle<Arena>, stream: RawStream) -> Status {
    run(|| {
        let arena = arena.get()?;
        let under_way = || invalid("the arena's last capture has not been ended");
        if lock(&arena.capture).is_some() {
            return Err(under_way());
        }
        let stream = arena.pool.stream(stream);
        arena.pool.raw.for_allocating()?;
        let (new, mut capture) = ((arena.core.begin_capture(Some(&stream))?, stream), lock(&arena.capture));
        if capture.is_none() {
            *capture = Some(new);
            return Ok(());
        }
        drop(capture);
        Err(under_way())
    })
}

#[apply(exported)]
extern "C" fn ebbflow_arena_end_capture(arena: Handle<Arena>) -> Status {
    run(|| {
        let capture = lock(&arena.get()?.capture).take();
        capture.map(drop).ok_or_else(|| invalid("the arena has no capture to end"))
    })
}

#[apply(exported)]
extern "C" fn ebbflow_arena_destroy(arena: Handle<Arena>) {
    arena.release();
}
