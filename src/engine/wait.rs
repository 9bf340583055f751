//! A caller that waits does the pipe's work itself: it pumps, spins while that pays, then sleeps.

use std::{
    future::poll_fn,
    sync::atomic::Ordering::Relaxed,
    task::{Context, Poll, Waker},
    time::Instant,
};

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{
    Connection, Locked, Machine, driver,
    executor::come_back,
    spin::{self, Slice},
};
use crate::{
    Result,
    proto::{Event, Topic},
};

/// After this many reads and writes, a poll lets the caller's other tasks run.
const STEPS_PER_POLL: u32 = 8;

/// The tasks that are asleep.
#[derive(Default)]
pub(super) struct Sleepers {
    by_topic: HashMap<Topic, SmallVec<[(u64, Waker); 1]>>,
    next_key: u64,
    /// The topics among them that a message's latency depends on.
    pub urgent: usize,
}

impl Sleepers {
    fn add(&mut self, topic: Topic, waker: &Waker) -> u64 {
        let wakers = self.by_topic.entry(topic).or_default();
        self.urgent += usize::from(wakers.is_empty() && topic.is_urgent());
        self.next_key += 1;
        wakers.push((self.next_key, waker.clone()));
        self.next_key
    }

    fn has(&self, topic: &Topic) -> bool {
        self.by_topic.contains_key(topic)
    }

    fn remove(&mut self, topic: Topic, key: u64) {
        let Some(wakers) = self.by_topic.get_mut(&topic) else { return };
        wakers.retain(|(other, _)| *other != key);
        if wakers.is_empty() {
            drop(self.take(topic));
        }
    }

    pub fn take(&mut self, topic: Topic) -> impl Iterator<Item = Waker> + use<> {
        let wakers = self.by_topic.remove(&topic);
        self.urgent -= usize::from(wakers.is_some() && topic.is_urgent());
        wakers.into_iter().flatten().map(|(_, waker)| waker)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Waker> {
        self.urgent = 0;
        self.by_topic.drain().flat_map(|(_, wakers)| wakers).map(|(_, waker)| waker)
    }
}

/// One caller's wait. If it is given up while pending, pass it to [`Connection::stop_waiting`].
#[derive(Debug, Default)]
pub struct Wait {
    asleep: Option<(Topic, u64)>,
    is_spinning: bool,
    idle_since: Option<Instant>,
    /// The visit that ended by giving the executor a turn.
    last_visit: Option<u32>,
}

impl Locked<'_> {
    #[inline]
    fn wake_up(&mut self, wait: &mut Wait) {
        if let Some((topic, key)) = wait.asleep.take() {
            self.sleepers.remove(topic, key);
            self.machine.has_sleepers = self.sleepers.urgent > 0;
        }
    }

    fn fall_asleep(&mut self, wait: &mut Wait, topic: Topic, waker: &Waker) {
        wait.asleep = Some((topic, self.sleepers.add(topic, waker)));
        self.machine.has_sleepers = self.sleepers.urgent > 0;
    }

    #[inline]
    fn stop_spinning(&mut self, wait: &mut Wait) {
        self.attention.has_spinner &= !std::mem::take(&mut wait.is_spinning);
        wait.idle_since = None;
    }

    /// One caller at a time spins on a pipe, and serves the others.
    #[inline]
    fn try_spinning(&mut self, wait: &mut Wait) {
        if !wait.is_spinning && !self.attention.has_spinner && self.backoff.allows_spinning() {
            (wait.is_spinning, self.attention.has_spinner) = (true, true);
        }
    }

    /// Whether releasing the lock will wake a caller.
    #[inline]
    fn is_waking(&self) -> bool {
        let wakes = |event: &_| matches!(event, Event::Wake(topic) if self.sleepers.has(topic));
        self.machine.events.iter().any(wakes)
    }

    /// Whether another caller is moving a body.
    #[inline]
    fn is_being_streamed(&self) -> bool {
        self.attention.has_spinner && self.is_streaming()
    }

    #[inline]
    fn pace(&mut self) {
        if let Some(due) = self.attention.pacing.next_read() {
            self.unlocked(|_| {
                while Instant::now() < due {
                    std::hint::spin_loop();
                }
            });
        }
    }

    /// Between stretches of a stream, lets in a thread that has been woken on this core. On a
    /// machine that is busy anyway, that would only give our share away.
    pub(super) fn make_way(&mut self) {
        if self.is_streaming() && !self.backoff.is_paused() {
            self.yield_core();
        }
    }

    pub(super) fn yield_core(&mut self) -> bool {
        let away = self.unlocked(|_| spin::yield_core());
        // A caller that takes the pipe back from the driver is no crowd.
        driver::is_current_thread() && self.attention.is_attended || self.backoff.yielded(away)
    }

    /// Decides, after a slice that found nothing, whether to spin on.
    fn spins_on(&mut self, wait: &mut Wait, slice: &mut Slice) -> bool {
        self.machine.flush_acknowledgements();
        self.write_frames();
        let since =
            *wait.idle_since.get_or_insert_with(|| slice.began.unwrap_or_else(Instant::now));
        let idle = since.elapsed();
        if idle > self.backoff.patience && idle > self.stream_patience() {
            self.backoff.timed_out();
        } else if slice.renew() || self.yield_core() {
            return true;
        }
        self.stop_spinning(wait);
        false
    }
}

