//! The frames that wait for the writer.

use std::collections::BTreeSet;

use super::{LaneId, Machine};
use crate::{
    backend::Regions,
    proto::wire::{Header, Kind},
};

/// The most messages that one `Done` may cover.
pub(super) const MAX_DONE: u32 = 4096;

/// Acknowledgements that nobody is known to wait for are sent once this many have gathered.
const LAZY_DONE: u32 = 256;

/// Copying this much takes about as long as releasing the pipe's lock and taking it again.
const SHORT_FRAMES: usize = 2 << 10;

/// Bodies take turns between lanes, and within a lane between sizes that differ about sixteenfold,
/// so that a small one passes a large one. Those of one lane and size go in order, since finishing
/// them one by one keeps the receiver's memory warm.
pub(super) type Turn = (LaneId, u32);

#[derive(Default)]
pub(super) struct Outbox {
    frames: Vec<u8>,
    /// The frames up to and including `Switch`.
    before_switch: Option<Vec<u8>>,
    /// A run of ids that will be acknowledged with the next frames.
    done: Option<(u64, u32)>,
    /// What they give back of the window.
    done_bytes: usize,
    /// The bodies that have `Data` to send.
    pub ready: BTreeSet<(Turn, u64)>,
    pub last_turn: Option<Turn>,
}

/// What the writer writes next.
#[derive(Default)]
pub struct Batch {
    /// Whole frames, and then the header of the `Data` frame if there is one.
    pub frames: Vec<u8>,
    pub data: Option<(u64, Regions)>,
    pub ends_with_switch: bool,
}

impl Outbox {
    #[inline(always)]
    pub fn push(&mut self, header: Header, payload: &[&[u8]]) {
        let len = payload.iter().map(|bytes| bytes.len()).sum();
        self.frames.extend_from_slice(&Header { len, ..header }.encode());
        payload.iter().for_each(|bytes| self.frames.extend_from_slice(bytes));
    }

    #[inline]
    pub fn acknowledge(&mut self, id: u64, freed: usize) {
        match &mut self.done {
            Some((first, count)) if first.wrapping_add(u64::from(*count)) == id => {
                *count += 1;
                if *count == LAZY_DONE {
                    self.flush_done();
                }
            }
            _ => {
                self.flush_done();
                self.done = Some((id, 1));
            }
        }
        self.done_bytes += if self.done.is_some() { freed } else { 0 };
    }

    #[inline]
    pub fn flush_done(&mut self) {
        if let Some((first, count)) = self.done.take() {
            self.done_bytes = 0;
            self.push(Header::new(Kind::Done, first), &[&count.to_le_bytes()]);
        }
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    pub fn shrink(&mut self) {
        self.frames.shrink_to(4096);
    }
}

impl<S: Clone + Send + 'static> Machine<S> {
    /// Whether `next_batch` has anything to give.
    #[inline]
    pub fn has_output(&self) -> bool {
        self.has_frames() || !self.outbox.ready.is_empty()
    }

    /// Whether frames other than `Data` are waiting.
    #[inline]
    pub fn has_frames(&self) -> bool {
        !self.outbox.frames.is_empty() || self.outbox.before_switch.is_some()
    }

    /// Sends the acknowledgements that were waiting for other frames to travel with.
    #[inline]
    pub fn flush_acknowledgements(&mut self) {
        self.outbox.flush_done();
    }

    /// Sends them if they give back much of the window. This waits for the caller's next visit,
    /// since a reply would carry them for nothing.
    #[inline]
    pub fn flush_due_acknowledgements(&mut self) {
        if self.outbox.done_bytes >= self.ours.window / 16 {
            self.outbox.flush_done();
        }
    }

    /// Makes the frames that follow go by the upgraded link.
    pub fn switch_link(&mut self) {
        self.outbox.push(Header::new(Kind::Switch, 0), &[]);
        self.outbox.before_switch = Some(std::mem::take(&mut self.outbox.frames));
    }

    /// The frames that wait, if they are few and need nothing but writing.
    #[inline]
    pub fn short_frames(&mut self) -> Option<&mut Vec<u8>> {
        if !(1..=SHORT_FRAMES).contains(&self.outbox.frames.len())
            || self.outbox.before_switch.is_some()
            || !self.outbox.ready.is_empty()
        {
            return None;
        }
        Some(&mut self.outbox.frames)
    }

    /// Fills `batch`, which the writer has emptied.
    #[inline]
    pub fn next_batch(&mut self, batch: &mut Batch) {
        if let Some(frames) = self.outbox.before_switch.take() {
            return *batch = Batch { frames, data: None, ends_with_switch: true };
        }
        self.outbox.flush_done();
        std::mem::swap(&mut batch.frames, &mut self.outbox.frames);
        if !self.outbox.ready.is_empty()
            && let Some((header, regions)) = self.next_data()
        {
            batch.frames.extend_from_slice(&header.encode());
            batch.data = Some((header.id, regions));
        }
    }
}
