//! A worker's connections to one server.
//!
//! The caller's own thread moves the bytes. The worker's background thread only dials, sends
//! heartbeats, and wakes the caller when a socket is ready or the time is up.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::parameter_server::clock::AwakeClock;
use crate::parameter_server::wire::{self, Asked, Preamble, Query, Record, Reply, Terms};
use crate::parameter_server::{arrays, whereabouts};
use crate::rendezvous::{Store, retry};
use crate::runtime::{Contact, DialError, Endpoint, frame};
use crate::types::settings::Settings;
use crate::{Error, ErrorKind, Result};

/// Lets a server that has run out of patience say what it was waiting for.
const MARGIN: Duration = Duration::from_secs(2);
/// An address that does not answer for this long may be out of date, so the store is read again.
const FIRST_DIAL: Duration = Duration::from_secs(5);
/// Connections that may break under one request before it fails.
const ATTEMPTS: usize = 5;
const IDLE_CONNECTIONS: usize = 16;

pub(super) type Socket = BufReader<TcpStream>;

/// A worker, as each of its clients needs to know it.
pub(super) struct Caller {
    pub worker: usize,
    pub session: u64,
    pub settings: Settings,
    pub store: Arc<dyn Store>,
    pub endpoint: Arc<Endpoint>,
    pub clock: Arc<AwakeClock>,
}

/// The arrays of a request, and the place for those of its reply.
#[derive(Default)]
pub(super) struct Arrays<'a> {
    pub ids: &'a [u64],
    pub values: &'a [f32],
    pub output: &'a mut [f32],
}

pub(super) struct Client {
    caller: Arc<Caller>,
    /// Never read again from the store: a restarted server has lost its tables.
    contact: Contact,
    /// As in "server 1 (node7, pid 4411)".
    pub name: String,
    pub terms: Terms,
    idle: Mutex<Vec<Socket>>,
}

