//! The failure detector: when to ask questions, and when the answers are enough for a verdict.

use super::{
    Mode, Time,
    findings::{self, Answers},
    gossip::{Action, Gossip},
    machine::{Activity, Probe},
    notes::{Body, Departure, Status, Subject, Verdict},
};
use crate::{ErrorKind, types::error::ranks, types::signature::Signature};
use std::{collections::BTreeMap, time::Duration};

/// A survey or a dispute ends this long after the last answer, if some ranks give none.
const PATIENCE: Duration = Duration::from_millis(500);
/// A dispute waits this long for latecomers who could change the majority.
const UNDECIDED: Duration = Duration::from_secs(5);
/// After a data link breaks, the news of why has this long to arrive before anyone is asked.
const NEWS: Duration = Duration::from_millis(250);
/// A call that is seen twice, this far apart, is waiting and is compared with the neighbours'.
pub(super) const WAITING: Duration = Duration::from_millis(40);
const WARN_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Question {
    /// A neighbour has been silent for the liveness timeout.
    Silence,
    /// The data link to this rank broke, and it is not known to have gone.
    Broken(usize),
    /// This rank made some earlier call differently.
    Diverged(usize),
    /// The call has run past its timeout.
    Overdue,
    /// The call has waited long enough for a warning.
    Slow,
}

/// A question that waits for every rank's answer to a survey.
#[derive(Debug)]
struct Inquiry {
    survey: u64,
    answers: usize,
    last_answer: Time,
}

/// The call that the last look found this rank in.
#[derive(Debug)]
struct Sighting {
    serial: u64,
    since: Time,
    announced: bool,
    warned: bool,
}

#[derive(Debug, Default)]
pub(super) struct Detector {
    sighting: Option<Sighting>,
    next_beat: Time,
    /// The latest survey that this rank has answered, and when.
    survey: (u64, Time),
    inquiries: BTreeMap<Question, Inquiry>,
    /// A rank whose data link broke or was still needed when it went, and since when.
    lost: Option<(usize, Time)>,
    diverged: Option<usize>,
    /// When the first claim came.
    dispute: Option<Time>,
}

pub(super) fn verdict(gossip: &Gossip) -> Option<&Verdict> {
    match &gossip.note(Subject::Verdict, 0)?.body {
        Body::Verdict(verdict) => Some(verdict),
        _ => None,
    }
}

fn related(gossip: &Gossip) -> Option<&Verdict> {
    match &gossip.note(Subject::Related, 0)?.body {
        Body::Related(verdict) => Some(verdict),
        _ => None,
    }
}

/// The first verdict stands.
pub(super) fn declare(gossip: &mut Gossip, verdict: Verdict) {
    gossip.post(0, 0, Body::Verdict(verdict));
}

/// Opens a dispute. The earliest call wins, since later ones may differ only because of it.
pub(super) fn claim(gossip: &mut Gossip, rank: usize, call: Signature) {
    gossip.post(rank, u64::MAX - call.number(), Body::Claim(call));
}

impl Detector {
    pub fn lose(&mut self, peer: usize, now: Time) {
        self.lost.get_or_insert((peer, now));
    }

    pub fn diverge(&mut self, peer: usize) {
        self.diverged.get_or_insert(peer);
    }

    /// Looks at everything once. Returns whether to look again soon.
    pub fn poll(&mut self, gossip: &mut Gossip, probe: &dyn Probe, now: Time) -> bool {
        let activity = probe.activity();
        let waited = self.sight(&activity, now);
        self.beat(gossip, probe, &activity, waited, now);
        let latest = gossip.notes(Subject::Status).map(|note| note.version).max().unwrap_or(0);
        if latest > self.survey.0 {
            self.answer(gossip, probe, latest, now);
        }
        let silent = gossip.quiet(now, gossip.liveness);
        if verdict(gossip).is_some() {
            // Who is left still matters, to a regrouping.
            silent.into_iter().for_each(|rank| gossip.post(rank, 0, Body::Gone(Departure::Silent)));
            return false;
        }
        let troubled = self.lost.is_some()
            || self.diverged.is_some()
            || gossip.departures().next().is_some()
            || gossip.waits().next().is_some();
        if troubled {
            compare(gossip, &probe.calls());
        }
        if gossip.notes(Subject::Claim).next().is_some() {
            self.settle_dispute(gossip, probe, now);
            return true;
        }
        if let Some(verdict) = self.needed_but_gone(gossip, &activity) {
            // A rank that goes after a failure elsewhere is a bystander.
            declare(gossip, related(gossip).cloned().unwrap_or(verdict));
            return false;
        }
        let lost = self.lost.filter(|&(_, since)| now >= since + NEWS);
        let slow = waited >= WARN_AFTER
            && self.sighting.as_mut().is_some_and(|it| !std::mem::replace(&mut it.warned, true));
        // A call that was starved of the processor has yet to say whom it waits for.
        let grace = if activity.parked { Duration::ZERO } else { PATIENCE };
        let overdue =
            activity.mode != Mode::Idle && waited >= activity.timeout.saturating_add(grace);
        let questions = [
            (!silent.is_empty()).then_some(Question::Silence),
            lost.map(|(peer, _)| Question::Broken(peer)),
            self.diverged.map(Question::Diverged),
            overdue.then_some(Question::Overdue),
            slow.then_some(Question::Slow),
        ];
        questions.into_iter().flatten().for_each(|question| self.ask(gossip, probe, question, now));
        self.conclude(gossip, &activity, now);
        let fresh = self.sighting.as_ref().is_some_and(|it| !it.announced);
        fresh || self.lost.is_some() || !self.inquiries.is_empty()
    }

