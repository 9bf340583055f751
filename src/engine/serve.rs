//! The sender's side of a body: cuts it into runs that take one channel, and lends or queues each.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use futures_util::{
    FutureExt, StreamExt,
    future::{Either, Shared, select},
    stream::FuturesOrdered,
};
use smallvec::SmallVec;

use super::{Connection, Locked, Routes, routes::Choice};
use crate::{
    BackendKind, Device, ErrorKind, Result,
    backend::{BoxFuture, Job, MAX_LENT_REGIONS, Place, Regions, RegionsMut},
    proto::{
        Offer, Outgoing, Supplier, Topic,
        wire::{Refusal, Want},
    },
};

/// One chunk being filled, one on its way and one being emptied, and one to spare.
const CHUNKS_IN_FLIGHT: usize = 4;

/// A second copy is queued behind the first, so that the device does not wait for us.
const GATHERS_IN_FLIGHT: usize = 2;

/// How long the link may take to report a death that a channel has noticed.
const END_NOTICE: Duration = Duration::from_secs(1);

/// A body's bytes, which the sender keeps until the receiver has them.
pub struct Source {
    regions: Regions,
    places: SmallVec<[Place; 1]>,
    /// Resolves when the work that produces the bytes has finished.
    ready: Option<Shared<BoxFuture<'static, Result<()>>>>,
}

impl Source {
    #[inline]
    pub fn new(
        regions: Regions,
        places: &[Place],
        ready: Option<BoxFuture<'static, Result<()>>>,
    ) -> Self {
        Self { regions, places: SmallVec::from_slice(places), ready: ready.map(FutureExt::shared) }
    }

    /// The whole body, if it is one host tensor that goes as it is: in frames, or by a path whose
    /// memory the peer has mapped already. That needs no task, and no waiting.
    fn as_one_piece(
        &self,
        connection: &Connection,
        routes: &Routes,
        to: Place,
        is_crowded: bool,
    ) -> Option<(Choice, Outgoing)> {
        let region = self
            .regions
            .iter()
            .next()
            .filter(|first| first.len() == self.regions.len() && first.device().is_cpu())?;
        let mut job = Job::new(region, to);
        job.is_crowded = is_crowded;
        let choice = routes.choose(connection, Place::HOST, &job, &[]).ok();
        let choice = choice.filter(|choice| choice.staging.is_none())?;
        let piece = match choice.channel {
            None => Outgoing::Data { regions: self.regions.clone(), is_staged: false },
            Some(channel) => {
                let path = routes.get(channel)?.path.in_place()?;
                let loan = path.lend_now(self.regions.clone()).ok()?;
                Outgoing::Offer(Offer { channel, len: region.len(), loan, is_staged: false })
            }
        };
        Some((choice, piece))
    }
}

/// One round of one body.
struct Server {
    connection: Arc<Connection>,
    routes: Arc<Routes>,
    id: u64,
    round: u16,
    source: Arc<Source>,
    destinations: SmallVec<[Place; 1]>,
    refusals: Vec<Refusal>,
    is_crowded: bool,
    /// How much has been handed to the machine.
    served: usize,
    is_over: bool,
}

/// Serves a new message on the caller's thread, and leaves to the runtime whatever must wait.
/// Gives the lock, under which the caller ends its visit.
pub fn serve_first<'a>(
    connection: &'a Arc<Connection>,
    routes: Arc<Routes>,
    id: u64,
    source: Arc<Source>,
    destinations: SmallVec<[Place; 1]>,
    is_crowded: bool,
) -> Result<Locked<'a>> {
    if let Some((choice, piece)) =
        source.as_one_piece(connection, &routes, destinations[0], is_crowded)
    {
        let mut state = connection.lock()?;
        state.send_piece(id, 0, choice, piece);
        return Ok(state);
    }
    let server = Server::new(connection.clone(), routes, (id, 0), source, destinations);
    let mut serving = Box::pin(Server { is_crowded, ..server }.run());
    if serving.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        connection.runtime().tokio().spawn(serving);
    }
    connection.lock()
}

