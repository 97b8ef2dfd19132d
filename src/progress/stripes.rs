//! Which of a link's streams the next bytes take.
//!
//! Clouds hold one TCP flow well under a card's speed, so a long phase is cut into stripes. Flows are
//! seldom equally fast, and equal shares would hold all to the slowest. So each stripe begins with a
//! marker: one byte, in which the sender names the stream of the next stripe.

/// So much of a phase takes the first stream with no marker, and the stripe after it the second.
const UNSTRIPED: usize = 4 * STRIPE;
/// This fits a socket's first buffers, so a sender gets on to the next stream at once.
const STRIPE: usize = 64 << 10;

#[derive(Clone, Copy)]
pub(super) enum Streams {
    Own(usize),
    /// Links that work side by side share so many, since further flows only crowd a card's queue.
    Shared(usize),
}

impl Streams {
    /// For one of so many `siblings`.
    #[inline]
    pub fn count(self, siblings: u8) -> usize {
        match self {
            Self::Own(count) => count,
            Self::Shared(count) => count.div_ceil(siblings.into()),
        }
    }
}

/// What remains of the stripe that one direction of a link has reached.
#[derive(Clone, Copy)]
pub(super) struct Stripe {
    pub stream: usize,
    pub left: usize,
    /// The stream of the next stripe, once the sender has chosen or the receiver has heard.
    pub next: Option<u8>,
    pub marker_is_due: bool,
}

impl Stripe {
    pub const FIRST: Self =
        Self { stream: 0, left: UNSTRIPED, next: Some(1), marker_is_due: false };
    /// All of a phase that has only one stream.
    pub const ENDLESS: Self = Self { left: usize::MAX, ..Self::FIRST };

    /// The marker, which names the one of `count` streams that will have the least `backlog` once
    /// this stripe is on its way. Equals take turns.
    pub fn marker(&mut self, count: usize, backlog: impl Fn(usize) -> usize) -> u8 {
        let own = self.stream;
        let load = |&stream: &usize| backlog(stream) + if stream == own { STRIPE } else { 0 };
        let emptiest = || (1..=count).map(|step| (own + step) % count).min_by_key(load);
        *self.next.get_or_insert_with(|| emptiest().unwrap_or(0) as u8)
    }

    /// Books `moved` bytes, the marker first, and says how many of them were data.
    pub fn advance(&mut self, moved: usize) -> usize {
        let data = moved - usize::from(moved > 0 && std::mem::take(&mut self.marker_is_due));
        self.left -= data;
        if let (0, Some(next)) = (self.left, self.next) {
            *self = Self { stream: next.into(), left: STRIPE, next: None, marker_is_due: true };
        }
        data
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stripes that each stream gets, if it carries so many bytes in the time of one.
    fn shares(rates: [usize; 4]) -> [usize; 4] {
        let (mut stripe, mut backlogs, mut shares) = (Stripe::FIRST, [0; 4], [0; 4]);
        stripe.advance(UNSTRIPED);
        for _ in 0..800 {
            stripe.marker(4, |stream| backlogs[stream]);
            backlogs[stripe.stream] += STRIPE;
            shares[stripe.stream] += 1;
            assert_eq!(stripe.advance(1 + STRIPE), STRIPE);
            backlogs = std::array::from_fn(|it| backlogs[it].saturating_sub(rates[it]));
        }
        shares
    }

    #[test]
    fn each_stream_gets_as_much_as_it_carries() {
        assert_eq!(shares([STRIPE; 4]), [200; 4]);
        let eighths = [1, 4, 1, 2];
        for (share, eighths) in shares(eighths.map(|it| it * STRIPE / 8)).into_iter().zip(eighths) {
            assert!(share.abs_diff(100 * eighths) <= 4, "{share} for {eighths} eighths");
        }
    }
}
