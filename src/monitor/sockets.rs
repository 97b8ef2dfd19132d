//! The monitor's connections. [`overlay`](super::overlay) says why each goes one way.

use super::{Monitor, driver::State, notes::Message, overlay::DialFailure};
use crate::runtime::{DialError, Incoming, frame};
use allhands_transports::{Connection, ReadHalf, WriteHalf, tcp};
use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, BufReader},
    task::AbortHandle,
};

/// A link that holds this much unsent is abandoned. The next one starts with all that is known.
const BACKLOG: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Peer {
    outlet: Option<Outlet>,
    /// The way back on the link that the peer dialled last.
    inlet: Option<(SocketAddr, WriteHalf)>,
    /// The links that it dialled and that are known to have been reset.
    broken: Vec<SocketAddr>,
    /// The address that worked last, and whether it has failed since.
    known: Option<(SocketAddr, bool)>,
    /// Whether an attempt is under way that has time for a slow peer.
    patient: bool,
}

/// Dropping this resets the connection.
struct Outlet {
    socket: Option<WriteHalf>,
    unsent: Vec<u8>,
    reader: AbortHandle,
}

impl Drop for Outlet {
    fn drop(&mut self) {
        if let Some(socket) = self.socket.take() {
            tcp::reset_on_close(socket.socket().as_ref());
            socket.forget();
        }
        self.reader.abort();
    }
}

impl Peer {
    pub fn queue(&mut self, message: &Message) {
        if let Some(outlet) = &mut self.outlet {
            let _ = frame::append(&mut outlet.unsent, message);
        }
    }

    pub fn send_back(&mut self, message: &Message) {
        let (Some((far, socket)), Ok(frame)) = (&mut self.inlet, frame::encode(message)) else {
            return;
        };
        match socket.send_now(&frame) {
            Ok(sent) if sent == frame.len() => return,
            // This has taken the socket's error, and its reader will see what looks like an orderly end.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => self.broken.push(*far),
            _ => {}
        }
        self.inlet = None;
    }

    /// Writes what fits, if it is `time`. Returns whether anything is left.
    pub fn flush(&mut self, time: bool) -> bool {
        let Some(Outlet { socket: Some(socket), unsent, .. }) = &mut self.outlet else {
            return false;
        };
        if time && !unsent.is_empty() {
            // The reader finds out why a socket is broken.
            unsent.drain(..socket.send_now(unsent).unwrap_or(unsent.len()));
        }
        // The peer then finds this rank unheard, and asks for a new link.
        if unsent.len() > BACKLOG {
            self.outlet = None;
            return false;
        }
        !unsent.is_empty()
    }

    /// Ends the link in good order, unless that would hide that something is missing from it.
    pub fn close(mut self) {
        if let Some(outlet) = self.outlet.as_mut().filter(|outlet| outlet.unsent.is_empty()) {
            outlet.socket = None;
        }
    }
}

impl Monitor {
    pub(super) async fn accept(self: Arc<Self>, mut incoming: Incoming) {
        loop {
            let (peer, stream) = incoming.next().await;
            if let Ok(far) = stream.socket().peer_addr()
                && peer < self.roster.members.len()
                && peer != self.rank
            {
                let (reader, writer) = stream.into_split();
                self.step(|state| {
                    let earlier = state.peers.entry(peer).or_default().inlet.replace((far, writer));
                    earlier.into_iter().for_each(|(_, earlier)| earlier.forget());
                    state.machine.accepted(peer);
                });
                self.spawn(self.clone().listen(peer, far, reader));
            }
        }
    }

    async fn listen(self: Arc<Self>, peer: usize, far: SocketAddr, mut reader: ReadHalf) {
        // NAT keeps the dialler's port if it can. A proxy has another, and ends links by itself.
        let is_direct = reader.read_u16_le().await.is_ok_and(|port| port == far.port());
        let in_order = self.read(peer, reader, true).await && is_direct;
        self.step(|state| {
            let Peer { inlet, broken, .. } = state.peers.entry(peer).or_default();
            inlet.take_if(|inlet| inlet.0 == far);
            let was_reset = broken.extract_if(.., |it| *it == far).count() > 0;
            state.machine.closed(peer, in_order && !was_reset);
        });
    }

