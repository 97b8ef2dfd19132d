//! Accepting connections, and delivering each to its service.

use super::{
    Endpoint, ServiceId,
    handshake::{Challenge, Hello, Proof, Wish},
};
use allhands_transports::{fork, host, tcp};
use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, VecDeque},
    io,
    os::fd::AsFd,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UnixListener},
    sync::mpsc,
    task::AbortHandle,
    time::{sleep, timeout},
};

/// For each half of a handshake. It allows for hundreds of ranks starting on a few cores.
const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
/// Connections that have not yet named this runtime. One more ends the oldest, and a real peer that
/// is ended dials again.
const STRANGERS: usize = 128;
/// Connections that have named this runtime, and have yet to prove the secret.
const UNPROVEN: usize = 8192;
/// How long a connection waits for a service that does not open. A rank may come to a group as late as
/// its call timeout allows.
const EARLY: Duration = Duration::from_secs(24 * 3600);
/// How many closed services are remembered.
const CLOSED: usize = 1024;
/// The pause after a failed accept, and how many of them show that descriptors will not come free.
const RETRY: (Duration, u32) = (Duration::from_millis(10), 50);

/// The services behind one listener. A connection comes with the rank that it says it is from.
pub(crate) struct Acceptor<S>(Arc<Mutex<Services<S>>>);

struct Services<S> {
    open: HashMap<ServiceId, mpsc::UnboundedSender<(usize, S)>>,
    early: Vec<(Instant, ServiceId, (usize, S))>,
    /// Connections for these are turned away at once, with the service's last words.
    closed: VecDeque<(ServiceId, Vec<u8>)>,
}

impl<S> Default for Acceptor<S> {
    fn default() -> Self {
        let services =
            Services { open: HashMap::new(), early: Vec::new(), closed: VecDeque::new() };
        Self(Arc::new(Mutex::new(services)))
    }
}

impl<S: AsFd> Services<S> {
    fn close(&mut self, id: ServiceId, last_words: Vec<u8>) {
        if self.open.remove(&id).is_some() {
            self.closed.push_front((id, last_words));
            self.closed.truncate(CLOSED);
        }
    }

    /// Returns false if the service is not known to have closed.
    fn turn_away(&self, id: ServiceId, stream: &S) -> bool {
        let closed = self.closed.iter().find(|(closed, _)| *closed == id);
        closed.map(|(_, last_words)| tcp::send_now(stream, last_words)).is_some()
    }
}

impl<S: AsFd> Acceptor<S> {
    /// Starts taking the connections for `id`, with any that came early.
    pub fn open(&self, id: ServiceId) -> Incoming<S> {
        let (sender, queue) = mpsc::unbounded_channel();
        let mut services = self.0.lock();
        for (_, _, connection) in services.early.extract_if(.., |(_, wanted, _)| *wanted == id) {
            let _ = sender.send(connection);
        }
        services.open.insert(id, sender);
        Incoming { services: self.0.clone(), id, queue }
    }

    /// Closes a service, and leaves `last_words` there for whoever comes late.
    pub fn close(&self, id: ServiceId, last_words: Vec<u8>) {
        self.0.lock().close(id, last_words);
    }

    fn deliver(&self, id: ServiceId, from: usize, stream: S) {
        let mut services = self.0.lock();
        services.early.retain(|(since, ..)| since.elapsed() < EARLY);
        if let Some(open) = services.open.get(&id) {
            let _ = open.send((from, stream));
        } else if !services.turn_away(id, &stream) && id.service.may_come_early() {
            services.early.push((Instant::now(), id, (from, stream)));
        }
    }
}

/// An open service, which closes when this is dropped.
pub(crate) struct Incoming<S: AsFd = TcpStream> {
    services: Arc<Mutex<Services<S>>>,
    id: ServiceId,
    queue: mpsc::UnboundedReceiver<(usize, S)>,
}

impl<S: AsFd> Incoming<S> {
    /// The next connection, with the rank that dialled it. Cancel safe.
    pub async fn next(&mut self) -> (usize, S) {
        match self.queue.recv().await {
            Some(connection) => connection,
            None => std::future::pending().await,
        }
    }
}

impl<S: AsFd> Drop for Incoming<S> {
    fn drop(&mut self) {
        let mut services = self.services.lock();
        services.close(self.id, Vec::new());
        while let Ok((_, stream)) = self.queue.try_recv() {
            services.turn_away(self.id, &stream);
        }
    }
}

