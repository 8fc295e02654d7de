//! The feature leaves cudarc's link mode and CUDA version to the application.

use std::process::Command;

#[test]
fn only_a_fallback_link_mode_and_no_version_is_turned_on() {
    let arguments = "tree --locked -p ebbflow --features cudarc -e normal -i cudarc --depth 0 --format {f}";
    let output = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).trim(), "driver,fallback-dynamic-loading,std", "{output:?}");
}
