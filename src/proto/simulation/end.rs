//! One simulated end: its machine, its link, and its events.

use std::io;

use super::{Direction, LANES, LIMITS, receiver::Read, sender::Job};
use crate::{
    DType, ErrorKind, Result, TensorMut,
    backend::Regions,
    proto::{Event, LaneId, Machine, Reader, Supplier, Topic, Writer},
};

/// The bytes that a link holds.
const LINK_CAPACITY: usize = 40_000;

pub struct End {
    pub machine: Machine<Regions>,
    pub(super) lanes: Vec<LaneId>,
    reader: Reader,
    writer: Writer,
    pub(super) jobs: Vec<Job>,
    pub(super) reads: Vec<Read>,
    pub(super) has_aborted: bool,
    first_cause: Option<String>,
}

pub(super) struct Heap;

impl Supplier for Heap {
    fn pooled(&self, len: usize) -> Result<TensorMut> {
        TensorMut::zeros(DType::U8, [len])
    }

    fn chunk(&self, len: usize) -> Result<TensorMut> {
        self.pooled(len)
    }
}

impl End {
    pub fn new() -> Self {
        let mut machine = Machine::new(LIMITS, LIMITS, 2);
        let lanes = LANES.iter().map(|name| machine.lane(name).unwrap().0).collect();
        let (reader, writer, jobs, reads) = Default::default();
        Self { machine, lanes, reader, writer, jobs, reads, has_aborted: false, first_cause: None }
    }

    /// Writes at most `most` bytes, and says whether any moved.
    pub fn write(&mut self, link: &mut Direction, most: usize, is_cut: bool) -> bool {
        if is_cut || !self.writer.is_busy() && !self.machine.has_output() {
            return false;
        }
        let mut write = |vectors: &[io::IoSlice<'_>]| {
            let before = link.bytes.len();
            let mut room = most.min(LINK_CAPACITY.saturating_sub(before));
            for vector in vectors {
                let part = &vector[..vector.len().min(room)];
                link.bytes.extend(part);
                room -= part.len();
            }
            Some(link.bytes.len() - before)
                .filter(|&count| count > 0)
                .ok_or(io::ErrorKind::WouldBlock.into())
        };
        // Some links take short frames straight from the machine.
        if most.is_multiple_of(2) && self.writer.write_through(&mut self.machine, &mut write) {
            return true;
        }
        self.writer.refill(&mut self.machine);
        let outcome = self.writer.push(write);
        self.writer.settle(&mut self.machine);
        outcome.is_ok()
    }

    /// Reads at most `most` bytes, and says whether anything moved.
    pub fn read(&mut self, link: &mut Direction, most: usize, is_cut: bool) -> bool {
        self.read_for(None, link, most, is_cut)
    }

    /// As `read`, but stops after the next message of `lane`.
    pub fn read_for(
        &mut self,
        lane: Option<usize>,
        link: &mut Direction,
        mut most: usize,
        is_cut: bool,
    ) -> bool {
        let outcome = self.reader.pull(&Heap, |vectors| {
            let before = link.bytes.len();
            for vector in vectors {
                let len = vector.len().min(most).min(link.bytes.len());
                io::Read::read_exact(&mut link.bytes, &mut vector[..len])?;
                most -= len;
            }
            match before - link.bytes.len() {
                0 if !is_cut => Err(io::ErrorKind::WouldBlock.into()),
                count => Ok(count),
            }
        });
        match outcome {
            Ok(()) => drop(
                self.reader
                    .decode(&mut self.machine, lane.map(|lane| Topic::Lane(self.lanes[lane])))
                    .map_err(|error| self.machine.on_violation(error)),
            ),
            Err(error)
                if error.kind() == io::ErrorKind::WouldBlock || self.machine.cause().is_some() =>
            {
                return false;
            }
            Err(error) => self.machine.on_lost(error),
        }
        true
    }

    pub(super) fn abort(&mut self) {
        self.has_aborted |= self.machine.cause().is_none();
        self.machine.abort(ErrorKind::Aborted.because("aborted here: by the dice"));
    }

    /// Drops the memory that the machine no longer wants.
    pub(super) fn release(&mut self) {
        self.reader.release_stale(&mut self.machine);
        self.writer.release_stale(&mut self.machine);
        self.machine.trash.clear();
    }

    /// Does what the engine does when it releases the lock, and says whether that made work.
    pub fn tidy(&mut self, outward: &mut Direction) -> bool {
        self.release();
        let work = self.jobs.len() + self.reads.len();
        for event in std::mem::take(&mut self.machine.events) {
            match event {
                Event::Serve { id, round, source, want } => {
                    let refused = want.refusals.iter().map(|refusal| refusal.channel).collect();
                    self.jobs.push(Job { id, round, rest: source, refused });
                }
                Event::Absorb(id) => self.reads.push(Read::absorbing(id)),
                Event::Wake(_) | Event::WakeAll => {}
            }
        }
        outward.loans.forget_revoked();
        self.jobs.len() + self.reads.len() > work
    }

    pub(super) fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.reads.is_empty()
    }

    /// An ending is of the right kind, and its first cause stays.
    pub(super) fn check_cause(&mut self, is_disaster: bool) {
        let Some(cause) = self.machine.cause() else { return };
        assert_eq!(self.first_cause.get_or_insert_with(|| cause.to_string()), &cause.to_string());
        match cause.kind() {
            ErrorKind::Aborted => assert!(self.has_aborted),
            ErrorKind::PeerLost => assert!(is_disaster && !self.has_aborted, "{cause}"),
            ErrorKind::Closed => assert!(!self.has_aborted),
            _ => panic!("an honest peer caused {cause:?}"),
        }
    }
}