    /// How long the current call is known to have lasted.
    fn sight(&mut self, activity: &Activity, now: Time) -> Duration {
        if activity.mode == Mode::Idle
            || self.sighting.as_ref().is_some_and(|it| it.serial != activity.serial)
        {
            self.sighting = None;
            self.inquiries.retain(|question, _| *question < Question::Overdue);
        }
        if activity.mode == Mode::Idle {
            return Duration::ZERO;
        }
        let first =
            Sighting { serial: activity.serial, since: now, announced: false, warned: false };
        now - self.sighting.get_or_insert(first).since
    }

    fn beat(
        &mut self,
        gossip: &mut Gossip,
        probe: &dyn Probe,
        activity: &Activity,
        waited: Duration,
        now: Time,
    ) {
        let waiting = waited >= WAITING;
        let news = waiting
            && self.sighting.as_mut().is_some_and(|it| !std::mem::replace(&mut it.announced, true));
        if news || now >= self.next_beat {
            gossip.beat(
                (waiting && activity.mode == Mode::Call).then(|| probe.calls().pop()).flatten(),
            );
            self.next_beat = now + gossip.liveness / 8;
        }
    }

    fn answer(&mut self, gossip: &mut Gossip, probe: &dyn Probe, survey: u64, now: Time) {
        self.survey = (survey, now);
        let status = Status { quiet: gossip.quiet(now, gossip.liveness / 2), ..probe.status() };
        gossip.post(gossip.me, survey, Body::Status(status));
    }

    fn ask(&mut self, gossip: &mut Gossip, probe: &dyn Probe, question: Question, now: Time) {
        if self.inquiries.contains_key(&question) {
            return;
        }
        // Every rank asks at about the same time, and one survey can serve them all.
        let fresh = Duration::from_millis(if question == Question::Slow { 10_000 } else { 50 });
        if self.survey.0 == 0 || now > self.survey.1 + fresh {
            self.answer(gossip, probe, self.survey.0.saturating_add(1), now);
        }
        self.inquiries
            .insert(question, Inquiry { survey: self.survey.0, answers: 0, last_answer: now });
    }

    fn needed_but_gone(&self, gossip: &Gossip, activity: &Activity) -> Option<Verdict> {
        let needed = |&(rank, departure): &(usize, &Departure)| match departure {
            _ if self.lost.is_some_and(|(peer, _)| peer == rank) => true,
            Departure::Left { calls, .. } => {
                activity.mode == Mode::Call && findings::next_number(calls) < activity.entered
            }
            _ => false,
        };
        let (rank, departure) =
            gossip.departures().filter(|&(rank, _)| rank != gossip.me).find(needed)?;
        Some(findings::departed(rank, departure, gossip.liveness))
    }

    fn settle_dispute(&mut self, gossip: &mut Gossip, probe: &dyn Probe, now: Time) {
        let claimed = |gossip: &Gossip| -> Vec<(usize, Signature)> {
            let claims = gossip.notes(Subject::Claim);
            claims
                .filter_map(|note| {
                    if let Body::Claim(call) = note.body { Some((note.about, call)) } else { None }
                })
                .collect()
        };
        let number = claimed(gossip).iter().map(|(_, call)| call.number()).min();
        let disputed = |call: &Signature| Some(call.number()) == number;
        if let Some(mine) = probe.calls().into_iter().find(disputed) {
            claim(gossip, gossip.me, mine);
        }
        let mut claims: BTreeMap<_, _> =
            claimed(gossip).into_iter().filter(|(_, call)| disputed(call)).collect();
        claims.extend(farewells(gossip).filter(|(_, call)| disputed(call)));
        let unknown = gossip.remaining().filter(|rank| !claims.contains_key(rank)).count();
        let parties = findings::parties(&claims);
        let decided =
            parties.get(1).is_some_and(|second| parties[0].1.len() > second.1.len() + unknown);
        let wait = if unknown == 0 && parties.len() > 1 {
            Duration::ZERO
        } else if decided {
            PATIENCE
        } else {
            UNDECIDED
        };
        if now >= *self.dispute.get_or_insert(now) + wait {
            declare(gossip, findings::mismatch(&parties));
        }
    }

