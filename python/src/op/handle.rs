//! An operation as Python holds it.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
    task::Poll,
    time::{Duration, Instant},
};

use futures_util::FutureExt;
use pyo3::{prelude::*, sync::MutexExt};
use tensorduct::{Device, ErrorKind, Parker};

use super::{
    background::Background,
    bell::Bell,
    control::{Control, Key},
    outcome::{Giving, Outcome},
    state::{Effect, Event, Kind, State},
    task::Task,
    timeout::{FOREVER, duration},
};
use crate::{
    error::{Fallible, invalid},
    keep::{detached, with_gil},
    process::Process,
    tensor::{GPU, Streams},
};

/// How long a send waits before it logs a hint.
pub const HINT_AFTER: Duration = Duration::from_secs(10);
/// How often a waiting thread looks for Ctrl-C: at once to a person, and no load to a core.
const SIGNAL_PERIOD: Duration = Duration::from_millis(100);

/// Something that may have to wait. Nothing happens until it is run, polled, watched or started.
#[pyclass(frozen, generic, module = "tensorduct._native")]
pub struct Op {
    task: Arc<Task<Box<dyn Outcome>>>,
    kind: Kind,
    process: &'static Process,
    /// For a send, what it is called in the hint.
    send: Option<Arc<str>>,
    /// Whether `start` makes the first poll, on its caller's thread.
    begins_here: bool,
    /// The streams on which it may have left copies queued.
    streams: OnceLock<Streams>,
}

impl Op {
    pub fn new<F>(
        process: &'static Process,
        kind: Kind,
        make: impl FnOnce(Arc<Control>) -> F,
    ) -> Self
    where
        F: Future<Output: Outcome> + Send + 'static,
    {
        let control = Arc::<Control>::default();
        let work = AssertUnwindSafe(make(control.clone())).catch_unwind().map(|ended| {
            let bug = || ErrorKind::Aborted.because("tensorduct has a bug: see the panic above");
            match ended {
                Ok(outcome) => Box::new(outcome) as Box<dyn Outcome>,
                Err(_) => Box::new(Fallible::<()>::Err(bug().into())),
            }
        });
        let task = Arc::new(Task::new(control, Box::pin(work)));
        Self { task, kind, process, send: None, begins_here: false, streams: OnceLock::new() }
    }

    /// An operation that a timeout or a cancel can simply drop.
    pub fn simple<T: for<'py> IntoPyObject<'py> + Send + 'static>(
        process: &'static Process,
        name: &'static str,
        work: impl Future<Output = Fallible<T>> + Send + 'static,
    ) -> Self {
        Self::new(process, Kind::Errand, |control| async move {
            let result = control.unless(State::is_cancelled_or_expired, work).await;
            Giving(result.unwrap_or_else(|| Err(control.stopped(name, "a peer").into())).map(Some))
        })
    }

    /// Marks a send, and names its peer and lane.
    pub fn sending(mut self, label: Arc<str>, streams: Streams) -> Self {
        (self.send, self.streams) = (Some(label), streams.into());
        // A send takes its place in the lane, and its stream's, at its first poll.
        self.beginning_here(true)
    }

    pub fn beginning_here(mut self, begins_here: bool) -> Self {
        self.begins_here = begins_here;
        self
    }

    #[inline]
    fn apply(&self, event: Event) -> Effect {
        self.task.apply(event, &Background::current())
    }

    /// Comes first in whatever may hand the task over, so that a failure changes nothing.
    fn check_background(&self) -> Fallible<()> {
        self.process.check_current()?;
        Background::current().start()
    }

    /// Polls on this thread until the task has ended, or `timeout` has passed.
    fn drive(&self, py: Python<'_>, parker: &Parker, timeout: Option<f64>) -> PyResult<bool> {
        let timeout = duration(timeout)?;
        self.task.add_driver(key_of(parker), || parker.waker());
        block(py, parker, timeout, || self.task.poll(), || self.log_hint(py))
    }

    /// Makes sure that the task ends even though its waiter does not poll it.
    fn want(&self, py: Python<'_>) -> Fallible<()> {
        self.check_background()?;
        if self.task.state() != State::Wanted && !self.task.state().is_reported() {
            detached(py, || self.apply(Event::Watch));
        }
        Ok(())
    }

    /// Says whether the task has ended. If so, the caller's tensors are its own again.
    fn report(&self, py: Python<'_>) -> PyResult<bool> {
        if self.apply(Event::Report) == Effect::Release {
            // Attaching again releases what the task let go of on another thread.
            detached(py, || ());
            self.with_outcome(py, |outcome| {
                self.streams.get_or_init(|| outcome.streams());
                outcome.release(py)
            })?;
        }
        Ok(self.task.state().is_reported())
    }

    fn with_outcome<T>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut dyn Outcome) -> PyResult<T>,
    ) -> PyResult<T> {
        let _calling = self.process.enter(py)?;
        let mut outcome = self.task.outcome.lock_py_attached(py);
        let outcome = outcome.as_deref_mut().ok_or_else(|| invalid("the work has no result"))?;
        with_gil(py, || act(outcome))
    }

    /// Frees what was kept in case the result had to be made again, or given back.
    fn forget(&self, py: Python<'_>) {
        let outcome = self.task.outcome.lock_py_attached(py).take();
        with_gil(py, || drop(outcome));
    }

    /// Ends the task. No signal may end this wait: until then the user's tensors are written to.
    fn stop(&self, py: Python<'_>) {
        let parker = Parker::current();
        detached(py, || {
            self.apply(Event::Cancel);
            if !self.task.state().has_ended() {
                self.task.add_driver(key_of(&parker), || parker.waker());
                park(&parker, None, || self.task.poll());
            }
        });
    }
}

