use std::{
    cell::Cell,
    fmt,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use crate::{
    Error, ErrorKind, Message, Result,
    backend::{BoxFuture, Place, Regions},
    engine::{Connection, Source, Wait, serve_first},
    proto::{
        Fate, LaneId, Stage, Submission, Topic,
        wire::{self, Body, Packed},
    },
};

const LARGEST_KEPT_PAYLOAD: usize = 128 << 10;

thread_local! {
    /// The buffer in which this thread packs descriptors.
    static PAYLOAD: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// A message on its way into the window: see [`Lane::send`](crate::Lane::send).
#[must_use = "dropping a send that is still waiting withdraws the message"]
#[derive(Debug)]
pub struct Sending(Option<Result<Receipt>>);

/// Says what became of a message. Awaiting it gives `Ok` once the peer has received the message, or
/// has it in its own memory when the pipe is closed; and [`ErrorKind::Rejected`] if the peer refused
/// it. Dropping it changes nothing. Cancel-safe.
pub struct Receipt {
    connection: Arc<Connection>,
    id: u64,
    fate: Arc<Fate>,
    /// Boxed, since most receipts never wait, and a small one is quick to move.
    wait: Option<Box<Wait>>,
}

impl Sending {
    /// Withdraws the message even if it is already within the window: see [`Receipt::cancel`].
    pub fn cancel(&self) {
        self.0.iter().flatten().for_each(Receipt::cancel);
    }

    #[inline]
    pub(super) fn start(
        connection: &Arc<Connection>,
        lane: LaneId,
        envelope: &[u8],
        message: &Message,
    ) -> Self {
        let receipt = submit(connection, lane, envelope, message);
        Self(Some(receipt.map_err(|error| connection.blame("send to", error))))
    }
}

fn submit(
    connection: &Arc<Connection>,
    lane: LaneId,
    envelope: &[u8],
    message: &Message,
) -> Result<Receipt> {
    connection.context.check_process()?;
    connection.prepare_write_early();
    let place = |device| {
        let named =
            |error: Error| match message.tensors().find(|(_, tensor)| tensor.device() == device) {
                Some((name, _)) => error.context(format_args!("tensor {name:?}")),
                None => error,
            };
        connection.context.devices.place(device).map_err(named)
    };
    let mut payload = PAYLOAD.try_with(Cell::take).unwrap_or_default();
    let Packed { tail, cost, inline_len, body } =
        wire::pack(message, envelope, &connection.peer_limits, &mut payload, place)?;
    let submission = Submission { payload: &mut payload, tail, cost, inline_len, body: None };
    let (id, fate) = match body {
        None => {
            let mut state = connection.lock()?;
            state.prepare_write();
            let submitted = state.machine.submit(lane, submission)?;
            state.leave_after_send();
            submitted
        }
        Some(body) => submit_with_body(connection, lane, message, submission, &body)?,
    };
    if payload.capacity() <= LARGEST_KEPT_PAYLOAD {
        let _ = PAYLOAD.try_with(|kept| kept.set(payload));
    }
    Ok(Receipt { connection: connection.clone(), id, fate, wait: None })
}

fn submit_with_body(
    connection: &Arc<Connection>,
    lane: LaneId,
    message: &Message,
    submission: Submission<'_, Arc<Source>>,
    layout: &Body,
) -> Result<(u64, Arc<Fate>)> {
    let regions = layout.regions(message);
    let has_devices = layout.places.iter().any(|place| !place.device.is_cpu());
    let ready =
        if has_devices { check_and_fence(connection, message, layout, &regions)? } else { None };
    let source = Arc::new(Source::new(regions, &layout.places, ready));

    // Acknowledgements may give the window back. What they free is dropped after this has gone.
    let _freed;
    let mut state = connection.lock()?;
    state.begin_body();
    _freed = state.catch_up();
    state.machine.check_sendable()?;
    let (routes, mut destinations) =
        (state.routes()?, state.machine.expected_destinations(lane, &layout.places));
    for (&from, to) in layout.places.iter().zip(&mut destinations) {
        // The receiver's last choice may be one that we cannot serve, and it may yet choose better.
        let mut guesses = [*to, from, Place::HOST].into_iter();
        let no_channel = || connection.no_channel(from.device, to.device, &[]);
        *to = guesses.find(|&to| routes.connects(connection, from, to)).ok_or_else(no_channel)?;
    }
    state.prepare_write();
    let (id, fate) = state
        .machine
        .submit(lane, Submission { body: Some((layout, source.clone())), ..submission })?;
    state.expect_devices(has_devices);
    let is_crowded = state.is_crowded();
    if !has_devices && !is_crowded && fate.reached(Stage::Accepted).is_some() {
        // The peer can decode the descriptor while we get the first piece ready.
        state.write_ahead();
    }
    drop(state);
    serve_first(connection, routes, id, source, destinations, is_crowded)?.leave_after_send();
    Ok((id, fate))
}

/// Checks the pointers of a body's device tensors, and marks the work that produces them.
#[inline(never)]
fn check_and_fence(
    connection: &Connection,
    message: &Message,
    layout: &Body,
    regions: &Regions,
) -> Result<Option<BoxFuture<'static, Result<()>>>> {
    let devices = &connection.context.devices;
    let mut resolver = devices.resolver();
    for (part, region) in layout.parts.iter().zip(regions) {
        let name = &message.contents().tensors[part.position].0;
        resolver.check(region).map_err(|error| error.context(format_args!("tensor {name:?}")))?;
    }
    let tensors = layout.parts.iter().map(|part| &message[part.position]);
    devices.fence(tensors.map(|tensor| (tensor.device(), tensor.stream())))
}

impl Future for Sending {
    type Output = Result<Receipt>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        let accepted = match &mut self.0 {
            Some(Ok(receipt)) => ready!(receipt.poll_stage(cx, Stage::Accepted)),
            _ => Ok(()),
        };
        budget.made_progress();
        let receipt = self
            .0
            .take()
            .unwrap_or_else(|| Err(ErrorKind::InvalidInput.because("a send was awaited twice")));
        Poll::Ready(accepted.and(receipt))
    }
}

