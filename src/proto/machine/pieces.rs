//! Bodies that we send: the pieces of the current round, and whose turn it is on the link.

use std::{
    collections::VecDeque,
    ops::Bound::{Excluded, Unbounded},
};

use smallvec::SmallVec;

use super::{
    Event, LaneId, Machine, Topic,
    outbox::{Outbox, Turn},
};
use crate::{
    Result,
    backend::{Loan, Place, Regions},
    proto::{
        violation,
        wire::{Body, Header, Kind, Want, flag},
    },
};

/// An urgent frame waits behind at most one `Data` frame: about 100 µs on a fast link.
const DATA_FRAME: usize = 512 << 10;

/// The next bytes of a body.
#[derive(Debug)]
pub enum Outgoing {
    Data { regions: Regions, is_staged: bool },
    Offer(Offer),
}

#[derive(Debug)]
pub struct Offer {
    pub channel: u8,
    pub len: usize,
    pub loan: Loan,
    pub is_staged: bool,
}

impl Outgoing {
    pub fn len(&self) -> usize {
        match self {
            Self::Data { regions, .. } => regions.len(),
            Self::Offer(offer) => offer.len,
        }
    }

    fn is_staged(&self) -> bool {
        matches!(
            self,
            Self::Data { is_staged: true, .. } | Self::Offer(Offer { is_staged: true, .. })
        )
    }
}

pub(super) struct Serving<S> {
    pub len: usize,
    pub turn: Turn,
    /// Whether `Data` may go, and chunks be staged: the body is covered, or has been asked for.
    pub may_push: bool,
    pub should_be_kept: bool,
    places: SmallVec<[Place; 1]>,
    round: Round,
    source: S,
}

/// One attempt at sending a body.
#[derive(Default)]
struct Round {
    number: u16,
    queue: VecDeque<Outgoing>,
    /// How much of the body has been put into frames.
    framed: usize,
    /// The loans that the peer knows of: their offsets, and whether they are staging chunks.
    loans: SmallVec<[(usize, bool, Loan); 1]>,
    /// The staging chunks that are queued or lent.
    chunks: usize,
}

impl Round {
    fn offer(
        &mut self,
        id: u64,
        Offer { channel, len, loan, is_staged }: Offer,
        outbox: &mut Outbox,
    ) {
        let header =
            Header::new(Kind::Offer, id).round(self.number).flag_if(flag::STAGED, is_staged);
        outbox.push(header, &[&(len as u64).to_le_bytes(), &[channel], loan.ticket()]);
        self.loans.push((self.framed, is_staged, loan));
        self.framed += len;
    }
}

impl<S> Serving<S> {
    pub fn new(lane: LaneId, body: &Body, source: S) -> Self {
        Self {
            len: body.len,
            turn: (lane, body.len.ilog2() / 4),
            may_push: false,
            should_be_kept: false,
            places: SmallVec::from_slice(&body.places),
            round: Round::default(),
            source,
        }
    }
}

