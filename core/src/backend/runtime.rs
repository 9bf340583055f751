use std::{fmt, io, os::fd::BorrowedFd, sync::Arc, task::Waker, time::Duration};

use tokio::{runtime::Handle, time::Sleep};

use super::{Interest, Pool, share::Sharing};
use crate::{ErrorKind, Result};

/// A context's threads and pools, which its back ends share.
#[derive(Clone)]
pub struct Runtime(Arc<Parts>);

struct Parts {
    tokio: Handle,
    reactor: Arc<dyn Reactor>,
    staging: Pool,
    cores: usize,
    sharing: Sharing,
}

/// Watches descriptors. The engine implements it.
#[doc(hidden)]
pub trait Reactor: Send + Sync + 'static {
    /// Starts to watch `fd`. The watch must be dropped before the descriptor is closed.
    fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<Box<dyn Watch>>;
}

/// Readiness of one descriptor, reported only on request. Unlike tokio's, it wakes no thread while
/// a caller is polling the descriptor itself.
pub trait Watch: Send + Sync + 'static {
    /// Wakes `waker` once, when the descriptor is ready or has failed: at once if it already is.
    /// It replaces any earlier request.
    fn wake_when(&self, interest: Interest, waker: &Waker);
}

impl Runtime {
    /// Puts a runtime together. The engine does this.
    #[doc(hidden)]
    pub fn new(tokio: Handle, reactor: Arc<dyn Reactor>, staging: Pool) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self(Arc::new(Parts { tokio, reactor, staging, cores, sharing: Sharing::new(cores) }))
    }

    /// The context's own multi-threaded tokio runtime, with timers and I/O.
    pub fn tokio(&self) -> &Handle {
        &self.0.tokio
    }

    /// Starts to watch `fd`. The watch must be dropped before the descriptor is closed.
    pub fn watch(&self, fd: BorrowedFd<'_>) -> io::Result<Box<dyn Watch>> {
        self.0.reactor.watch(fd)
    }

    /// The pool of host staging chunks.
    pub fn staging(&self) -> &Pool {
        &self.0.staging
    }

    /// How many cores the process may use.
    pub fn cores(&self) -> usize {
        self.0.cores
    }

    pub(super) fn sharing(&self) -> &Sharing {
        &self.0.sharing
    }

    /// A timer that any executor can poll.
    pub fn sleep(&self, duration: Duration) -> Sleep {
        let _inside = self.0.tokio.enter();
        tokio::time::sleep(duration)
    }

    /// Starts `work` on a thread that may block. It runs to its end even if the future is dropped.
    pub fn unblock<T, F>(&self, work: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> Result<T> + Send + 'static,
    {
        unblock(&self.0.tokio, work)
    }
}

pub(super) fn unblock<T, F>(tokio: &Handle, work: F) -> impl Future<Output = Result<T>> + use<T, F>
where
    T: Send + 'static,
    F: FnOnce() -> Result<T> + Send + 'static,
{
    let task = tokio.spawn_blocking(work);
    async { task.await.map_err(|error| ErrorKind::Aborted.because(error))? }
}

impl fmt::Debug for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Runtime").field("cores", &self.0.cores).finish_non_exhaustive()
    }
}
