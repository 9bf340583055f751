use std::time::{Duration, Instant};

use super::Way;

/// The bytes over which a way is timed.
const ROUND: usize = 1 << 20;

/// A challenger takes over when it has been quicker this often in a row.
const WINS_NEEDED: u8 = 3;

/// It must also be clearly quicker, or chance would soon give it those wins.
const WINNING_RATIO: f64 = 0.95;

/// After a lost challenge, the favourite has this many rounds for each round's worth of time lost.
const ROUNDS_PER_LOSS: f64 = 64.;

/// The bounds of that rest. A challenger may only have lost its core.
const SHORTEST_REST: f64 = 4.;
const LONGEST_REST: f64 = 256.;

/// Copies by its favourite way, and now and then times another against it.
#[derive(Debug)]
pub(crate) struct Contest {
    ways: &'static [Way],
    favourite: usize,
    challenger: usize,
    wins: u8,
    phase: Phase,
    /// The bytes copied in this phase, and the time that they took.
    bytes: usize,
    spent: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Resting { bytes: usize },
    TimingFavourite,
    TimingChallenger { seconds_per_byte: f64 },
}

impl Contest {
    /// The first of `ways` starts as the favourite.
    pub const fn new(ways: &'static [Way]) -> Self {
        // The first bytes fault their pages in.
        let phase = Phase::Resting { bytes: ROUND };
        Self { ways, favourite: 0, challenger: 1, wins: 0, phase, bytes: 0, spent: Duration::ZERO }
    }

    /// Calls `copy`, which copies `len` bytes by the way that it is given.
    pub fn run(&mut self, len: usize, copy: impl FnOnce(Way)) {
        let began = (!matches!(self.phase, Phase::Resting { .. })).then(Instant::now);
        copy(self.way());
        self.record(len, began.map_or(Duration::ZERO, |began| began.elapsed()));
    }

    fn way(&self) -> Way {
        match self.phase {
            Phase::TimingChallenger { .. } => self.ways[self.challenger],
            _ => self.ways[self.favourite],
        }
    }

    fn record(&mut self, len: usize, time: Duration) {
        (self.bytes, self.spent) = (self.bytes + len, self.spent + time);
        if self.bytes < if let Phase::Resting { bytes } = self.phase { bytes } else { ROUND } {
            return;
        }
        let pace = self.spent.as_secs_f64() / self.bytes as f64;
        (self.bytes, self.spent) = (0, Duration::ZERO);
        self.phase = match self.phase {
            Phase::Resting { .. } => Phase::TimingFavourite,
            Phase::TimingFavourite => Phase::TimingChallenger { seconds_per_byte: pace },
            Phase::TimingChallenger { seconds_per_byte } => self.judge(pace / seconds_per_byte),
        };
    }

    /// Takes the challenger's time, as a multiple of the favourite's.
    fn judge(&mut self, ratio: f64) -> Phase {
        if ratio < WINNING_RATIO {
            self.wins += 1;
            if self.wins < WINS_NEEDED {
                return Phase::TimingFavourite;
            }
            self.favourite = self.challenger;
        }
        let mut others =
            (1..=self.ways.len()).map(|step| (self.challenger + step) % self.ways.len());
        self.challenger = others.find(|&way| way != self.favourite).unwrap_or(0);
        self.wins = 0;
        let rounds = (ROUNDS_PER_LOSS * (ratio - 1.)).clamp(SHORTEST_REST, LONGEST_REST);
        Phase::Resting { bytes: rounds as usize * ROUND }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::PAST_CACHE, *};

    /// Copies a thousand rounds at made-up costs, and says how many went by the cheapest way.
    fn rounds_by(contest: &mut Contest, cheapest: Way) -> usize {
        let rounds = (0..1000).map(|round| {
            let way = contest.way();
            let cost = if way == cheapest { 100 } else { 150 };
            let interruption = if round % 97 == 0 { 5000 } else { 0 };
            contest.record(ROUND, Duration::from_micros(cost + interruption));
            way
        });
        rounds.filter(|&way| way == cheapest).count()
    }

    #[test]
    fn the_quickest_way_takes_over_whenever_that_changes() {
        let mut contest = Contest::new(PAST_CACHE);
        for cheapest in [Way::Streaming, Way::Plain, Way::Prefetching, Way::Streaming] {
            rounds_by(&mut contest, cheapest);
            assert!(rounds_by(&mut contest, cheapest) > 950, "{cheapest:?}");
        }
    }
}
