//! The links between monitors, and what may be concluded from their ends.
//!
//! Rank r's neighbours are r ± 1, ± 2, ± 4 and so on around the ring, and any rank that comes under
//! suspicion. Each dials the other, and writes only on the link that it dialled. So nothing lies
//! unread there when it dies, and its kernel ends that link in good order, after all that it wrote.
//! A living rank abandons a link only with a reset.
//!
//! Firewalls make resets, refusals and timeouts, so none of those proves an exit. An orderly end
//! does, if the link shows no sign of a proxy and a new dial fails too.

use super::Time;
use std::{collections::BTreeMap, time::Duration};

/// While a job starts, a neighbour gets at least this long to answer for the first time.
const FIRST_WORD: Duration = Duration::from_secs(4);
/// How long a goodbye may lag behind the other signs of a departure.
const GOODBYE: Duration = Duration::from_millis(30);
/// While a job starts, a refusal that lasts this long is no passing fault.
const REFUSED: Duration = Duration::from_secs(3);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum DialFailure {
    /// This host's own kernel says that the process has ended.
    Ended,
    /// Something turned the connection away.
    Refused,
    /// The host took the connection, and the process did not answer.
    Mute,
    Unanswered,
}

#[derive(Debug, Default)]
pub(super) struct Neighbour {
    /// Its silence counts from here.
    heard: Time,
    last_beat: Option<Time>,
    /// When news last passed both ways, or it was last [challenged](Overlay::challenge).
    in_touch: Time,
    /// It has been challenged, and has not been in touch since.
    pub is_challenged: bool,
    pub outbound: bool,
    inbound: usize,
    /// When its last link ended in good order, if it has not been heard since.
    ended: Option<Time>,
    /// It does not hear this rank.
    deaf: bool,
    dial_at: Time,
    /// How dialling has gone since it last worked, and since when.
    failure: Option<(DialFailure, String, Time)>,
    /// There has been a verdict on its silence.
    pub judged: bool,
    /// It has passed on a verdict, and so knows of one.
    pub knows_of_fault: bool,
}

#[derive(Debug)]
pub(super) struct Overlay {
    pub liveness: Duration,
    pub neighbours: BTreeMap<usize, Neighbour>,
    /// This rank has been out of touch, so the others may have gone on without it and exited, all
    /// unheard. A heartbeat from every neighbour, from this time on, shows that they have not.
    doubt: Option<Time>,
}

impl Overlay {
    pub fn new(me: usize, size: usize, liveness: Duration) -> Self {
        let distances = (0..).map(|power| 1 << power).take_while(|&distance| distance < size);
        let peers = distances.flat_map(|distance| [me + distance, me + size - distance]);
        let heard = FIRST_WORD.saturating_sub(liveness);
        let new = || Neighbour { heard, in_touch: heard, ..Default::default() };
        let neighbours = peers.map(|peer| (peer % size, new()));
        Self { liveness, neighbours: neighbours.collect(), doubt: None }
    }

    /// Makes `peer` a neighbour from `since`, unless it is one.
    pub fn expect(&mut self, peer: usize, since: Time) -> &mut Neighbour {
        let new = Neighbour { heard: since, in_touch: since, dial_at: since, ..Default::default() };
        self.neighbours.entry(peer).or_insert(new)
    }

    /// The pause between dials. TCP backs off during an outage, so only a new connection notices its
    /// end in time.
    pub fn pace(&self) -> Duration {
        (self.liveness / 16).clamp(Duration::from_millis(50), Duration::from_secs(1))
    }

    /// When `peer` should next be dialled, if its link is missing or in question.
    pub fn dial_time(&self, peer: usize, now: Time) -> Option<Time> {
        let it = &self.neighbours[&peer];
        let sound = it.outbound && !it.deaf && it.ended.is_none() && !self.is_unheard(peer, now);
        (!sound).then_some(it.dial_at)
    }

    pub fn dialling(&mut self, peer: usize, now: Time, pause: Duration) {
        let it = self.expect(peer, now);
        (it.dial_at, it.deaf) = (now + pause, false);
    }

    pub fn linked(&mut self, peer: usize, now: Time) {
        let it = self.expect(peer, now);
        (it.outbound, it.failure) = (true, None);
    }

    pub fn unlinked(&mut self, peer: usize, now: Time) {
        let it = self.expect(peer, now);
        it.outbound = false;
        if it.ended.is_none() {
            it.dial_at = it.dial_at.max(now + GOODBYE);
        }
    }

    pub fn accepted(&mut self, peer: usize, now: Time) {
        self.expect(peer, now).inbound += 1;
    }

    /// A link from `peer` has ended: `in_order` if with a FIN, and after a heartbeat.
    pub fn closed(&mut self, peer: usize, in_order: bool, now: Time) {
        let it = self.expect(peer, now);
        it.inbound = it.inbound.saturating_sub(1);
        if in_order {
            (it.ended, it.dial_at) = (Some(now), now);
        }
    }