impl Locked<'_> {
    /// Queues the next piece of a body, and writes what the link takes. Says false if its round is over.
    fn send_piece(&mut self, id: u64, round: u16, choice: Choice, piece: Outgoing) -> bool {
        let len = piece.len();
        let is_current = self.machine.push_piece(id, round, piece);
        self.connection.ledger.count_sent(choice.counted_as, if is_current { len } else { 0 });
        self.write_body();
        is_current
    }
}

/// Serves a message again, as the receiver now wants it.
pub(super) async fn serve_again(
    connection: Arc<Connection>,
    id: u64,
    round: u16,
    source: Arc<Source>,
    want: Want,
) {
    let Ok(routes) = connection.routes() else { return };
    for Refusal { channel, for_good, reason } in &want.refusals {
        let place = for_good
            .and_then(|index| source.places.iter().zip(&want.destinations).nth(index.into()));
        if let Some(((&from, &to), _)) = place.zip(routes.get(*channel)) {
            routes.close(*channel, [from, to]);
            let error = ErrorKind::Unavailable.because(format_args!("at the peer: {reason}"));
            connection.ledger.record(
                connection.ledger.name_of(*channel),
                BackendKind::Channel,
                Err(error),
            );
        }
    }
    let server = Server::new(connection, routes, (id, round), source, want.destinations.into());
    Server { refusals: want.refusals, ..server }.run().await;
}

impl Server {
    fn new(
        connection: Arc<Connection>,
        routes: Arc<Routes>,
        (id, round): (u64, u16),
        source: Arc<Source>,
        destinations: SmallVec<[Place; 1]>,
    ) -> Self {
        let (refusals, is_crowded, served, is_over) = Default::default();
        Self {
            connection,
            routes,
            id,
            round,
            source,
            destinations,
            refusals,
            is_crowded,
            served,
            is_over,
        }
    }

    async fn run(mut self) {
        if let Err(error) = self.serve_all().await {
            let _ = self.connection.update(|machine| {
                if machine.room_for_chunks(self.id, self.round, 0).is_some() {
                    machine.withdraw(self.id, Some(error));
                }
            });
        }
    }

    async fn serve_all(&mut self) -> Result<()> {
        if let Some(ready) = &self.source.ready {
            ready.clone().await?;
        }
        let (mut rest, mut next) = (self.source.regions.clone(), None);
        while !rest.is_empty() && !self.is_over {
            let (choice, place, len) = self.next_run(&rest, &mut next)?;
            let run = rest.split_to(len);
            let outcome = match choice.staging {
                None => self.hand_over(choice, run).await,
                // Boxed, so that the common case has a small future.
                Some((device, chunk)) => Box::pin(self.stage(choice, run, device, chunk)).await,
            };
            if let Err(error) = outcome {
                if error.kind() == ErrorKind::PeerLost {
                    // If so, the pipe is about to end, and fails the message with the true cause.
                    let (mut waiting, pause) =
                        (self.connection.waiting(), self.connection.runtime().sleep(END_NOTICE));
                    let end = poll_fn(|cx| self.connection.poll_end(cx, &mut waiting.wait));
                    if let Either::Left(_) = select(end, Box::pin(pause)).await {
                        return Ok(());
                    }
                }
                let Some(channel) = choice.channel else { return Err(error) };
                let refusal = self.connection.refusal(channel, place, &error);
                if refusal.for_good.is_some() {
                    self.routes
                        .close(channel, [self.source.places[place], self.destinations[place]]);
                }
                self.refusals.push(refusal);
                (rest, next) = (self.source.regions.clone(), None);
                rest.advance(self.served);
            }
        }
        Ok(())
    }