impl Connection {
    /// Polls for `ready` to give something. `topic` is what the machine wakes when it may.
    #[inline]
    pub fn poll_until<T>(
        &self,
        cx: &mut Context<'_>,
        wait: &mut Wait,
        topic: Topic,
        mut ready: impl FnMut(&mut Machine) -> Option<Result<T>>,
    ) -> Poll<Result<T>> {
        let mut state = self.lock()?;
        let visit = state.attention.arrive();
        if let Some(last) = wait.last_visit.take() {
            state.backoff.note_turn(visit != last.wrapping_add(1));
        }
        state.machine.flush_due_acknowledgements();
        state.wake_up(wait);
        let is_for_message = matches!(topic, Topic::Lane(_));
        let (mut steps, mut slice, mut may_ask) = (0, state.backoff.slice(), topic.is_urgent());
        loop {
            if let Some(result) = ready(&mut state.machine) {
                if wait.is_spinning {
                    state.backoff.paid();
                }
                state.stop_spinning(wait);
                state.leave();
                return Poll::Ready(result);
            }
            if state.has_frames_in_hand() {
                state.read_for(Some(topic), None);
                continue;
            }
            // A task that we have just woken may need this very thread.
            let has_done_enough = steps == STEPS_PER_POLL || steps > 0 && state.is_waking();
            if has_done_enough || slice.is_over && wait.is_spinning {
                if has_done_enough {
                    state.make_way();
                }
                wait.last_visit = Some(visit);
                come_back(cx);
                return Poll::Pending;
            }
            if std::mem::take(&mut may_ask) {
                state.try_spinning(wait);
            }
            // Two threads at one stream would only take the core, and the link, from each other.
            if !wait.is_spinning && is_for_message && state.is_being_streamed() {
                state.fall_asleep(wait, topic, cx.waker());
                state.hand_over();
                return Poll::Pending;
            }
            let changes = self.changes.load(Relaxed);
            let has_written = state.write_step();
            if steps == 0 && slice.is_fresh() && wait.is_spinning && is_for_message {
                state.pace();
            }
            let spins_on_read = wait.is_spinning && !has_written && !state.has_backlog();
            state.attention.is_attended |= wait.is_spinning;
            if state.read_for(Some(topic), spins_on_read.then_some(&mut slice)) || has_written {
                (steps, wait.idle_since) = (steps + 1, None);
                if topic.is_urgent() && state.is_streaming() {
                    state.attention.note_streaming(has_written);
                    if !wait.is_spinning {
                        state.backoff.paid();
                        may_ask = true;
                    }
                }
            } else if wait.is_spinning {
                if slice.is_over || !slice.goes_on() {
                    // The thread that had our core may have been the peer.
                    if state.spins_on(wait, &mut slice)
                        && state.backoff.is_sharing_core()
                        && state.read_for(Some(topic), None)
                    {
                        (steps, wait.idle_since) = (steps + 1, None);
                    }
                } else if !state.has_both_batons() {
                    state.unlocked(|_| std::hint::spin_loop());
                }
            } else if self.changes.load(Relaxed) == changes {
                // The lock was released meanwhile, but nothing happened, so no wake-up was missed.
                state.fall_asleep(wait, topic, cx.waker());
                state.hand_over();
                return Poll::Pending;
            }
        }
    }

    /// Does the work that needs no waiting, and gives what `ready` then gives.
    pub fn poll_once<T>(
        &self,
        mut ready: impl FnMut(&mut Machine) -> Option<Result<T>>,
    ) -> Result<Option<T>> {
        let mut state = self.lock()?;
        state.machine.flush_due_acknowledgements();
        let mut result = ready(&mut state.machine);
        for _ in 0..STEPS_PER_POLL {
            if result.is_some() || !state.read_step() {
                break;
            }
            result = ready(&mut state.machine);
        }
        state.leave();
        result.transpose()
    }

    /// Gives why the pipe ended, and until then leaves its work to others.
    pub fn poll_end(&self, cx: &mut Context<'_>, wait: &mut Wait) -> Poll<crate::Error> {
        let mut state = match self.lock() {
            Ok(state) => state,
            Err(error) => return Poll::Ready(error),
        };
        state.wake_up(wait);
        if let Some(cause) = state.machine.cause() {
            return Poll::Ready(cause.clone());
        }
        state.fall_asleep(wait, Topic::Ending, cx.waker());
        Poll::Pending
    }

    /// Waits until the link has been dropped.
    pub async fn gone(&self) {
        let mut waiting = self.waiting();
        poll_fn(|cx| match self.lock() {
            Ok(mut state) if !state.vitals.is_gone => {
                state.wake_up(&mut waiting.wait);
                state.fall_asleep(&mut waiting.wait, Topic::Ending, cx.waker());
                Poll::Pending
            }
            _ => Poll::Ready(()),
        })
        .await;
    }

    #[inline]
    pub fn stop_waiting(&self, wait: &mut Wait) {
        if wait.is_spinning || wait.asleep.is_some() {
            self.give_up_waiting(wait);
        }
    }

    #[inline(never)]
    fn give_up_waiting(&self, wait: &mut Wait) {
        if let Ok(mut state) = self.lock() {
            state.wake_up(wait);
            if wait.is_spinning {
                state.stop_spinning(wait);
                state.leave();
            }
        }
    }

    #[inline]
    pub fn waiting(&self) -> Waiting<'_> {
        Waiting { connection: self, wait: Wait::default() }
    }

    /// Waits for `ready` to give something. Cancel-safe.
    #[inline]
    pub async fn until<T>(
        &self,
        topic: Topic,
        mut ready: impl FnMut(&mut Machine) -> Option<Result<T>>,
    ) -> Result<T> {
        let mut waiting = self.waiting();
        poll_fn(|cx| self.poll_until(cx, &mut waiting.wait, topic, &mut ready)).await
    }
}

/// A [`Wait`] that ends when dropped.
pub struct Waiting<'a> {
    connection: &'a Connection,
    pub wait: Wait,
}

impl Drop for Waiting<'_> {
    #[inline]
    fn drop(&mut self) {
        self.connection.stop_waiting(&mut self.wait);
    }
}
