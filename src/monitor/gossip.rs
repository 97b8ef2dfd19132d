//! The overlay: heartbeats to a few neighbours, and notes flooded through them to all.
//!
//! Rank r's neighbours are r ± 1, ± 2, ± 4 and so on around the ring. As ranks go, each also links
//! to the next one that is left, so the survivors stay connected.

use super::{
    Time,
    notes::{Body, Departure, Message, Note, Subject},
};
use crate::types::signature::Signature;
use std::{collections::BTreeMap, time::Duration};

/// The lower rank of a pair dials. The higher waits this long before it dials too, which is how
/// it finds that the lower has exited.
const COURTESY: Duration = Duration::from_millis(700);
/// A neighbour gets at least this long to answer for the first time.
const FIRST_WORD: Duration = Duration::from_secs(4);
/// Neighbours usually go because the job is ending, so a gap in the ring is mended only if it lasts.
const MEND_AFTER: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) enum Action {
    Dial(usize),
    Send(usize, Message),
    /// Like `Send`, but it can wait some milliseconds for more. When a job ends, every rank's
    /// departure would otherwise be flooded separately.
    SendSoon(usize, Message),
    Warn(String),
}

#[derive(Debug)]
struct Neighbour {
    /// Its silence counts from here.
    heard: Time,
    last_beat: Option<Time>,
    linked: bool,
    dial_at: Option<Time>,
    waiting_in: Option<Signature>,
}

#[derive(Debug)]
pub(super) struct Gossip {
    pub me: usize,
    pub size: usize,
    pub liveness: Duration,
    pub actions: Vec<Action>,
    /// This rank has been out of touch, so the others may have given it up, gone on and exited,
    /// all unheard. A heartbeat from every neighbour, from this time on, shows that they have not.
    doubt: Option<Time>,
    neighbours: BTreeMap<usize, Neighbour>,
    notes: BTreeMap<(Subject, usize), Note>,
}

impl Gossip {
    pub fn new(me: usize, size: usize, liveness: Duration) -> Self {
        let (actions, doubt, neighbours, notes) = Default::default();
        let mut gossip = Self { me, size, liveness, actions, doubt, neighbours, notes };
        for distance in (0..).map(|power| 1 << power).take_while(|&distance| distance < size) {
            for peer in [(me + distance) % size, (me + size - distance) % size] {
                gossip.expect(peer, if me < peer { Time::ZERO } else { COURTESY });
            }
        }
        gossip
    }

    fn expect(&mut self, peer: usize, dial_at: Time) -> &mut Neighbour {
        let heard = dial_at + FIRST_WORD.saturating_sub(self.liveness);
        let (last_beat, linked, waiting_in) = Default::default();
        let expected = Neighbour { heard, last_beat, linked, dial_at: Some(dial_at), waiting_in };
        self.neighbours.entry(peer).or_insert(expected)
    }

    /// Dials what is due, and returns when more will be.
    pub fn poll(&mut self, now: Time) -> Option<Time> {
        let mut ring = (1..self.size).map(|distance| (self.me + distance) % self.size);
        if let Some(next) = ring.find(|&rank| self.departure(rank).is_none()) {
            self.expect(next, now + MEND_AFTER);
        }
        for (&peer, neighbour) in &mut self.neighbours {
            if neighbour.dial_at.take_if(|at| *at <= now).is_some()
                && !self.notes.contains_key(&(Subject::Gone, peer))
            {
                self.actions.push(Action::Dial(peer));
            }
        }
        self.neighbours.values().filter_map(|neighbour| neighbour.dial_at).min()
    }

    pub fn linked(&mut self, peer: usize, now: Time) {
        let neighbour = self.expect(peer, now);
        neighbour.dial_at = None;
        if !std::mem::replace(&mut neighbour.linked, true) {
            let replay =
                self.notes.values().map(|note| Action::Send(peer, Message::Note(note.clone())));
            self.actions.extend(replay.chain([Action::Send(peer, Message::Beat(None))]));
        }
    }

    /// The link to the peer has ended. Returns whether to dial again to learn why: a living rank
    /// that has closed it answers with a reset too, which can overtake its goodbye.
    pub fn broke(&mut self, peer: usize) -> bool {
        self.neighbours.entry(peer).and_modify(|neighbour| neighbour.linked = false);
        if self.departure(peer).is_some() {
            self.closed(peer);
        }
        self.departure(peer).is_none()
    }

    /// The peer refuses a link.
    pub fn closed(&mut self, peer: usize) {
        match self.departure(peer) {
            Some(Departure::Silent) => self.post(peer, 1, Body::Gone(Departure::SilentThenClosed)),
            _ => self.post(peer, 0, Body::Gone(Departure::Exited)),
        }
    }

