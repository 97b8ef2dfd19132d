//! Showing a server that this process lives, and noticing when the server falls silent.

use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::sleep;

use super::Caller;
use crate::parameter_server::clock::AwakeClock;
use crate::parameter_server::wire::{Purpose, Socket};
use crate::rendezvous::Backoff;
use crate::runtime::Contact;
use crate::{Error, ErrorKind, Result};

const BEATS_IN_A_TIMEOUT: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
enum Health {
    Alive,
    Silent,
    /// While it was silent, another process took its place in the store.
    Replaced,
}

/// The heartbeats to one server. They end when this is dropped.
pub(super) struct Heartbeat {
    health: watch::Receiver<Health>,
    silence: Duration,
    task: AbortHandle,
}

struct Pulse {
    caller: Arc<Caller>,
    server: usize,
    contact: Contact,
    silence: Duration,
    echo: Notify,
}

fn replaced() -> Error {
    Error::new(ErrorKind::Exited, "another process has taken its place")
}

impl Heartbeat {
    /// It must be called on the background thread, with a `stream` that has been welcomed.
    pub fn start(
        caller: Arc<Caller>,
        server: usize,
        contact: Contact,
        stream: Socket,
        silence: Duration,
    ) -> Self {
        let pulse = Pulse { caller, server, contact, silence, echo: Notify::new() };
        let (verdict, health) = watch::channel(Health::Alive);
        let task = tokio::spawn(async move {
            tokio::select! {
                () = pulse.beat(stream) => {}
                () = pulse.judge(verdict) => {}
            }
        });
        Self { health, silence, task: task.abort_handle() }
    }

    pub fn check_unreplaced(&self) -> Result<()> {
        (*self.health.borrow() != Health::Replaced).then_some(()).ok_or_else(replaced)
    }

    /// Waits until a call that begins now should give the server up.
    pub async fn lost(&self, clock: &AwakeClock) -> Error {
        // A server that has only just woken gets time to answer.
        let (earliest, mut health) =
            (clock.now() + self.silence / BEATS_IN_A_TIMEOUT, self.health.clone());
        loop {
            if !health
                .wait_for(|it| *it != Health::Alive)
                .await
                .is_ok_and(|it| *it == Health::Silent)
            {
                return replaced();
            }
            let changed = async { health.wait_for(|it| *it != Health::Silent).await.is_ok() };
            if clock.within(earliest.saturating_sub(clock.now()), changed).await.is_none() {
                let silence = self.silence;
                let text =
                    format!("it has been silent for {silence:.1?} (ALLHANDS_LIVENESS_TIMEOUT)");
                return Error::new(ErrorKind::Frozen, text);
            }
        }
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Pulse {
    /// Sends heartbeats for good, on a new connection if this one breaks or goes quiet.
    async fn beat(&self, mut stream: Socket) {
        let (caller, beat) = (&self.caller, self.silence / BEATS_IN_A_TIMEOUT);
        loop {
            let mut heard = caller.clock.now();
            while caller.clock.now() < heard + self.silence {
                match caller.clock.within(beat, stream.read_u8()).await {
                    None if stream.write_u8(0).await.is_ok() => continue,
                    Some(Ok(_)) => heard = caller.clock.now(),
                    _ => break,
                }
                self.echo.notify_one();
            }
            // The old one stays open meanwhile, lest a server that wakes take its end for an exit.
            let mut backoff = Backoff::new(Duration::from_millis(20), beat);
            stream = loop {
                let deadline = caller.clock.now() + self.silence;
                if let Ok(stream) = caller.dial(&self.contact, Purpose::Heartbeats, deadline).await
                    && let Ok((stream, _)) = caller.greet(stream, true).await
                {
                    break stream;
                }
                sleep(backoff.next_pause()).await;
            };
            self.echo.notify_one();
        }
    }

    /// Returns once the server has been replaced.
    async fn judge(&self, verdict: watch::Sender<Health>) {
        let (caller, beat) = (&self.caller, self.silence / BEATS_IN_A_TIMEOUT);
        let is_replaced = async || {
            let record = caller.record(self.server, caller.clock.now() + beat).await;
            record.is_ok_and(|contact| contact.is_some_and(|it| it.id != self.contact.id))
        };
        loop {
            while caller.clock.within(self.silence, self.echo.notified()).await.is_some() {}
            verdict.send_replace(Health::Silent);
            // One that wakes may have been replaced meanwhile too, and must not be used again.
            loop {
                let has_woken = caller.clock.within(beat, self.echo.notified()).await.is_some();
                if is_replaced().await {
                    verdict.send_replace(Health::Replaced);
                    return;
                }
                if has_woken {
                    break;
                }
            }
            verdict.send_replace(Health::Alive);
        }
    }
}
