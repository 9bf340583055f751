//! Messages that we send: the lane's allowances, withdrawal, and the receiver's answers.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{
    Fate, LaneId, Machine, Stage, Topic,
    fate::{FailOnDrop, reclaim},
    lanes::{Lane, too_many_lanes},
    outbox::{MAX_DONE, Outbox},
    pieces::Serving,
};
use crate::{
    Error, ErrorKind, Result,
    backend::Place,
    proto::{
        violation,
        wire::{self, Body, Header, Kind, flag, reason_bytes},
    },
};

/// A packed message, and the source of its body.
pub struct Submission<'a, S> {
    pub payload: &'a mut Vec<u8>,
    /// The rest of the payload.
    pub tail: &'a [u8],
    pub cost: usize,
    pub inline_len: usize,
    pub body: Option<(&'a Body, S)>,
}

/// A message that the peer has not yet settled.
pub(super) struct Outbound<S> {
    pub lane: LaneId,
    cost: usize,
    pub is_announced: bool,
    /// Whether it has been withdrawn, or has failed in some other way.
    pub has_failed: bool,
    /// Gone then, and perhaps as soon as its receipt is.
    fate: Option<Arc<Fate>>,
    /// What the body has taken of the window.
    pub covered: usize,
    /// Gone once the source is no longer needed.
    pub serving: Option<Box<Serving<S>>>,
}

impl<S> Outbound<S> {
    fn advance(&self, stage: Stage) {
        self.fate.iter().for_each(|fate| fate.advance(stage));
    }

    #[inline]
    fn announce(
        &mut self,
        id: u64,
        payload: [&[u8]; 2],
        lane: &mut Lane,
        window: usize,
        to: &mut Outbox,
    ) {
        self.is_announced = true;
        lane.sending.descriptors += self.cost;
        let header = Header::new(Kind::Message, id);
        let Some(len) = self.serving.as_ref().map(|serving| serving.len) else {
            self.advance(Stage::Released);
            return to.push(header, &payload);
        };
        let fits = lane.sending.bodies + len <= window;
        to.push(header.flag_if(flag::COVERED, fits), &payload);
        if fits {
            self.cover(id, lane, to);
        } else if len <= window {
            lane.uncovered.push_back(id);
        }
    }

    /// Counts the body against the window, which lets its bytes go unasked.
    #[inline]
    fn cover(&mut self, id: u64, lane: &mut Lane, outbox: &mut Outbox) {
        let Some(serving) = &mut self.serving else { return };
        (self.covered, serving.may_push) = (serving.len, true);
        lane.sending.bodies += serving.len;
        if serving.should_be_kept {
            outbox.push(Header::new(Kind::Keep, id), &[]);
        }
        self.advance(Stage::Accepted);
    }
}

