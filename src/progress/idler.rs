//! What a call does when nothing can move.

use super::{Fault, Flow};
use crate::{ErrorKind, monitor::Watch};
use allhands_transports::{Patience, Waiter};
use std::{future::poll_fn, sync::Arc, task::Poll, time::Instant};

/// Roughly the nanoseconds of work after which a task lets its executor run others.
const SLICE: usize = 1_000_000;

/// How far one wait has got. Start a new one after any progress.
#[derive(Default)]
pub(crate) struct Stage {
    patience: Patience,
    /// The doorbell is armed, so one more look in vain leads to a park.
    announced: bool,
}

impl Stage {
    #[inline]
    pub fn skip_to_park(&mut self) {
        self.patience.exhaust();
    }
}

pub(crate) struct Idler {
    pub waiter: Waiter,
    pub watch: Arc<Watch>,
    /// When the current call first parked.
    pub since: Option<Instant>,
    work: usize,
}

impl Idler {
    pub fn new(waiter: Waiter, watch: Arc<Watch>) -> Self {
        Self { waiter, watch, since: None, work: 0 }
    }

    /// Spins, yields, or arms the doorbell with `announce`. Returns false if it is time to park.
    #[inline]
    pub fn pause(&mut self, stage: &mut Stage, announce: impl FnOnce(&mut Waiter)) -> bool {
        self.work += 100;
        if self.waiter.pause(&mut stage.patience) {
            return true;
        }
        stage.announced = !stage.announced;
        if stage.announced {
            announce(&mut self.waiter);
        }
        stage.announced
    }

    /// Sleeps on what the waiter has subscribed to, unless there is a verdict.
    pub async fn park(&mut self) -> Flow {
        self.since.get_or_insert_with(Instant::now);
        self.work = 0;
        if self.watch.progress.has_failed() {
            self.watch.bell.ring();
        }
        if let Err(error) = self.waiter.park().await {
            self.check()?;
            return Err(Fault::proof(
                ErrorKind::System,
                vec![self.watch.rank],
                format!("cannot wait: {error}"),
            ));
        }
        self.check()
    }

    #[inline]
    pub fn check(&self) -> Flow {
        if self.watch.progress.has_failed() { Err(Fault::VERDICT) } else { Ok(()) }
    }

    /// Counts the moving of `bytes`, and says whether it is time to [`rest`](Self::rest).
    #[inline]
    pub fn tired(&mut self, bytes: usize) -> bool {
        self.waiter.step();
        self.work += 200 + bytes / 4;
        self.work > SLICE
    }

    /// Lets other tasks run, and notices a verdict even while data keeps flowing.
    pub async fn rest(&mut self) -> Flow {
        self.work = 0;
        let mut rested = self.waiter.is_blocking();
        poll_fn(|context| {
            if std::mem::replace(&mut rested, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
        self.check()
    }
}
