//! The failure detector: when to ask questions, and when the answers are enough for a verdict.
//!
//! A call that waits asks those that it waits for where they stand, which finds a rank that has left
//! the group or is in another call. A silence or a timeout starts a survey, which everyone answers.

use super::{
    GroupKey, Time, dispute,
    findings::{self, Answers, Waits},
    gossip::{Action, Gossip},
    group::{Activity, Group},
    notes::{Body, Routed, Standing, Status, Subject, Verdict},
};
use crate::{ErrorKind, types::error::ranks};
use std::{collections::BTreeMap, time::Duration};

/// A survey ends this long after the last answer, if some ranks give none.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);
/// After a data link breaks, the news of why has this long to arrive before the link is blamed.
const NEWS: Duration = Duration::from_millis(250);
/// A call that is seen twice, this far apart, is waiting.
pub(super) const WAITING: Duration = Duration::from_millis(40);
const WARN_AFTER: Duration = Duration::from_secs(60);
/// How many calls of each group a status shows.
const CALLS_SHOWN: usize = 4;

pub(super) type Groups = BTreeMap<GroupKey, Group>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Question {
    /// A neighbour has been silent for the liveness timeout.
    Silence,
    /// Some ranks gave no answer then, and have no neighbour within reach to vouch for their silence.
    Mute,
    /// This call has run past its timeout.
    Overdue(GroupKey, u64),
    /// It has waited long enough for a warning.
    Slow(GroupKey, u64),
}

/// A question that waits for every rank's answer to a survey.
#[derive(Debug)]
struct Inquiry {
    survey: u64,
    answers: usize,
    last_answer: Time,
}

/// A call that the last look found this rank in.
#[derive(Debug)]
struct Sighting {
    activity: Activity,
    since: Time,
    next_ask: Time,
    next_check: Time,
    asks: usize,
    warned: bool,
    /// Since when each data link has been seen to go unanswered.
    unanswered: BTreeMap<usize, Time>,
}

#[derive(Debug, Default)]
pub(super) struct Detector {
    /// Whether this is the job's first group, and it is still forming.
    pub starting: bool,
    sightings: BTreeMap<(GroupKey, u64), Sighting>,
    /// The latest survey that this rank has answered, and when.
    answered: (u64, Time),
    inquiries: BTreeMap<Question, Inquiry>,
    /// When a lost or diverged rank may next be asked.
    next_doubt: Time,
    /// The neighbours whose present silence has been logged, if the policy tolerates it.
    silent: Vec<usize>,
}

fn ask(gossip: &mut Gossip, group: GroupKey, to: usize) {
    gossip.route(Routed { from: gossip.me, to, group, standing: None });
}

/// The verdict on `rank`, which `group` needs and has lost.
fn blame_departed(gossip: &Gossip, group: &Group, rank: usize) -> Verdict {
    // A rank that goes after a failure elsewhere is a bystander.
    let cause = gossip.general_verdicts().next().map(|(verdict, _)| verdict.clone());
    cause.unwrap_or_else(|| {
        findings::departed(rank, gossip.departure(rank), group.farewell(gossip, rank))
    })
}

