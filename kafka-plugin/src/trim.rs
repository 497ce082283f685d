//! Gives freed memory back to the system.
//!
//! glibc keeps an arena for each thread, and an arena keeps what it once held. Downloads move
//! between segue's threads, so in time each arena would grow towards the whole budget. Other C
//! libraries have no such arenas, and nothing is done there.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static ACTIVE: AtomicBool = AtomicBool::new(false);

/// Asks for a trim soon. An idle broker gets none.
pub(crate) fn note_activity() {
    ACTIVE.store(true, Relaxed);
}

/// Starts the thread that trims. It never ends, which is safe as the library is never unloaded.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub(crate) fn start() -> io::Result<()> {
    use std::thread;
    use std::time::Duration;

    /// About the time in which a fast reader turns the default budget over.
    const INTERVAL: Duration = Duration::from_secs(2);

    // SAFETY: this is glibc's signature. It is thread-safe and touches only free memory.
    unsafe extern "C" {
        safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
    }

    fn trim_forever() {
        loop {
            thread::sleep(INTERVAL);
            if ACTIVE.swap(false, Relaxed) {
                malloc_trim(0);
            }
        }
    }

    thread::Builder::new()
        .name("segue-trim".to_owned())
        .spawn(trim_forever)
        .map(drop)
}

#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub(crate) fn start() -> io::Result<()> {
    Ok(())
}
