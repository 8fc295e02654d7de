//! Calls into the stand-in.

use libloading::Library;
use std::sync::LazyLock;

pub static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let folder = std::env::var("EBBFLOW_STANDIN").expect("run this through scripts/test-standin");
    // SAFETY: the stand-in has no initialisers.
    unsafe { Library::new(format!("{folder}/libcuda.so.1")) }.unwrap()
});

/// Calls a function whose parameters are all integers or pointers, and gives its code.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {{
        let arguments = [$($argument as u64),*];
        // SAFETY: each such parameter is passed in a whole register or stack slot, and the tests pass valid pointers.
        unsafe { $crate::driver::call_with(stringify!($name), &arguments) }
    }};
}
pub(crate) use call;

/// Calls a function that must succeed, and gives what it wrote to its first parameter.
macro_rules! make {
    ($name:ident($($argument:expr),*)) => {{
        let mut made = 0u64;
        assert_eq!($crate::driver::call!($name(&raw mut made $(, $argument)*)), 0, stringify!($name));
        made
    }};
}
pub(crate) use make;

/// # Safety
/// The arguments must suit the function.
pub unsafe fn call_with(name: &str, arguments: &[u64]) -> i32 {
    let [a, b, c, d, e] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: passed on to the caller. The C convention lets a function ignore further arguments.
    unsafe { LIBRARY.get::<unsafe extern "C" fn(u64, u64, u64, u64, u64) -> i32>(name).unwrap()(a, b, c, d, e) }
}

/// Makes the first device's primary context current.
pub fn open() -> u64 {
    assert_eq!(call!(cuInit(0)), 0);
    let context = make!(cuDevicePrimaryCtxRetain(0));
    assert_eq!(call!(cuCtxSetCurrent(context)), 0);
    context
}

/// Memory, addresses, pinned memory, pages, mappings, streams and events; then modules.
pub fn usage() -> ([u64; 7], u64) {
    let mut usage = [0u64; 9];
    call!(ebbflow_standin_usage(&raw mut usage));
    let [held @ .., modules, _calls] = usage;
    (held, modules)
}

pub fn take_faults() -> i32 {
    call!(ebbflow_standin_take_faults())
}

/// Runs `body` in a process of its own, and gives that process's output. `test` is the calling test's full name.
pub fn in_own_process(test: &str, settings: &[(&str, &str)], body: impl FnOnce()) -> std::process::Output {
    const CHILD: &str = "EBBFLOW_TEST_CHILD";
    if std::env::var_os(CHILD).is_some() {
        body();
        std::process::exit(0);
    }
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command
        .args([test, "--exact", "--ignored", "--nocapture"])
        .env(CHILD, "1")
        .envs(settings.iter().copied())
        .output()
        .unwrap()
}