    fn conclude(&mut self, gossip: &mut Gossip, activity: &Activity, now: Time) {
        for (question, mut inquiry) in std::mem::take(&mut self.inquiries) {
            let answered =
                gossip.notes(Subject::Status).filter(|note| note.version >= inquiry.survey);
            let answers: Answers<'_> = answered
                .filter_map(|note| {
                    if let Body::Status(it) = &note.body { Some((note.about, it)) } else { None }
                })
                .collect();
            if answers.len() > inquiry.answers {
                (inquiry.answers, inquiry.last_answer) = (answers.len(), now);
            }
            let mute: Vec<usize> =
                gossip.remaining().filter(|rank| !answers.contains_key(rank)).collect();
            // Only a silence has heartbeats to back it up, so the other questions wait longer.
            let patience = if question == Question::Silence { PATIENCE } else { 3 * PATIENCE };
            if !mute.is_empty() && now < inquiry.last_answer + patience {
                self.inquiries.insert(question, inquiry);
                continue;
            }
            match judge(gossip, question, &answers, mute, activity, now) {
                Some(verdict) if question == Question::Slow => {
                    gossip.actions.push(Action::Warn(format!(
                        "{} {}",
                        ranks(&verdict.culprits),
                        verdict.deed
                    )));
                }
                Some(verdict) => {
                    let given_up = if verdict.kind == ErrorKind::Frozen {
                        verdict.culprits.clone()
                    } else {
                        Vec::new()
                    };
                    declare(gossip, verdict);
                    given_up
                        .into_iter()
                        .for_each(|rank| gossip.post(rank, 0, Body::Gone(Departure::Silent)));
                    return;
                }
                None => {}
            }
        }
    }
}

/// The last calls of the ranks that said goodbye.
fn farewells(gossip: &Gossip) -> impl Iterator<Item = (usize, Signature)> {
    gossip.departures().flat_map(|(rank, departure)| {
        let calls = if let Departure::Left { calls, .. } = departure { &calls[..] } else { &[] };
        calls.iter().map(move |&call| (rank, call))
    })
}

/// Opens a dispute if another rank's call differs from ours of the same number. The data path
/// cannot see this when the two calls send each other nothing.
fn compare(gossip: &mut Gossip, mine: &[Signature]) {
    let differs = |(_, theirs): &(usize, Signature)| {
        mine.iter().any(|it| it.number() == theirs.number() && it != theirs)
    };
    let answers = gossip.notes(Subject::Status).flat_map(|note| {
        let calls = if let Body::Status(status) = &note.body { &status.calls[..] } else { &[] };
        calls.iter().map(|&call| (note.about, call))
    });
    let theirs = gossip.waits().chain(farewells(gossip)).chain(answers);
    let found = theirs.filter(differs).min_by_key(|(_, call)| call.number());
    if let Some((rank, call)) = found {
        claim(gossip, rank, call);
    }
}

fn judge(
    gossip: &Gossip,
    question: Question,
    answers: &Answers<'_>,
    mut mute: Vec<usize>,
    activity: &Activity,
    now: Time,
) -> Option<Verdict> {
    let link = |peer, what| {
        Verdict::new(
            ErrorKind::Stalled,
            vec![gossip.me, peer],
            format!("are both alive, but the link between them {what}"),
        )
    };
    match question {
        Question::Silence => {
            let silent = gossip.quiet(now, gossip.liveness);
            let peer = *silent.first()?;
            let quiet = gossip.quiet(now, gossip.liveness / 2);
            mute.retain(|rank| {
                quiet.contains(rank) || answers.values().any(|it| it.quiet.contains(rank))
            });
            Some(if mute.is_empty() {
                link(peer, "carries no heartbeats")
            } else {
                findings::frozen(mute, gossip.liveness)
            })
        }
        Question::Broken(peer) if mute.contains(&peer) => {
            Some(findings::departed(peer, &Departure::Exited, gossip.liveness))
        }
        Question::Broken(peer) => Some(link(peer, "broke, or could not be made")),
        // The answers would have opened a dispute if the call were among the last few.
        Question::Diverged(peer) => Some(Verdict::new(
            ErrorKind::Mismatch,
            vec![gossip.me, peer],
            "disagreed on an earlier call in which both only sent, such as a broadcast with two \
             roots, or on an algorithm, as different builds may",
        )),
        Question::Overdue | Question::Slow => {
            let limit = match (question, activity.entered) {
                (Question::Slow, _) => "so far".to_owned(),
                (_, 1) if activity.mode == Mode::Call => {
                    "in time (ALLHANDS_CONNECT_TIMEOUT)".to_owned()
                }
                _ => format!("within the timeout of {:?} (ALLHANDS_TIMEOUT)", activity.timeout),
            };
            Some(match mute.is_empty() {
                true => {
                    let verdict = findings::overdue(gossip.me, answers, &limit);
                    let gone = verdict
                        .culprits
                        .iter()
                        .find_map(|&rank| Some((rank, gossip.departure(rank)?)));
                    gone.map_or(verdict, |(rank, how)| {
                        findings::departed(rank, how, gossip.liveness)
                    })
                }
                false => Verdict::new(
                    ErrorKind::Frozen,
                    mute,
                    format!("gave no sign of life {limit}: frozen or cut off"),
                ),
            })
        }
    }
}
