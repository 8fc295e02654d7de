//! Tags, sleep and wake.

use crate::arguments::Text;
use crate::exported::{apply, exported};
use crate::handle::Handle;
use crate::pool::Pool;
use crate::status::{Out, Status, give, invalid, run};
use ebbflow::Contents;
use ebbflow::runtime::TagScope;
use std::ffi::c_int;

#[apply(exported)]
extern "C" fn ebbflow_tag_begin(name: Text, contents: c_int, scope: Out<Handle<TagScope>>) -> Status {
    give(scope, || {
        let contents = match contents {
            0 => Contents::Keep,
            1 => Contents::Discard,
            _ => return Err(invalid(format!("the contents {contents} are not EBBFLOW_KEEP or EBBFLOW_DISCARD"))),
        };
        TagScope::new(&name.get().ok_or_else(|| invalid("the tag's name is null"))?, Some(contents)).map(Handle::new)
    })
}

#[apply(exported)]
extern "C" fn ebbflow_tag_end(scope: Handle<TagScope>) {
    scope.release();
}

#[apply(exported)]
unsafe extern "C" fn ebbflow_pool_sleep(pool: Handle<Pool>, tag: Text) -> Status {
    // SAFETY: the header asks the same of the caller.
    run(|| unsafe { pool.get()?.raw.sleep(tag.get().as_deref().as_slice()) })
}

#[apply(exported)]
extern "C" fn ebbflow_pool_wake(pool: Handle<Pool>, tag: Text) -> Status {
    run(|| pool.get()?.raw.wake(tag.get().as_deref().as_slice()))
}
