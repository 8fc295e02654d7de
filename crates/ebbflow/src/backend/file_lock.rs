//! Keeps two writers from one file.

/// Tries to lock `file` until it is closed. Where files cannot be locked, it counts as free.
pub(crate) fn is_locked_elsewhere(file: &std::fs::File) -> bool {
    #[cfg(unix)]
    // SAFETY: the descriptor is open.
    let failed = unsafe { libc::flock(std::os::fd::AsRawFd::as_raw_fd(file), libc::LOCK_EX | libc::LOCK_NB) } != 0;
    #[cfg(not(unix))]
    let (failed, _) = (false, file);
    failed && std::io::Error::last_os_error().kind() == std::io::ErrorKind::WouldBlock
}
