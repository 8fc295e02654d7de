//! Makes every copy of the library in a process act as the first.
//!
//! The loader shares one copy among all that ask for it by name. It loads another for a caller that gives a path, and
//! a static one is always another. Those pass each call on, unless the first is of another build.

use crate::bridge::TABLE;
use ebbflow_bridge::Loaded;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, AtomicU8, Ordering::Relaxed};

pub use macro_rules_attribute::apply;

const UNKNOWN: u8 = 0;
const SERVES: u8 = 1;
const PASSES_ON: u8 = 2;

/// Settled by the first call, since handles from one copy mean nothing to another.
static ROLE: AtomicU8 = AtomicU8::new(UNKNOWN);

#[inline(always)]
pub fn is_known_to_serve() -> bool {
    ROLE.load(Relaxed) == SERVES
}

/// The first copy's function of this name, which `known` remembers, unless this copy serves its calls itself.
#[cold]
pub fn first_copys(name: &str, known: &AtomicPtr<c_void>) -> Option<*mut c_void> {
    if ROLE.load(Relaxed) == UNKNOWN {
        let is_later = Loaded::first().and_then(Loaded::table).is_some_and(|first| !std::ptr::eq(first, &TABLE));
        let _ = ROLE.compare_exchange(UNKNOWN, if is_later { PASSES_ON } else { SERVES }, Relaxed, Relaxed);
    }
    if !is_known_to_serve() && known.load(Relaxed).is_null() {
        // The same build has the same header, and so has the function.
        known.store(Loaded::first()?.function(CStr::from_bytes_with_nul(name.as_bytes()).ok()?)?.as_ptr(), Relaxed);
    }
    Some(known.load(Relaxed)).filter(|function| !function.is_null())
}

/// Exports a function of the header.
macro_rules! exported {
    (unsafe extern "C" fn $($rest:tt)*) => { $crate::exported::exported!([unsafe] $($rest)*); };
    (extern "C" fn $($rest:tt)*) => { $crate::exported::exported!([] $($rest)*); };
    ([$($unsafe:tt)?] $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block) => {
        #[unsafe(no_mangle)]
        $($unsafe)? extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            use std::sync::atomic::AtomicPtr;
            static KNOWN: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
            if !$crate::exported::is_known_to_serve()
                && let Some(first) = $crate::exported::first_copys(concat!(stringify!($name), "\0"), &KNOWN)
            {
                type Function = unsafe extern "C" fn($($type),*) $(-> $result)?;
                // SAFETY: it is this same function, in a copy of the same build.
                return unsafe { std::mem::transmute::<*mut std::ffi::c_void, Function>(first)($($argument),*) };
            }
            $body
        }
    };
}
pub(crate) use exported;