impl Detector {
    /// Looks at everything once. Returns when to look again, if that is soon.
    pub fn poll(&mut self, gossip: &mut Gossip, groups: &mut Groups) -> Time {
        if gossip.survey > self.answered.0 {
            self.answer(gossip, groups, gossip.survey);
        }
        let (mut due, mut questions) = (Time::MAX, Vec::new());
        let mut earlier = std::mem::take(&mut self.sightings);
        for group in groups.values_mut() {
            group.heed_verdicts(gossip);
            let activities = group.probe.activities();
            let in_question = group.lost.is_some() || group.diverged.is_some();
            if !(in_question || !activities.is_empty() || dispute::is_open(gossip, group))
                || !group.is_working(gossip)
            {
                continue;
            }
            self.examine(gossip, group, &activities);
            if dispute::is_open(gossip, group) {
                due = due.min(gossip.now + WAITING);
            }
            for activity in activities {
                let key = (group.key, activity.serial);
                let mut sighting = earlier.remove(&key).unwrap_or(Sighting {
                    activity,
                    since: gossip.now,
                    next_ask: gossip.now + WAITING,
                    next_check: gossip.now + WAITING,
                    asks: 0,
                    warned: false,
                    unanswered: BTreeMap::new(),
                });
                sighting.activity = activity;
                due = due.min(sighting.follow(gossip, group, &mut questions));
                self.sightings.insert(key, sighting);
            }
        }
        self.inquiries.retain(|question, _| match *question {
            Question::Overdue(group, serial) | Question::Slow(group, serial) => {
                self.sightings.contains_key(&(group, serial))
            }
            Question::Silence | Question::Mute => true,
        });
        if self.starting {
            let overdue = questions.iter().any(|it| matches!(it, Question::Overdue(..)));
            blame_unreachable(gossip, overdue);
        }
        if gossip.policy.tolerates_silence {
            self.log_silence(gossip);
        } else {
            questions.extend(unexplained(gossip).next().map(|_| Question::Silence));
        }
        questions.into_iter().for_each(|question| {
            self.inquire(gossip, groups, question, question == Question::Silence)
        });
        for (question, inquiry) in std::mem::take(&mut self.inquiries) {
            self.conclude(gossip, groups, question, inquiry);
        }
        if self.inquiries.is_empty() { due } else { due.min(gossip.now + WAITING) }
    }

    fn log_silence(&mut self, gossip: &mut Gossip) {
        let (silent, liveness) = (Vec::from_iter(unexplained(gossip)), gossip.liveness());
        for peer in silent.iter().filter(|peer| !self.silent.contains(peer)) {
            gossip.actions.push(Action::Warn(format!(
                "rank {peer} has sent no heartbeat for {liveness:?}: frozen or cut off. Calls wait for it \
                 until their timeouts; set ALLHANDS_LIVENESS_TIMEOUT to fail sooner"
            )));
        }
        self.silent = silent;
    }

    /// Deals with what needs no survey.
    fn examine(&mut self, gossip: &mut Gossip, group: &mut Group, activities: &[Activity]) {
        let farewell_calls = dispute::farewell_calls(gossip, group);
        dispute::compare(gossip, group, farewell_calls);
        if dispute::is_open(gossip, group) {
            return dispute::settle(gossip, group);
        }
        let current = activities.iter().find_map(|activity| activity.number);
        let missed =
            |(_, it): &(usize, &Standing)| Some(findings::next_number(&it.calls)) <= current;
        let early = group.farewells(gossip).find(missed).map(|(rank, _)| rank);
        let lost = group.lost.map(|(rank, _)| rank);
        if let Some(rank) = lost.filter(|&rank| group.has_lost(gossip, rank)).or(early) {
            let verdict = blame_departed(gossip, group, rank);
            return group.condemn(gossip, verdict);
        }
        match group.diverged.or(lost) {
            Some(peer) if group.has_lost(gossip, peer) => {
                group.condemn(gossip, diverged(gossip.me, peer))
            }
            Some(peer) if gossip.now >= self.next_doubt => {
                self.next_doubt = gossip.now + WAITING;
                ask(gossip, group.key, peer);
            }
            _ => {}
        }
    }

    /// Takes in where `peer` stands in `group`.
    pub fn hear(
        &mut self,
        gossip: &mut Gossip,
        group: &mut Group,
        peer: usize,
        standing: Standing,
    ) {
        if !group.has(peer) || !group.is_working(gossip) {
            return;
        }
        dispute::compare(gossip, group, standing.calls.iter().map(|&call| (peer, call)).collect());
        if standing.has_left {
            group.left.insert(peer, standing);
            gossip.actions.push(Action::Departed(Some(group.key), peer));
            // A receive from any rank fails only when all have left.
            let waiting = self.sightings.range_mut((group.key, 0)..=(group.key, u64::MAX));
            waiting.for_each(|(_, sighting)| sighting.next_ask = gossip.now);
        } else if dispute::is_open(gossip, group) {
        } else if group.diverged == Some(peer) {
            group.condemn(gossip, diverged(gossip.me, peer));
        } else if group.lost.is_some_and(|(rank, since)| rank == peer && gossip.now >= since + NEWS)
        {
            group.condemn(gossip, findings::link([gossip.me, peer], "broke, or could not be made"));
        }
    }