#[pymethods]
impl Op {
    /// Runs the operation to its end on this thread. Ctrl-C cancels it.
    pub fn run(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        self.process.check_current()?;
        let parker = Parker::current();
        let run = || {
            if !self.drive(py, &parker, timeout)? {
                self.expire();
                self.drive(py, &parker, None)?;
            }
            self.result(py)
        };
        run().inspect_err(|_| self.discard(py))
    }

    /// Lets the operation go on by itself.
    fn start(&self, py: Python<'_>) -> Fallible<()> {
        self.check_background()?;
        if self.begins_here {
            detached(py, || self.task.poll());
        }
        self.apply(Event::Start);
        Ok(())
    }

    /// Waits for a started operation, and says whether it has ended.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        self.check_background()?;
        let parker = Parker::current();
        let driven = self.drive(py, &parker, timeout);
        if !self.task.state().has_ended() {
            self.task.remove_driver(key_of(&parker), &Background::current());
        }
        // A Ctrl-C that came meanwhile must be raised before the caller counts as told.
        driven.and_then(|_| py.check_signals())?;
        self.report(py)
    }

    /// Says whether the operation has ended.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        self.want(py)?;
        self.report(py)
    }

    /// Says whether the operation has ended well, for a caller that has no use for its result.
    fn has_succeeded(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.done(py)? && self.task.outcome.lock_py_attached(py).iter().any(|it| it.succeeded()))
    }

    /// Says whether the operation has ended, and if not, rings `token` when it does.
    fn watch(&self, py: Python<'_>, bell: &Bell, token: u64) -> Fallible<bool> {
        self.want(py)?;
        Ok(self.task.add_watcher(bell.key(token), || bell.waker(token)))
    }

    /// Polls once, and says whether it has ended. If not, it rings `token` for the next poll.
    fn poll(&self, py: Python<'_>, bell: &Bell, token: u64) -> Fallible<bool> {
        self.process.check_current()?;
        self.task.add_driver(bell.key(token), || bell.waker(token));
        Ok(detached(py, || self.task.poll()))
    }

    /// Tells the operation that its timeout has passed. It must then be polled to its end.
    fn expire(&self) {
        self.apply(Event::Expire);
    }

    /// Ends the operation, and says whether that kept it from succeeding.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        if !self.process.is_current() || self.task.state().is_reported() {
            return Ok(false);
        }
        let succeeded = || self.with_outcome(py, |outcome| Ok(outcome.succeeded()));
        let had_failed = self.task.state().has_ended() && !succeeded()?;
        self.stop(py);
        self.report(py)?;
        Ok(!had_failed && !succeeded()?)
    }

    /// Undoes the operation as far as that can be done, because its result reached nobody.
    fn discard(&self, py: Python<'_>) {
        if !self.process.is_current() {
            return;
        }
        self.stop(py);
        detached(py, || self.apply(Event::Retract));
        // The caller is already raising something.
        let _ = self.with_outcome(py, |outcome| outcome.release(py));
        self.forget(py);
    }

    /// The result of an operation that has ended.
    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let result = self.peek(py)?;
        self.apply(Event::Take);
        Ok(result)
    }

    /// Puts torch's current streams behind the copies that a started operation has left queued.
    fn join_streams(&self, py: Python<'_>) -> PyResult<()> {
        for (device, stream) in self.streams.get().into_iter().flatten() {
            if let Device::Cuda(ordinal) = device {
                GPU.get(py, "follow")?.call1((ordinal, stream.as_raw()))?;
            }
        }
        Ok(())
    }

    /// As `result`, but a message still goes back if the operation is dropped.
    fn peek(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.with_outcome(py, |outcome| outcome.result(py))
    }

    /// Follows `peek`. It is a setter since Python runs signal handlers after each call.
    #[setter]
    fn set_is_taken(&self, py: Python<'_>, is_taken: bool) {
        if is_taken {
            self.apply(Event::Take);
            self.forget(py);
        }
    }

    fn is_send(&self) -> bool {
        self.send.is_some()
    }

    /// For a send, logs that it has been waiting for long.
    fn log_hint(&self, py: Python<'_>) -> PyResult<()> {
        let Some(label) = &self.send else { return Ok(()) };
        let _calling = self.process.enter(py)?;
        let hint = format!(
            "send to {label} has waited {} s for the peer to call recv. If both ends send first, \
             use isend, or raise the receiver's Limits(window=...)",
            HINT_AFTER.as_secs()
        );
        let logger = py.import("logging")?.call_method1("getLogger", ("tensorduct",))?;
        logger.call_method1("warning", (hint,)).map(drop)
    }
}