impl<S: Clone + Send + 'static> Machine<S> {
    /// Queues a message, and gives its id and what will become of it.
    #[inline]
    pub fn submit(&mut self, lane: LaneId, message: Submission<'_, S>) -> Result<(u64, Arc<Fate>)> {
        let Submission { payload, tail, cost, inline_len, body } = message;
        self.ending.check_sendable()?;
        wire::set_lane(payload, self.declare(lane)?);
        self.counters.messages_sent += 1;
        self.counters.inline_sent += inline_len as u64;
        let serving = body.map(|(body, source)| Box::new(Serving::new(lane, body, source)));
        self.ending.sources += usize::from(serving.is_some());
        // A sender that drops its receipts uses one fate over and over, which stays in the cache.
        let fate = self.spare_fate.take().or_else(|| reclaim(&mut self.sent.last_mut()?.fate));
        let fate = fate.unwrap_or_default();
        let (id, message) = self.sent.push(Outbound {
            lane,
            cost,
            is_announced: false,
            has_failed: false,
            fate: Some(fate.clone()),
            covered: 0,
            serving,
        });
        let lane = &mut self.lanes[lane];
        if lane.waiting.is_empty() && self.theirs.admits(lane.sending.descriptors, cost) {
            message.announce(id, [payload, tail], lane, self.theirs.window, &mut self.outbox);
        } else {
            payload.extend_from_slice(tail);
            lane.waiting.push_back((id, std::mem::take(payload)));
            self.ending.unannounced += 1;
        }
        Ok((id, fate))
    }

    #[inline]
    fn declare(&mut self, lane: LaneId) -> Result<u32> {
        if let Some(number) = self.lanes[lane].number {
            return Ok(number);
        }
        let number = self.lanes.declared;
        if number as usize >= self.theirs.lanes {
            return Err(too_many_lanes(self.theirs.lanes));
        }
        self.lanes.declared += 1;
        self.lanes[lane].number = Some(number);
        self.outbox
            .push(Header::new(Kind::Lane, number.into()), &[self.lanes[lane].name.as_bytes()]);
        Ok(number)
    }

    /// Where the receiver is expected to put tensors from each of these devices.
    pub fn expected_destinations(&self, lane: LaneId, sources: &[Place]) -> SmallVec<[Place; 1]> {
        let usage = &self.lanes[lane].sending;
        sources.iter().map(|&source| usage.destination_of(source).unwrap_or(source)).collect()
    }

    /// Lets waiting messages use what the lane has had back.
    fn admit_waiting(&mut self, lane: LaneId) {
        while let Some(&id) = self.lanes[lane].uncovered.front() {
            let len = self.serving(id).map_or(0, |serving| serving.len);
            if self.lanes[lane].sending.bodies + len > self.theirs.window {
                break;
            }
            self.lanes[lane].uncovered.pop_front();
            if let Some(message) = self.sent.get_mut(id) {
                message.cover(id, &mut self.lanes[lane], &mut self.outbox);
            }
            self.schedule(id);
            self.wake(Topic::Sent(id));
        }
        while let Some((id, _)) = self.lanes[lane].waiting.front() {
            let cost = self.sent.get_mut(*id).map_or(0, |message| message.cost);
            if !self.theirs.admits(self.lanes[lane].sending.descriptors, cost) {
                break;
            }
            let Some((id, payload)) = self.lanes[lane].waiting.pop_front() else { break };
            self.ending.unannounced -= 1;
            if let Some(message) = self.sent.get_mut(id) {
                let (lane, window) = (&mut self.lanes[lane], self.theirs.window);
                message.announce(id, [&payload, &[]], lane, window, &mut self.outbox);
            }
            self.schedule(id);
            self.wake(Topic::Sent(id));
        }
    }

    /// Asks the peer to take a body into its own memory, as soon as the window allows.
    pub fn ask_to_keep(&mut self, id: u64) {
        let Some(message) = self.sent.get_mut(id) else { return };
        let Some(serving) = &mut message.serving else { return };
        if !std::mem::replace(&mut serving.should_be_kept, true) && message.covered > 0 {
            self.outbox.push(Header::new(Kind::Keep, id), &[]);
        }
    }

    /// Withdraws a message, unless all of it has already gone. A `failure` is told to the peer too.
    pub fn withdraw(&mut self, id: u64, failure: Option<Error>) {
        let Some(message) = self.sent.get_mut(id) else { return };
        let (lane, is_announced) = (message.lane, message.is_announced);
        if is_announced && message.serving.is_none() {
            return;
        }
        let reason = failure.as_ref().map(Error::to_string).unwrap_or_default();
        let header = Header::new(Kind::Cancel, id).flag_if(flag::FAILED, failure.is_some());
        if let Some(failure) = &failure {
            self.ending.note_failed_send(failure);
        }
        self.fail_send(
            id,
            failure.unwrap_or(ErrorKind::Cancelled.because("the send was cancelled")),
        );
        if is_announced {
            // The message keeps its share of the allowances until the peer has let go of it.
            self.outbox.push(header, &[reason_bytes(&reason)]);
        } else {
            self.sent.remove(id);
            let waiting = &mut self.lanes[lane].waiting;
            if let Ok(index) = waiting.binary_search_by_key(&id, |(id, _)| *id) {
                waiting.remove(index);
                self.ending.unannounced -= 1;
            }
        }
        self.admit_waiting(lane);
        self.advance_close();
    }

    pub(super) fn fail_send(&mut self, id: u64, error: Error) {
        let serving = self.stop_serving(id);
        let Some(message) = self.sent.get_mut(id) else { return };
        message.has_failed = true;
        let failure = message.fate.take().map(|fate| FailOnDrop(fate, error));
        match serving {
            Some(serving) => self.discard((serving, failure)),
            None => drop(failure),
        }
        self.wake(Topic::Sent(id));
    }

    fn stop_serving(&mut self, id: u64) -> Option<Box<Serving<S>>> {
        let serving = self.sent.get_mut(id)?.serving.take()?;
        self.outbox.ready.remove(&(serving.turn, id));
        self.ending.sources -= 1;
        Some(serving)
    }

    pub(super) fn on_held(&mut self, id: u64) {
        if self.sent.get_mut(id).is_some_and(|message| message.is_announced)
            && let Some(serving) = self.stop_serving(id)
        {
            self.trash.push(serving);
            self.sent.get_mut(id).into_iter().for_each(|message| message.advance(Stage::Released));
            self.wake(Topic::Sent(id));
            self.advance_close();
        }
    }

    #[inline]
    pub(super) fn on_done(&mut self, first: u64, payload: &[u8]) -> Result<()> {
        let count = payload.first_chunk().map(|count| u32::from_le_bytes(*count));
        let count =
            count.filter(|&count| count <= MAX_DONE).ok_or_else(|| violation("a bad Done"))?;
        (0..count).for_each(|step| self.settle_send(first.wrapping_add(step.into())));
        self.advance_close();
        Ok(())
    }

    pub(super) fn on_reject(&mut self, id: u64, reason: &str) {
        if self.sent.get_mut(id).is_some_and(|message| message.is_announced) {
            let error = format_args!("the peer rejected the message: {reason}");
            self.fail_send(id, ErrorKind::Rejected.because(error));
            self.settle_send(id);
            self.advance_close();
        }
    }

    #[inline(always)]
    pub(super) fn settle_send(&mut self, id: u64) {
        // An answer about a message that the peer cannot know of counts for nothing.
        let Some(message) = self.sent.get_mut(id).filter(|message| message.is_announced) else {
            return;
        };
        match reclaim(&mut message.fate) {
            None => message.advance(Stage::Settled),
            spare => self.spare_fate = spare,
        }
        if let Some(serving) = message.serving.take() {
            self.outbox.ready.remove(&(serving.turn, id));
            self.ending.sources -= 1;
            self.trash.push(serving);
        }
        let (lane_id, lane) = (message.lane, &mut self.lanes[message.lane]);
        lane.sending.descriptors -= message.cost;
        lane.sending.bodies -= message.covered;
        let has_waiting = !lane.uncovered.is_empty() || !lane.waiting.is_empty();
        self.sent.remove(id);
        self.wake(Topic::Sent(id));
        if has_waiting {
            self.admit_waiting(lane_id);
        }
    }
}