    fn answer(&mut self, gossip: &mut Gossip, groups: &Groups, survey: u64) {
        self.answered = (survey, gossip.now);
        let mut status =
            Status { quiet: gossip.quiet(gossip.liveness() / 2).collect(), ..Status::default() };
        for Group { key, probe, .. } in groups.values() {
            // The calls are read last, so that they include every one that is waited in.
            status.waits.extend(probe.activities().into_iter().map(|it| probe.describe(it)));
            status.backlog.extend(probe.backlog().into_iter().map(|peer| (*key, peer)));
            let mut calls = probe.calls();
            status.calls.push((*key, calls.split_off(calls.len().saturating_sub(CALLS_SHOWN))));
        }
        gossip.post(0, gossip.me, survey, Body::Status(status.into()));
    }

    /// A `thorough` survey gets round faults.
    fn inquire(
        &mut self,
        gossip: &mut Gossip,
        groups: &Groups,
        question: Question,
        thorough: bool,
    ) {
        if self.inquiries.contains_key(&question) {
            return;
        }
        // Every rank asks at about the same time, and one survey can serve them all.
        let fresh = if matches!(question, Question::Slow(..)) { 10_000 } else { 20 };
        let (last, is_stale) =
            (self.answered.0, gossip.now > self.answered.1 + Duration::from_millis(fresh));
        let thorough = thorough || gossip.departed().next().is_some();
        if last == 0 || is_stale || thorough && last % 2 == 0 {
            self.answer(
                gossip,
                groups,
                last.saturating_add(1 + u64::from((last % 2 == 1) == thorough)),
            );
        }
        let inquiry = Inquiry { survey: self.answered.0, answers: 0, last_answer: gossip.now };
        self.inquiries.insert(question, inquiry);
    }