    /// Returns whether `peer` is now proven to have exited.
    pub fn dial_failed(&mut self, peer: usize, how: DialFailure, text: String, now: Time) -> bool {
        let it = self.expect(peer, now);
        let since = it.failure.take().filter(|(before, ..)| *before == how).map_or(now, |it| it.2);
        it.failure = Some((how, text, since));
        if how == DialFailure::Ended && since == now {
            it.dial_at = it.dial_at.min(now + GOODBYE);
        }
        match how {
            DialFailure::Ended if it.inbound == 0 && now >= since + GOODBYE / 2 => true,
            DialFailure::Ended | DialFailure::Refused => it.ended.is_some(),
            DialFailure::Mute | DialFailure::Unanswered => false,
        }
    }

    /// Whether its link ended in good order and its host has been out of reach ever since, as when
    /// a container goes with its process.
    pub fn has_vanished(&self, peer: usize, now: Time) -> bool {
        let it = &self.neighbours[&peer];
        it.ended.is_some()
            && now >= it.heard + self.liveness * 7 / 8
            && matches!(it.failure, Some((DialFailure::Unanswered, ..)))
    }

    /// A link from `peer` has brought something, which is a heartbeat if `deaf` is given.
    pub fn hear(&mut self, peer: usize, deaf: Option<bool>, now: Time) {
        let was_unheard = self.is_unheard(peer, now);
        let it = self.expect(peer, now);
        (it.heard, it.ended, it.judged) = (now, None, false);
        if was_unheard {
            // After an outage, the other direction gets time to mend too.
            it.in_touch = now;
        }
        if let Some(deaf) = deaf {
            (it.deaf, it.last_beat) = (deaf, Some(now));
            if it.outbound && !deaf {
                (it.in_touch, it.is_challenged) = (now, false);
            }
            self.doubt.into_iter().for_each(|since| self.doubt(since));
        }
    }

    /// Takes it that this rank may have been left behind, until all neighbours beat after `since`.
    pub fn doubt(&mut self, since: Time) {
        let since = self.doubt.max(Some(since));
        self.doubt = since.filter(|_| self.neighbours.values().any(|it| it.last_beat < since));
    }

    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    pub fn silence(&self, peer: usize, now: Time) -> Duration {
        self.neighbours.get(&peer).map_or(Duration::ZERO, |it| now.saturating_sub(it.heard))
    }

    /// Whether it has missed two heartbeats.
    pub fn is_unheard(&self, peer: usize, now: Time) -> bool {
        self.silence(peer, now) > self.liveness / 4
    }

    /// Whether the way from `peer` is cut. `None` until that is clear.
    pub fn is_cut(&self, peer: usize, now: Time) -> Option<bool> {
        let (silence, was_heard) =
            (self.silence(peer, now), self.neighbours[&peer].last_beat.is_some());
        match was_heard {
            true if silence <= self.liveness / 4 => Some(false),
            true => (silence >= self.liveness).then_some(true),
            // It became a neighbour because it could not be reached.
            false => (silence >= self.liveness / 2).then_some(true),
        }
    }

    /// Whether it is time to ask, once in a liveness timeout, if news still gets round to `peer` and
    /// back. The detector does not ask that of a peer which it hears, or whose link it has blamed.
    pub fn challenge(&mut self, peer: usize, now: Time) -> bool {
        let (is_heard, liveness) = (!self.is_unheard(peer, now), self.liveness);
        let it = self.expect(peer, now);
        let is_time = (is_heard || it.judged) && now >= it.in_touch + liveness;
        if is_time {
            (it.in_touch, it.is_challenged) = (now, true);
        }
        is_time
    }

    /// Whether news can pass both ways, and the peer's exit would be seen.
    pub fn is_linked(&self, peer: usize) -> bool {
        self.neighbours.get(&peer).is_some_and(|it| it.outbound && it.last_beat.is_some())
    }

    /// Whether `peer` has learnt why this rank goes, or never can. What is sent back on its own link
    /// is lost if it has just replaced that, so there only its answer counts.
    pub fn is_told(&self, peer: usize, now: Time) -> bool {
        let it = &self.neighbours[&peer];
        let listens = it.last_beat.is_some() && !self.is_unheard(peer, now);
        self.is_linked(peer)
            || self.unreachable(peer, now).is_some() && (it.knows_of_fault || !listens)
    }

    /// Why `peer` cannot be dialled, if the fault lies in the network. While a job starts, the
    /// second value says whether to stop trying.
    pub fn unreachable(&self, peer: usize, now: Time) -> Option<(&str, bool)> {
        let it = self.neighbours.get(&peer).filter(|it| !it.outbound && it.ended.is_none())?;
        let (how, text, since) = it.failure.as_ref()?;
        let lasting = match how {
            DialFailure::Refused => now >= *since + REFUSED.min(self.liveness.max(FIRST_WORD) / 2),
            DialFailure::Unanswered => now >= *since + self.liveness.max(FIRST_WORD) / 2,
            DialFailure::Ended | DialFailure::Mute => return None,
        };
        Some((text, lasting))
    }
}
