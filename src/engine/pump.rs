//! Moves bytes between the machine and the link.
//!
//! The reader and the writer are batons: a thread takes one out of the state, does its I/O with the
//! lock released, and puts it back. Whoever finds a baton gone leaves the work to its holder.

use std::{
    io,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::Context,
};

use super::{Locked, State, spin::Slice};
use crate::{
    backend::{Interest, Link},
    proto::{Decoded, Reader, Topic, Trash, Writer, violation},
};

struct Half<T> {
    codec: T,
    link: Arc<dyn Link>,
}

pub(super) struct Io {
    reader: Option<Box<Half<Reader>>>,
    writer: Option<Box<Half<Writer>>>,
    /// The link that each half moves to at its `Switch`.
    upgrade: Option<Arc<dyn Link>>,
    /// Whether the writer's link is so quick that short frames are written under the lock.
    writes_through: bool,
    /// Whether the writer's holder has been given a `Data` frame.
    writer_has_data: bool,
    reader_has_data: bool,
    /// A failed write does not end the pipe: what the peer sent before it went is still read.
    pub cannot_write: bool,
    pub cannot_read: bool,
    pub has_read: bool,
    pub has_written: bool,
}

impl Io {
    pub fn new(link: Arc<dyn Link>) -> Self {
        Self {
            writes_through: link.is_in_memory(),
            reader: Some(Box::new(Half { codec: Reader::default(), link: link.clone() })),
            writer: Some(Box::new(Half { codec: Writer::default(), link })),
            upgrade: None,
            writer_has_data: false,
            reader_has_data: false,
            cannot_write: false,
            cannot_read: false,
            has_read: true,
            has_written: true,
        }
    }
}

