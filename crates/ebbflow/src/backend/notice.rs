//! Tells the user what they must know even if their program asks nothing.

use std::io::Write;

/// Prints a line. Unlike `eprintln!`, it does not panic if nobody is listening.
pub(crate) fn warn(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("ebbflow: {message}\n").as_bytes());
}
