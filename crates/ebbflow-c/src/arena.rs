//! Arenas, through which graph captures are announced.

use crate::arguments::RawStream;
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

#[unsafe(no_mangle)]
extern "C" fn ebbflow_arena_create(pool: Handle<Pool>, arena: Out<Handle<Arena>>) -> Status {
    give(arena, || {
        let pool = pool.share()?;
        Ok(Handle::new(Arena { capture: Mutex::default(), core: pool.core.arena()?, pool }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_arena_begin_capture(arena: Handle<Arena>, stream: RawStream) -> Status {
    run(|| {
        let arena = arena.get()?;
        let mut capture = lock(&arena.capture);
        if capture.is_some() {
            return Err(invalid("the arena's last capture has not been ended"));
        }
        let stream = arena.pool.streams.get(stream);
        *capture = Some((arena.core.begin_capture(Some(&stream))?, stream));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_arena_end_capture(arena: Handle<Arena>) -> Status {
    run(|| lock(&arena.get()?.capture).take().map(drop).ok_or_else(|| invalid("the arena has no capture to end")))
}

#[unsafe(no_mangle)]
extern "C" fn ebbflow_arena_destroy(arena: Handle<Arena>) {
    arena.release();
}
