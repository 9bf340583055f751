//! Messages that we receive: the lanes' queues, and our answers.

use std::collections::hash_map::Entry;

use super::{Event, LaneId, Machine, Topic, body::InboundBody};
use crate::{
    Error, ErrorKind, Message, Result,
    proto::{
        violation,
        wire::{Descriptor, Header, Kind, flag, reason_bytes},
    },
};

/// A message that has arrived. Whoever takes it must `put_back` or `settle` it.
#[derive(Debug, Default)]
pub struct Arrival {
    pub id: u64,
    pub lane: LaneId,
    pub descriptor: Descriptor,
}

impl<S: Clone + Send + 'static> Machine<S> {
    #[inline]
    pub(super) fn on_message(&mut self, header: Header, payload: &[u8]) -> Result<()> {
        let id = header.id;
        let mut arrival = self.spare_arrival.take().unwrap_or_default();
        let descriptor = &mut arrival.descriptor;
        let number = descriptor.unpack(payload, &self.ours)?;
        let lane_id = self.lanes.of_peer(number)?;
        let lane = &mut self.lanes[lane_id];
        if id <= lane.last_id || self.ending.peer_has_closed {
            return Err(violation("a message out of order"));
        }
        if !self.ours.admits(lane.receiving.descriptors, descriptor.cost) {
            return Err(violation("more messages than the lane's window allows"));
        }
        if let Some(body) = &descriptor.body {
            let Entry::Vacant(entry) = self.bodies.entry(id) else {
                return Err(violation("two messages with one id"));
            };
            let (spare, is_covered) = (self.spare_body.take(), header.has(flag::COVERED));
            entry.insert(InboundBody::new(spare, lane_id, body.clone(), is_covered));
        }
        self.unread += 1;
        lane.last_id = id;
        lane.receiving.descriptors += descriptor.cost;
        (arrival.id, arrival.lane) = (id, lane_id);
        lane.queue.push_back(arrival);
        if lane.queue.len() == 1 {
            self.wake(Topic::Lane(lane_id));
        }
        Ok(())
    }

    /// Takes the message at the head of a lane. `None` says to wait.
    #[inline]
    pub fn take(&mut self, lane: LaneId) -> Option<Result<Box<Arrival>>> {
        match self.lanes[lane].queue.pop_front() {
            Some(arrival) => Some(Ok(arrival)),
            None => self.ending.why_no_more_messages().map(Err),
        }
    }

    /// How many messages have arrived, and are not yet settled.
    pub fn unread(&self) -> usize {
        self.unread
    }

    /// Whether a caller that waits for a lane's message, or for an unread body, needs no more frames.
    #[inline]
    pub fn has_frames_for(&self, topic: Topic) -> bool {
        let is_framed =
            |id| self.bodies.get(&id).is_some_and(|body| body.is_framed() && body.is_unclaimed());
        match topic {
            Topic::Lane(lane) => (self.lanes[lane].queue.front())
                .is_some_and(|head| head.descriptor.body.is_none() || is_framed(head.id)),
            Topic::Body(id) => is_framed(id),
            _ => false,
        }
    }

    /// Receives a message as it stands in its descriptor.
    #[inline]
    pub fn receive_whole(&mut self, mut arrival: Box<Arrival>) -> Message {
        self.settle(&arrival, None);
        let message = arrival.descriptor.take_whole();
        self.spare_arrival = Some(arrival);
        message
    }

    /// Returns an undecided message to its place in the lane.
    pub fn put_back(&mut self, arrival: Box<Arrival>) {
        let is_lost = arrival.descriptor.body.is_some()
            && self.bodies.get(&arrival.id).is_none_or(|body| body.is_withdrawn());
        let follows_gap = self.lanes[arrival.lane].first_lost.is_some_and(|lost| arrival.id > lost);
        if is_lost || follows_gap || self.ending.is_aborted_here {
            return self.settle(&arrival, Some("withdrawn"));
        }
        let (lane, queue) = (arrival.lane, &mut self.lanes[arrival.lane].queue);
        queue.insert(queue.partition_point(|other| other.id < arrival.id), arrival);
        self.wake(Topic::Lane(lane));
    }

    /// Ends a message: it has been received, or is refused for the reason given.
    #[inline]
    pub fn settle(&mut self, arrival: &Arrival, refusal: Option<&str>) {
        let Arrival { id, lane, descriptor } = arrival;
        let usage = &mut self.lanes[*lane].receiving;
        usage.descriptors -= descriptor.cost;
        self.unread -= 1;
        let mut freed = descriptor.cost;
        let mut is_awaited = self.ending.is_closing;
        if descriptor.body.is_some()
            && let Some(body) = self.bodies.remove(id)
        {
            usage.bodies -= body.charged;
            freed += body.layout.len;
            is_awaited |= body.should_be_kept || !body.is_covered;
            if body.holds_memory() {
                self.has_changed = true;
                self.trash.push(body);
            } else if body.is_worth_keeping() {
                self.spare_body = Some(body);
            }
            self.wake(Topic::Body(*id));
        }
        if refusal.is_none() {
            self.counters.messages_received += 1;
            self.counters.inline_received += descriptor.inline_len as u64;
        }
        if self.ending.has_ended() {
            return;
        }
        match refusal {
            None => self.outbox.acknowledge(*id, freed),
            Some(reason) => {
                self.outbox.push(Header::new(Kind::Reject, *id), &[reason_bytes(reason)])
            }
        }
        if is_awaited {
            self.outbox.flush_done();
            self.advance_close();
        }
    }

    pub(super) fn on_keep(&mut self, id: u64) -> Result<()> {
        let Some(body) = self.bodies.get_mut(&id) else {
            self.outbox.flush_done();
            return Ok(());
        };
        body.charge(&mut self.lanes[body.lane].receiving, &self.ours)?;
        if !std::mem::replace(&mut body.should_be_kept, true) && body.is_unclaimed() {
            self.events.push(Event::Absorb(id));
        }
        Ok(())
    }

    pub(super) fn on_cancel(&mut self, id: u64, failure: Option<&str>) {
        let error = match failure {
            Some(why) => {
                ErrorKind::Remote.because(format_args!("the peer failed to send it: {why}"))
            }
            None => ErrorKind::Cancelled.because("the sender withdrew the message"),
        };
        self.break_body(id, error);
    }

    /// Makes a body fail. A withdrawn one vanishes; any other fails the receive that meets it.
    pub fn break_body(&mut self, id: u64, error: Error) {
        let Some(body) = self.bodies.get_mut(&id) else { return };
        let (lane, remains) = (body.lane, body.break_with(error));
        let queue = &mut self.lanes[lane].queue;
        if body.is_withdrawn()
            && let Ok(index) = queue.binary_search_by_key(&id, |arrival| arrival.id)
            && let Some(arrival) = queue.remove(index)
        {
            self.settle(&arrival, Some("withdrawn"));
        }
        self.discard(remains);
        self.wake(Topic::Body(id));
        self.advance_close();
    }
}
