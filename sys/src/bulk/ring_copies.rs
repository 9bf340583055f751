use std::ops::Range;

use super::{Contest, Entrant, LARGE, PAST_CACHE, Way};

/// If a ring's reader shares no cache with its writer, taking each line back can make a store ten
/// times slower than one that bypasses the cache. Otherwise, bypassing it halves the reader's speed,
/// which the writer's clock does not show.
pub(super) const INTO_RING: &[Entrant] =
    &[(Way::Plain, 1.), (Way::Streaming, 2.), (Way::Prefetching, 1.)];

/// A writer whose own source is not in the cache leaves the reader about as much work as it has.
const INTO_RING_FROM_LARGE: &[Entrant] =
    &[(Way::Prefetching, 1.), (Way::Streaming, 1.15), (Way::Plain, 1.)];

/// For a destination that is about to be read.
const INTO_CACHE: &[Entrant] = &[(Way::Plain, 1.), (Way::Prefetching, 1.)];

/// Short copies, and bytes that go by way of another buffer, leave gaps of up to this in a tensor.
const LONGEST_GAP: usize = 64 << 10;

/// One end's long copies into a ring or out of it. Those of [`LARGE`] tensors are judged apart.
#[derive(Debug)]
pub(crate) struct RingCopies {
    /// The addresses outside the ring that the latest have covered, one after another.
    covered: Range<usize>,
    small: Contest,
    large: Contest,
}

impl RingCopies {
    pub fn of_writer() -> Self {
        Self::new(INTO_RING, INTO_RING_FROM_LARGE)
    }

    pub fn of_reader() -> Self {
        Self::new(INTO_CACHE, PAST_CACHE)
    }

    fn new(small: &'static [Entrant], large: &'static [Entrant]) -> Self {
        Self { covered: 0..0, small: Contest::new(small), large: Contest::new(large) }
    }

    /// Calls `copy`, which copies the `len` bytes at `address` by the way that it is given.
    pub fn run(&mut self, address: usize, len: usize, copy: impl FnOnce(Way)) {
        if address.wrapping_sub(self.covered.end) > LONGEST_GAP {
            self.covered.start = address;
        }
        self.covered.end = address + len;
        let contest = if self.covered.len() > LARGE { &mut self.large } else { &mut self.small };
        contest.run(len, copy);
    }
}