    /// Judges `question` if the answers are in, and otherwise keeps it open.
    fn conclude(
        &mut self,
        gossip: &mut Gossip,
        groups: &mut Groups,
        question: Question,
        mut inquiry: Inquiry,
    ) {
        // Counting is cheap, and looking at every answer is not.
        if inquiry.survey == gossip.survey
            && inquiry.survey.is_multiple_of(2)
            && gossip.answers < gossip.size
        {
            if gossip.answers > inquiry.answers {
                (inquiry.answers, inquiry.last_answer) = (gossip.answers, gossip.now);
            }
            if gossip.now < inquiry.last_answer + PATIENCE / 2 {
                self.inquiries.insert(question, inquiry);
                return;
            }
        }
        let answered =
            gossip.notes(Subject::Status, 0).filter(|note| note.version >= inquiry.survey);
        let answers = Answers::from_iter(answered.filter_map(|note| match &note.body {
            Body::Status(status) => Some((note.about, &**status)),
            _ => None,
        }));
        if answers.len() > inquiry.answers {
            (inquiry.answers, inquiry.last_answer) = (answers.len(), gossip.now);
        }
        let is_mute = |rank: &usize| !answers.contains_key(rank) && gossip.is_present(*rank);
        let mute = Vec::from_iter((0..gossip.size).filter(is_mute));
        let patience = match question {
            // A peer that answers by another way gets time to mend its own link.
            Question::Silence if unexplained(gossip).all(|peer| answers.contains_key(&peer)) => {
                if mute.is_empty() {
                    gossip.liveness() / 4
                } else {
                    PATIENCE.max(gossip.liveness() / 4)
                }
            }
            // All ranks run out of time together, and one that cannot dial a peer knows more than
            // the survey shows. Its verdict gets time to arrive.
            Question::Overdue(..) if self.starting && mute.is_empty() => PATIENCE,
            _ if mute.is_empty() => Duration::ZERO,
            _ if inquiry.survey.is_multiple_of(2) => PATIENCE / 2,
            Question::Silence => PATIENCE,
            Question::Mute => gossip.liveness(),
            Question::Overdue(..) | Question::Slow(..) => 3 * PATIENCE,
        };
        if question == Question::Silence && unexplained(gossip).next().is_none() {
            return;
        }
        if gossip.now < inquiry.last_answer + patience {
            self.inquiries.insert(question, inquiry);
            return;
        }
        if !mute.is_empty() && inquiry.survey.is_multiple_of(2) {
            return self.inquire(gossip, groups, question, true);
        }
        let remaining = gossip.size - gossip.departed().count();
        let side = if 2 * answers.len() < remaining {
            answers.keys().copied().collect()
        } else {
            Vec::new()
        };
        match question {
            Question::Silence | Question::Mute => {
                let quiet = Vec::from_iter(gossip.quiet(gossip.liveness() / 2));
                let is_quiet = |rank: &usize| {
                    quiet.contains(rank) || answers.values().any(|it| it.quiet.contains(rank))
                };
                let (frozen, unbacked): (Vec<_>, Vec<_>) =
                    mute.into_iter().partition(|rank| question == Question::Mute || is_quiet(rank));
                let cut = unexplained(gossip).find(|peer| answers.contains_key(peer));
                if !unbacked.is_empty() {
                    self.inquiries.entry(Question::Mute).or_insert(inquiry);
                }
                if !frozen.is_empty() {
                    let verdict =
                        Verdict { side, ..findings::frozen(frozen.clone(), gossip.liveness()) };
                    gossip.declare(verdict, gossip.me);
                    frozen.into_iter().for_each(|rank| gossip.accuse(rank));
                } else if let Some(peer) = cut.filter(|_| question == Question::Silence) {
                    gossip.overlay.expect(peer, gossip.now).judged = true;
                    gossip.declare(
                        findings::link([gossip.me, peer], "carries no heartbeats"),
                        gossip.me,
                    );
                }
            }
            Question::Overdue(key, serial) | Question::Slow(key, serial) => {
                let (Some(group), Some(sighting)) =
                    (groups.get_mut(&key), self.sightings.get(&(key, serial)))
                else {
                    return;
                };
                let slow = question == Question::Slow(key, serial);
                let limit = if slow { "so far".into() } else { sighting.activity.limit.cited() };
                let waits = Waits(&answers);
                let theirs = group
                    .members
                    .iter()
                    .flat_map(|&rank| waits.calls(rank, key).iter().map(move |&call| (rank, call)));
                let (theirs, verdict) =
                    (theirs.collect(), sighting.judge(gossip, group, &waits, side, &limit));
                let in_the_way = waits
                    .groups_in_the_way(&group.probe.describe(sighting.activity), &group.members);
                dispute::compare(gossip, group, theirs);
                if dispute::is_open(gossip, group) {
                } else if slow {
                    let title = group.probe.describe(sighting.activity).title;
                    let (who, what) = (ranks(&verdict.culprits), verdict.reason);
                    gossip
                        .actions
                        .push(Action::Warn(format!("{title} has waited a minute: {who} {what}")));
                } else {
                    let silent = if verdict.kind == ErrorKind::Frozen {
                        verdict.culprits.clone()
                    } else {
                        Vec::new()
                    };
                    group.condemn(gossip, verdict.clone());
                    if gossip.policy.confines_verdicts && verdict.kind == ErrorKind::Absent {
                        // A group that holds this rank may only be waiting for it to come, as it now can.
                        for other in in_the_way.into_iter().filter(|it| !groups.contains_key(it)) {
                            gossip.declare(verdict.confined_to(other), gossip.me);
                        }
                    }
                    silent.into_iter().for_each(|rank| gossip.accuse(rank));
                }
            }
        }
    }
}

/// The neighbours that have been silent for the liveness timeout, with no verdict on that.
fn unexplained(gossip: &Gossip) -> impl Iterator<Item = usize> {
    gossip.quiet(gossip.liveness()).filter(|peer| !gossip.overlay.neighbours[peer].judged)
}

/// While a job starts, a rank that cannot be dialled most likely has the wrong address.
fn blame_unreachable(gossip: &mut Gossip, out_of_time: bool) {
    let verdict = gossip.remaining_neighbours().find_map(|peer| {
        let (cause, lasting) = gossip.overlay.unreachable(peer, gossip.now)?;
        (lasting || out_of_time).then(|| findings::unreachable(gossip.me, peer, cause))
    });
    if let Some(verdict) = verdict.filter(|_| gossip.verdicts.is_empty()) {
        gossip.declare(verdict, gossip.me);
    }
}

