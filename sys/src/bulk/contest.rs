use std::time::{Duration, Instant};

use super::Way;

/// The bytes over which a way is timed: one lap of a ring.
const ROUND: usize = 2 << 20;

/// A challenger takes over when it has been quicker this often in a row.
const WINS_NEEDED: u8 = 3;

/// It must also be clearly quicker, or chance would soon give it those wins.
const WINNING_RATIO: f64 = 0.95;

/// A way that has lost rests for this many times what it lost in its timed round.
const REST_PER_LOSS: f64 = 256.;

/// The same where the bytes come from memory, or go to it. Those timings are steadier, so a loss is
/// less often chance.
const LONG_REST_PER_LOSS: f64 = 1024.;

/// The bounds of a rest, in seconds of copying. The loser may only have lost its core, and the
/// scheduler may move the two ends of a ring at any time.
const SHORTEST_REST: f64 = 0.002;
const LONGEST_REST: f64 = 0.1;

const MOST_ENTRANTS: usize = 4;

/// A way, and the factor by which its time is multiplied for the work that it leaves to others.
pub(super) type Entrant = (Way, f64);

/// Copies by its favourite way, and now and then times another against it.
#[derive(Debug)]
pub(super) struct Contest {
    entrants: &'static [Entrant],
    /// For how many more seconds of copying each rests.
    rests: [f64; MOST_ENTRANTS],
    rest_per_loss: f64,
    favourite: usize,
    challenger: usize,
    wins: u8,
    phase: Phase,
    /// The bytes copied in this round, those of them that were timed, and the time that those took.
    bytes: usize,
    timed: usize,
    spent: Duration,
}

/// What a round is for. A way's first round meets the caches as the last way left them, and so says
/// little about it.
#[derive(Clone, Copy, Debug)]
enum Phase {
    Resting,
    TimingFavourite,
    WarmingChallenger { to_beat: f64 },
    TimingChallenger { to_beat: f64 },
}

impl Contest {
    /// The first of `entrants` starts as the favourite.
    pub const fn new(entrants: &'static [Entrant]) -> Self {
        assert!(entrants.len() <= MOST_ENTRANTS);
        Self {
            entrants,
            rests: [0.; MOST_ENTRANTS],
            rest_per_loss: REST_PER_LOSS,
            favourite: 0,
            challenger: 0,
            wins: 0,
            phase: Phase::Resting,
            bytes: 0,
            timed: 0,
            spent: Duration::ZERO,
        }
    }

    /// As `new`, for copies that outgrow the caches.
    pub const fn of_large(entrants: &'static [Entrant]) -> Self {
        Self { rest_per_loss: LONG_REST_PER_LOSS, ..Self::new(entrants) }
    }

    /// Calls `copy`, which copies `len` bytes by the way that it is given.
    pub fn run(&mut self, len: usize, copy: impl FnOnce(Way)) {
        // To count down the rests, the first copy of a round will do.
        let is_timed = self.bytes == 0 || !matches!(self.phase, Phase::Resting);
        let began = is_timed.then(Instant::now);
        copy(self.entrant().0);
        self.record(len, began.map(|began| began.elapsed()));
    }

    fn entrant(&self) -> Entrant {
        match self.phase {
            Phase::Resting | Phase::TimingFavourite => self.entrants[self.favourite],
            _ => self.entrants[self.challenger],
        }
    }

    fn record(&mut self, len: usize, time: Option<Duration>) {
        self.bytes += len;
        if let Some(time) = time {
            (self.timed, self.spent) = (self.timed + len, self.spent + time);
        }
        if self.bytes < ROUND {
            return;
        }
        let seconds = self.spent.as_secs_f64() / self.timed as f64 * ROUND as f64;
        let score = seconds * self.entrant().1;
        (self.bytes, self.timed, self.spent) = (0, 0, Duration::ZERO);
        self.rests.iter_mut().for_each(|rest| *rest -= seconds);
        self.phase = match self.phase {
            Phase::Resting => self.call_challenger(),
            Phase::TimingFavourite => Phase::WarmingChallenger { to_beat: score },
            Phase::WarmingChallenger { to_beat } => Phase::TimingChallenger { to_beat },
            Phase::TimingChallenger { to_beat } => {
                self.judge(score, to_beat);
                Phase::Resting
            }
        };
    }

    /// Goes on with a winning challenger, or else takes the one that has been due for longest.
    fn call_challenger(&mut self) -> Phase {
        if self.wins == 0 {
            let due = (0..self.entrants.len())
                .filter(|&index| index != self.favourite && self.rests[index] <= 0.)
                .min_by(|&a, &b| self.rests[a].total_cmp(&self.rests[b]));
            let Some(due) = due else { return Phase::Resting };
            self.challenger = due;
        }
        Phase::TimingFavourite
    }

    fn judge(&mut self, score: f64, to_beat: f64) {
        let (loser, loss) = if score < WINNING_RATIO * to_beat {
            self.wins += 1;
            if self.wins < WINS_NEEDED {
                return;
            }
            (std::mem::replace(&mut self.favourite, self.challenger), to_beat - score)
        } else {
            (self.challenger, score - to_beat)
        };
        self.rests[loser] = (self.rest_per_loss * loss).clamp(SHORTEST_REST, LONGEST_REST);
        self.wins = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{PAST_CACHE, ring_copies::INTO_RING},
        *,
    };

    /// Copies 2,000 rounds to settle, and says what share of 2,000 more went by `wanted`.
    /// `cost` makes up a round's microseconds from its way and the one before.
    fn share_of(wanted: Way, contest: &mut Contest, cost: impl Fn(Way, Way) -> u64) -> f64 {
        let mut last = Way::Plain;
        let ways = Vec::from_iter((0..4000).map(|round| {
            let way = contest.entrant().0;
            let interruption = if round % 97 == 0 { 5000 } else { 0 };
            let time = cost(way, std::mem::replace(&mut last, way)) + interruption;
            contest.record(ROUND, Some(Duration::from_micros(time)));
            way
        }));
        ways[2000..].iter().filter(|&&way| way == wanted).count() as f64 / 2000.
    }

    #[test]
    fn the_quickest_way_takes_over_whenever_that_changes() {
        let mut contest = Contest::of_large(PAST_CACHE);
        for cheapest in [Way::Streaming, Way::Plain, Way::Prefetching, Way::Streaming] {
            let cost = |way, _| if way == cheapest { 200 } else { 300 };
            assert!(share_of(cheapest, &mut contest, cost) > 0.93, "{cheapest:?}");
        }
    }

    #[test]
    fn a_ring_is_written_past_the_cache_only_while_that_is_far_quicker() {
        let mut contest = Contest::new(INTO_RING);
        let apart = |way, _| if way == Way::Streaming { 80 } else { 800 };
        let together = |way, last| match (way, last) {
            (Way::Streaming, _) => 80,
            (_, Way::Streaming) => 180,
            _ => 100,
        };
        for _ in 0..2 {
            assert!(share_of(Way::Streaming, &mut contest, apart) > 0.98);
            assert!(share_of(Way::Streaming, &mut contest, together) < 0.05);
        }
    }
}
