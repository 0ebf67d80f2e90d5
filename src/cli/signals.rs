//! Signal handling (Ctrl-C, SIGTERM, SIGHUP), so that an interrupted command can clean up.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

/// A flag that Ctrl-C, a request to terminate, or a hang-up sets. A second Ctrl-C or request ends
/// the process at once. Signals that it was started to ignore, as by `nohup`, stay ignored.
pub fn interruption() -> io::Result<Arc<AtomicBool>> {
    let is_interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal)) {
        flag::register_conditional_shutdown(signal, 1, is_interrupted.clone())?;
        flag::register(signal, is_interrupted.clone())?;
    }
    #[cfg(unix)]
    if !is_ignored(libc::SIGHUP) {
        flag::register(libc::SIGHUP, is_interrupted.clone())?;
    }
    Ok(is_interrupted)
}

#[cfg(unix)]
#[expect(unsafe_code, reason = "no crate tells how a signal is handled without changing that")]
fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and given no new action, the call only fills it in.
    let current = unsafe {
        let mut current: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut current);
        current
    };
    current.sa_sigaction == libc::SIG_IGN
}

#[cfg(not(unix))]
fn is_ignored(_: c_int) -> bool {
    false
}