impl Caller {
    /// Fails with `late` if `work` takes longer than `limit`. It needs no runtime around it.
    pub async fn within<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T>>,
        late: impl FnOnce() -> String,
    ) -> Result<T> {
        let outcome = self.clock.within(limit, work).await;
        outcome.unwrap_or_else(|| Err(Error::new(ErrorKind::Timeout, late())))
    }

    /// Finds a server and takes a seat there. It runs on the background thread.
    pub async fn connect(self: Arc<Self>, server: usize, deadline: Duration) -> Result<Client> {
        let client = async {
            let (contact, stream) = self.find(server, deadline).await?;
            let (stream, reply) = self.greet(stream).await?;
            let Reply::Welcome { terms, heartbeat, whereabouts } = reply else {
                return Err(wire::unexpected_reply());
            };
            tokio::spawn(self.clone().stay(contact.clone(), stream, heartbeat));
            let name = format!("server {server} ({whereabouts})");
            Ok(Client { caller: self.clone(), contact, name, terms, idle: Mutex::default() })
        };
        client.await.map_err(|error| error.during(format_args!("server {server}")))
    }

    async fn find(&self, server: usize, deadline: Duration) -> Result<(Contact, Socket)> {
        let (job, mut pause) = (&self.settings.job, Duration::from_millis(5));
        let key = Record::key(job, server);
        loop {
            let record = self.clock.by(deadline, |end| retry(end, || self.store.get(&key))).await?;
            let cause = match record.and_then(|bytes| Record::decode(&bytes)) {
                None => format!("job {job:?} has no such server in {}", self.store.location()),
                Some(Record { contact }) => {
                    match self.dial(&contact, deadline.min(self.clock.now() + FIRST_DIAL)).await {
                        Ok(stream) => return Ok((contact, stream)),
                        Err(DialError::Incompatible(why)) => {
                            return Err(Error::new(ErrorKind::Connect, why));
                        }
                        Err(error) => error.to_string(),
                    }
                }
            };
            if self.clock.now() + pause > deadline {
                let limit = self.settings.connect_timeout;
                let text = format!("not found in {limit:.1?} (ALLHANDS_CONNECT_TIMEOUT): {cause}");
                return Err(Error::new(ErrorKind::Connect, text));
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(500));
        }
    }

    async fn dial(&self, contact: &Contact, deadline: Duration) -> Result<Socket, DialError> {
        let dial = |end| self.endpoint.dial(contact, wire::door(contact), self.worker, end);
        self.clock.by(deadline, dial).await.map(BufReader::new)
    }

    async fn greet(&self, mut stream: Socket) -> Result<(Socket, Reply)> {
        let hello = Query::Hello { session: self.session, whereabouts: whereabouts() };
        let mut none = Arrays::default();
        let reply =
            self.in_time(async { Ok(self.exchange(&mut stream, &hello, &mut none).await?) });
        let reply = reply.await?.accepted()?;
        Ok((stream, reply))
    }

    /// Sends heartbeats for as long as the server lives, on a new connection if this one breaks.
    async fn stay(self: Arc<Self>, contact: Contact, mut stream: Socket, heartbeat: Duration) {
        loop {
            // The server sends nothing here, so a read ends only if the connection does.
            while timeout(heartbeat, stream.read_u8()).await.is_err()
                && stream.write_u8(0).await.is_ok()
            {}
            stream = loop {
                let deadline = self.clock.now() + self.settings.timeout;
                let Ok(stream) = self.dial(&contact, deadline).await else { return };
                match self.greet(stream).await {
                    Ok((stream, _)) => break stream,
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            };
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.settings.timeout;
        self.within(limit + MARGIN, work, || format!("no reply in {limit:.1?} (ALLHANDS_TIMEOUT)"))
            .await
    }

    async fn exchange(
        &self,
        stream: &mut Socket,
        request: &Query,
        arrays: &mut Arrays<'_>,
    ) -> io::Result<Reply> {
        let asked: Asked<_> = (request, self.settings.timeout);
        wire::write(stream, asked, arrays.ids, arrays.values).await?;
        let Preamble::<Reply> { message, ids, values } = frame::read(stream).await?;
        let output = match message {
            Reply::Refused { .. } => &mut [],
            _ => &mut *arrays.output,
        };
        if (ids, values) != (0, output.len()) {
            return Err(io::Error::other(wire::unexpected_reply()));
        }
        arrays::read(stream, output).await?;
        Ok(message)
    }
}

impl Client {
    /// Sends a request that is safe to repeat, and repeats it if the connection breaks.
    pub async fn call(&self, request: &Query, mut arrays: Arrays<'_>) -> Result<Reply> {
        self.named(async {
            let mut attempts = 0;
            loop {
                let idle = self.idle.lock().pop();
                let mut stream = match idle {
                    Some(stream) => stream,
                    None => self.dial().await?,
                };
                attempts += 1;
                match self.caller.exchange(&mut stream, request, &mut arrays).await {
                    Ok(reply) => {
                        let mut idle = self.idle.lock();
                        idle.push(stream);
                        idle.truncate(IDLE_CONNECTIONS);
                        return reply.accepted();
                    }
                    Err(error) if attempts == ATTEMPTS => return Err(broken(error)),
                    Err(_) => self.idle.lock().clear(),
                }
            }
        })
        .await
    }

    /// A connection of the caller's own, for requests that build on each other.
    pub async fn open(&self) -> Result<Socket> {
        self.named(self.dial()).await
    }

    pub async fn call_on(&self, stream: &mut Socket, request: &Query) -> Result<Reply> {
        self.named(async {
            let reply = self.caller.exchange(stream, request, &mut Arrays::default()).await;
            reply.map_err(broken)?.accepted()
        })
        .await
    }

    async fn named<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.caller.in_time(work).await.map_err(|error| error.during(&self.name))
    }

    async fn dial(&self) -> Result<Socket> {
        let (caller, contact) = (self.caller.clone(), self.contact.clone());
        let dial = async move {
            let dialled = caller.dial(&contact, caller.clock.now() + caller.settings.timeout).await;
            dialled.map_err(|error| match error {
                DialError::Gone(why) => Error::new(ErrorKind::Exited, format!("it is gone: {why}")),
                error => Error::new(ErrorKind::Timeout, format!("it cannot be reached: {error}")),
            })
        };
        self.caller.endpoint.run(dial).await
    }
}

fn broken(error: io::Error) -> Error {
    Error::new(ErrorKind::Stalled, format!("the connection broke: {error}"))
}
