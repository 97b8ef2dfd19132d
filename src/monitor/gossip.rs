//! What a rank knows of the job, and how that spreads over the [`Overlay`].

use super::{
    GroupKey, Time,
    notes::{Body, Departure, Message, Note, Plan, Routed, Subject, Verdict},
    overlay::Overlay,
};
use std::{collections::BTreeMap, time::Duration};

/// Neighbours usually go because the job is ending, so a gap in the ring is mended only if it lasts.
const MEND_AFTER: Duration = Duration::from_millis(100);

/// What the machine wants done.
#[derive(Debug)]
pub(super) enum Action {
    Dial(usize),
    Send(usize, Message),
    /// Like `Send`, but it can wait some milliseconds for more. When a job ends, every rank's
    /// departure would otherwise be flooded separately.
    SendSoon(usize, Message),
    /// Sends on the peer's own link, for want of one to it.
    SendBack(usize, Message),
    Warn(String),
    /// The rank has left this group, or the job.
    Departed(Option<GroupKey>, usize),
    Fail(GroupKey, Verdict),
}

/// How much fails when something goes wrong. PyTorch expects less to than is our default.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Policy {
    /// Whether a verdict on ranks that are still in the job fails only the groups that wait for them.
    pub confines_verdicts: bool,
    /// Whether silence is only logged, so that calls go on waiting until their own timeouts.
    pub tolerates_silence: bool,
}

#[derive(Debug)]
pub(super) struct Gossip {
    pub policy: Policy,
    pub me: usize,
    pub size: usize,
    pub overlay: Overlay,
    pub actions: Vec<Action>,
    /// The machine's own time. It stands still while the process does, so that a rank which was
    /// stopped or starved does not take its own absence for the others' silence.
    pub now: Time,
    /// In the order in which they came, and each with when.
    pub verdicts: Vec<(Verdict, Time)>,
    /// The ranks that have come to regroup after a failure.
    pub shrinking: Vec<usize>,
    /// The number of the latest survey.
    pub survey: u64,
    /// How many ranks have answered it.
    pub answers: usize,
    notes: BTreeMap<(Subject, GroupKey, usize), (Note, Time)>,
    next_beat: Time,
}

impl Gossip {
    pub fn new(me: usize, size: usize, liveness: Duration) -> Self {
        Self {
            policy: Policy::default(),
            me,
            size,
            overlay: Overlay::new(me, size, liveness),
            actions: Vec::new(),
            now: Time::ZERO,
            verdicts: Vec::new(),
            shrinking: Vec::new(),
            survey: 0,
            answers: 0,
            notes: BTreeMap::new(),
            next_beat: Time::ZERO,
        }
    }

    pub fn liveness(&self) -> Duration {
        self.overlay.liveness
    }

    /// Beats and dials what is due, and returns when more will be.
    pub fn poll(&mut self) -> Time {
        let (now, pace) = (self.now, self.overlay.pace());
        let mut ring = (1..self.size).map(|distance| (self.me + distance) % self.size);
        if let Some(next) = ring.find(|&rank| self.is_present(rank)) {
            self.overlay.expect(next, now + MEND_AFTER);
        }
        let beats = now >= self.next_beat;
        if beats {
            self.next_beat = now + self.liveness() / 10;
        }
        let mut due = self.next_beat;
        for peer in Vec::from_iter(self.remaining_neighbours()) {
            if self.overlay.has_vanished(peer, now) {
                self.exited(peer);
                continue;
            }
            if beats && self.overlay.neighbours[&peer].outbound {
                self.beat(peer);
            }
            match self.overlay.dial_time(peer, now) {
                Some(at) if at <= now => {
                    let pause = if self.is_present(peer) { pace } else { 2 * pace };
                    self.overlay.dialling(peer, now, pause);
                    self.actions.push(Action::Dial(peer));
                    due = due.min(now + pause);
                }
                at => due = at.map_or(due, |at| due.min(at)),
            }
        }
        due
    }

