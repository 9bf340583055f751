//! Who looks after a pipe: its callers, or the driver.
//!
//! Either the link is *armed*, and wakes the driver when there is work, or the driver is *standing
//! by*, and looks in every millisecond. It stands by while callers attend to the pipe, so that their
//! messages cost no wake-up at either end, and takes over when a whole tick passes without them.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Connection, Locked, executor, spin};
use crate::{
    ErrorKind,
    backend::SameHost,
    proto::{Event, Topic},
};

/// A caller that comes back this soon did nothing much in between.
const PROMPT: Duration = Duration::from_micros(50);

/// After this many prompt returns, work is left for the next one, and not handed to the driver.
/// If none comes, that work waits for up to two ticks.
const TRUSTED_STREAK: u32 = 16;

/// In the middle of a body, the link is about to be ready again: sooner than a wake-up would come.
const STREAM_PATIENCE: Duration = Duration::from_micros(60);

/// On one host, a peer that stalls in a body has lost its core for a moment. If we slept, we might
/// be woken on that same core, and stay there for milliseconds while ours is idle.
const SAME_HOST_STREAM_PATIENCE: Duration = Duration::from_millis(1);

/// One pipe's share of the driver, before the others get theirs.
const STEPS_PER_TURN: usize = 8;

/// Callers that come more often than this are handling a flood. The driver could only compete with
/// them, for the lock and for a core.
const FLOOD_INTERVAL: Duration = Duration::from_micros(4);
const FLOOD_SAMPLE: Duration = Duration::from_micros(250);

/// A receiver that falls this many messages behind has most likely lost its core. If the driver
/// decoded on, it would keep that core, and fill the heap with a whole window of messages. So it
/// leaves them in the link for a moment.
const FAR_BEHIND: usize = 256;
const TIME_TO_CATCH_UP: Duration = Duration::from_millis(20);

/// A sender that never waits reads its acknowledgements this often.
const SENDS_PER_READ: u32 = 64;

#[derive(Default)]
pub(super) struct Attention {
    /// Whether a caller has done the pipe's work since the driver last looked.
    pub is_attended: bool,
    pub has_spinner: bool,
    /// Whether one has moved a body since then, and has not gone to sleep.
    has_streamer: bool,
    /// Whether it was writing. Such a caller is held back by the link, and comes back with more.
    has_feeder: bool,
    pub pacing: spin::Pacing,
    is_standing_by: bool,
    left_work_at: Option<Instant>,
    streak: u32,
    sends: u32,
    /// Whether waiting for room on the link has been in vain since it was last clear.
    is_link_slow: bool,
    streamed_at: Option<Instant>,
    visits: u32,
    counted_since: Option<Instant>,
    is_flooded: bool,
    behind_since: Option<Instant>,
}

impl Attention {
    /// Notes a caller's visit, and gives its number on this thread.
    #[inline]
    pub fn arrive(&mut self) -> u32 {
        self.visits = self.visits.saturating_add(1);
        self.note_return();
        executor::count_visit()
    }

    #[inline]
    fn note_return(&mut self) {
        if let Some(left) = self.left_work_at.take() {
            self.streak = if left.elapsed() < PROMPT { self.streak.saturating_add(1) } else { 0 };
        }
    }

    pub fn note_streaming(&mut self, has_written: bool) {
        (self.is_attended, self.has_streamer) = (true, true);
        self.has_feeder |= has_written;
    }

    fn take_streamer(&mut self) -> bool {
        self.has_feeder = false;
        std::mem::take(&mut self.has_streamer)
    }

    fn is_covered(&self) -> bool {
        self.has_spinner || self.has_feeder || self.is_flooded || self.streak >= TRUSTED_STREAK
    }

    /// Judges the callers' rate, once enough time has passed since it was last judged.
    fn look_for_flood(&mut self, is_simple: bool) {
        let now = Instant::now();
        let elapsed = now - *self.counted_since.get_or_insert(now);
        if elapsed >= FLOOD_SAMPLE {
            self.is_flooded = FLOOD_INTERVAL * std::mem::take(&mut self.visits) > elapsed;
            self.counted_since = Some(now);
        }
        self.is_flooded &= is_simple;
    }

    fn lets_receiver_catch_up(&mut self, is_behind: bool) -> bool {
        if !is_behind || self.is_flooded {
            self.behind_since = None;
            return false;
        }
        self.behind_since.get_or_insert_with(Instant::now).elapsed() < TIME_TO_CATCH_UP
    }
}

/// What the heartbeat keeps track of.
pub(super) struct Vitals {
    same_host: Option<Arc<dyn SameHost>>,
    peer_was_dead: bool,
    messages: u64,
    has_finished_link: bool,
    beats_since_end: u32,
    pub is_gone: bool,
}

