//! Long copies, each by the way that has lately been quickest.
//!
//! No way is best everywhere. For bytes that are not in the cache, stores that bypass it win on an
//! AMD EPYC, and lose to `memcpy` on a Skylake Xeon, where prefetching wins.

mod contest;
mod ring_copies;
mod ways;

use std::cell::RefCell;

use contest::{Contest, Entrant};
pub(crate) use ring_copies::RingCopies;
pub use ways::Way;

/// A copy this large outgrows a core's share of the caches.
pub const LARGE: usize = 8 << 20;

/// In shorter runs, the ends that are not whole cache lines count for too much.
pub const SHORTEST_RUN: usize = 4096;

/// The ways for a destination that is [`LARGE`].
const PAST_CACHE: &[Entrant] = &[(Way::Streaming, 1.), (Way::Prefetching, 1.), (Way::Plain, 1.)];

/// Copies a piece of something [`LARGE`]. It panics if the lengths differ.
pub fn copy(from: &[u8], to: &mut [u8]) {
    thread_local!(static CONTEST: RefCell<Contest> = const { RefCell::new(Contest::of_large(PAST_CACHE)) });
    assert_eq!(from.len(), to.len());
    // SAFETY: the slices are equally long, and one of them is unique.
    let copy = |way: Way| unsafe { way.copy(from.as_ptr(), to.as_mut_ptr(), from.len()) };
    CONTEST.with_borrow_mut(|contest| contest.run(from.len(), copy));
}