    fn beat(&mut self, peer: usize) {
        let deaf = self.overlay.is_unheard(peer, self.now);
        self.actions.push(Action::Send(peer, Message::Beat { deaf }));
    }

    /// There is a new link to `peer`, and whatever went on an earlier one may be lost.
    pub fn linked(&mut self, peer: usize) {
        self.overlay.linked(peer, self.now);
        let replay = Vec::from_iter(self.replay(|_| true));
        self.actions.extend(replay.into_iter().map(|message| Action::Send(peer, message)));
        self.beat(peer);
    }

    /// There is a new link from `peer`, and whatever was sent back on an earlier one may be lost.
    pub fn accepted(&mut self, peer: usize) {
        let it = self.overlay.expect(peer, self.now);
        if !it.outbound && !it.knows_of_fault {
            let verdicts = self.verdicts.iter().map(|it| Message::Verdict(it.0.clone()));
            self.actions.extend(verdicts.map(|message| Action::SendBack(peer, message)));
        }
        self.overlay.accepted(peer, self.now);
    }

    /// Watches `peer` at first hand from now on.
    pub fn suspect(&mut self, peer: usize) {
        if peer != self.me {
            self.overlay.expect(peer, self.now);
        }
    }

    /// What became of the groups and of this rank.
    pub fn last_words(&self) -> impl Iterator<Item = Message> {
        self.replay(|note| match note.body {
            Body::Decision(_) | Body::Proposal(_) | Body::Vote(_) => true,
            Body::Gone(_) => note.about == self.me,
            _ => false,
        })
    }

    fn replay(&self, wanted: impl Fn(&Note) -> bool) -> impl Iterator<Item = Message> {
        let verdicts = self.verdicts.iter().map(|(verdict, _)| Message::Verdict(verdict.clone()));
        let notes = self.notes.values().map(|(note, _)| note).filter(move |note| wanted(note));
        verdicts.chain(notes.cloned().map(Message::Note))
    }

    pub fn declare(&mut self, verdict: Verdict, from: usize) {
        if self.verdicts.iter().any(|(known, _)| known.covers(&verdict)) {
            return;
        }
        // Two ranks that blame their link learn from heartbeats whether the fault lasts.
        if let (crate::ErrorKind::Stalled, &[one, other]) = (verdict.kind, &verdict.culprits[..])
            && (self.me == one || self.me == other)
        {
            self.suspect(one + other - self.me);
        }
        for (&peer, neighbour) in self.overlay.neighbours.iter().filter(|(peer, _)| **peer != from)
        {
            let send = if neighbour.outbound { Action::Send } else { Action::SendBack };
            self.actions.push(send(peer, Message::Verdict(verdict.clone())));
        }
        self.verdicts.push((verdict, self.now));
    }

    /// The verdicts that concern the whole job, oldest first, and each with when it came.
    pub fn general_verdicts(&self) -> impl Iterator<Item = &(Verdict, Time)> {
        self.verdicts.iter().filter(|(verdict, _)| !verdict.is_confined)
    }

    pub fn post(&mut self, group: GroupKey, about: usize, version: u64, body: Body) {
        self.spread(Note { group, about, version, body }, self.me);
    }

    pub fn exited(&mut self, rank: usize) {
        self.post(0, rank, 0, Body::Gone(Departure::Exited));
    }

    /// Tells everyone that `rank` is silent, which holds until it says otherwise.
    pub fn accuse(&mut self, rank: usize) {
        let version = self.note(Subject::Presence, 0, rank).map_or(0, |note| note.version);
        self.post(0, rank, version | 1, Body::Presence);
    }

