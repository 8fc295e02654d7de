//! Makes a library that can enter any process.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    // A hook's address must be our own, even where another library exports the same name.
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libebbflow_preload.so,-z,nodelete,-Bsymbolic-functions");
    // Loading the system's libgcc_s would keep a program from loading the newer one that it ships with.
    println!("cargo:rustc-link-lib=static:-bundle,+whole-archive=gcc_eh");
}
