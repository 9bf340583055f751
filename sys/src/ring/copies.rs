//! Long copies into a ring and out of it, on AMD's Zen 3 and 4. Elsewhere `memcpy` does no worse.
//!
//! There `memcpy` uses `rep movsb`, which some alignments slow several times. And ordinary stores
//! are twice as quick as those that bypass the cache if the reader is on the writer's chiplet, but
//! half as quick if it is not. A guest cannot see which holds, so the writer times both now and then.

use std::{
    arch::x86_64::{__cpuid, __m128i, _mm_sfence, _mm_stream_si128},
    ops::Range,
    sync::{LazyLock, Mutex, PoisonError},
    time::{Duration, Instant},
};

/// In a shorter copy, reading the clock and fencing count for too much.
pub const LONG: usize = 8 << 10;

/// Their family, which no other maker uses.
const ZEN_3_AND_4: u32 = 0x19;

const LINE: usize = 64;

/// One lap of a ring. A way's first lap meets the caches as the other way left them.
const LAP: usize = 2 << 20;
/// Two of these go by the way that lost, which costs about 2%.
const LAPS_PER_TRIAL: usize = 128;
/// Bypassing the cache also slows the reader, which the writer's clock does not show.
const STREAMING_HANDICAP: f64 = 1.5;

/// The rest of a destination that has had this much would not stay in the cache anyway.
const LARGE: usize = 8 << 20;
/// Short copies, and bytes that go by way of another buffer, leave gaps in a destination.
const LONGEST_GAP: usize = 64 << 10;

#[derive(Debug, Default)]
pub struct LongCopies {
    writers_choice: Mutex<Choice>,
    /// The addresses that the latest reads have filled, one after another.
    filled: Mutex<Range<usize>>,
}

impl LongCopies {
    /// `None` unless this processor gains by them.
    pub fn new() -> Option<Self> {
        static FAMILY: LazyLock<u32> = LazyLock::new(|| {
            #[allow(unused_unsafe, reason = "later versions of Rust call it safe")]
            // SAFETY: every x86-64 processor has this leaf.
            let signature = unsafe { __cpuid(1) }.eax;
            (signature >> 8 & 0xf) + (signature >> 20 & 0xff)
        });
        (*FAMILY == ZEN_3_AND_4).then(Self::default)
    }

    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline(never)]
    pub unsafe fn put(&self, from: *const u8, to: *mut u8, len: usize) {
        let mut choice = self.writers_choice.lock().unwrap_or_else(PoisonError::into_inner);
        let began = choice.is_timing().then(Instant::now);
        // SAFETY: the caller vouches for the memory.
        unsafe { copy(from, to, len, choice.streams()) };
        choice.record(len, began.map(|began| began.elapsed()));
    }

    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline(never)]
    pub unsafe fn get(&self, from: *const u8, to: *mut u8, len: usize) {
        let mut filled = self.filled.lock().unwrap_or_else(PoisonError::into_inner);
        let follows = to.addr().wrapping_sub(filled.end) <= LONGEST_GAP;
        *filled = if follows { filled.start } else { to.addr() }..to.addr() + len;
        // SAFETY: as in `put`.
        unsafe { copy(from, to, len, filled.len() > LARGE) }
    }
}

/// Each trial times the favourite in lap 1 and the other way in lap 3, and keeps the quicker.
#[derive(Debug, Default)]
struct Choice {
    favours_streaming: bool,
    copied: usize,
    /// The best bytes a second of this trial, without streaming and with. An interrupt spoils a mean.
    speeds: [f64; 2],
}

impl Choice {
    fn lap(&self) -> usize {
        self.copied / LAP
    }

    fn is_timing(&self) -> bool {
        matches!(self.lap(), 1 | 3)
    }

    fn streams(&self) -> bool {
        self.favours_streaming != matches!(self.lap(), 2 | 3)
    }

    fn record(&mut self, len: usize, time: Option<Duration>) {
        if let Some(time) = time {
            let best = &mut self.speeds[usize::from(self.streams())];
            *best = best.max(len as f64 / time.as_secs_f64());
        }
        let was_on_trial = self.lap() < 4;
        self.copied = (self.copied + len) % (LAPS_PER_TRIAL * LAP);
        if was_on_trial && self.lap() >= 4 {
            let [cached, streaming] = std::mem::take(&mut self.speeds);
            self.favours_streaming = streaming > STREAMING_HANDICAP * cached;
        }
    }
}

/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize, streams: bool) {
    let head = (to.addr().wrapping_neg() % LINE).min(len);
    // Three parts at once keep more misses in flight. Two or four would share the cache's sets.
    let third = (len - head) / (3 * LINE) * LINE;
    let tail = head + 3 * third;
    // SAFETY: the head, three parts of whole lines of `to` and the tail lie side by side within
    // `len`. The fence orders streamed stores before any later ones.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        for first in (head..head + third).step_by(LINE) {
            for at in [first, first + third, first + 2 * third] {
                let pieces = from.add(at).cast::<[__m128i; 4]>().read_unaligned();
                for (index, piece) in pieces.into_iter().enumerate() {
                    let place = to.add(at).cast::<__m128i>().add(index);
                    // Were they not volatile, the compiler could make a `memcpy` of these.
                    if streams {
                        _mm_stream_si128(place, piece)
                    } else {
                        place.write_volatile(piece)
                    }
                }
            }
        }
        from.add(tail).copy_to_nonoverlapping(to.add(tail), len - tail);
        if streams {
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_copy_exactly_their_bytes_at_any_alignment() {
        let from = Vec::from_iter((0..5000).map(|index| (index % 251 + 1) as u8));
        for (streams, offset) in
            [false, true].into_iter().flat_map(|way| [way; 70].into_iter().zip(0..))
        {
            for len in [0, 1, 63, 192, 256, 4097] {
                let (mut to, from) = (vec![0; 5000], &from[offset % 7..][..len]);
                // SAFETY: both slices hold `len` bytes.
                unsafe { copy(from.as_ptr(), to[offset..][..len].as_mut_ptr(), len, streams) };
                let expected = [&vec![0; offset], from, &vec![0; 5000 - offset - len]].concat();
                assert!(to == expected, "{len} B at {offset}, streaming: {streams}");
            }
        }
    }

    #[test]
    fn the_writer_streams_only_while_that_is_far_quicker() {
        const STEP: usize = 64 << 10;
        const STEPS: usize = LAPS_PER_TRIAL * LAP / STEP;
        let mut choice = Choice::default();
        let mut share_streamed = |micros: [u64; 2]| {
            let streamed = (0..STEPS).filter(|step| {
                let streams = choice.streams();
                let interrupt = if step % 7 == 0 { 5000 } else { 0 };
                let time = Duration::from_micros(micros[usize::from(streams)] + interrupt);
                choice.record(STEP, choice.is_timing().then_some(time));
                streams
            });
            streamed.count() as f64 / STEPS as f64
        };
        for _ in 0..2 {
            assert!(share_streamed([12, 3]) > 0.95);
            assert!(share_streamed([4, 3]) < 0.05);
        }
    }
}
