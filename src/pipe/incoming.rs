use std::{fmt, sync::Arc};

use bytes::Bytes;

use super::{Pipe, ReadIntoError, into, pooled};
use crate::{
    BorrowedMessage, Device, Error, ErrorKind, Message, Result, Stream, TensorMut, TensorSpec,
    engine::Connection,
    proto::{Arrival, wire::Descriptor},
};

/// A message whose descriptor has come. The receiver now chooses its memory, or refuses it.
///
/// Dropped undecided, or during a read, it goes back to the head of its lane. Several may be held
/// and read at once, and then finish in any order.
///
/// A read that fails for want of memory, or of a working device or channel, ends the message: its
/// sender is told. A read of a message that its sender has withdrawn fails with
/// [`ErrorKind::Cancelled`].
#[must_use = "a message that is not read goes back to the head of its lane"]
pub struct Incoming {
    pipe: Pipe,
    /// Gone once the message is settled.
    arrival: Option<Box<Arrival>>,
}

impl Incoming {
    #[inline]
    pub(super) fn new(pipe: Pipe, arrival: Box<Arrival>) -> Self {
        Self { pipe, arrival: Some(arrival) }
    }

    #[inline]
    pub(super) fn arrival(&self) -> &Arrival {
        self.arrival.as_ref().expect("settling consumes the message")
    }

    #[inline]
    pub(super) fn descriptor(&self) -> &Descriptor {
        &self.arrival().descriptor
    }

    #[inline]
    pub(super) fn parts_mut(&mut self) -> (&Connection, &mut Descriptor) {
        let arrival = self.arrival.as_mut().expect("settling consumes the message");
        (self.pipe.connection(), &mut arrival.descriptor)
    }

    #[inline]
    pub(super) fn connection(&self) -> &Arc<Connection> {
        self.pipe.connection()
    }

    /// Lets the path get a device ready while the destination is allocated, checked and fenced.
    pub(super) fn expect_fetch(&self, device: Option<Device>) {
        let Some(device) = device.filter(|device| !device.is_cpu()) else { return };
        let offer = self.connection().lock().ok().and_then(|state| {
            Some((state.machine.sole_offer(self.arrival().id)?, state.routes().ok()?))
        });
        if let Some(((channel, ticket), routes)) = offer
            && let Some(route) = routes.get(channel)
        {
            route.path.expect_fetch(&ticket, device);
        }
    }

    /// The metadata.
    pub fn metadata(&self) -> &Bytes {
        self.descriptor().message.metadata()
    }

    #[doc(hidden)]
    pub fn hint_bytes(&self) -> &Bytes {
        self.descriptor().message.hint_bytes()
    }

    pub(crate) fn envelope(&self) -> &[u8] {
        &self.descriptor().envelope
    }

    pub(crate) fn has_body(&self) -> bool {
        self.descriptor().body.is_some()
    }

    /// The tensors' names, dtypes, shapes and devices.
    pub fn specs(&self) -> &[TensorSpec] {
        self.descriptor().specs()
    }

    /// The memory that the tensors take. Tied ones count once.
    pub fn byte_len(&self) -> usize {
        let descriptor = self.descriptor();
        descriptor.inline_len + descriptor.body.as_ref().map_or(0, |body| body.len)
    }

    /// Receives into pooled memory, or the context's [`Allocator`](crate::Allocator)'s.
    ///
    /// The tensors are contiguous, and tied ones stay tied. Each arrives on the kind of device that
    /// it left: on the same GPU if this process sees it, else on the first, or else on the host.
    #[inline]
    pub async fn read(mut self) -> Result<Message> {
        if self.is_whole() {
            return Ok(self.take_whole());
        }
        // The box keeps this future small.
        Box::pin(pooled::read(self, None, false)).await
    }

    /// As [`read`](Self::read), with every tensor on `device`, for use on `stream`.
    pub async fn read_on(self, device: Device, stream: Stream) -> Result<Message> {
        pooled::read(self, Some((device, stream)), false).await
    }

    /// As [`read`](Self::read), but a tensor from the sender's [`Pipe::alloc`] is not copied.
    ///
    /// The sender's memory stays out of its pool for as long as the view lives.
    pub async fn borrow(mut self) -> Result<BorrowedMessage> {
        let message = match pooled::view_whole(&mut self).await {
            Some(()) => pooled::assemble(self, None),
            None => Box::pin(pooled::read(self, None, true)).await,
        };
        message.map(BorrowedMessage)
    }

    /// Receives into the caller's tensors, one for each of [`specs`](Self::specs), on any device
    /// and in any layout. They come back, on error too.
    ///
    /// Dtypes and shapes are checked first: after an [`ErrorKind::Mismatch`] nothing has been
    /// written, and the message is still queued. A tied source fills every destination. A GPU tensor
    /// is written after the work that is on its stream when the future is first polled.
    ///
    /// If the future is dropped, so are the tensors, once nothing can write to them. To get them
    /// back, use [`read_into_until`](Self::read_into_until).
    pub async fn read_into(self, tensors: Vec<TensorMut>) -> Result<Vec<TensorMut>, ReadIntoError> {
        into::read(self, tensors, std::future::pending::<()>()).await
    }

    /// As [`read_into`](Self::read_into), but gives up when `stop` resolves. It then fails with
    /// [`ErrorKind::Cancelled`], and the message goes back to the head of its lane.
    pub async fn read_into_until(
        self,
        tensors: Vec<TensorMut>,
        stop: impl Future,
    ) -> Result<Vec<TensorMut>, ReadIntoError> {
        into::read(self, tensors, stop).await
    }

    /// Refuses the message. The sender's receipt fails with [`ErrorKind::Rejected`] and `reason`.
    pub fn reject(mut self, reason: impl AsRef<str>) {
        self.settle(Some(reason.as_ref()));
    }

    /// Whether the descriptor already holds what `read` would give.
    #[inline]
    fn is_whole(&self) -> bool {
        !self.descriptor().has_gaps && self.connection().context.settings.allocator.is_none()
    }

    /// Receives the message as it stands in the descriptor.
    #[inline]
    pub(super) fn take_whole(&mut self) -> Message {
        let mut arrival = self.arrival.take().expect("settling consumes the message");
        let Ok(mut state) = self.connection().lock() else {
            return arrival.descriptor.take_whole();
        };
        let message = state.machine.receive_whole(arrival);
        state.leave();
        message
    }

    /// Ends the message.
    pub(super) fn settle(&mut self, refusal: Option<&str>) {
        let arrival = self.arrival.take().expect("settling consumes the message");
        if let Ok(mut state) = self.pipe.connection().lock() {
            state.machine.settle(&arrival, refusal);
            state.release_stale();
            state.leave();
        }
    }

    /// Ends the message with a failure, unless that lies in what the caller has asked for.
    #[cold]
    pub(super) fn fail(mut self, error: Error) -> Error {
        if !matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::InvalidInput) {
            self.settle(Some(&error.to_string()));
        }
        self.pipe.receive_error(error)
    }

    /// Leaves the message queued.
    #[cold]
    pub(super) fn postpone(self, error: Error) -> Error {
        self.pipe.receive_error(error)
    }
}

impl Drop for Incoming {
    #[inline]
    fn drop(&mut self) {
        if let Some(arrival) = self.arrival.take() {
            let _ = self.pipe.connection().update(|machine| machine.put_back(arrival));
        }
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Incoming")
            .field("metadata", self.metadata())
            .field("specs", &self.specs())
            .finish()
    }
}