impl Vitals {
    pub fn new(same_host: Option<Arc<dyn SameHost>>) -> Self {
        let (peer_was_dead, has_finished_link, is_gone) = (false, false, false);
        Self {
            same_host,
            peer_was_dead,
            messages: 0,
            has_finished_link,
            beats_since_end: 0,
            is_gone,
        }
    }
}

/// When the driver should come back.
pub(super) enum Next {
    AtOnce,
    AtTick,
    WhenWoken,
    Never,
}

impl Locked<'_> {
    /// Begins the send of a body, whose copying must not count as time spent away.
    #[inline]
    pub fn begin_body(&mut self) {
        self.attention.note_return();
    }

    /// Notes a send, and ends the caller's visit.
    #[inline]
    pub fn leave_after_send(&mut self) {
        self.attention.arrive();
        self.attention.pacing.note_send();
        self.attention.sends += 1;
        if self.attention.sends == SENDS_PER_READ {
            self.write_frames();
            self.attention.sends = 0;
            self.attention.is_attended |= !self.has_leftovers() && self.read_step();
            self.keep_pace_with_link();
        }
        self.leave();
    }

    /// Holds a sender of small messages back for a moment while the link is full. Running ahead by
    /// a whole window would push everything that both ends touch out of the cache.
    fn keep_pace_with_link(&mut self) {
        if !self.has_backlog() {
            self.attention.is_link_slow = false;
        } else if !self.attention.is_link_slow && !self.is_streaming() {
            let began = Instant::now();
            while self.has_backlog() && !self.is_streaming() {
                self.attention.is_attended = true;
                if !self.write_step()
                    && (began.elapsed() > spin::HOST_PATIENCE
                        || self.unlocked(|_| spin::yield_core()) > spin::CROWDED)
                {
                    self.attention.is_link_slow = true;
                    return;
                }
            }
        }
    }

    /// Whether frames can be left for the caller's next visit: nobody sleeps until they are decoded,
    /// and the driver is due to look in anyway.
    #[inline]
    pub(super) fn may_leave_frames(&self) -> bool {
        self.attention.is_standing_by && self.sleepers.urgent == 0
    }

    /// Whether other processes have lately kept the pipe's threads from running.
    pub fn is_crowded(&mut self) -> bool {
        self.backoff.crowding.is_assumed(Instant::now)
    }

    /// Sets how long callers spin, by whether the traffic involves a device.
    pub fn expect_devices(&mut self, yes: bool) {
        self.backoff.patience = if yes { spin::DEVICE_PATIENCE } else { spin::HOST_PATIENCE };
    }

    /// Ends a caller's visit: writes its frames, and makes sure that somebody does the rest.
    #[inline]
    pub fn leave(&mut self) {
        if self.attention.is_standing_by {
            self.write_frames();
            // The driver is due to look in, and nothing needs it sooner.
            if self.sleepers.urgent == 0 && !self.has_backlog() && self.machine.cause().is_none() {
                return;
            }
        }
        self.leave_to_others();
    }

    #[inline(never)]
    fn leave_to_others(&mut self) {
        let is_standing_by = self.attention.is_standing_by;
        if !is_standing_by {
            self.machine.flush_acknowledgements();
        }
        self.write_frames();
        if self.machine.cause().is_some() {
            return self.connection.driver.wake_by_ref();
        }
        let has_sleepers = self.sleepers.urgent > 0;
        // Leftovers are most likely the body of a message that this caller is about to read.
        let has_work =
            self.has_backlog() || self.has_leftovers() && (has_sleepers || !is_standing_by);
        if has_work || has_sleepers && self.attention.is_standing_by {
            self.attention.left_work_at = Some(Instant::now());
            if !self.attention.is_standing_by || !self.attention.is_covered() {
                self.wake_or_arm(has_work);
            }
        }
    }

    /// Ends the visit of a caller that goes to sleep.
    pub(super) fn hand_over(&mut self) {
        self.machine.flush_acknowledgements();
        if !self.attention.has_spinner {
            self.attention.is_attended = false;
            self.attention.take_streamer();
            self.write_frames();
            self.wake_or_arm(self.machine.cause().is_some());
        }
    }

    fn wake_or_arm(&mut self, has_work: bool) {
        if has_work || !self.arm() {
            self.connection.driver.wake_by_ref();
        } else if self.has_both_batons() {
            self.attention.is_standing_by = false;
        }
    }

    /// Lets callers go on with the work, if they are doing it.
    fn stands_by(&mut self) -> bool {
        let has_needs = self.has_backlog() || self.sleepers.urgent > 0;
        // A caller that works through a queue reads nothing meanwhile, so nobody else may be waiting.
        let is_simple = self.sleepers.urgent == 0 && !self.is_streaming();
        self.attention.look_for_flood(is_simple);
        let is_behind = is_simple && !has_needs && self.machine.unread() >= FAR_BEHIND;
        let is_patient = self.attention.lets_receiver_catch_up(is_behind);
        let has_streamer = self.attention.take_streamer();
        (std::mem::take(&mut self.attention.is_attended) || self.attention.is_flooded || is_patient)
            && (self.attention.is_covered() || has_streamer || !has_needs)
    }

    fn take_over(&mut self) -> Next {
        self.attention.streak = 0;
        for _ in 0..STEPS_PER_TURN {
            self.machine.flush_acknowledgements();
            if !(self.write_step() | self.read_step()) {
                return self.rest();
            }
            if self.is_streaming() {
                self.attention.streamed_at = Some(Instant::now());
            }
        }
        self.make_way();
        Next::AtOnce
    }

    /// How long to wait for the next bytes of a body, or for room, before sleeping.
    pub(super) fn stream_patience(&mut self) -> Duration {
        match self.is_streaming() && self.vitals.same_host.is_some() && !self.backoff.is_paused() {
            true => SAME_HOST_STREAM_PATIENCE,
            false => STREAM_PATIENCE,
        }
    }

    fn rest(&mut self) -> Next {
        let patience = self.stream_patience();
        if self.attention.streamed_at.take_if(|at| at.elapsed() > patience).is_none()
            && self.attention.streamed_at.is_some()
        {
            self.yield_core();
            return Next::AtOnce;
        }
        if !self.has_both_batons() {
            return Next::AtTick;
        }
        if self.machine.cause().is_some() || !self.arm() {
            return Next::AtOnce;
        }
        self.attention.is_standing_by = false;
        Next::WhenWoken
    }

    /// After the end, gets our last frame across and waits for the peer to hang up. Closing a TCP
    /// socket with bytes unread would reset it, and drop what we had sent.
    fn wind_down(&mut self) -> Next {
        self.forget_woken_caller();
        self.set_routes(None);
        self.release_stale();
        let lingers = |state: &Self| {
            state.machine.should_linger()
                && !state.io.cannot_read
                && state.vitals.beats_since_end < 2
        };
        if lingers(self) {
            if self.write_step() | self.read_step() {
                return Next::AtOnce;
            }
            if !self.has_both_batons() {
                return Next::AtTick;
            }
            if !self.has_backlog() && !std::mem::replace(&mut self.vitals.has_finished_link, true) {
                self.finish_link();
            }
            return if self.arm() { Next::WhenWoken } else { Next::AtOnce };
        }
        if !self.has_both_batons() && self.vitals.beats_since_end < 2 {
            return Next::AtTick;
        }
        if let Some(cause) = self.machine.cause() {
            tracing::debug!(peer = %self.connection.peer, %cause, "pipe ended");
        }
        self.drop_link();
        (self.vitals.same_host, self.vitals.is_gone) = (None, true);
        self.machine.events.push(Event::Wake(Topic::Ending));
        Next::Never
    }
}