    pub fn receive(&mut self, from: usize, message: Message, now: Time) {
        // When a partition heals, neither side may be swayed by what the other concluded.
        if self.is_given_up(from) {
            return;
        }
        let neighbour = self.expect(from, now);
        neighbour.heard = now;
        match message {
            Message::Beat(waiting_in) => {
                (neighbour.waiting_in, neighbour.last_beat) = (waiting_in, Some(now));
                self.doubt.into_iter().for_each(|since| self.doubt(since));
            }
            Message::Note(note) if note.fits(self.size) => self.spread(note, from),
            Message::Note(_) => {}
        }
    }

    /// Takes it that this rank may have been given up, until all neighbours beat after `since`.
    pub fn doubt(&mut self, since: Time) {
        let since = self.doubt.max(Some(since));
        self.doubt = since.filter(|_| self.neighbours.values().any(|it| it.last_beat < since));
    }

    pub fn may_be_given_up(&self) -> bool {
        self.doubt.is_some()
    }

    /// What became of the group and of this rank.
    pub fn last_words(&self) -> impl Iterator<Item = Message> {
        let subjects = [Subject::Verdict, Subject::Related, Subject::Decision].map(|it| (it, 0));
        let keys = subjects.into_iter().chain([(Subject::Gone, self.me)]);
        keys.filter_map(|key| self.notes.get(&key)).cloned().map(Message::Note)
    }

    pub fn post(&mut self, about: usize, version: u64, body: Body) {
        self.spread(Note { about, version, body }, self.me);
    }

    fn spread(&mut self, note: Note, from: usize) {
        let key = (note.subject(), note.about);
        if self.notes.get(&key).is_some_and(|known| known.version >= note.version) {
            return;
        }
        let can_wait = note.about != self.me
            && matches!(note.body, Body::Gone(Departure::Exited | Departure::Left { .. }));
        let send = if can_wait { Action::SendSoon } else { Action::Send };
        let onward =
            self.neighbours.iter().filter(|&(&peer, neighbour)| neighbour.linked && peer != from);
        self.actions.extend(onward.map(|(&peer, _)| send(peer, Message::Note(note.clone()))));
        self.notes.insert(key, note);
    }

    pub fn beat(&mut self, waiting_in: Option<Signature>) {
        for (&peer, neighbour) in &self.neighbours {
            if neighbour.linked && self.departure(peer).is_none() {
                self.actions.push(Action::Send(peer, Message::Beat(waiting_in)));
            }
        }
    }

    pub fn note(&self, subject: Subject, about: usize) -> Option<&Note> {
        self.notes.get(&(subject, about))
    }

    pub fn notes(&self, subject: Subject) -> impl Iterator<Item = &Note> {
        self.notes.range((subject, 0)..=(subject, usize::MAX)).map(|(_, note)| note)
    }

    pub fn departure(&self, rank: usize) -> Option<&Departure> {
        match &self.note(Subject::Gone, rank)?.body {
            Body::Gone(departure) => Some(departure),
            _ => None,
        }
    }

    pub fn departures(&self) -> impl Iterator<Item = (usize, &Departure)> {
        self.notes(Subject::Gone).filter_map(|note| Some((note.about, self.departure(note.about)?)))
    }

    pub fn is_given_up(&self, rank: usize) -> bool {
        matches!(self.departure(rank), Some(Departure::Silent | Departure::SilentThenClosed))
    }

    /// The ranks that are not known to have gone.
    pub fn remaining(&self) -> impl Iterator<Item = usize> {
        (0..self.size).filter(|&rank| self.departure(rank).is_none())
    }

    fn remaining_neighbours(&self) -> impl Iterator<Item = (usize, &Neighbour)> {
        let remains = |&(peer, _): &(usize, _)| self.departure(peer).is_none();
        self.neighbours.iter().map(|(&peer, neighbour)| (peer, neighbour)).filter(remains)
    }

    /// The remaining neighbours that have not been heard for longer than `limit`.
    pub fn quiet(&self, now: Time, limit: Duration) -> Vec<usize> {
        self.remaining_neighbours()
            .filter(|(_, it)| now > it.heard + limit)
            .map(|(peer, _)| peer)
            .collect()
    }

    /// The calls that neighbours last said they were waiting in.
    pub fn waits(&self) -> impl Iterator<Item = (usize, Signature)> {
        self.remaining_neighbours()
            .filter_map(|(peer, neighbour)| Some((peer, neighbour.waiting_in?)))
    }

    /// Whether a note posted now reaches every remaining neighbour at first hand.
    pub fn is_linked(&self) -> bool {
        self.remaining_neighbours().all(|(_, neighbour)| neighbour.linked)
    }
}