/// The calls would have opened a dispute if the one that differs were among the last few.
fn diverged(me: usize, peer: usize) -> Verdict {
    let reason = "disagreed on an earlier call in which both only sent, such as a broadcast with two \
        roots, or on an algorithm, as different builds may";
    Verdict::new(ErrorKind::Mismatch, vec![me, peer], reason)
}

impl Sighting {
    /// Does what is due for this call, and returns when more will be.
    fn follow(
        &mut self,
        gossip: &mut Gossip,
        group: &mut Group,
        questions: &mut Vec<Question>,
    ) -> Time {
        let (now, Activity { serial, parked, limit, .. }) = (gossip.now, self.activity);
        let waited = now - self.since;
        if now >= self.next_check {
            self.check_links(gossip, group);
            self.next_check = now + gossip.liveness() / 16;
        }
        if now >= self.next_ask {
            let mut awaited = group.probe.awaited(serial);
            awaited.retain(|&rank| rank != gossip.me && !group.has_lost(gossip, rank));
            if let Some(&peer) = awaited.get(self.asks % awaited.len().max(1)) {
                ask(gossip, group.key, peer);
            }
            self.asks += 1;
            self.next_ask = now + (waited / 4).clamp(WAITING, WARN_AFTER);
        }
        if waited >= WARN_AFTER && !std::mem::replace(&mut self.warned, true) {
            questions.push(Question::Slow(group.key, serial));
        }
        // A call that was starved of the processor has yet to say whom it waits for.
        let deadline = self.since + limit.time() + if parked { Duration::ZERO } else { PATIENCE };
        if now >= deadline {
            questions.push(Question::Overdue(group.key, serial));
            return self.next_ask;
        }
        self.next_ask.min(self.next_check).min(deadline)
    }

    /// Blames a data link whose far end has not answered for too long, though heartbeats flow.
    fn check_links(&mut self, gossip: &mut Gossip, group: &mut Group) {
        if gossip.policy.tolerates_silence {
            return;
        }
        let before = std::mem::take(&mut self.unanswered);
        for (peer, silence) in group.probe.unanswered() {
            let since = before.get(&peer).copied().unwrap_or(gossip.now);
            self.unanswered.insert(peer, since);
            // TCP doubles its pauses, so after an outage of 80% of the timeout it may need as long again.
            if silence.min(gossip.now - since) < gossip.liveness() * 13 / 8
                || !group.probe.awaited(self.activity.serial).contains(&peer)
            {
            } else if group.has_lost(gossip, peer) {
                group.lost.get_or_insert((peer, gossip.now));
            } else if !gossip.overlay.is_unheard(peer, gossip.now)
                || gossip.quiet(gossip.liveness() / 4).count() == 1
            {
                group.condemn(gossip, findings::link([gossip.me, peer], "delivers nothing"));
            }
        }
    }

    fn judge(
        &self,
        gossip: &Gossip,
        group: &Group,
        waits: &Waits<'_>,
        side: Vec<usize>,
        limit: &str,
    ) -> Verdict {
        let mine = group.probe.describe(self.activity);
        let mut verdict = waits.overdue(gossip.me, &mine, &group.members, limit);
        let gone = verdict.culprits.iter().find(|&&rank| group.has_lost(gossip, rank));
        if let Some(&rank) = gone {
            return blame_departed(gossip, group, rank);
        }
        // A rank that has just failed elsewhere is a bystander too.
        if let Some((cause, _)) = gossip.general_verdicts().find(|(_, at)| *at >= self.since) {
            return cause.clone();
        }
        if verdict.culprits.iter().any(|rank| !waits.0.contains_key(rank)) {
            verdict.culprits.retain(|rank| !waits.0.contains_key(rank));
            let reason = format!("gave no sign of life {limit}: frozen or cut off");
            verdict = Verdict { side, ..Verdict::new(ErrorKind::Frozen, verdict.culprits, reason) };
        }
        verdict
    }
}
