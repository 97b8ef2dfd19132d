//! Opening a connection to another node.

use super::{
    Contact, Door, Endpoint,
    handshake::{Challenge, Hello, Proof, Refusal, VERSION},
};
use allhands_transports::tcp;
use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use futures_util::{StreamExt, stream::FuturesUnordered};
use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, lookup_host},
    time::{sleep, timeout_at},
};

/// One attempt ends after this, so that an address which swallows packets is tried afresh.
const ATTEMPT: Duration = Duration::from_secs(20);
/// A host that has just ended a connection answers a new one within this.
const REDIAL: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum DialError {
    /// Every address refuses, or is now someone else's.
    #[error("{0}")]
    Gone(String),
    /// The node is there, and has another secret or protocol version.
    #[error("{0}")]
    Incompatible(String),
    /// Nothing is known for sure, and another attempt may succeed.
    #[error("{0}")]
    Unreachable(String),
}

impl Endpoint {
    /// Connects to a door of `contact` as rank `from`, and repeats uncertain failures until
    /// `deadline`. The connection is delivered there only if the door is or becomes open.
    pub async fn dial(
        &self,
        contact: &Contact,
        door: Door,
        from: usize,
        deadline: Instant,
    ) -> Result<TcpStream, DialError> {
        let mut pause = Duration::from_millis(5);
        loop {
            let end = deadline.min(Instant::now() + ATTEMPT);
            match self.dial_once(contact, door, from as u32, end).await {
                Err(DialError::Unreachable(_)) if Instant::now() + 2 * pause < deadline => {
                    sleep(pause).await
                }
                outcome => return outcome,
            }
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    /// Makes one attempt, straight after a connection with the address `far` has ended. It keeps to
    /// that address if `contact` offers it, since others may swallow packets.
    pub async fn redial(
        &self,
        contact: &Contact,
        far: Option<IpAddr>,
        door: Door,
        from: usize,
    ) -> Result<TcpStream, DialError> {
        let far = far.map(|ip| ip.to_canonical());
        let is_far = |it: &&String| it.parse().is_ok_and(|it: SocketAddr| Some(it.ip()) == far);
        let known = contact.addresses.iter().find(is_far).map(|address| vec![address.clone()]);
        let addresses = known.unwrap_or_else(|| contact.addresses.clone());
        let contact = Contact { addresses, ..*contact };
        self.dial_once(&contact, door, from as u32, Instant::now() + REDIAL).await
    }

    /// Tries all addresses side by side. Only the first to answer gets the proof, so the far end
    /// keeps the same connection as this one.
    async fn dial_once(
        &self,
        contact: &Contact,
        door: Door,
        from: u32,
        end: Instant,
    ) -> Result<TcpStream, DialError> {
        let attempt = |target: String| async move {
            let greeted =
                timeout_at(end.into(), self.greet_name(&target, contact, door, from)).await;
            (target, greeted.unwrap_or_else(|_| Err(DialError::Unreachable("no answer".into()))))
        };
        let mut attempts: FuturesUnordered<_> =
            contact.targets(self.contact()).into_iter().map(attempt).collect();
        let (mut causes, mut gone) = (Vec::new(), true);
        while let Some((target, outcome)) = attempts.next().await {
            match outcome {
                Ok((mut stream, proof)) => {
                    stream.write_all(bytes_of(&proof)).await.map_err(classify)?;
                    return Ok(stream);
                }
                Err(error @ DialError::Incompatible(_)) => return Err(error),
                Err(error) => {
                    gone &= matches!(error, DialError::Gone(_));
                    causes.push(format!("{target}: {error}"));
                }
            }
        }
        Err(match causes.join("; ") {
            none if none.is_empty() => DialError::Gone("it has no address but loopback".into()),
            causes if gone => DialError::Gone(causes),
            causes => DialError::Unreachable(causes),
        })
    }

    async fn greet_name(
        &self,
        target: &str,
        contact: &Contact,
        door: Door,
        from: u32,
    ) -> Result<(TcpStream, Proof), DialError> {
        let greet = |address| Box::pin(self.greet(address, contact, door, from));
        let attempts: Vec<_> = lookup_host(target).await.map_err(classify)?.map(greet).collect();
        if attempts.is_empty() {
            return Err(DialError::Unreachable("the name has no address".into()));
        }
        Ok(futures_util::future::select_ok(attempts).await?.0)
    }

    async fn greet(
        &self,
        address: SocketAddr,
        contact: &Contact,
        door: Door,
        from: u32,
    ) -> Result<(TcpStream, Proof), DialError> {
        let nonce = super::random().map_err(|error| DialError::Unreachable(error.to_string()))?;
        let (hello, mut challenge) = (Hello::new(contact.id, nonce), Challenge::zeroed());
        let mut stream = tcp::connect(address).await.map_err(classify)?;
        stream.write_all(bytes_of(&hello)).await.map_err(classify)?;
        stream.read_exact(bytes_of_mut(&mut challenge)).await.map_err(classify)?;
        match hello.prove(&self.key, &challenge, door, from) {
            Ok(proof) => Ok((stream, proof)),
            Err(Refusal::SomeoneElse) => {
                Err(DialError::Gone("another program has the port".into()))
            }
            Err(Refusal::Secret) => {
                Err(DialError::Incompatible("its ALLHANDS_SECRET differs from ours".into()))
            }
            Err(Refusal::Version(theirs)) => Err(DialError::Incompatible(format!(
                "it speaks protocol version {theirs} and we speak {VERSION}; run one release of allhands on all ranks"
            ))),
        }
    }
}

fn classify(error: io::Error) -> DialError {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => DialError::Gone(error.to_string()),
        _ => DialError::Unreachable(error.to_string()),
    }
}
