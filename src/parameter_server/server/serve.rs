//! A server's tasks: one for each connection, and one that watches the clock.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::TcpStream;
use tokio::sync::{RwLock, watch};

use super::state::{OpenQuery, Pins, State};
use super::table::Values;
use crate::parameter_server::attendance::Presence;
use crate::parameter_server::checkpoint::Folder;
use crate::parameter_server::clock::AwakeClock;
use crate::parameter_server::wire::{self, Query, Reply};
use crate::parameter_server::{on_disk, whereabouts};
use crate::runtime::Incoming;
use crate::types::settings::{FOREVER, Settings};
use crate::{Error, ErrorKind, Result};

/// How long a worker whose link has closed may take to open another.
const GRACE: Duration = Duration::from_secs(1);
const HEARTBEATS_IN_A_TIMEOUT: u32 = 5;

type Socket = BufReader<TcpStream>;

pub(super) struct Host {
    state: Mutex<State>,
    changes: watch::Sender<u64>,
    clock: Arc<AwakeClock>,
    settings: Settings,
    checkpoints: Option<PathBuf>,
    /// Held while a manifest is replaced, or files are removed by what it says.
    commit: Arc<Mutex<()>>,
    /// Held for reading until a `Complete` has its reply, so that the server cannot finish first.
    farewells: RwLock<()>,
}

impl Host {
    pub fn new(
        state: State,
        clock: Arc<AwakeClock>,
        settings: Settings,
        checkpoints: Option<PathBuf>,
    ) -> Self {
        Self {
            changes: watch::Sender::new(state.changes),
            state: Mutex::new(state),
            clock,
            settings,
            checkpoints,
            commit: Arc::default(),
            farewells: RwLock::new(()),
        }
    }

    /// Works on the state at the present time, and wakes those who wait if it changed.
    pub fn with<T>(&self, work: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = work(&mut state, self.clock.now());
        self.changes.send_if_modified(|seen| std::mem::replace(seen, state.changes) != *seen);
        outcome
    }

    /// Tries `work` now and after each change, until it gives something or `patience` runs out.
    async fn until<T>(
        &self,
        patience: Duration,
        mut work: impl FnMut(&mut State, Duration) -> Option<T>,
    ) -> Option<T> {
        let (deadline, mut changes) = (self.clock.now() + patience, self.changes.subscribe());
        loop {
            if let Some(outcome) = self.with(&mut work) {
                return Some(outcome);
            }
            let left = deadline.saturating_sub(self.clock.now());
            self.clock.within(left, changes.changed()).await?.ok()?;
        }
    }

    pub async fn accept(self: Arc<Self>, mut visitors: Incoming) {
        tokio::spawn(self.clone().end_rounds());
        loop {
            let ((worker, stream), host) = (visitors.next().await, self.clone());
            tokio::spawn(async move {
                let mut stream = BufReader::new(stream);
                if let Err(error) = host.serve(worker, &mut stream).await {
                    tracing::debug!(worker, %error, "a connection has ended");
                    let _ = wire::write(&mut stream, Reply::from(error), &[], &[]).await;
                }
            });
        }
    }

    async fn end_rounds(self: Arc<Self>) {
        loop {
            let (deadline, now) = self.with(|state, now| (state.deadline(), now));
            let left = deadline.map_or(FOREVER, |end| end.saturating_sub(now).min(FOREVER));
            let moved = self.until(left, |state, _| (state.deadline() != deadline).then_some(()));
            if moved.await.is_none() {
                self.with(State::advance);
            }
        }
    }

    /// Waits until all workers have completed, or none that has not can be expected back.
    pub async fn finished(&self) -> Result<()> {
        loop {
            self.until(FOREVER, |state, _| state.attendance.is_deserted().then_some(())).await;
            let news = self.until(self.settings.timeout, |state, _| {
                if !state.attendance.is_deserted() {
                    return Some(None);
                }
                let completed = state.attendance.active().next().is_none();
                state.failure().map(Err).or(completed.then_some(Ok(()))).map(Some)
            });
            let outcome = match news.await {
                Some(None) => continue,
                Some(Some(outcome)) => outcome,
                None => Err(self.with(|state, _| {
                    let missing: Vec<_> = state.attendance.active().collect();
                    let text = format!(
                        "{} did not complete, and none of them has been connected for {:.1?} \
                         (ALLHANDS_TIMEOUT)",
                        state.attendance.names(&missing),
                        self.settings.timeout
                    );
                    Error::new(ErrorKind::Timeout, text).blaming(missing)
                })),
            };
            drop(self.farewells.write().await);
            return outcome;
        }
    }