impl Connection {
    /// The driver's visit.
    pub(super) fn turn(&self) -> Next {
        let Ok(mut state) = self.lock() else { return Next::Never };
        state.attention.is_standing_by = true;
        state.forget_woken_caller();
        if state.machine.cause().is_some() {
            return state.wind_down();
        }
        if state.stands_by() {
            state.machine.flush_acknowledgements();
            state.write_frames();
            return Next::AtTick;
        }
        state.take_over()
    }

    /// The driver's visit once in each heartbeat period. A turn follows.
    pub(super) fn beat(&self) {
        let Ok(mut state) = self.lock() else { return };
        if state.machine.cause().is_some() {
            state.vitals.beats_since_end += 1;
            return;
        }
        // A caller that only sends does not read often enough to vouch for the peer.
        state.read_step();
        let has_read = std::mem::take(&mut state.io.has_read);
        let is_stalled = !std::mem::take(&mut state.io.has_written) && state.has_backlog();
        // A forked child may hold the dead peer's socket open. One more period lets its bytes come.
        if state.vitals.peer_was_dead && !has_read {
            state.machine.on_lost("its process has ended");
        }
        state.vitals.peer_was_dead =
            state.vitals.same_host.as_ref().is_some_and(|host| !host.is_alive());
        let counters = state.machine.counters;
        let messages = counters.messages_sent + counters.messages_received;
        if std::mem::replace(&mut state.vitals.messages, messages) == messages
            && !state.is_streaming()
        {
            state.shrink_buffers();
        }
        let timeout = self.context.settings.heartbeat_timeout;
        state.machine.beat(self.beat_period, timeout, has_read, is_stalled);
    }

    /// Ends a pipe whose back end has panicked.
    pub(super) fn give_up(&self) {
        if let Ok(mut state) = self.lock() {
            state.machine.abort(ErrorKind::Aborted.because("aborted here: the transport panicked"));
            state.vitals.beats_since_end = 2;
            state.wind_down();
        }
    }
}
