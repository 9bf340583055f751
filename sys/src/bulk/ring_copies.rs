use std::ops::Range;

use super::{Contest, Entrant, LARGE, PAST_CACHE, Way};

/// If a ring's reader shares no cache with its writer, taking each line back can make a store ten
/// times slower than one that bypasses the cache. Otherwise, bypassing it halves the reader's speed,
/// which the writer's clock does not show.
pub(super) const INTO_RING: &[Entrant] =
    &[(Way::Plain, 1.), (Way::Streaming, 2.), (Way::Prefetching, 1.)];

/// A writer whose own source is not in the cache leaves the reader about as much work as it has.
const INTO_RING_FROM_LARGE: &[Entrant] =
    &[(Way::Prefetching, 1.), (Way::Streaming, 1.15), (Way::Interleaved, 1.), (Way::Plain, 1.)];

/// For a destination that is about to be read.
const INTO_CACHE: &[Entrant] = &[(Way::Plain, 1.), (Way::Prefetching, 1.)];

/// Short copies, and bytes that go by way of another buffer, leave gaps of up to this in a tensor.
const LONGEST_GAP: usize = 64 << 10;

/// One end's long copies into a ring or out of it. Those of [`LARGE`] tensors are judged apart.
#[derive(Debug)]
pub(crate) struct RingCopies {
    /// The addresses outside the ring that the latest have covered, one after another.
    covered: Range<usize>,
    /// A tensor's size shows only as it passes, so until then it is taken to be like the last.
    last_was_large: bool,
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
        let (small, large) = (Contest::new(small), Contest::of_large(large));
        Self { covered: 0..0, last_was_large: false, small, large }
    }

    /// Calls `copy`, which copies the `len` bytes at `address` by the way that it is given.
    pub fn run(&mut self, address: usize, len: usize, copy: impl FnOnce(Way)) {
        let contest =
            if self.is_of_large(address, len) { &mut self.large } else { &mut self.small };
        contest.run(len, copy);
    }

    fn is_of_large(&mut self, address: usize, len: usize) -> bool {
        if address.wrapping_sub(self.covered.end) > LONGEST_GAP {
            self.last_was_large = self.covered.len() > LARGE;
            self.covered.start = address;
        }
        self.covered.end = address + len;
        self.expects_large()
    }

    /// Whether the next copy will most likely be of a large tensor.
    pub fn expects_large(&self) -> bool {
        self.last_was_large || self.covered.len() > LARGE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tensor_is_judged_by_the_last_until_its_own_size_shows() {
        let (mut copies, step) = (RingCopies::of_reader(), 64 << 10);
        let mut bytes_taken_for_large = |len: usize| {
            let addresses = (1 << 30..(1 << 30) + len).step_by(step);
            addresses.filter(|&address| copies.is_of_large(address, step)).count() * step
        };
        assert_eq!(bytes_taken_for_large(3 * LARGE), 2 * LARGE);
        assert_eq!(bytes_taken_for_large(3 * LARGE), 3 * LARGE);
        assert_eq!(bytes_taken_for_large(LARGE / 2), LARGE / 2);
        assert_eq!(bytes_taken_for_large(LARGE / 2), 0);
    }
}
