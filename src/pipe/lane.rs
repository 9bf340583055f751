use std::{
    fmt,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use super::{Incoming, Pipe, Sending};
use crate::{
    Error, ErrorKind, Message, Result,
    engine::Wait,
    proto::{LaneId, Topic, wire::Descriptor},
};

/// A named, ordered queue of messages within a pipe, with its own window.
///
/// Lanes do not wait for each other: a small message passes a large one on another lane, and a lane
/// that nobody reads stalls only itself.
#[derive(Clone)]
pub struct Lane {
    pub(super) pipe: Pipe,
    pub(super) id: LaneId,
    pub(super) name: Arc<str>,
}

impl Lane {
    /// The lane's name.
    pub fn name(&self) -> &str {
        &self.name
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

    /// Sends a message in an envelope, which only [`Incoming::envelope`] shows.
    #[inline]
    pub(crate) fn send_in(&self, envelope: &[u8], message: &Message) -> Sending {
        Sending::start(self.pipe.connection(), self.id, envelope, message)
    }

    /// Receives the next message into pooled memory, as [`Incoming::read`] does. After the last
    /// one it fails with [`ErrorKind::Closed`].
    ///
    /// Cancel-safe: the message stays at the head of the lane, and its bytes keep coming.
    #[inline]
    pub fn recv(&self) -> impl Future<Output = Result<Message>> + Send {
        self.pipe.recv_on(self.id)
    }

    /// As [`recv`](Self::recv), but fails with [`ErrorKind::Timeout`] if no message has begun to
    /// arrive in time. One that has begun is read to its end.
    pub async fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.pipe.recv_timeout_on(self.id, timeout).await
    }

    /// Waits for the next message's descriptor, so that the caller can choose its memory or refuse
    /// it. An error means that no more will come. Cancel-safe.
    #[inline]
    pub fn recv_descriptor(&self) -> impl Future<Output = Result<Incoming>> + Send {
        self.pipe.recv_descriptor_on(self.id)
    }

    /// As [`recv_descriptor`](Self::recv_descriptor), but gives `None` and does not wait.
    pub fn try_recv_descriptor(&self) -> Result<Option<Incoming>> {
        self.pipe.try_recv_descriptor_on(self.id)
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
        self.pipe.poll_next(self.id, cx, wait, is_wanted)
    }

    #[inline]
    pub(crate) fn stop_waiting(&self, wait: &mut Wait) {
        self.pipe.connection().stop_waiting(wait);
    }
}

/// A lane's next message.
pub(crate) enum Next {
    Received(Message),
    Unread(Incoming),
}

/// Lets tokio's other tasks run now and then, even if messages never stop coming.
#[inline]
pub(super) fn be_fair() -> impl Future<Output = ()> {
    poll_fn(|cx| tokio::task::coop::poll_proceed(cx).map(|budget| budget.made_progress()))
}

impl Pipe {
    #[cold]
    pub(super) fn receive_error(&self, error: Error) -> Error {
        self.connection().blame("receive from", error)
    }

    /// Polls for a lane's next message. If that came whole, and `is_wanted` says so of its envelope,
    /// it is received under the lock that finds it.
    #[inline]
    fn poll_next(
        &self,
        lane: LaneId,
        cx: &mut Context<'_>,
        wait: &mut Wait,
        is_wanted: impl Fn(&[u8]) -> bool,
    ) -> Poll<Result<Next>> {
        let connection = self.connection();
        let has_allocator = connection.context.settings.allocator.is_some();
        let next = connection.poll_until(cx, wait, Topic::Lane(lane), |machine| {
            Some(machine.take(lane)?.map(|arrival| {
                let Descriptor { has_gaps, envelope, .. } = &arrival.descriptor;
                match !has_gaps && !has_allocator && is_wanted(envelope) {
                    true => Next::Received(machine.receive_whole(arrival)),
                    false => Next::Unread(Incoming::new(self.clone(), arrival)),
                }
            }))
        });
        next.map_err(|error| self.receive_error(error))
    }

    pub(super) async fn recv_on(&self, lane: LaneId) -> Result<Message> {
        be_fair().await;
        let mut waiting = self.connection().waiting();
        loop {
            let next = poll_fn(|cx| self.poll_next(lane, cx, &mut waiting.wait, |_| true));
            let incoming = match next.await? {
                Next::Received(message) => return Ok(message),
                Next::Unread(incoming) => incoming,
            };
            match incoming.read().await {
                Err(error) if error.kind() == ErrorKind::Cancelled => {}
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn recv_timeout_on(&self, lane: LaneId, timeout: Duration) -> Result<Message> {
        let began = std::time::Instant::now();
        let too_late = || {
            self.receive_error(ErrorKind::Timeout.because(format!("no message within {timeout:?}")))
        };
        loop {
            let left = timeout.saturating_sub(began.elapsed());
            let incoming =
                self.connection().context.within(left, self.recv_descriptor_on(lane), too_late);
            match incoming.await?.read().await {
                Err(error) if error.kind() == ErrorKind::Cancelled => {}
                outcome => return outcome,
            }
        }
    }

    pub(super) async fn recv_descriptor_on(&self, lane: LaneId) -> Result<Incoming> {
        be_fair().await;
        match self.connection().until(Topic::Lane(lane), |machine| machine.take(lane)).await {
            Ok(arrival) => Ok(Incoming::new(self.clone(), arrival)),
            Err(error) => Err(self.receive_error(error)),
        }
    }

    pub(super) fn try_recv_descriptor_on(&self, lane: LaneId) -> Result<Option<Incoming>> {
        let arrival = self.connection().poll_once(|machine| machine.take(lane));
        Ok(arrival
            .map_err(|error| self.receive_error(error))?
            .map(|arrival| Incoming::new(self.clone(), arrival)))
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lane").field("name", &self.name).field("peer", self.pipe.peer()).finish()
    }
}