impl<S: Clone + Send + 'static> Machine<S> {
    pub(super) fn serving(&mut self, id: u64) -> Option<&mut Serving<S>> {
        self.sent.get_mut(id)?.serving.as_deref_mut()
    }

    /// Whether the message still holds its source.
    pub fn is_serving(&mut self, id: u64) -> bool {
        self.serving(id).is_some()
    }

    fn current(&mut self, id: u64, round: u16) -> Option<&mut Serving<S>> {
        self.serving(id).filter(|serving| serving.round.number == round)
    }

    /// Adds the next piece of a body. Says false if that round is over.
    pub fn push_piece(&mut self, id: u64, round: u16, piece: Outgoing) -> bool {
        let message = self.sent.get_mut(id);
        let is_announced = message.as_ref().is_some_and(|message| message.is_announced);
        let serving = message.and_then(|message| message.serving.as_deref_mut());
        let Some(Serving { round, .. }) = serving.filter(|serving| serving.round.number == round)
        else {
            self.discard(piece);
            return false;
        };
        round.chunks += usize::from(piece.is_staged());
        match piece {
            Outgoing::Offer(offer) if is_announced && round.queue.is_empty() => {
                round.offer(id, offer, &mut self.outbox)
            }
            piece => {
                round.queue.push_back(piece);
                self.schedule(id);
            }
        }
        true
    }

    /// How many more chunks may be staged, if `most` may be in flight. `None` if the round is over.
    pub fn room_for_chunks(&mut self, id: u64, round: u16, most: usize) -> Option<usize> {
        let serving = self.current(id, round)?;
        Some(if serving.may_push { most.saturating_sub(serving.round.chunks) } else { 0 })
    }

    /// Sends the offers at the front of a body's queue, and lines up the `Data` behind them.
    pub(super) fn schedule(&mut self, id: u64) {
        let Some(message) = self.sent.get_mut(id).filter(|message| message.is_announced) else {
            return;
        };
        let Some(Serving { round, may_push, turn, .. }) = message.serving.as_deref_mut() else {
            return;
        };
        while let Some(piece) = round.queue.pop_front() {
            let Outgoing::Offer(offer) = piece else {
                round.queue.push_front(piece);
                if *may_push {
                    self.outbox.ready.insert((*turn, id));
                }
                return;
            };
            round.offer(id, offer, &mut self.outbox);
        }
    }

    /// Cuts the next `Data` frame.
    pub(super) fn next_data(&mut self) -> Option<(Header, Regions)> {
        let ready = &mut self.outbox.ready;
        let first = ready.first()?;
        let after = |turn| ready.range((Excluded((turn, u64::MAX)), Unbounded)).next();
        let (turn, id) = *self.outbox.last_turn.and_then(after).unwrap_or(first);
        self.outbox.last_turn = Some(turn);
        let round = &mut self.serving(id)?.round;
        let Some(Outgoing::Data { regions, is_staged }) = round.queue.front_mut() else {
            return None;
        };
        let frame = regions.split_to(regions.len().min(DATA_FRAME));
        round.framed += frame.len();
        let header = Header { len: frame.len(), ..Header::new(Kind::Data, id).round(round.number) };
        if regions.is_empty() {
            let was_staged = *is_staged;
            round.chunks -= usize::from(was_staged);
            round.queue.pop_front();
            self.outbox.ready.remove(&(turn, id));
            self.schedule(id);
            if was_staged {
                self.wake(Topic::Sent(id));
            }
        }
        Some((header, frame))
    }

    pub(super) fn on_want(&mut self, header: Header, want: Want) -> Result<()> {
        let id = header.id;
        let Some(message) = self.sent.get_mut(id).filter(|message| message.is_announced) else {
            return Ok(());
        };
        let Some(serving) = message.serving.as_deref_mut() else { return Ok(()) };
        if want.destinations.len() != serving.places.len() {
            return Err(violation("a Want that does not fit its message"));
        }
        self.lanes[message.lane].sending.remember(&serving.places, &want.destinations);
        serving.may_push = true;
        if header.round != serving.round.number {
            let round = header.round;
            let old =
                std::mem::replace(&mut serving.round, Round { number: round, ..Round::default() });
            self.events.push(Event::Serve { id, round, source: serving.source.clone(), want });
            self.outbox.ready.remove(&(serving.turn, id));
            self.discard(old);
        }
        self.schedule(id);
        self.wake(Topic::Sent(id));
        Ok(())
    }

    pub(super) fn on_fetched(&mut self, header: Header, payload: &[u8]) -> Result<()> {
        let offset = payload.first_chunk().ok_or_else(|| violation("a bad Fetched"))?;
        let offset = u64::from_le_bytes(*offset) as usize;
        let Some(Serving { round, .. }) = self.current(header.id, header.round) else {
            return Ok(());
        };
        if let Some(index) = round.loans.iter().rposition(|loan| (loan.0, loan.1) == (offset, true))
        {
            round.chunks -= 1;
            let loan = round.loans.remove(index);
            self.discard(loan);
            self.wake(Topic::Sent(header.id));
        }
        Ok(())
    }
}
