//! Names the shared library, and keeps it loaded, since it leaves threads and handlers behind.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libebbflow.so.{},-z,nodelete", env!("CARGO_PKG_VERSION_MAJOR"));
}
