//! Replaces `dlsym`, for programs that load the driver themselves.

use crate::driver::{self, cached};
use crate::hooks;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;

/// The first version of `dlsym` on this processor, which every later glibc still has.
const VERSION: &CStr = if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };
/// Only ebbflow's own libraries define one of these.
const OUR_MARKS: [&CStr; 2] = [c"ebbflow_bridge", c"cnmemInit"];

/// It allocates nothing, since replacements of `malloc` call `dlsym` as they start.
fn real_dlsym() -> *mut c_void {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    // SAFETY: both names end in zero.
    cached(&REAL, || unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), VERSION.as_ptr()) })
}

/// # Safety
/// As for `dlsym`.
unsafe fn look_up(library: *mut c_void, name: *const c_char) -> *mut c_void {
    type Dlsym = Option<unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void>;
    // SAFETY: that is its signature.
    unsafe { std::mem::transmute::<*mut c_void, Dlsym>(real_dlsym()).map_or(null_mut(), |real| real(library, name)) }
}

/// Leaves no error of ours for the program's next `dlerror`.
fn quietly(result: *mut c_void) -> *mut c_void {
    // SAFETY: takes nothing, and the message is not read.
    unsafe { libc::dlerror() };
    result
}

/// A handle that keeps the library loaded, or null if it is not.
pub fn if_loaded(name: &CStr) -> *mut c_void {
    // SAFETY: it loads nothing, so no initialiser runs.
    quietly(unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })
}

/// `library` is what [`if_loaded`] gave.
pub fn find(library: *mut c_void, name: &CStr) -> *mut c_void {
    // SAFETY: the handle is open.
    if library.is_null() { library } else { quietly(unsafe { look_up(library, name.as_ptr()) }) }
}

fn object_at(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: zeros are valid for the structure, and the address is not read.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null()).then_some(found)
    }
}

/// Whether the code at `caller` is ebbflow's, which must reach the driver itself.
fn is_ours(caller: *const c_void) -> bool {
    let Some(object) = object_at(caller) else { return false };
    // SAFETY: the name lasts as long as the object, whose code is running.
    let library = if_loaded(unsafe { CStr::from_ptr(object.dli_fname) });
    let defines = |mark| object_at(find(library, mark)).is_some_and(|owner| owner.dli_fbase == object.dli_fbase);
    let is_ours = OUR_MARKS.into_iter().any(defines);
    if !library.is_null() {
        // SAFETY: it was opened above.
        unsafe { libc::dlclose(library) };
    }
    is_ours
}

unsafe extern "C" fn look_up_hooked(library: *mut c_void, name: *const c_char) -> *mut c_void {
    // SAFETY: these are the arguments of `dlsym`.
    let (text, look_up) = unsafe { (CStr::from_ptr(name), |library| look_up(library, name)) };
    let real = driver::address_of(text);
    // Our exports must not pass for a driver that is not there.
    let found = look_up(if library == libc::RTLD_DEFAULT { libc::RTLD_NEXT } else { library });
    hooks::named(text).filter(|_| !found.is_null() && found == real).map_or(found, |hook| hook.address)
}

/// The function that answers this call of `dlsym`.
unsafe extern "C" fn choose(library: *mut c_void, name: *const c_char, caller: *const c_void) -> *const c_void {
    // SAFETY: it is the argument of `dlsym`.
    let hook = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }).and_then(hooks::named);
    let is_hooked = hook.is_some_and(|hook| match library {
        libc::RTLD_NEXT => false,
        libc::RTLD_DEFAULT => driver::address_of(hook.name).is_null(),
        _ => !is_ours(caller),
    });
    if is_hooked { look_up_hooked as *const c_void } else { real_dlsym() }
}

/// It jumps, and does not call, because the real one goes by its return address for `RTLD_NEXT` and `RTLD_DEFAULT`.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "mov rdx, [rsp]",
        "push rdi",
        "push rsi",
        "push rdx",
        "call {choose}",
        "pop rdx",
        "pop rsi",
        "pop rdi",
        "jmp rax",
        choose = sym choose,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x0, x1, [sp, #-32]!",
        "str x30, [sp, #16]",
        "mov x2, x30",
        "bl {choose}",
        "mov x16, x0",
        "ldr x30, [sp, #16]",
        "ldp x0, x1, [sp], #32",
        "br x16",
        choose = sym choose,
    );
}
