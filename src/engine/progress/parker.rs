//! A thread that waits for a future sleeps on the links that the future waits for. A message then
//! costs it one wake-up, where a task costs the driver's and then its own.

use std::{
    cell::RefCell,
    fmt,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use futures_util::task::{ArcWake, waker, waker_ref};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tensorduct_sys::{
    fork::Birth,
    poller::{Doorbell, PollSet},
};

use super::{
    connection::Connection,
    reactor::divert,
    state::{Event, Progress, ThreadKey},
};
use crate::backend::Link;

type Pipes = SmallVec<[Arc<Connection>; 2]>;

thread_local! {
    static PARKER: RefCell<Parker> = RefCell::new(Parker::new());
    static OFFERED: RefCell<Offers> = const { RefCell::new(Offers { pipes: Vec::new(), start: None }) };
}

/// The pipes that the futures now being polled by this thread's parker have gone to sleep on.
struct Offers {
    pipes: Vec<Arc<Connection>>,
    /// Where those of the innermost poll begin, while there is one.
    start: Option<usize>,
}

/// Offers a pipe to the parker that is polling on this thread. Says whether there is one, which then
/// sleeps on the link or hands it over, once the poll has ended.
pub(super) fn offer(connection: &Arc<Connection>) -> bool {
    let add = |offers: &RefCell<Offers>| {
        let Offers { pipes, start } = &mut *offers.borrow_mut();
        start.map(|_| pipes.push(connection.clone())).is_some()
    };
    OFFERED.try_with(add).unwrap_or(false)
}

/// Runs a future on this thread until it is done.
///
/// It takes any future. One that waits on pipes has the thread sleep on their links themselves,
/// which wakes it sooner than an executor could.
///
/// ```
/// # fn main() -> tensorduct::Result<()> {
/// use tensorduct::{Context, Message, block_on};
///
/// let context = Context::new()?;
/// let listener = block_on(context.listen("tcp://127.0.0.1:0"))?;
/// let pipe = block_on(context.connect(listener.url()))?;
/// block_on(pipe.send(Message::new().meta("hello")))?;
/// assert_eq!(block_on(block_on(listener.accept())?.recv())?.metadata(), "hello");
/// # Ok(())
/// # }
/// ```
#[inline]
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let (mut future, parker) = (pin!(future.into_future()), Parker::current());
    let waker = waker_ref(&parker.0);
    let cx = &mut Context::from_waker(&waker);
    loop {
        if let Poll::Ready(output) = parker.until(None, || future.as_mut().poll(cx)) {
            return output;
        }
    }
}

/// What [`block_on`] is made of, for a language binding that needs deadlines and wakers of its own.
#[doc(hidden)]
#[derive(Clone)]
pub struct Parker(Arc<Alarm>);

const RUNNING: u8 = 0;
const WOKEN: u8 = 1;
const PARKED: u8 = 2;
const ON_LINKS: u8 = 3;

struct Alarm {
    state: AtomicU8,
    thread: Thread,
    birth: Birth,
    /// Made for the first sleep on a link.
    doorbell: Mutex<Option<Arc<Doorbell>>>,
}

impl ArcWake for Alarm {
    fn wake_by_ref(alarm: &Arc<Self>) {
        match alarm.state.swap(WOKEN, SeqCst) {
            PARKED => alarm.thread.unpark(),
            ON_LINKS => alarm.doorbell.lock().iter().for_each(|doorbell| doorbell.ring()),
            _ => {}
        }
    }
}

/// The pipes that a poll has offered. Any that are left when it is dropped are handed over.
struct Offered(Pipes);

impl Drop for Offered {
    #[inline]
    fn drop(&mut self) {
        self.0.iter().for_each(|pipe| _ = pipe.update(|_| ()));
    }
}

impl Offered {
    /// Adds what `poll` offers. Those of an earlier poll that was woken at once are still owed.
    #[inline]
    fn during<T>(&mut self, poll: impl FnOnce() -> T) -> T {
        struct Restore<'a>(&'a mut Pipes, Option<usize>);
        impl Drop for Restore<'_> {
            #[inline]
            fn drop(&mut self) {
                let _ = OFFERED.try_with(|offers| {
                    let Offers { pipes, start } = &mut *offers.borrow_mut();
                    if let Some(ours) =
                        std::mem::replace(start, self.1).filter(|&at| at < pipes.len())
                    {
                        self.0.extend(pipes.drain(ours..));
                    }
                });
            }
        }
        let begin = |offers: &RefCell<Offers>| {
            let Offers { pipes, start } = &mut *offers.borrow_mut();
            start.replace(pipes.len())
        };
        let _restore = Restore(&mut self.0, OFFERED.try_with(begin).ok().flatten());
        poll()
    }
}

impl Parker {
    fn new() -> Self {
        let (state, thread, birth) = (RUNNING.into(), thread::current(), Birth::here());
        Self(Arc::new(Alarm { state, thread, birth, doorbell: Mutex::new(None) }))
    }