    async fn serve(&self, worker: usize, stream: &mut Socket) -> Result<()> {
        let (terms, pool) = self.with(|state, _| (state.terms.clone(), state.pool.clone()));
        let mut pins = Pins::new();
        while !stream.fill_buf().await?.is_empty() {
            let buffer = |length| pool.take(length);
            let received = match wire::read_request(stream, terms.max_request_bytes, buffer).await?
            {
                Ok(received) => received,
                Err(error) => {
                    wire::write(stream, Reply::from(error), &[], &[]).await?;
                    continue;
                }
            };
            if worker >= terms.workers {
                let last = terms.workers - 1;
                let text = format!("there is no worker {worker}: the servers expect 0 to {last}");
                return Err(Error::new(ErrorKind::Setting, text));
            }
            let _farewell = match &received.request {
                Query::Hello { session, whereabouts } => {
                    return self.attend(worker, *session, whereabouts, stream).await;
                }
                Query::Complete => Some(self.farewells.read().await),
                _ => None,
            };
            let mut call = OpenQuery { worker, received, pushed: None };
            let answer = tokio::select! {
                biased;
                answer = self.answer(&mut call, &mut pins) => answer,
                // A worker sends nothing while it waits, so this one has given up.
                _ = stream.fill_buf() => break,
            };
            pool.give(call.received.values);
            let (reply, values) = answer.unwrap_or_else(|error| (error.into(), Values::NONE));
            wire::write(stream, reply, &[], values.as_slice()).await?;
            if let Values::Pooled(buffer) = values {
                pool.give(buffer);
            }
        }
        Ok(())
    }

    async fn answer(&self, call: &mut OpenQuery, pins: &mut Pins) -> Result<(Reply, Values)> {
        let reply = match call.received.request {
            Query::Write { ref name, attempt } => {
                let (folder, pins) = (self.folder(name)?, std::mem::take(pins));
                let index = self.with(|state, _| state.index);
                Reply::Written(on_disk(move || folder.write(attempt, index, pins)).await?)
            }
            Query::Commit { ref name, attempt, ref mut tables } => {
                let tables = std::mem::take(tables);
                self.in_turn(name, move |folder| folder.commit(attempt, &tables)).await?
            }
            Query::Sweep { ref name, only } => {
                self.in_turn(name, move |folder| folder.sweep(only)).await?
            }
            _ => {
                let patience = call.received.patience;
                let answer = self.until(patience, |it, now| it.answer(now, call, pins).transpose());
                return answer.await.unwrap_or_else(|| {
                    Err(self.with(|state, _| state.overdue(&call.received.request, patience)))
                });
            }
        };
        Ok((reply, Values::NONE))
    }

    async fn in_turn(
        &self,
        name: &str,
        work: impl FnOnce(Folder) -> Result<()> + Send + 'static,
    ) -> Result<Reply> {
        let (folder, turn) = (self.folder(name)?, self.commit.clone());
        on_disk(move || {
            let _turn = turn.lock();
            work(folder).map(|()| Reply::Done)
        })
        .await
    }

    fn folder(&self, name: &str) -> Result<Folder> {
        Folder::new(self.checkpoints.as_deref(), name)
    }

    /// Seats a worker, and follows its heartbeats until they end.
    async fn attend(
        &self,
        worker: usize,
        session: u64,
        at: &str,
        stream: &mut Socket,
    ) -> Result<()> {
        // A restarted worker may come before its predecessor's grace has run out.
        let link = self.until(3 * GRACE, |state, _| {
            state.attendance.connect(worker, session, at).inspect(|_| state.changes += 1)
        });
        let Some(link) = link.await else {
            let holder = self.with(|state, _| state.attendance.names(&[worker]));
            let text = format!("{holder} is connected already: each worker needs its own number");
            return Err(Error::new(ErrorKind::Connect, text).blaming(vec![worker]));
        };
        let report = |presence| {
            self.with(|state, now| {
                state.attendance.report(worker, link, presence);
                if !state.attendance.is_here(worker) {
                    state.drop_offers(worker);
                }
                state.advance(now);
            });
        };
        let silence = self.settings.liveness_timeout;
        let welcome = Reply::Welcome {
            terms: self.with(|state, _| state.terms.clone()),
            heartbeat: silence / HEARTBEATS_IN_A_TIMEOUT,
            whereabouts: whereabouts(),
        };
        // If this fails, so does the first read.
        let _ = wire::write(stream, welcome, &[], &[]).await;
        loop {
            match self.clock.within(silence, stream.read_u8()).await {
                Some(Ok(_)) => {}
                Some(Err(_)) => break,
                None => {
                    report(Presence::Frozen);
                    return Ok(());
                }
            }
        }
        report(Presence::Lapsed);
        self.clock.within(GRACE, std::future::pending::<()>()).await;
        report(Presence::Exited);
        Ok(())
    }
}
