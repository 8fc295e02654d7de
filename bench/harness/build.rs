//! Lets the soak count the driver calls that ebbflow makes: see its `census.rs`.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-bin=ebbflow-soak=-Wl,--wrap=dlsym");
}