    /// Feeds the machine until the link ends. Returns whether it did so in order, after a heartbeat.
    async fn read(self: &Arc<Self>, peer: usize, reader: ReadHalf, inbound: bool) -> bool {
        let (mut reader, mut has_beaten) = (BufReader::with_capacity(2048, reader), false);
        let mut messages = Vec::new();
        loop {
            let outcome = frame::read::<Message>(&mut reader).await.map(|it| messages.push(it));
            // Those that came together take one step, and so cost one write and one wake-up.
            if outcome.is_ok() && frame::is_whole(reader.buffer()) {
                continue;
            }
            has_beaten |= messages.iter().any(|it| matches!(it, Message::Beat { .. }));
            if !messages.is_empty() {
                let messages = messages.drain(..);
                self.step(|State { machine, .. }| {
                    for message in messages {
                        machine.receive(peer, message, inbound);
                        machine.poll();
                    }
                });
            }
            if let Err(error) = outcome {
                return has_beaten && error.kind() == io::ErrorKind::UnexpectedEof;
            }
        }
    }

    /// Starts a quick attempt, a patient one, or both.
    pub(super) fn dial(self: &Arc<Self>, peer: usize) {
        let mut state = self.state.lock();
        let pace = state.machine.gossip.overlay.pace();
        let Peer { known, patient, .. } = state.peers.entry(peer).or_default();
        let contact = &self.roster.members[peer].contact;
        // No packet is lost within a host, so there a second attempt would only add to the load.
        let (is_beside, was_patient) = (contact.is_beside(self.endpoint.contact()), *patient);
        if !was_patient && (is_beside || known.is_none_or(|(_, has_failed)| has_failed)) {
            *patient = true;
            self.spawn(self.clone().attempt(peer, None, None));
        }
        if !is_beside && (was_patient || known.is_some()) {
            let limit = (4 * pace).clamp(Duration::from_millis(250), Duration::from_secs(2));
            self.spawn(self.clone().attempt(peer, known.map(|(address, _)| address), Some(limit)));
        }
    }

    async fn attempt(
        self: Arc<Self>,
        peer: usize,
        address: Option<SocketAddr>,
        limit: Option<Duration>,
    ) {
        let whole = &self.roster.members[peer].contact;
        let contact = address.map_or_else(|| whole.clone(), |address| whole.at(address));
        let deadline = Instant::now() + limit.unwrap_or_else(|| self.dial_patience());
        let dialled =
            Box::pin(self.endpoint.dial_once(&contact, self.service(), self.rank, deadline)).await;
        let how = match &dialled {
            Err(DialError::Gone(_) | DialError::Dropped(_))
                if self.endpoint.has_ended(whole).await =>
            {
                DialFailure::Ended
            }
            Err(DialError::Gone(_) | DialError::Dropped(_) | DialError::Incompatible(_)) => {
                DialFailure::Refused
            }
            Err(DialError::Unreachable(_)) => DialFailure::Unanswered,
            _ => DialFailure::Mute,
        };
        let lacking = self.step(|state| {
            let it = state.peers.entry(peer).or_default();
            it.patient &= limit.is_some();
            match dialled {
                Ok(stream) => {
                    it.known = stream.socket().peer_addr().ok().map(|address| (address, false));
                    it.outlet = Some(self.outlet(peer, stream));
                    state.machine.stir().linked(peer);
                }
                Err(DialError::Exhausted(limit)) => return it.outlet.is_none().then_some(limit),
                Err(error) => {
                    it.known.iter_mut().for_each(|(_, has_failed)| *has_failed = true);
                    state.machine.dial_failed(peer, how, error.to_string());
                }
            }
            None
        });
        lacking.flatten().into_iter().for_each(|limit| self.fail_for_want_of(&limit));
    }

    /// Only a closed service's last words, or an urgent verdict, come back on it.
    fn outlet(self: &Arc<Self>, peer: usize, stream: Connection) -> Outlet {
        let port = stream.socket().local_addr().map_or(0, |address| address.port());
        let ((reader, socket), monitor) = (stream.into_split(), self.clone());
        let reader = self.spawn(async move {
            monitor.read(peer, reader, false).await;
            monitor.step(|state| {
                state.peers.entry(peer).or_default().outlet = None;
                state.machine.unlinked(peer);
            });
        });
        Outlet { socket: Some(socket), unsent: port.to_le_bytes().into(), reader }
    }
}