    /// The choice for the first region, the index of its device, and how many bytes share both.
    /// `next` carries the choice that ended one run to the following one: each region is ranked once.
    fn next_run(
        &self,
        rest: &Regions,
        next: &mut Option<(Choice, usize)>,
    ) -> Result<(Choice, usize, usize)> {
        let choose = |region| {
            let places = &self.source.places;
            let mut job = Job::new(region, Place::HOST);
            let place =
                places.iter().position(|place| place.device == region.device()).unwrap_or(0);
            (job.destination, job.is_crowded) = (self.destinations[place], self.is_crowded);
            (job.tensors, job.body_len) =
                (self.source.regions.iter().len(), self.source.regions.len());
            let choice = self.routes.choose(&self.connection, places[place], &job, &self.refusals);
            choice.map(|choice| (choice, place))
        };
        let (mut first, mut len) = (None::<(Choice, usize)>, 0);
        for (count, region) in rest.iter().enumerate() {
            let this = next.take().map_or_else(|| choose(region), Ok)?;
            let (choice, _) = *first.get_or_insert(this);
            let is_full =
                choice.channel.is_some() && choice.staging.is_none() && count == MAX_LENT_REGIONS;
            if is_full || Some(this) != first {
                *next = Some(this);
                break;
            }
            len += region.len();
        }
        let (choice, place) = first.expect("there are bytes left");
        Ok((choice, place, len))
    }

    async fn hand_over(&mut self, choice: Choice, regions: Regions) -> Result<()> {
        let (len, is_staged) = (regions.len(), choice.staging.is_some());
        let piece = match choice.channel.and_then(|channel| self.routes.get(channel)) {
            None => Outgoing::Data { regions, is_staged },
            Some(route) => {
                let loan = route.path.lend(regions).await?;
                Outgoing::Offer(Offer { channel: route.channel, len, loan, is_staged })
            }
        };
        let mut state = self.connection.lock()?;
        self.is_over = !state.send_piece(self.id, self.round, choice, piece);
        self.served += len;
        state.leave();
        Ok(())
    }

    /// Gathers a run into chunks, and hands each over while the next is being filled.
    async fn stage(
        &mut self,
        choice: Choice,
        mut run: Regions,
        device: Device,
        chunk: usize,
    ) -> Result<()> {
        let (connection, routes) = (self.connection.clone(), self.routes.clone());
        let path = choice.channel.and_then(|channel| routes.get(channel)).map(|route| &route.path);
        let gather = async |from: Regions| {
            let devices = &connection.context.devices;
            let chunk = match path.and_then(|path| path.stage(device, from.len())) {
                Some(chunk) => chunk?,
                None if device.is_cpu() => devices.chunk(from.len())?,
                None => {
                    return Err(ErrorKind::Unavailable.because("the channel has no staging memory"));
                }
            };
            let (to, filled) = RegionsMut::open(vec![chunk.strided(0, [from.len()], [1])?]);
            devices.copy(from, to, connection.runtime()).await?;
            Ok(filled.await.into_iter().map(|chunk| chunk.freeze().region()).collect::<Regions>())
        };
        let (id, round, mut gathering) = (self.id, self.round, FuturesOrdered::new());
        while !self.is_over && (!run.is_empty() || !gathering.is_empty()) {
            let must_wait = gathering.is_empty();
            let room = connection.until(Topic::Sent(id), |machine| {
                let room = machine.room_for_chunks(id, round, CHUNKS_IN_FLIGHT);
                (room != Some(0) || !must_wait).then_some(Ok(room))
            });
            let Some(room) = room.await? else {
                self.is_over = true;
                break;
            };
            while gathering.len() < room.min(GATHERS_IN_FLIGHT) && !run.is_empty() {
                gathering.push_back(gather(run.split_to(run.len().min(chunk.max(1)))));
            }
            if let Some(filled) = gathering.next().await {
                self.hand_over(choice, filled?).await?;
            }
        }
        Ok(())
    }
}
