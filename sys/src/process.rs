//! Processes on this host.

use std::{
    io::{self, IoSliceMut},
    os::fd::OwnedFd,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, pidfd_open},
};

/// The most runs that either side of one [`read_memory`] may have: the kernel's `IOV_MAX`.
pub const MAX_RUNS: usize = 1024;

/// Copies another process's `runs` (address and length) into `buffers`, and says how many bytes it
/// copied. That falls short at an unmapped address, and past 2 GiB.
pub fn read_memory(
    pid: u32,
    runs: &[(usize, usize)],
    buffers: &mut [IoSliceMut<'_>],
) -> io::Result<usize> {
    let vector =
        |&(address, iov_len): &(usize, usize)| libc::iovec { iov_base: address as _, iov_len };
    let remote: Vec<_> = runs.iter().map(vector).collect();
    let local = buffers.as_mut_ptr().cast::<libc::iovec>();
    // SAFETY: `IoSliceMut` has the layout of `iovec`, and the kernel checks the remote addresses.
    let count = unsafe {
        libc::process_vm_readv(
            pid as _,
            local,
            buffers.len() as _,
            remote.as_ptr(),
            remote.len() as _,
            0,
        )
    };
    usize::try_from(count).map_err(|_| io::Error::last_os_error())
}

/// One particular process, even after its id has been given to another.
#[derive(Debug)]
pub struct Process(OwnedFd);

impl Process {
    /// Opens the process that has this id now. It needs Linux 5.3.
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = Pid::from_raw(pid as i32).ok_or(io::ErrorKind::NotFound)?;
        Ok(Self(pidfd_open(pid, PidfdFlags::empty())?))
    }

    /// Whether it still runs.
    pub fn is_alive(&self) -> bool {
        let now = Timespec::default();
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&now)))
            == Ok(0)
    }
}

/// The time for which this process's threads have run.
pub fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // rustix's clock would look for the vDSO itself, which crashes under Valgrind.
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