#[inline]
fn would_block(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

impl State {
    /// Whether bytes wait for the link, and nobody is writing them.
    #[inline]
    pub(super) fn has_backlog(&self) -> bool {
        let Some(writer) = self.io.writer.as_ref().filter(|_| !self.io.cannot_write) else {
            return false;
        };
        writer.codec.is_busy() || self.machine.has_output()
    }

    /// Lets the link's cache misses overlap with queueing the frames that are about to be written.
    #[inline]
    pub fn prepare_write(&self) {
        if let Io { writer: Some(half), writes_through: true, .. } = &self.io {
            half.link.prepare_write();
        }
    }

    /// Writes short frames with the lock held, if the link is quick enough for that.
    #[inline]
    fn write_through(&mut self) -> bool {
        if self.io.writes_through && self.machine.has_frames() {
            self.machine.flush_acknowledgements();
        }
        self.write_ahead()
    }

    /// As `write_through`, but leaves the acknowledgements to the frames that are about to follow.
    #[inline]
    pub fn write_ahead(&mut self) -> bool {
        let Io {
            writer: Some(half), writes_through: true, cannot_write: false, has_written, ..
        } = &mut self.io
        else {
            return false;
        };
        let moved = half.codec.write_through(&mut self.machine, |bytes| half.link.write(bytes));
        *has_written |= moved;
        moved
    }

    /// Whether the reader has work that the link will not announce.
    #[inline]
    pub(super) fn has_leftovers(&self) -> bool {
        self.io.reader.as_ref().is_some_and(|reader| reader.codec.has_work())
    }

    /// Whether a body is crossing the link.
    pub(super) fn is_streaming(&self) -> bool {
        self.io.writer_has_data || self.io.reader_has_data
    }

    pub(super) fn has_both_batons(&self) -> bool {
        self.io.reader.is_some() && self.io.writer.is_some()
    }

    /// Sets the link that `Switch` frames lead to.
    pub fn prepare_upgrade(&mut self, link: Option<Arc<dyn Link>>) {
        let unused = std::mem::replace(&mut self.io.upgrade, link);
        self.machine.discard(unused);
    }

    /// Makes the batons that are here let go of memory whose message has ended.
    pub fn release_stale(&mut self) {
        self.io.reader.iter_mut().for_each(|half| half.codec.release_stale(&mut self.machine));
        self.io.writer.iter_mut().for_each(|half| half.codec.release_stale(&mut self.machine));
    }

    pub(super) fn finish_link(&self) {
        self.io.writer.iter().for_each(|writer| writer.link.finish());
    }

    pub(super) fn drop_link(&mut self) {
        (self.io.cannot_read, self.io.cannot_write) = (true, true);
        let Io { reader, writer, upgrade, .. } = &mut self.io;
        self.machine.discard((reader.take(), writer.take(), upgrade.take()));
    }

    pub(super) fn shrink_buffers(&mut self) {
        self.machine.shrink();
        self.io.reader.iter_mut().for_each(|reader| reader.codec.shrink());
        if let Some(writer) = &mut self.io.writer {
            writer.codec.shrink();
            writer.link.trim();
        }
    }
}

impl Locked<'_> {
    /// Writes once, and says whether that moved anything.
    #[inline]
    pub(super) fn write_step(&mut self) -> bool {
        self.has_backlog() && (self.write_through() || self.write_batch())
    }

    #[inline(never)]
    fn write_batch(&mut self) -> bool {
        let Some(mut half) = self.io.writer.take() else { return false };
        half.codec.refill(&mut self.machine);
        self.io.writer_has_data = half.codec.is_within_data();
        let result = self.unlocked(|_| half.codec.push(|vectors| half.link.write(vectors)));
        if half.codec.settle(&mut self.machine)
            && let Some(upgrade) = &self.io.upgrade
        {
            half.link = upgrade.clone();
            self.io.writes_through = half.link.is_in_memory();
        }
        self.io.writer_has_data = half.codec.is_within_data();
        self.io.writer = Some(half);
        match result {
            Ok(()) => self.io.has_written = true,
            Err(error) if would_block(&error) => return false,
            Err(error) if error.kind() == io::ErrorKind::InvalidData => self.link_failed(error),
            Err(_) => self.io.cannot_write = true,
        }
        true
    }

    /// Reads once, and says whether that moved anything.
    pub(super) fn read_step(&mut self) -> bool {
        self.read_for(None, None)
    }

    /// Whether frames that have been read are waiting to be decoded.
    #[inline]
    pub(super) fn has_frames_in_hand(&self) -> bool {
        self.io.reader.as_ref().is_some_and(|reader| reader.codec.is_paused())
    }

    /// Decodes the frames in hand. Gives what that has freed, to be dropped outside the lock.
    pub fn catch_up(&mut self) -> Trash {
        if self.has_frames_in_hand() {
            self.read_step();
        }
        self.take_trash()
    }

    /// As `read_step`, but leaves in hand what follows the frames that are `awaited`. With a `slice`,
    /// keeps trying until that is over or the pipe changes in some other way.
    #[inline]
    pub(super) fn read_for(
        &mut self,
        awaited: Option<Topic>,
        mut slice: Option<&mut Slice>,
    ) -> bool {
        let Some(mut half) = self.io.reader.take() else { return false };
        let connection = self.connection;
        let result = match half.codec.is_paused() {
            true => Ok(()),
            false => self.unlocked(|changes| {
                loop {
                    let result = half
                        .codec
                        .pull(&connection.context.devices, |vectors| half.link.read(vectors));
                    let goes_on = result.as_ref().is_err_and(would_block)
                        && slice.as_mut().is_some_and(|slice| slice.goes_on())
                        && connection.changes.load(Relaxed) == changes;
                    if !goes_on {
                        return result;
                    }
                    std::hint::spin_loop();
                }
            }),
        };
        let decoded = match &result {
            Ok(()) => {
                let awaited = awaited.filter(|_| self.may_leave_frames());
                half.codec.decode(&mut self.machine, awaited)
            }
            Err(_) => {
                half.codec.release_stale(&mut self.machine);
                Ok(Decoded::Frames)
            }
        };
        match (decoded, &self.io.upgrade) {
            (Ok(Decoded::Frames), _) => {}
            (Ok(Decoded::Switch), Some(upgrade)) => half.link = upgrade.clone(),
            (Ok(Decoded::Switch), None) => {
                self.machine.on_violation(violation("a Switch to no link"))
            }
            (Err(error), _) => self.machine.on_violation(error),
        }
        self.io.reader_has_data = half.codec.is_within_data();
        self.io.reader = Some(half);
        match result {
            Ok(()) => self.io.has_read = true,
            Err(error) if would_block(&error) => return false,
            Err(_) if self.io.cannot_read => return false,
            Err(error) => self.link_failed(error),
        }
        true
    }

    #[cold]
    fn link_failed(&mut self, error: io::Error) {
        (self.io.cannot_read, self.io.cannot_write) = (true, true);
        match error.kind() {
            io::ErrorKind::InvalidData => self.machine.on_violation(violation(error)),
            io::ErrorKind::UnexpectedEof => {
                self.machine.on_lost("the connection ended without a goodbye")
            }
            _ => self.machine.on_lost(error),
        }
    }

    /// Writes the frames that are waiting, if the link has room.
    #[inline]
    pub(super) fn write_frames(&mut self) {
        if self.machine.has_frames() && !self.write_through() {
            self.write_frames_in_batches();
        }
    }

    #[inline(never)]
    fn write_frames_in_batches(&mut self) {
        // The first step may only finish an earlier batch, and the second may end with `Switch`.
        for _ in 0..3 {
            if !self.machine.has_frames() || !self.has_backlog() || !self.write_batch() {
                break;
            }
        }
    }

    /// Writes what the link takes at once, up to a few frames of a body.
    pub fn write_body(&mut self) {
        for _ in 0..8 {
            if !self.write_step() {
                break;
            }
        }
    }

    /// Waits until no thread reads the source of a message that has been withdrawn.
    pub fn await_writer(&mut self) {
        while self.io.writer.is_none() && self.io.writer_has_data && !self.io.cannot_write {
            self.unlocked(|_| std::thread::yield_now());
        }
        self.release_stale();
    }

    /// Asks the link to wake the driver. Says false if there is work to do now instead.
    pub(super) fn arm(&mut self) -> bool {
        let (Some(reader), Some(writer)) = (&self.io.reader, &self.io.writer) else { return true };
        let cx = &mut Context::from_waker(&self.connection.driver);
        let write = self.has_backlog();
        if reader.codec.has_work() {
            false
        } else if Arc::ptr_eq(&reader.link, &writer.link) {
            reader.link.poll_ready(cx, Interest { read: true, write }).is_pending()
        } else {
            reader.link.poll_ready(cx, Interest::READ).is_pending()
                && (!write || writer.link.poll_ready(cx, Interest::WRITE).is_pending())
        }
    }
}
