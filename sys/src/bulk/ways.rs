/// A way to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// `memcpy`, which cannot tell that its piece is part of a large copy.
    Plain,
    /// Prefetches both sides, which keeps more cache misses in flight.
    Prefetching,
    /// Works on three parts at once, so that the processor's own prefetcher runs ahead in each.
    Interleaved,
    /// Stores that bypass the cache, and so do not first read the lines that they overwrite.
    Streaming,
}

impl Way {
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub(crate) unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller vouches for both ranges.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Prefetching => x86::by_lines(from, to, len, x86::prefetch),
                #[cfg(target_arch = "x86_64")]
                Self::Interleaved => x86::by_lines(from, to, len, x86::interleave),
                #[cfg(target_arch = "x86_64")]
                Self::Streaming => x86::by_lines(from, to, len, x86::stream),
                _ => from.copy_to_nonoverlapping(to, len),
            }
        }
    }
}

/// Every x86-64 has the SSE2 that this uses, and a prefetch cannot fault.
#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::{
        asm,
        x86_64::{
            __m128i, __m256i, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm_stream_si128,
        },
    };

    type Line = [__m128i; 4];
    const LINE: usize = size_of::<Line>();
    const PAGE: usize = 4096;
    const GROUP: usize = 8;
    /// How many lines ahead of the copy the nearest cache is filled.
    const NEAR: usize = 16;

    /// Gives `copy` the destination's whole lines, in a multiple of `GROUP`, and copies the rest.
    ///
    /// # Safety
    ///
    /// As for [`std::ptr::copy_nonoverlapping`].
    #[inline]
    pub unsafe fn by_lines(
        from: *const u8,
        to: *mut u8,
        len: usize,
        copy: unsafe fn(*const Line, *mut Line, usize),
    ) {
        let head = (to.addr().wrapping_neg() % LINE).min(len);
        let lines = (len - head) / (GROUP * LINE) * GROUP;
        let tail = head + lines * LINE;
        // SAFETY: the three parts lie side by side within `len`.
        unsafe {
            from.copy_to_nonoverlapping(to, head);
            copy(from.add(head).cast(), to.add(head).cast(), lines);
            from.add(tail).copy_to_nonoverlapping(to.add(tail), len - tail);
        }
    }

    /// # Safety
    ///
    /// Both must hold `lines`, and `to` must be aligned.
    pub unsafe fn prefetch(from: *const Line, to: *mut Line, lines: usize) {
        #[target_feature(enable = "avx2")]
        unsafe fn wide(from: *const Line, to: *mut Line, lines: usize) {
            // SAFETY: the caller vouches for it.
            unsafe { copy_behind_prefetches(from, to, lines) }
        }
        // SAFETY: the caller vouches for the memory, and the processor for its features.
        unsafe {
            match is_x86_feature_detected!("avx2") {
                true => wide(from, to, lines),
                false => copy_behind_prefetches(from, to, lines),
            }
        }
    }

    /// # Safety
    ///
    /// As for `prefetch`.
    #[inline(always)]
    unsafe fn copy_behind_prefetches(from: *const Line, to: *mut Line, lines: usize) {
        for first in (0..lines).step_by(GROUP) {
            // SAFETY: `lines` is a multiple of `GROUP`, so `line` is below it.
            unsafe {
                for now in [from.add(first), to.add(first).cast_const()] {
                    // The first lines of a later page, one by one. That has its address translated
                    // in good time, and starts the processor's own prefetcher, which stops at each.
                    let ahead =
                        now.map_addr(|at| (at & !(PAGE - 1)) + 2 * PAGE + at % PAGE / GROUP);
                    _mm_prefetch(ahead.cast(), _MM_HINT_T1);
                }
                for line in first..first + GROUP {
                    _mm_prefetch(from.wrapping_add(line + NEAR).cast(), _MM_HINT_T0);
                    let ahead = to.wrapping_add(line + NEAR);
                    asm!("prefetchw [{}]", in(reg) ahead, options(nostack, readonly, preserves_flags));
                    copy_line(from.add(line), to.add(line));
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for `prefetch`.
    pub unsafe fn interleave(from: *const Line, to: *mut Line, lines: usize) {
        #[target_feature(enable = "avx2")]
        unsafe fn wide(from: *const Line, to: *mut Line, lines: usize) {
            // Two or four parts would lie a power of two apart, and compete for the cache's sets.
            let third = lines / 3;
            // SAFETY: every line is below `lines`.
            unsafe {
                for first in 0..third {
                    for line in [first, first + third, first + 2 * third] {
                        copy_line(from.add(line), to.add(line));
                    }
                }
                (3 * third..lines).for_each(|line| copy_line(from.add(line), to.add(line)));
            }
        }
        // SAFETY: the caller vouches for the memory, and the processor for its features.
        unsafe {
            match is_x86_feature_detected!("avx2") {
                true => wide(from, to, lines),
                false => from.cast::<u8>().copy_to_nonoverlapping(to.cast(), lines * LINE),
            }
        }
    }

    /// # Safety
    ///
    /// Both must hold a line, and `to` must be aligned.
    #[inline(always)]
    unsafe fn copy_line(from: *const Line, to: *mut Line) {
        let (from, to) = (from.cast::<__m256i>(), to.cast::<__m256i>());
        // SAFETY: a line is two such halves.
        unsafe {
            to.write(from.read_unaligned());
            to.add(1).write(from.add(1).read_unaligned());
        }
    }

    /// # Safety
    ///
    /// As for `prefetch`.
    pub unsafe fn stream(from: *const Line, to: *mut Line, lines: usize) {
        // SAFETY: `line` is below `lines`. The fence orders the stores before anything else can
        // touch them.
        unsafe {
            for line in 0..lines {
                // The processor's own prefetcher stops at each page.
                _mm_prefetch(from.wrapping_add(line + 32).cast(), _MM_HINT_T0);
                let (parts, to) = (from.add(line).read_unaligned(), to.add(line).cast::<__m128i>());
                for (index, part) in parts.into_iter().enumerate() {
                    _mm_stream_si128(to.add(index), part);
                }
            }
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_copies_exactly_its_bytes_at_any_alignment() {
        let from = Vec::from_iter((0..5000).map(|index| (index % 251 + 1) as u8));
        for way in [Way::Plain, Way::Prefetching, Way::Interleaved, Way::Streaming] {
            for offset in 0..70 {
                for len in [0, 1, 63, 511, 512, 576, 4097, 4900] {
                    let (mut to, from) = (vec![0; 5000], &from[offset % 7..][..len]);
                    // SAFETY: both slices hold `len` bytes.
                    unsafe { way.copy(from.as_ptr(), to[offset..][..len].as_mut_ptr(), len) };
                    let expected = [&vec![0; offset], from, &vec![0; 5000 - offset - len]].concat();
                    assert!(to == expected, "{way:?}, {len} B at {offset}");
                }
            }
        }
    }
}
