//! Gives the library the name that programs linked with CNMeM look for, and keeps its handlers loaded.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    println!("cargo:rustc-cdylib-link-arg=-Wl,-soname,libcnmem.so.1,-z,nodelete");
}