impl Drop for Op {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // Its locks may be held by threads that this process does not have.
            return std::mem::forget(self.task.clone());
        }
        // SAFETY: an `Op` is made with the GIL held, and is a Python object from then on.
        with_gil(unsafe { Python::assume_attached() }, || {
            self.apply(Event::Drop(self.kind));
            let outcome = self.task.outcome.lock().take();
            drop(outcome);
        });
    }
}

/// Waits until `needed` of the operations have ended, or `timeout` has passed.
#[pyfunction]
pub fn wait(py: Python<'_>, ops: Vec<Py<Op>>, needed: usize, timeout: Option<f64>) -> PyResult<()> {
    let parker = Parker::current();
    for op in &ops {
        op.get().want(py)?;
        op.get().task.add_watcher(key_of(&parker), || parker.waker());
    }
    let pending = || ops.iter().map(Py::get).filter(|op| !op.task.state().has_ended());
    let enough = || ops.len() - pending().count() >= needed;
    let hint = || pending().find(|op| op.is_send()).map_or(Ok(()), |op| op.log_hint(py));
    block(py, &parker, duration(timeout)?, enough, hint).map(drop)
}

fn key_of(parker: &Parker) -> Key {
    (parker.key(), 0)
}

/// Calls `ready` now and after each wake-up, until it says yes or `end` has passed. In between, the
/// thread sleeps on the links that `ready` has waited for.
fn park(parker: &Parker, end: Option<Instant>, ready: impl Fn() -> bool) -> bool {
    parker.until(end, || if ready() { Poll::Ready(()) } else { Poll::Pending }).is_ready()
}

/// Waits without the GIL until `ready`, and gives `false` on a timeout. Signals are answered.
fn block(
    py: Python<'_>,
    parker: &Parker,
    timeout: Option<Duration>,
    ready: impl Fn() -> bool + Sync,
    when_slow: impl FnOnce() -> PyResult<()>,
) -> PyResult<bool> {
    let (began, mut when_slow) = (Instant::now(), Some(when_slow));
    let (mut now, deadline) = (began, began + timeout.unwrap_or(FOREVER));
    while !detached(py, || park(parker, Some(deadline.min(now + SIGNAL_PERIOD)), &ready)) {
        py.check_signals()?;
        now = Instant::now();
        if let Some(call) = when_slow.take_if(|_| now >= began + HINT_AFTER) {
            call()?;
        }
        if now >= deadline {
            return Ok(false);
        }
    }
    Ok(true)
}