    /// This thread's parker.
    #[inline]
    pub fn current() -> Self {
        let current = |parker: &RefCell<Self>| {
            if parker.borrow().0.birth.is_inherited() {
                std::mem::forget(parker.replace(Self::new()));
            }
            parker.borrow().clone()
        };
        PARKER.try_with(current).unwrap_or_else(|_| Self::new())
    }

    /// Tells parkers apart.
    pub fn key(&self) -> ThreadKey {
        Arc::as_ptr(&self.0).addr()
    }

    /// Makes [`until`](Self::until) poll again.
    pub fn waker(&self) -> Waker {
        waker(self.0.clone())
    }

    /// Calls `poll` now and after each wake-up, until it is ready or `deadline` has passed. Only the
    /// parker's own thread may call this.
    #[inline]
    pub fn until<T>(
        &self,
        deadline: Option<Instant>,
        mut poll: impl FnMut() -> Poll<T>,
    ) -> Poll<T> {
        let (mut offered, mut may_lead) = (Offered(Pipes::new()), true);
        // A wait within a wait must not swallow the outer one's wake-up.
        let is_nested = OFFERED.try_with(|offers| offers.borrow().start.is_some()).unwrap_or(false);
        let outcome = loop {
            self.0.state.swap(RUNNING, SeqCst);
            if let Poll::Ready(output) = offered.during(&mut poll) {
                break Poll::Ready(output);
            }
            let timeout = deadline.map(|at| at.saturating_duration_since(Instant::now()));
            if timeout == Some(Duration::ZERO) {
                break Poll::Pending;
            }
            offered.0.sort_unstable_by_key(Arc::as_ptr);
            offered.0.dedup_by_key(|pipe| Arc::as_ptr(pipe));
            if self.0.state.load(SeqCst) != WOKEN {
                may_lead = self.sleep(Offered(std::mem::take(&mut offered.0)), may_lead, timeout);
            }
        };
        if is_nested {
            Alarm::wake_by_ref(&self.0);
        }
        outcome
    }

    /// Says whether the next sleep may be on links too. After another thread has taken a pipe over,
    /// it is not, or each of that thread's messages would wake this one.
    #[inline(never)]
    fn sleep(&self, mut offered: Offered, may_lead: bool, timeout: Option<Duration>) -> bool {
        let doorbell = (may_lead && !offered.0.is_empty()).then(|| self.doorbell()).flatten();
        let Some(doorbell) = doorbell else {
            drop(offered);
            if self.0.state.compare_exchange(RUNNING, PARKED, SeqCst, SeqCst).is_ok() {
                thread::park_timeout(timeout.unwrap_or(Duration::MAX));
            }
            return true;
        };
        let (pipes, mut set) = (std::mem::take(&mut offered.0), PollSet::default());
        // The links are held so that their descriptors stay open.
        let blocked: SmallVec<[_; 2]> =
            pipes.iter().filter_map(|pipe| Some((pipe, self.block(pipe, &mut set)?))).collect();
        if self.0.state.compare_exchange(RUNNING, ON_LINKS, SeqCst, SeqCst).is_ok() {
            set.wait(&doorbell, timeout);
        }
        self.0.state.store(RUNNING, SeqCst);
        blocked.iter().fold(true, |all, (pipe, _)| self.unblock(pipe) && all)
    }

    fn doorbell(&self) -> Option<Arc<Doorbell>> {
        let mut doorbell = self.0.doorbell.lock();
        if doorbell.is_none() {
            *doorbell = Doorbell::new().ok().map(Arc::new);
        }
        doorbell.clone()
    }

    /// Takes a pipe's link into this thread's sleep, unless somebody else answers for it.
    fn block(&self, pipe: &Connection, set: &mut PollSet) -> Option<Option<Arc<dyn Link>>> {
        let mut state = pipe.lock().ok()?;
        if state.machine.cause().is_some() || !state.apply(Event::Block(self.key())) {
            return None;
        }
        state.io.is_armed = false;
        let (waker, write) = (self.waker(), state.has_backlog());
        if !divert(set, || state.io.watch(&waker, write)) {
            waker.wake();
        }
        Some(state.io.reader.as_ref().map(|reader| reader.link.clone()))
    }

    /// Says whether this thread still led. The step is for a future that is not polled again.
    fn unblock(&self, pipe: &Connection) -> bool {
        let Ok(mut state) = pipe.lock() else { return true };
        let leads = state.progress == Progress::Blocked(self.key());
        if leads {
            state.write_step();
            state.read_step();
            // Whoever that has answered no longer counts as waiting.
            state.unlocked(|_| ());
        }
        state.depart(|left| Event::Unblock(self.key(), left));
        leads
    }
}

impl fmt::Debug for Parker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Parker").field(&self.0.thread.id()).finish()
    }
}
