//! Watches over this node's ranks for one attempt, and decides when they must stop.

use super::nodes::{Nodes, Progress, Published};
use super::rank::{Identity, Process};
use super::signals::{self, Signals};
use super::{Failure, Options, reaper::Reaper, verdicts};
use crate::say;
use anyhow::{Context, Result};
use rustix::process::{Signal, getpid, kill_process};
use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use tokio::{sync::watch, task::JoinSet};

/// A killed process closes its sockets before its parent can see that it died, so its peers may
/// be seen to fail first. A kill is therefore dated this much earlier than it is seen.
const SAME_MOMENT: Duration = Duration::from_millis(200);
/// If a whole job is dying, that shows within this time, and nobody is left to join.
const REPLACE_AFTER: Duration = Duration::from_millis(500);

/// What is in store for the ranks that still run.
#[derive(Clone, Copy)]
enum Fate {
    Running,
    TerminateAt(Instant),
    KillAt(Instant),
    Killed,
}

pub struct Supervisor<'a> {
    options: &'a Options,
    environment: Vec<(&'static str, OsString)>,
    /// The lowest rank on this node.
    first_rank: usize,
    reaper: Reaper,
    running: Vec<Identity>,
    exits: JoinSet<(Process, io::Result<ExitStatus>)>,
    clearing: JoinSet<Identity>,
    /// Dead ranks, and when to replace each.
    vacancies: VecDeque<(Instant, usize)>,
    replacements: usize,
    /// The latest replacement known to have been a member, since it finished the job.
    last_member: usize,
    fate: Fate,
    /// The job is done, and only replacements that may never be admitted are left.
    dismissing: bool,
    /// How each rank ended that failed by itself.
    failures: Vec<String>,
    interrupted: bool,
    mine: Progress,
    failed_at: Option<Instant>,
    others: Progress,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        options: &'a Options,
        environment: Vec<(&'static str, OsString)>,
        first_rank: usize,
    ) -> Result<Self> {
        Ok(Self {
            options,
            environment,
            first_rank,
            reaper: Reaper::start().context("cannot start the process that guards the ranks")?,
            running: Vec::new(),
            exits: JoinSet::new(),
            clearing: JoinSet::new(),
            vacancies: VecDeque::new(),
            replacements: 0,
            last_member: 0,
            fate: Fate::Running,
            dismissing: false,
            failures: Vec::new(),
            interrupted: false,
            mine: Progress::default(),
            failed_at: None,
            others: Progress::default(),
        })
    }

    /// Runs this node's ranks, and returns once no node has any left.
    pub async fn run(mut self, nodes: &mut Nodes, signals: &mut Signals) -> Progress {
        for rank in self.first_rank..self.first_rank + self.options.ranks {
            if self.mine.failure.is_none() {
                self.start(rank, 0);
            }
        }
        let (publisher, published) = watch::channel(self.progress());
        let (reporter, mut reports) = watch::channel(Progress::default());
        let (mut following, mut alone) = (Box::pin(nodes.follow(published, reporter)), false);
        // Until the other nodes have reported, a death here must not count as too many.
        self.others.running = if self.options.nodes > 1 { usize::MAX / 2 } else { 0 };
        let mut watching =
            Box::pin(verdicts::watch(self.options.warn_after.max(Duration::from_millis(100))));
        loop {
            let wake_at = self.act(Instant::now());
            publisher.send_replace(self.progress());
            if self.mine.finished && (alone || self.is_leaving()) {
                break;
            }
            tokio::select! {
                biased;
                signal = signals.next() => {
                    let insists = self.interrupted && signals::FATAL.contains(&signal);
                    if insists && self.running.is_empty() {
                        break;
                    }
                    if !self.interrupted && signals::FATAL.contains(&signal) {
                        verdicts::part().await;
                    }
                    self.pass_on(signal);
                }
                Some(Ok((process, status))) = self.exits.join_next() => self.exited(process, &status),
                Some(Ok(identity)) = self.clearing.join_next() => self.reaper.forget(identity.group),
                Ok(()) = reports.changed() => self.others = reports.borrow().clone(),
                () = &mut following, if !alone => {
                    alone = true;
                    self.others = reports.borrow().clone();
                }
                () = sleep_until(wake_at) => {}
                _ = &mut watching, if self.options.node() == 0 && matches!(self.fate, Fate::Running) => {}
            }
        }
        drop(following);
        if self.failures.len() > 1 && !self.interrupted {
            self.failures.iter().for_each(say);
            say("the first to exit need not be at fault: the ranks' own errors say who is");
        }
        if !alone {
            nodes.leave();
        }
        Progress {
            failure: self.others.failure.take().or(self.mine.failure.take()),
            is_final: self.mine.is_final || self.others.is_final,
            ..Progress::default()
        }
    }

    fn progress(&mut self) -> Published {
        self.mine.running = self.running.len();
        self.mine.finished =
            self.running.is_empty() && self.clearing.is_empty() && self.vacancies.is_empty();
        if self.is_leaving() {
            let Progress { running, succeeded, .. } = self.mine;
            return (Progress { running, succeeded, ..Progress::default() }, None);
        }
        (self.mine.clone(), self.failed_at)
    }

    /// A node that is told to stop, as a reclaimed spot instance is, does not end an elastic job.
    fn is_leaving(&self) -> bool {
        self.interrupted && self.options.min_ranks.is_some()
    }

    fn start(&mut self, rank: usize, replacement: usize) {
        let local_rank = rank - self.first_rank;
        match Process::start(self.options, &self.environment, rank, local_rank, replacement) {
            Ok(process) => {
                self.reaper.watch(process.identity.group);
                self.running.push(process.identity);
                self.exits.spawn(process.exited());
            }
            Err(error) => {
                let text = format!("cannot start {}: {error}", self.options.command[0].display());
                // A shell's statuses for the same.
                let status = if error.kind() == ErrorKind::NotFound { 127 } else { 126 };
                if replacement > 0 {
                    return say(text);
                }
                self.mine.is_final = true;
                self.fail(Failure { text, status }, Instant::now());
            }
        }
    }

    fn exited(&mut self, process: Process, status: &io::Result<ExitStatus>) {
        let identity = process.identity;
        self.running.retain(|other| other.group != identity.group);
        self.clearing.spawn(process.clear_up());
        let Some(failure) = identity.failure(status) else {
            self.mine.succeeded += 1;
            self.last_member = self.last_member.max(identity.replacement);
            return;
        };
        let stopped_by_us = matches!(self.fate, Fate::KillAt(_) | Fate::Killed);
        if self.dismissing || (stopped_by_us && !self.interrupted) {
            return;
        }
        let is_healthy = self.failed_at.is_none() && matches!(self.fate, Fate::Running);
        if is_healthy && self.has_enough_ranks() {
            say(format_args!("{}; the job goes on", failure.text));
            self.mine.loss = Some(failure);
            if self.replacements + self.vacancies.len() < self.options.max_replacements {
                self.vacancies.push_back((Instant::now() + REPLACE_AFTER, identity.rank));
            }
        } else {
            self.failures.push(failure.text.clone());
            // An abort is how some programs report an error, such as a peer's death.
            let signal = status.as_ref().ok().and_then(ExitStatus::signal);
            let killed = signal.is_some_and(|signal| signal != Signal::ABORT.as_raw());
            let now = Instant::now();
            self.fail(failure, now.checked_sub(SAME_MOMENT).filter(|_| killed).unwrap_or(now));
        }
    }

    fn has_enough_ranks(&self) -> bool {
        let left = self.running.len() + self.others.running + self.succeeded();
        self.options.min_ranks.is_some_and(|least| left >= least)
    }

    fn succeeded(&self) -> usize {
        self.mine.succeeded + self.others.succeeded
    }

    /// Keeps the earliest failure.
    fn fail(&mut self, mut failure: Failure, time: Instant) {
        if self.failed_at.is_some_and(|earlier| earlier <= time) {
            return;
        }
        if let Some(least) =
            self.options.min_ranks.filter(|_| !self.has_enough_ranks() && !self.interrupted)
        {
            failure.text += &format!(", which left fewer than --min-ranks ({least})");
        }
        self.mine.failure = Some(failure);
        self.failed_at = Some(time);
    }

    /// Does what is due, and says when more will be.
    fn act(&mut self, now: Instant) -> Option<Instant> {
        if matches!(self.fate, Fate::Running) {
            self.judge(now);
        }
        if !matches!(self.fate, Fate::Running) || self.succeeded() > 0 {
            self.vacancies.clear();
        }
        while let Some((_, rank)) = self.vacancies.pop_front_if(|(due, _)| *due <= now) {
            self.replacements += 1;
            say(format_args!("starting a replacement for rank {rank}"));
            self.start(rank, self.replacements);
        }
        match self.fate {
            Fate::TerminateAt(due) if due <= now => self.stop_with(Signal::TERM),
            Fate::KillAt(due) if due <= now => self.kill(),
            _ => {}
        }
        match self.fate {
            Fate::TerminateAt(due) | Fate::KillAt(due) => Some(due),
            Fate::Running | Fate::Killed => self.vacancies.front().map(|(due, _)| *due),
        }
    }

    /// Decides whether the ranks that still run should go on.
    fn judge(&mut self, now: Instant) {
        let failed = |this: &Self| this.mine.failure.is_some() || this.others.failure.is_some();
        if !failed(self)
            && self.options.min_ranks.is_some()
            && !self.has_enough_ranks()
            && let Some(loss) = self.mine.loss.clone().or(self.others.loss.clone())
        {
            self.fail(loss, now);
        }
        let is_doubtful = |rank: &Identity| rank.replacement > self.last_member;
        if failed(self) {
            self.fate = Fate::TerminateAt(now + self.options.stop_after);
        } else if self.succeeded() > 0
            && !self.running.is_empty()
            && self.running.iter().all(is_doubtful)
        {
            self.dismissing = true;
            self.fate = Fate::TerminateAt(now + self.options.grace);
        }
    }

    fn pass_on(&mut self, signal: Signal) {
        if !signals::FATAL.contains(&signal) {
            self.signal_all(signal);
            if signal == Signal::TSTP {
                // Catching it kept the launcher running, and the shell waits for it to stop.
                let _ = kill_process(getpid(), Signal::STOP);
            }
        } else if self.interrupted {
            self.kill();
        } else {
            (self.interrupted, self.mine.is_final) = (true, true);
            self.stop_with(signal);
        }
    }

    fn stop_with(&mut self, signal: Signal) {
        self.signal_all(signal);
        // A stopped process acts on no other signal until it runs again.
        self.signal_all(Signal::CONT);
        self.fate = Fate::KillAt(Instant::now() + self.options.grace);
    }

    fn kill(&mut self) {
        self.signal_all(Signal::KILL);
        self.fate = Fate::Killed;
    }

    fn signal_all(&self, signal: Signal) {
        self.running.iter().for_each(|rank| rank.signal(signal));
    }
}

async fn sleep_until(time: Option<Instant>) {
    match time {
        Some(time) => tokio::time::sleep_until(time.into()).await,
        None => std::future::pending().await,
    }
}
