use std::{
    fmt,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use super::{handle::Handle, incoming::Incoming, receiving::Next, sending::Sending};
use crate::{
    Message, Result,
    engine::progress::Wait,
    proto::{LaneId, Machine},
};

/// A named, ordered queue of messages within a pipe, with its own window.
///
/// Lanes do not wait for each other: a small message passes a large one on another lane, and a lane
/// that nobody reads stalls only itself.
#[derive(Clone)]
pub struct Lane(Arc<Open>);

struct Open {
    pipe: Arc<Handle>,
    id: LaneId,
    name: Arc<str>,
}

impl Drop for Open {
    fn drop(&mut self) {
        // The default lane is the pipe's own, and so its handles are not counted.
        if self.id != LaneId::DEFAULT {
            self.let_go(Machine::release_lane);
        }
    }
}

impl Open {
    /// Makes a change that may refuse messages.
    fn let_go(&self, change: fn(&mut Machine, LaneId)) {
        if let Ok(mut state) = self.pipe.connection.lock() {
            change(&mut state.machine, self.id);
            state.release_stale();
            state.leave();
        }
    }
}

impl Lane {
    pub(super) fn open(pipe: &Arc<Handle>, name: &str) -> Result<Self> {
        let connection = &pipe.connection;
        if name.is_empty() {
            return connection.threads.check_process().map(|()| Self::default_of(pipe));
        }
        // At the limit, acknowledgements that have yet to be read may free a lane.
        let (id, name) =
            match connection.poll_once(|machine| machine.open_lane(name).ok().map(Ok))? {
                Some(opened) => opened,
                None => connection.lock()?.machine.open_lane(name)?,
            };
        Ok(Self(Arc::new(Open { pipe: pipe.clone(), id, name })))
    }

    pub(super) fn default_of(pipe: &Arc<Handle>) -> Self {
        Self(Arc::new(Open { pipe: pipe.clone(), id: LaneId::DEFAULT, name: "".into() }))
    }

    /// The lane's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Queues a message, at the call and so in the order of the calls.
    ///
    /// The future is ready once the message fits the lane's window, which needs no `recv` by the
    /// peer. A message that is larger than the window waits until the peer has received it. A GPU
    /// tensor is read after the work that is on its stream now.
    ///
    /// Cancel-safe: if the future is dropped while it waits, the message is withdrawn, and arrives
    /// whole or not at all.
    #[inline]
    pub fn send(&self, message: Message) -> Sending {
        self.send_in(&[], &message)
    }

    /// As [`send`](Self::send), for a language binding whose caller keeps the message.
    #[doc(hidden)]
    #[inline]
    pub fn send_ref(&self, message: &Message) -> Sending {
        self.send_in(&[], message)
    }

    /// Sends a message in an envelope, which only [`Incoming::envelope`] shows.
    #[inline]
    pub(crate) fn send_in(&self, envelope: &[u8], message: &Message) -> Sending {
        Sending::start(&self.0.pipe, self.0.id, envelope, message)
    }

    /// Receives the next message into pooled memory, as [`Incoming::read`] does. After the last
    /// one it fails with [`ErrorKind::Closed`](crate::ErrorKind::Closed).
    ///
    /// Cancel-safe: the message stays at the head of the lane, and its bytes keep coming.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Message>> + Send {
        self.0.pipe.recv(self.0.id)
    }

    /// As [`recv`](Self::recv), but fails with [`ErrorKind::Timeout`](crate::ErrorKind::Timeout) if no message has begun to
    /// arrive in time. One that has begun is read to its end.
    pub async fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.0.pipe.recv_timeout(self.0.id, timeout).await
    }

    /// Waits for the next message's descriptor, so that the caller can choose its memory or refuse
    /// it. An error means that no more will come, unless it is `OutOfMemory`, which has cost one
    /// message. Cancel-safe.
    #[inline]
    pub fn recv_descriptor(&self) -> impl Future<Output = Result<Incoming>> + Send {
        self.0.pipe.recv_descriptor(self.0.id)
    }

    /// As [`recv_descriptor`](Self::recv_descriptor), but gives `None` and does not wait.
    pub fn try_recv_descriptor(&self) -> Result<Option<Incoming>> {
        self.0.pipe.try_recv_descriptor(self.0.id)
    }

    /// Polls for the next message, and receives it at once if it can and its envelope `is_wanted`.
    /// A `wait` that is given up must be passed to [`stop_waiting`](Self::stop_waiting).
    #[inline]
    pub(crate) fn poll_next(
        &self,
        cx: &mut Context<'_>,
        wait: &mut Wait,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Poll<Result<Next>> {
        self.0.pipe.poll_next(self.0.id, cx, wait, is_wanted)
    }

    /// Polls for the next descriptor without moving the link, which the driver then watches.
    pub(super) fn poll_idly(&self, waker: &Waker, wait: &mut Wait) -> Poll<Result<Incoming>> {
        self.0.pipe.poll_idly(self.0.id, waker, wait)
    }

    /// Refuses what is queued, and whatever comes later.
    pub(crate) fn stop_reading(&self) {
        self.0.let_go(Machine::stop_reading);
    }

    #[inline]
    pub(crate) fn stop_waiting(&self, wait: &mut Wait) {
        self.0.pipe.connection.stop_waiting(wait);
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lane")
            .field("name", &self.0.name)
            .field("peer", &self.0.pipe.connection.peer)
            .finish()
    }
}
