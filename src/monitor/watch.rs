//! The sockets and timers around one group's [`Machine`].
//!
//! Any thread may feed the machine, and writes the results to the sockets itself without blocking.
//! So a verdict or a goodbye has left the process before the call that caused it returns.

use super::{
    Attempt, Evidence, Plan,
    gossip::Action,
    machine::{Machine, Probe},
    notes::{Departure, Message, Verdict},
    progress::Progress,
};
use crate::{
    Error, ErrorKind, Result,
    runtime::roster::Roster,
    runtime::{DialError, Door, Endpoint, Service, Visitors, frame},
    types::error::listed,
    types::settings::FOREVER,
};
use allhands_transports::{Bell, tcp};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, OnceLock, Weak, atomic::Ordering::Release},
    time::{Duration, Instant},
};
use tokio::{
    io::BufReader,
    net::{
        TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::Notify,
    time::{sleep, timeout},
};

/// How long bytes that can wait, or that did not fit, stay unsent.
const FLUSH: Duration = Duration::from_millis(8);

/// Groups made from each other by `split` and `duplicate`, which hear of each other's failures.
#[derive(Default, Clone)]
pub(crate) struct Family(Arc<Mutex<Vec<Weak<Watch>>>>);

pub(crate) struct Watch {
    pub progress: Progress,
    /// Rung when the data path should look at `progress` again.
    pub bell: Arc<Bell>,
    pub roster: Arc<Roster>,
    pub rank: usize,
    pub endpoint: Arc<Endpoint>,
    pub family: Family,
    /// Other work for each tick, which returns true if it wants the next one soon.
    pub chores: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    state: Mutex<State>,
    started: Instant,
    /// A forked child has a copy of everything, but is not the rank.
    pid: u32,
    reschedule: Notify,
    changed: Notify,
    closing: Notify,
}

struct State {
    machine: Machine,
    outlets: BTreeMap<usize, Outlet>,
    /// The far ends of these are written to and closed like any link, but we write to the first.
    spares: Vec<OwnedWriteHalf>,
    due: Instant,
    closed: bool,
    /// How many attempts to regroup have begun.
    attempts: u64,
}

struct Outlet {
    socket: OwnedWriteHalf,
    unsent: Vec<u8>,
}

impl Watch {
    pub fn start(
        endpoint: Arc<Endpoint>,
        roster: Arc<Roster>,
        rank: usize,
        family: Family,
    ) -> Result<Arc<Self>> {
        let size = roster.members.len();
        let liveness =
            roster.members.iter().map(|member| member.liveness).fold(FOREVER, Duration::min);
        let (machine, started) = (Machine::new(rank, size, liveness), Instant::now());
        let (chores, outlets, spares, reschedule, changed, closing) = Default::default();
        let state = Mutex::new(State {
            machine,
            outlets,
            spares,
            due: started,
            closed: false,
            attempts: 0,
        });
        let (progress, bell, pid) =
            (Progress::new(size), Arc::new(Bell::new()?), std::process::id());
        let watch = Arc::new(Self {
            progress,
            bell,
            roster,
            rank,
            endpoint,
            family,
            chores,
            state,
            started,
            pid,
            reschedule,
            changed,
            closing,
        });
        let mut relatives = watch.family.0.lock();
        relatives.retain(|relative| relative.strong_count() > 0);
        relatives.push(Arc::downgrade(&watch));
        drop(relatives);
        watch.spawn(watch.clone().keep_time());
        watch.spawn(watch.clone().accept(watch.endpoint.open(watch.door(Service::Watch))));
        Ok(watch)
    }

    pub fn door(&self, service: Service) -> Door {
        Door { owner: self.roster.id, service }
    }

    /// Runs `task` on the node's thread until it ends or this group does.
    pub fn spawn(self: &Arc<Self>, task: impl Future<Output = ()> + Send + 'static) {
        let watch = self.clone();
        self.endpoint.runtime().spawn(async move {
            let closing = watch.closing.notified();
            if !watch.state.lock().closed {
                tokio::select! { () = task => {}, () = closing => {} }
            }
        });
    }

    /// Connects to a service of `peer`, for as long as that might succeed.
    pub async fn dial(&self, peer: usize, service: Service) -> Result<TcpStream, DialError> {
        let contact = &self.roster.members[peer].contact;
        self.endpoint.dial(contact, self.door(service), self.rank, Instant::now() + FOREVER).await
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            let busy = self.chores.get().is_some_and(|chores| chores());
            let due = self.state.lock().due;
            let due = if busy { due.min(Instant::now() + Duration::from_millis(1)) } else { due };
            if tokio::time::timeout_at(due.into(), self.reschedule.notified()).await.is_err() {
                self.step(true, |_| {});
            }
        }
    }

    async fn accept(self: Arc<Self>, mut visitors: Visitors) {
        loop {
            let (peer, stream) = visitors.next().await;
            if peer < self.roster.members.len() && peer != self.rank {
                self.link(peer, stream);
            }
        }
    }

    async fn reach(self: Arc<Self>, peer: usize) {
        match self.dial(peer, Service::Watch).await {
            Ok(stream) => self.link(peer, stream),
            Err(DialError::Gone(cause)) => {
                tracing::debug!(peer, cause, "a rank refuses its watch link");
                self.refused(peer);
            }
            Err(error) => self.report(Evidence::Proof(
                ErrorKind::Connect,
                vec![peer],
                format!("cannot be reached: {error}"),
            )),
        }
    }

    fn refused(self: &Arc<Self>, peer: usize) {
        // If the peer's own link is up, that link's end says when it has really gone.
        self.step(false, |state| {
            if !state.outlets.contains_key(&peer) {
                state.machine.gossip.closed(peer);
            }
        });
    }

    fn link(self: &Arc<Self>, peer: usize, stream: TcpStream) {
        let mut stream = Some(stream);
        let mut linked = None;
        self.step(false, |state| {
            let Some((reader, socket)) = stream.take().map(TcpStream::into_split) else { return };
            let first = !state.outlets.contains_key(&peer);
            match first {
                true => drop(state.outlets.insert(peer, Outlet { socket, unsent: Vec::new() })),
                false => state.spares.push(socket),
            }
            state.machine.linked(peer);
            linked = Some((reader, first));
        });
        if let Some((reader, first)) = linked {
            self.spawn(self.clone().listen(peer, reader, first));
        } else if let Some(stream) = stream {
            self.endpoint.turn_away(self.door(Service::Watch), &stream);
        }
    }

    async fn listen(self: Arc<Self>, peer: usize, reader: OwnedReadHalf, first: bool) {
        let far = reader.peer_addr().ok().map(|address| address.ip());
        let mut reader = BufReader::with_capacity(2048, reader);
        let end = loop {
            match frame::read::<Message>(&mut reader).await {
                Ok(message) => self.step(false, |state| state.machine.receive(peer, message)),
                Err(error) => break error.kind(),
            }
        };
        // Any other end, such as a timeout, does not hint that the process has gone.
        if !first || !matches!(end, io::ErrorKind::UnexpectedEof | io::ErrorKind::ConnectionReset) {
            return;
        }
        // When both ends dialled, the peer's last words may still be unread on the other link.
        if !self.state.lock().spares.is_empty() {
            sleep(Duration::from_millis(20)).await;
        }
        let mut unexplained = false;
        self.step(false, |state| {
            state.outlets.remove(&peer);
            unexplained = state.machine.gossip.broke(peer);
        });
        if unexplained {
            let (contact, door) = (&self.roster.members[peer].contact, self.door(Service::Watch));
            match Box::pin(self.endpoint.redial(contact, far, door, self.rank)).await {
                Ok(stream) => self.link(peer, stream),
                Err(_) => self.refused(peer),
            }
        }
    }

    /// Gives the machine one input, and carries out what it asks for.
    fn step(self: &Arc<Self>, timer: bool, input: impl FnOnce(&mut State)) {
        let mut guard = self.state.lock();
        let (state, now) = (&mut *guard, Instant::now());
        if state.closed {
            state.due = now + FOREVER;
            return;
        }
        state.machine.advance(now - self.started);
        input(state);
        let mut pause = state.machine.poll(&self.progress);
        let (mut flush, mut dials, mut warnings) = (timer, Vec::new(), Vec::new());
        for action in state.machine.take_actions() {
            flush |= matches!(action, Action::Send(..));
            match action {
                Action::Dial(peer) => dials.push(peer),
                Action::Warn(text) => warnings.push(text),
                Action::Send(peer, message) | Action::SendSoon(peer, message) => {
                    if let (Some(outlet), Ok(frame)) =
                        (state.outlets.get_mut(&peer), frame::encode(&message))
                    {
                        outlet.unsent.extend(frame);
                    }
                }
            }
        }
        for Outlet { socket, unsent } in
            state.outlets.values_mut().filter(|outlet| !outlet.unsent.is_empty())
        {
            if flush {
                // The reader finds out why a socket is broken.
                unsent.drain(..tcp::send_now(socket.as_ref(), unsent).unwrap_or(unsent.len()));
            }
            if !unsent.is_empty() {
                pause = pause.min(FLUSH);
            }
        }
        if timer || now + pause < state.due {
            state.due = now + pause;
            if !timer {
                self.reschedule.notify_one();
            }
        }
        let mut news = false;
        for (rank, departure) in state.machine.gossip.departures() {
            let ended = matches!(departure, Departure::Exited | Departure::Left { .. });
            news |= ended && !self.progress.departed[rank].swap(true, Release);
        }
        let verdict = state.machine.verdict().filter(|_| !self.progress.has_failed()).cloned();
        drop(guard);

        if let Some(verdict) = verdict {
            // The relatives hear first, so that the cause has left by all links when the call returns.
            self.tell_family(&verdict, false);
            self.progress.failed.store(true, Release);
            news = true;
        }
        if news {
            self.bell.ring();
        }
        self.changed.notify_waiters();
        dials.into_iter().for_each(|peer| self.spawn(Box::pin(self.clone().reach(peer))));
        for text in warnings {
            let call = self.progress.calls().last().map(|call| call.title());
            tracing::warn!(
                rank = self.rank,
                last_call = call,
                "a call has waited a minute: {text}"
            );
        }
    }

    /// Fails the relatives that hold a culprit, or all of them.
    fn tell_family(&self, verdict: &Verdict, fails_all: bool) {
        const RELATED: &str = " (in a related group)";
        let relatives: Vec<_> = self.family.0.lock().iter().filter_map(Weak::upgrade).collect();
        let members = verdict.culprits.iter().map(|&rank| &self.roster.members[rank]);
        let all: Vec<_> = members
            .map(|it| (it.contact.id, it.process()))
            .chain(verdict.outsiders.clone())
            .collect();
        for relative in
            relatives.iter().filter(|relative| relative.state.lock().machine.verdict().is_none())
        {
            let culprits = all.iter().filter_map(|(id, _)| relative.roster.rank_of(*id)).collect();
            let deed = format!("{}{RELATED}", verdict.deed.trim_end_matches(RELATED));
            let outsiders = all
                .iter()
                .filter(|(id, _)| relative.roster.rank_of(*id).is_none())
                .cloned()
                .collect();
            let verdict = Verdict { outsiders, ..Verdict::new(verdict.kind, culprits, deed) };
            relative.step(false, |state| match fails_all || !verdict.culprits.is_empty() {
                true => state.machine.declare(verdict),
                false => state.machine.relate(verdict),
            });
        }
    }

    /// This rank was out of touch before this watch began, and may have been given up since.
    pub fn doubt(self: &Arc<Self>) {
        self.step(false, |state| state.machine.gossip.doubt(Duration::ZERO));
    }

    pub fn may_be_given_up(self: &Arc<Self>) -> bool {
        self.step(false, |_| {});
        self.state.lock().machine.gossip.may_be_given_up()
    }

    /// False in a forked child.
    pub fn is_ours(&self) -> bool {
        self.pid == std::process::id()
    }

    /// If there is a verdict, fails even the relatives that hold no culprit.
    pub fn fail_family(&self) {
        let verdict = self.state.lock().machine.verdict().cloned();
        verdict.iter().for_each(|verdict| self.tell_family(verdict, true));
    }

    pub fn report(self: &Arc<Self>, evidence: Evidence) {
        if self.is_ours() {
            self.step(false, |state| state.machine.report(evidence));
        }
    }

    /// The verdict as an error, if there is one.
    pub fn failure(&self) -> Option<Error> {
        let Verdict { kind, culprits, outsiders, deed } =
            self.state.lock().machine.verdict()?.clone();
        let outsiders = outsiders
            .iter()
            .map(|(_, process)| format!("a process outside this group ({process})"));
        let names = listed(culprits.iter().map(|&rank| self.roster.name(rank)).chain(outsiders));
        Some(Error::new(kind, format!("{names} {deed}")).blaming(culprits))
    }

    async fn until<T>(&self, look: impl Fn(&Machine) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&self.state.lock().machine) {
                return found;
            }
            changed.await;
        }
    }

    /// Waits for a verdict. While a group forms every rank is needed, so any departure leads to one.
    pub async fn trouble(self: &Arc<Self>) {
        let look = |machine: &Machine| match machine.verdict() {
            Some(_) => Some(None),
            None => machine.gossip.departures().next().map(|(rank, _)| Some(rank)),
        };
        if let Some(departed) = self.until(look).await {
            self.report(Evidence::Lost(departed));
            self.until(|machine| machine.verdict().map(drop)).await;
        }
    }

    /// Waits until the neighbours have linked up, so that news from this rank reaches them.
    pub async fn linked(&self) {
        self.until(|machine| machine.gossip.is_linked().then_some(())).await;
    }

    /// Waits a little for the neighbours to link up, so that none finds this rank gone without
    /// having heard why.
    pub async fn linger(&self) {
        let _ = timeout(Duration::from_secs(3), self.linked()).await;
    }

    /// Agrees with the others on the next group. Dropping the future withdraws this rank.
    pub async fn regroup(self: &Arc<Self>, attempt: Attempt) -> Result<Plan> {
        struct Candidacy<'a>(&'a Arc<Watch>, u64);
        impl Drop for Candidacy<'_> {
            fn drop(&mut self) {
                self.0.step(false, |state| {
                    // A retry may have begun before this drop.
                    if state.attempts == self.1 {
                        state.machine.regroup(None);
                    }
                });
            }
        }
        let mut candidacy = Candidacy(self, 0);
        self.step(false, |state| {
            state.attempts += 1;
            candidacy.1 = state.attempts;
            state.machine.regroup(Some(attempt));
        });
        self.until(Machine::outcome).await
    }

    /// Says goodbye and ends every link, without waiting.
    pub fn close(self: &Arc<Self>, reason: Option<String>) {
        if !self.is_ours() {
            return;
        }
        self.step(true, |state| state.machine.leave(self.progress.calls(), reason));
        let mut state = self.state.lock();
        // Without them, a rank that links up late would take the closed door for an exit.
        let last_words = state.machine.gossip.last_words().flat_map(|it| frame::encode(&it));
        self.endpoint.close(self.door(Service::Watch), last_words.flatten().collect());
        state.closed = true;
        state.outlets.clear();
        state.spares.clear();
        drop(state);
        self.progress.gauges.lock().drain(..).for_each(|(_, gauge)| gauge.end());
        self.closing.notify_waiters();
    }
}
