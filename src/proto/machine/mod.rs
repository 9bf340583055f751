//! The state of one end of a pipe.
//!
//! ```text
//!  sender                                     receiver
//!  submit ── waits for the lane's allowance
//!            Message ───────────────────────▶ queued ◀──────────┐
//!            Data / Offer ──────────────────▶   │ take          │ put back
//!            ◀─────────────────────── Want    being read ───────┘
//!            Keep ▶        ◀ Held (source is released)
//!            ◀────────────── Done / Reject    settled
//! ```
//!
//! Data follows unasked if the body is *covered* by the lane's window; otherwise it waits for `Want`.
//! `Done` returns the message's share of the window, so there is no other credit.

mod body;
mod claims;
mod ending;
mod fate;
mod ids;
mod inbound;
mod landing;
mod lanes;
mod outbound;
mod outbox;
mod pieces;
mod sides;

use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use self::{
    body::InboundBody, ending::Ending, ids::Sequence, lanes::Lanes, outbound::Outbound,
    outbox::Outbox, sides::Side,
};
pub use self::{
    body::{Piece, PieceSource},
    claims::Claim,
    fate::{Fate, Stage},
    inbound::Arrival,
    landing::{Landing, SHORTEST_DIRECT_ROW},
    lanes::LaneId,
    outbound::Submission,
    outbox::Batch,
    pieces::{Offer, Outgoing},
};
use super::{
    violation,
    wire::{Header, Kind, Want, flag},
};
use crate::{Result, limits::PipeLimits};

/// Message ids start just below 2^32, so that every pipe would soon show a counter that is too narrow.
const FIRST_ID: u64 = (1 << 32) - 8;

/// Something that a caller can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Topic {
    /// A message at the head of a lane.
    Lane(LaneId),
    /// Progress of a message that we sent.
    Sent(u64),
    /// Progress of a body that we receive.
    Body(u64),
    /// A note for a back end.
    Side(usize),
    /// Progress of our close, or the pipe's end.
    Ending,
}

impl Topic {
    /// Whether a message's latency depends on it.
    #[inline]
    pub fn is_urgent(self) -> bool {
        !matches!(self, Self::Side(_) | Self::Ending)
    }
}

/// What the machine needs its surroundings to do, once the pipe's lock is released.
#[derive(Debug)]
pub enum Event<S> {
    Wake(Topic),
    WakeAll,
    /// Offer a body again, from its start.
    Serve {
        id: u64,
        round: u16,
        source: S,
        want: Want,
    },
    /// Take a body into our own memory, unless somebody reads it first.
    Absorb(u64),
}

/// Things whose destructors may be slow, or be the user's, and so must not run under the lock.
pub type Trash = SmallVec<[Box<dyn Send>; 2]>;

/// Messages and inline bytes so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub messages_sent: u64,
    pub messages_received: u64,
    pub inline_sent: u64,
    pub inline_received: u64,
}

/// One end of a pipe. `S` is whatever the surroundings need in order to serve a body.
pub struct Machine<S> {
    ours: PipeLimits,
    theirs: PipeLimits,
    lanes: Lanes,
    sent: Sequence<Outbound<S>>,
    bodies: HashMap<u64, Box<InboundBody>>,
    unread: usize,
    sides: Vec<Side>,
    outbox: Outbox,
    ending: Ending,
    /// What earlier messages have left, so that the next ones need not allocate.
    spare_arrival: Option<Box<Arrival>>,
    spare_body: Option<Box<InboundBody>>,
    spare_fate: Option<Arc<Fate>>,
    pub counters: Counters,
    /// Whether anybody sleeps on an urgent topic. If not, those wakes only set `has_changed`.
    pub has_sleepers: bool,
    pub has_changed: bool,
    pub events: Vec<Event<S>>,
    pub trash: Trash,
}

impl<S: Clone + Send + 'static> Machine<S> {
    /// `sides` is how many queues of notes the back ends may use.
    pub fn new(ours: PipeLimits, theirs: PipeLimits, sides: usize) -> Self {
        Self {
            ours,
            theirs,
            lanes: Lanes::new(),
            sent: Sequence::starting_at(FIRST_ID),
            bodies: HashMap::default(),
            unread: 0,
            sides: (0..sides).map(|_| Side::default()).collect(),
            outbox: Outbox::default(),
            ending: Ending::default(),
            spare_arrival: None,
            spare_body: None,
            spare_fate: None,
            counters: Counters::default(),
            has_sleepers: false,
            has_changed: false,
            events: Vec::new(),
            trash: Trash::new(),
        }
    }

    pub fn our_limits(&self) -> &PipeLimits {
        &self.ours
    }

    /// Takes any frame but `Data` and `Switch`, which the reader handles. An error ends the pipe.
    #[inline]
    pub fn on_frame(&mut self, header: Header, payload: &[u8]) -> Result<()> {
        let (id, text) = (header.id, || String::from_utf8_lossy(payload));
        match header.kind {
            Kind::Message => return self.on_message(header, payload),
            Kind::Done => return self.on_done(id, payload),
            Kind::Offer => return self.on_offer(header, payload),
            Kind::Lane => return self.lanes.on_declared(id, payload, &self.ours),
            Kind::Keep => return self.on_keep(id),
            Kind::Want => return self.on_want(header, Want::decode(payload)?),
            Kind::Fetched => return self.on_fetched(header, payload),
            Kind::Side => return self.on_note(id, payload),
            Kind::Close => return self.on_close(),
            Kind::Closed => return self.on_closed(),
            Kind::Cancel => self.on_cancel(id, header.has(flag::FAILED).then(text).as_deref()),
            Kind::Held => self.on_held(id),
            Kind::Reject => self.on_reject(id, &text()),
            Kind::Bye => self.on_bye(),
            Kind::Abort => self.on_abort(&text()),
            Kind::Ping | Kind::Optional => {}
            Kind::Data | Kind::Switch => return Err(violation("a frame out of place")),
        }
        Ok(())
    }

    #[inline]
    fn wake(&mut self, topic: Topic) {
        self.has_changed = true;
        if self.has_sleepers || !topic.is_urgent() {
            self.events.push(Event::Wake(topic));
        }
    }

    pub fn discard(&mut self, thing: impl Send + 'static) {
        self.has_changed = true;
        self.trash.push(Box::new(thing));
    }

    /// Gives back memory that a burst has left behind.
    pub fn shrink(&mut self) {
        self.sent.shrink();
        self.bodies.shrink_to(64);
        self.events.shrink_to(64);
        self.outbox.shrink();
        self.lanes.shrink();
    }
}
