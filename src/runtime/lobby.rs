//! Accepting connections, and delivering each to its door.

use super::{
    Door, Endpoint,
    handshake::{Challenge, Hello, Proof},
};
use allhands_transports::tcp;
use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use parking_lot::Mutex;
use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::AbortHandle,
    time::{sleep, timeout},
};

/// For each half of a handshake. It allows for hundreds of ranks starting on a few cores.
const HANDSHAKE_TIME: Duration = Duration::from_secs(20);
/// Connections that have not yet named this node. One more ends the oldest, and a real peer that
/// is ended dials again.
const STRANGERS: usize = 128;
/// Connections that have named this node, and have yet to prove the secret.
const UNPROVEN: usize = 8192;
/// How long a connection waits at a door that does not open.
const EARLY: Duration = Duration::from_secs(600);

/// A connection, and the rank that it says it comes from.
type Visitor = (usize, TcpStream);

#[derive(Default)]
pub(super) struct Lobby {
    open: HashMap<Door, mpsc::UnboundedSender<Visitor>>,
    early: Vec<(Instant, Door, Visitor)>,
    /// Visitors for these are turned away at once, with the door's last words.
    closed: VecDeque<(Door, Vec<u8>)>,
}

impl Lobby {
    fn close(&mut self, door: Door, last_words: Vec<u8>) {
        if self.open.remove(&door).is_some() {
            self.closed.push_front((door, last_words));
            self.closed.truncate(256);
        }
    }

    /// Returns false if the door is not known to have closed.
    fn turn_away(&self, door: Door, stream: &TcpStream) -> bool {
        let closed = self.closed.iter().find(|(closed, _)| *closed == door);
        closed.map(|(_, last_words)| tcp::send_now(stream, last_words)).is_some()
    }
}

/// An open door, which closes when this is dropped.
pub(crate) struct Visitors {
    lobby: Arc<Mutex<Lobby>>,
    door: Door,
    queue: mpsc::UnboundedReceiver<Visitor>,
}

impl Visitors {
    /// The next connection, with the rank that dialled it. Cancel safe.
    pub async fn next(&mut self) -> Visitor {
        match self.queue.recv().await {
            Some(visitor) => visitor,
            None => std::future::pending().await,
        }
    }
}

impl Drop for Visitors {
    fn drop(&mut self) {
        let mut lobby = self.lobby.lock();
        lobby.close(self.door, Vec::new());
        while let Ok((_, stream)) = self.queue.try_recv() {
            lobby.turn_away(self.door, &stream);
        }
    }
}

impl Endpoint {
    /// Starts taking the connections for `door`, with any that came early.
    pub fn open(&self, door: Door) -> Visitors {
        let (sender, queue) = mpsc::unbounded_channel();
        let mut lobby = self.lobby.lock();
        for (_, _, visitor) in lobby.early.extract_if(.., |(_, wanted, _)| *wanted == door) {
            let _ = sender.send(visitor);
        }
        lobby.open.insert(door, sender);
        Visitors { lobby: self.lobby.clone(), door, queue }
    }

    /// Closes `door`, and leaves `last_words` there for whoever comes late.
    pub fn close(&self, door: Door, last_words: Vec<u8>) {
        self.lobby.lock().close(door, last_words);
    }

    /// Sends the last words of `door` to a connection that was made as it closed.
    pub fn turn_away(&self, door: Door, stream: &TcpStream) {
        self.lobby.lock().turn_away(door, stream);
    }

    pub(super) async fn accept(self: Arc<Self>, listener: TcpListener) {
        let (mut strangers, unproven) = (Queue::default(), Arc::new(Mutex::new(Queue::default())));
        loop {
            let Ok((mut stream, _)) = listener.accept().await else {
                // Descriptors ran out, or the connection was reset first.
                strangers.trim(STRANGERS / 2);
                sleep(Duration::from_millis(10)).await;
                continue;
            };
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
        let (door, from) =
            hello.admit(&self.key, &challenge, &proof).ok_or(io::ErrorKind::PermissionDenied)?;
        stream.set_nodelay(true)?;
        let (mut lobby, visitor) = (self.lobby.lock(), (from as usize, stream));
        lobby.early.retain(|(since, ..)| since.elapsed() < EARLY);
        if let Some(open) = lobby.open.get(&door) {
            let _ = open.send(visitor);
        } else if !lobby.turn_away(door, &visitor.1) && door.service.may_come_early() {
            lobby.early.push((Instant::now(), door, visitor));
        }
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
