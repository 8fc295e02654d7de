//! Finds the copy of libebbflow that a process uses: the first that it loaded.

use crate::{BUILD, Table};
use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr::NonNull;

/// Every shared copy answers to this, whatever its file is called.
const SONAME: &str = concat!("libebbflow.so.", env!("CARGO_PKG_VERSION_MAJOR"));

/// A copy of libebbflow, which is never unloaded.
#[derive(Clone, Copy)]
pub struct Loaded(NonNull<c_void>);

impl Loaded {
    fn open(path: &Path, flags: i32) -> Result<Self, String> {
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|error| error.to_string())?;
        // SAFETY: libebbflow has no initialisers, and the loader's message lasts until the thread's next such call.
        unsafe {
            NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_NOW | flags)).map(Self).ok_or_else(|| {
                let message = NonNull::new(libc::dlerror());
                message.map(|text| CStr::from_ptr(text.as_ptr()).to_string_lossy().into_owned()).unwrap_or_default()
            })
        }
    }

    /// The first shared copy in the process, if there is any.
    pub fn first() -> Option<Self> {
        Self::open(SONAME.as_ref(), libc::RTLD_NOLOAD).ok()
    }

    /// The address of one of its functions.
    pub fn function(self, name: &CStr) -> Option<NonNull<c_void>> {
        // SAFETY: the handle is never closed.
        NonNull::new(unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) })
    }

    /// Its table, unless it is of another [`BUILD`].
    pub fn table(self) -> Option<&'static Table> {
        type Entry = extern "C" fn(u64) -> Option<&'static Table>;
        // SAFETY: that is its signature in every version, and it gives only a table of this build.
        unsafe { std::mem::transmute::<NonNull<c_void>, Entry>(self.function(c"ebbflow_bridge")?)(BUILD) }
    }
}

/// What [`connect`] found.
#[non_exhaustive]
pub struct Connection {
    /// The calls into libebbflow.
    pub table: &'static Table,
    /// Whether the process had loaded another build first, which has pools of its own.
    pub is_second: bool,
}

/// Connects to the first libebbflow in the process. If there is none of this build, it loads the one in `folder`,
/// which is relative to the calling shared object's own.
pub fn connect(folder: &str) -> Result<Connection, String> {
    let first = Loaded::first();
    if let Some(table) = first.and_then(Loaded::table) {
        return Ok(Connection { table, is_second: false });
    }
    let path = own_file().ok_or("this library cannot find its own file")?.with_file_name(folder).join(SONAME);
    let own = Loaded::open(&path, 0)?.table().ok_or_else(|| format!("{} is of another build", path.display()))?;
    // Another thread may have loaded a copy meanwhile.
    let shared = Loaded::first().and_then(Loaded::table);
    Ok(Connection { table: shared.unwrap_or(own), is_second: shared.is_none() })
}

fn own_file() -> Option<PathBuf> {
    // SAFETY: zeros are valid for the structure, and the name that is written to it lasts as long as this library.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(own_file as *const c_void, &mut found) != 0 && !found.dli_fname.is_null();
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
