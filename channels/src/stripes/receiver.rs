//! Asks for slices of the peer's loans, and reads them into their destinations.

use std::{
    io::IoSliceMut,
    sync::{Arc, OnceLock},
};

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tensorduct_core::{
    Error, ErrorKind, Result,
    backend::{Interest, Link, Peer, RegionsMut},
};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
    task::JoinSet,
};

use super::{
    mover::{self, Step, Transfer, progress},
    protocol::{self, INTACT, LARGEST_SLICE, MOST_REQUESTS, MOST_VECTORS, REVOKED, Request},
};
use crate::wire::malformed;

/// A shorter slice is not worth waking two threads for.
const SMALLEST_SLICE: usize = 256 << 10;
/// How many slices a fetch asks each stripe for in advance, to cover the round trip.
const DEPTH: usize = 2;

pub(super) struct Receiver {
    peer: Arc<dyn Peer>,
    count: usize,
    /// Keeps all fetches together within what any one stripe may be asked for.
    requests: Arc<Semaphore>,
    stripes: Mutex<Stripes>,
    failure: Arc<OnceLock<Error>>,
}

#[derive(Default)]
struct Stripes {
    queues: Vec<Queue>,
    readers: JoinSet<()>,
}

struct Queue {
    slices: mpsc::Sender<Slice>,
    /// Each unfinished slice holds a reference, so the count is the stripe's load.
    load: Arc<()>,
}

/// A slice that has been asked for.
struct Slice {
    /// The bytes that have yet to come.
    left: usize,
    /// The fetch empties this when it is dropped. The bytes are then read and thrown away.
    destination: Arc<Mutex<Option<RegionsMut>>>,
    done: Option<oneshot::Sender<Result<()>>>,
    _places: (OwnedSemaphorePermit, Arc<()>),
}

struct Withdraw(Arc<Mutex<Option<RegionsMut>>>);

impl Drop for Withdraw {
    fn drop(&mut self) {
        let regions = self.0.lock().take();
        drop(regions);
    }
}

impl Receiver {
    pub(super) fn new(peer: Arc<dyn Peer>, count: usize) -> Self {
        let requests = Arc::new(Semaphore::new(MOST_REQUESTS));
        Self { peer, count, requests, stripes: Mutex::default(), failure: Arc::default() }
    }

    pub(super) async fn fetch(&self, loan: u64, offset: usize, regions: RegionsMut) -> Result<()> {
        // Cutting the bytes fine pays only while there are idle stripes to take them.
        let busy = MOST_REQUESTS - self.requests.available_permits();
        let ways = self.count.saturating_sub(busy).max(2);
        let slice_len = regions.len().div_ceil(ways).clamp(SMALLEST_SLICE, LARGEST_SLICE);
        stream::iter(regions.into_pieces(slice_len).enumerate())
            .map(|(index, slice)| self.fetch_slice(loan, offset + index * slice_len, slice))
            .buffer_unordered(self.count * DEPTH)
            .try_collect()
            .await
    }

    async fn fetch_slice(&self, loan: u64, offset: usize, regions: RegionsMut) -> Result<()> {
        let request = self.requests.clone().acquire_owned().await.map_err(|_| self.failure())?;
        let (len, (done, finished)) = (regions.len(), oneshot::channel());
        let withdraw = Withdraw(Arc::new(Mutex::new(Some(regions))));
        {
            // The request is sent under the lock, so that both ends queue slices in one order.
            let mut stripes = self.stripes.lock();
            let stripe = self.least_loaded(&mut stripes)?;
            let Queue { slices, load } = &stripes.queues[stripe];
            let (destination, _places) = (withdraw.0.clone(), (request, load.clone()));
            let slice = Slice { left: len, destination, done: Some(done), _places };
            slices.try_send(slice).map_err(|_| self.failure())?;
            self.peer.send(&Request { stripe, loan, offset, len }.encode());
        }
        finished.await.map_err(|_| self.failure())?
    }

    /// Picks a stripe, and opens another if all are busy.
    fn least_loaded(&self, stripes: &mut Stripes) -> Result<usize> {
        if self.failure.get().is_some() {
            return Err(self.failure());
        }
        let loads = stripes.queues.iter().map(|queue| Arc::strong_count(&queue.load) - 1);
        let next = stripes.queues.len();
        if let Some((_, stripe)) =
            loads.zip(0..).min().filter(|(load, _)| *load == 0 || next == self.count)
        {
            return Ok(stripe);
        }
        let (slices, queued) = mpsc::channel(MOST_REQUESTS);
        let (peer, failure) = (self.peer.clone(), self.failure.clone());
        let reader = async move {
            let link = protocol::connect(&*peer, next, peer.is_dialler()).await;
            mover::run(link, queued, peer.runtime(), |error| drop(failure.set(error))).await;
        };
        stripes.readers.spawn_on(reader, self.peer.runtime().tokio());
        stripes.queues.push(Queue { slices, load: Arc::default() });
        Ok(next)
    }

    fn failure(&self) -> Error {
        unavailable(self.failure.get().unwrap_or(&ErrorKind::Aborted.because("the pipe ended")))
    }
}

impl Transfer for Slice {
    const INTEREST: Interest = Interest::READ;

    fn step(&mut self, link: &dyn Link) -> Result<Step> {
        let mut state = [0];
        let Some(count) = read_once(link, self, &mut state)? else { return Ok(Step::Blocked) };
        if let Some(left) = self.left.checked_sub(count) {
            self.left = left;
            return Ok(Step::Moved);
        }
        let outcome = match state {
            [INTACT] => Ok(()),
            [REVOKED] => Err(ErrorKind::Cancelled.because("the sender took its memory back")),
            _ => return Err(malformed("a slice of unknown state")),
        };
        // The fetch may have been dropped.
        let _ = self.done.take().map(|done| done.send(outcome));
        Ok(Step::Finished)
    }
}

/// Reads more of a slice, and then the byte that follows it.
fn read_once(link: &dyn Link, slice: &Slice, state: &mut [u8; 1]) -> Result<Option<usize>> {
    let (left, mut destination) = (slice.left, slice.destination.lock());
    let Some(regions) = destination.as_mut() else {
        let mut scratch = vec![0; left.min(SMALLEST_SLICE)];
        let buffer = if left == 0 { &mut state[..] } else { &mut scratch };
        return progress(link.read(&mut [IoSliceMut::new(buffer)]));
    };
    let buffers = regions.slices_mut().chain([&mut state[..]]);
    let mut vectors: Vec<_> = buffers.take(MOST_VECTORS).map(IoSliceMut::new).collect();
    let count = progress(link.read(&mut vectors))?;
    regions.advance(count.unwrap_or(0).min(left));
    Ok(count)
}

fn unavailable(cause: &Error) -> Error {
    ErrorKind::Unavailable.because(format_args!("a stripe failed: {cause}"))
}