impl Drop for Sending {
    #[inline]
    fn drop(&mut self) {
        if let Some(Ok(receipt)) = &self.0
            && receipt.fate.reached(Stage::Accepted).is_none()
        {
            receipt.cancel();
        }
    }
}

impl Receipt {
    #[inline]
    fn poll_stage(&mut self, cx: &mut Context<'_>, stage: Stage) -> Poll<Result<()>> {
        let outcome = match self.fate.reached(stage) {
            Some(outcome) => {
                self.wait.iter_mut().for_each(|wait| self.connection.stop_waiting(wait));
                outcome
            }
            None => {
                let wait = self.wait.get_or_insert_default();
                self.fate.on_failure.register(cx.waker());
                let reached = |_: &mut _| self.fate.reached(stage);
                ready!(self.connection.poll_until(cx, wait, Topic::Sent(self.id), reached))
            }
        };
        Poll::Ready(outcome.map_err(|error: Error| self.connection.blame("send to", error)))
    }

    /// Waits until the message's sources are no longer read, so that memory which was lent with
    /// [`Tensor::from_raw`](crate::Tensor::from_raw) may be changed. If the peer is not receiving,
    /// this makes it copy the message into memory of its own. Cancel-safe.
    pub async fn released(&mut self) -> Result<()> {
        if self.fate.reached(Stage::Released).is_none() {
            self.connection.update(|machine| machine.ask_to_keep(self.id))?;
        }
        poll_fn(|cx| self.poll_stage(cx, Stage::Released)).await
    }

    /// Withdraws the message, unless the peer already has it. It arrives whole or not at all, and
    /// its sources may be changed as soon as this returns.
    pub fn cancel(&self) {
        if let Ok(mut state) = self.connection.lock() {
            state.machine.withdraw(self.id, None);
            state.await_writer();
            state.leave();
        }
    }
}

impl Future for Receipt {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.poll_stage(cx, Stage::Settled)
    }
}

impl Drop for Receipt {
    #[inline]
    fn drop(&mut self) {
        if let Some(wait) = &mut self.wait {
            // The pipe keeps the fate, and would drop the waker under its lock.
            drop(self.fate.on_failure.take());
            self.connection.stop_waiting(wait);
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").field("outcome", &self.fate.reached(Stage::Settled)).finish()
    }
}