impl Endpoint {
    pub(super) async fn accept(self: Arc<Self>, listener: TcpListener) {
        let (mut strangers, unproven) = (Queue::default(), Arc::new(Mutex::new(Queue::default())));
        let mut failures = 0;
        loop {
            let mut stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    strangers.trim(strangers.0.len() / 2);
                    self.recover(&listener, &error, &mut failures).await;
                    continue;
                }
            };
            failures = 0;
            fork::keep_from_children(&stream);
            let (endpoint, unproven) = (self.clone(), unproven.clone());
            strangers.spawn(STRANGERS, async move {
                let (hello, challenge) = endpoint.challenge(&mut stream).await?;
                unproven
                    .lock()
                    .spawn(UNPROVEN, async move { endpoint.admit(stream, hello, challenge).await });
                Ok(())
            });
            if strangers.0.len() >= STRANGERS / 2 {
                // Lets those who have already spoken be heard before any is ended.
                tokio::task::yield_now().await;
            }
        }
    }

    /// The kernel vouches for the user, and only a member knows a group's id, so this needs no proof.
    pub(super) async fn accept_local(self: Arc<Self>, listener: UnixListener) {
        let (mut unnamed, mut failures) = (Queue::default(), 0);
        loop {
            let mut stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    self.recover(&listener, &error, &mut failures).await;
                    continue;
                }
            };
            failures = 0;
            fork::keep_from_children(&stream);
            if !stream.peer_cred().is_ok_and(|peer| peer.uid() == host::user()) {
                continue;
            }
            let endpoint = self.clone();
            unnamed.spawn(UNPROVEN, async move {
                let mut wish = Wish::zeroed();
                stream.read_exact(bytes_of_mut(&mut wish)).await?;
                let (id, from) = wish.open().ok_or(io::ErrorKind::InvalidData)?;
                endpoint.local.deliver(id, from, stream);
                Ok(())
            });
        }
    }

    /// Pauses after a failed accept, which is most often for want of a descriptor.
    async fn recover(&self, listener: &impl AsFd, error: &io::Error, failures: &mut u32) {
        sleep(RETRY.0).await;
        // The kernel looks for a descriptor first, and so also fails if nobody waits.
        *failures = if tcp::is_readable(listener) { *failures + 1 } else { 0 };
        if let Some(limit) = host::descriptor_limit(error).filter(|_| *failures >= RETRY.1) {
            self.exhausted.send_replace(limit);
        }
    }

    async fn challenge(&self, stream: &mut TcpStream) -> io::Result<(Hello, Challenge)> {
        let mut hello = Hello::zeroed();
        stream.read_exact(bytes_of_mut(&mut hello)).await?;
        let nonce = super::random().map_err(io::Error::other)?;
        let (challenge, welcome) = hello.answer(&self.key, self.contact().id, nonce);
        if hello.is_ours() {
            stream.write_all(bytes_of(&challenge)).await?;
        }
        (hello.is_ours() && welcome)
            .then_some((hello, challenge))
            .ok_or(io::ErrorKind::InvalidData.into())
    }

    async fn admit(
        &self,
        mut stream: TcpStream,
        hello: Hello,
        challenge: Challenge,
    ) -> io::Result<()> {
        let mut proof = Proof::zeroed();
        stream.read_exact(bytes_of_mut(&mut proof)).await?;
        let (id, from) =
            hello.admit(&self.key, &challenge, &proof).ok_or(io::ErrorKind::PermissionDenied)?;
        stream.set_nodelay(true)?;
        self.tcp.deliver(id, from, stream);
        Ok(())
    }
}

/// Handshakes in progress, oldest first.
#[derive(Default)]
struct Queue(VecDeque<AbortHandle>);

impl Queue {
    fn spawn(&mut self, limit: usize, step: impl Future<Output = io::Result<()>> + Send + 'static) {
        self.trim(limit - 1);
        self.0.push_back(tokio::spawn(timeout(HANDSHAKE_TIME, step)).abort_handle());
    }

    fn trim(&mut self, limit: usize) {
        self.0.retain(|task| !task.is_finished());
        self.0.drain(..self.0.len().saturating_sub(limit)).for_each(|task| task.abort());
    }
}