    /// Keeps a note and passes it on, if it is news.
    pub fn spread(&mut self, note: Note, from: usize) {
        let (key, about, version) = (note.key(), note.about, note.version);
        if self.notes.get(&key).is_some_and(|(known, _)| known.version >= version) {
            return;
        }
        match note.body {
            Body::Presence if about == self.me && version % 2 == 1 => {
                return self.post(0, about, version.saturating_add(1) & !1, Body::Presence);
            }
            Body::Gone(_) => self.actions.push(Action::Departed(None, about)),
            Body::Vote(ref vote) if vote.shrinks => {
                let known = self.notes.get(&key).map(|(note, _)| &note.body);
                if !matches!(known, Some(Body::Vote(known)) if known.shrinks) {
                    self.shrinking.push(about);
                }
            }
            Body::Status(_) if version > self.survey => (self.survey, self.answers) = (version, 1),
            Body::Status(_) if version == self.survey => self.answers += 1,
            _ => {}
        }
        let can_wait = about != self.me && key.0 == Subject::Gone;
        let send = if can_wait { Action::SendSoon } else { Action::Send };
        let is_onward = |peer: usize| {
            let after = |rank: usize, start: usize| (rank + self.size - start) % self.size;
            let (depth, step) = (after(self.me, about), after(peer, self.me));
            let is_child = step.is_power_of_two() && step > depth && depth + step < self.size;
            peer != from && (is_child || key.0 != Subject::Status || version % 2 == 1)
        };
        let onward =
            self.overlay.neighbours.iter().filter(|&(&peer, it)| it.outbound && is_onward(peer));
        self.actions.extend(onward.map(|(&peer, _)| send(peer, Message::Note(note.clone()))));
        self.notes.insert(key, (note, self.now));
    }

    /// Passes a message to the neighbour that is nearest to its goal. If none is nearer than this
    /// rank, it is lost.
    pub fn route(&mut self, routed: Routed) {
        let distance = |rank: usize| {
            let apart = rank.abs_diff(routed.to);
            apart.min(self.size - apart)
        };
        let usable = |&peer: &usize| {
            self.overlay.neighbours[&peer].outbound && !self.overlay.is_unheard(peer, self.now)
        };
        let nearest = self.remaining_neighbours().filter(usable).min_by_key(|&peer| distance(peer));
        if let Some(next) = nearest.filter(|&next| distance(next) < distance(self.me)) {
            self.actions.push(Action::Send(next, Message::Routed(routed)));
        }
    }

    pub fn note(&self, subject: Subject, group: GroupKey, about: usize) -> Option<&Note> {
        self.notes.get(&(subject, group, about)).map(|(note, _)| note)
    }

    pub fn notes(&self, subject: Subject, group: GroupKey) -> impl Iterator<Item = &Note> {
        let all = (subject, group, 0)..=(subject, group, usize::MAX);
        self.notes.range(all).map(|(_, (note, _))| note)
    }

    pub fn decision(&self, group: GroupKey) -> Option<&Plan> {
        match &self.note(Subject::Decision, group, 0)?.body {
            Body::Decision(plan) => Some(plan),
            _ => None,
        }
    }

    pub fn departure(&self, rank: usize) -> Option<&Departure> {
        match &self.note(Subject::Gone, 0, rank)?.body {
            Body::Gone(departure) => Some(departure),
            _ => None,
        }
    }

    pub fn departed(&self) -> impl Iterator<Item = usize> {
        self.notes(Subject::Gone, 0).map(|note| note.about)
    }

    /// For how long `rank` has been held to be silent.
    pub fn silent_for(&self, rank: usize) -> Option<Duration> {
        let (note, since) = self.notes.get(&(Subject::Presence, 0, rank))?;
        (note.version % 2 == 1).then(|| self.now - *since)
    }

    /// Whether `rank` has neither gone nor been found silent.
    pub fn is_present(&self, rank: usize) -> bool {
        self.departure(rank).is_none() && self.silent_for(rank).is_none()
    }

    pub fn remaining_neighbours(&self) -> impl Iterator<Item = usize> {
        self.overlay.neighbours.keys().copied().filter(|&peer| self.departure(peer).is_none())
    }

    /// The neighbours that should be there, and have not been heard for longer than `limit`.
    pub fn quiet(&self, limit: Duration) -> impl Iterator<Item = usize> {
        let neighbours = self.overlay.neighbours.keys().copied();
        neighbours.filter(move |&peer| {
            self.overlay.silence(peer, self.now) > limit && self.is_present(peer)
        })
    }
}
