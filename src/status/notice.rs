//! The record in the store by which a running job is found, by `allhands status` on another host and
//! by a second job that is given the same name.

use super::{Desk, Question, SERVICE, put};
use crate::{
    Error, ErrorKind, Result,
    rendezvous::{Backoff, Store, retry},
    runtime::{Contact, DialError, Endpoint, Runtime, keys::MOST_OTHERS, roster::Roster},
};
use allhands_transports::host;
use parking_lot::Mutex;
use std::{
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{timeout, timeout_at},
};

pub(super) const KEY: &str = "status";
/// How many ranks it names, since the first may be the one that has stopped.
const RANKS: usize = 1 + MOST_OTHERS;
/// A drop waits this long for the removal, as the process may be about to exit.
const REMOVAL: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(5);
/// For reading a notice, and for reaching its writer, which is most often a run that was killed.
const PROBE: Duration = Duration::from_secs(2);

/// Rank 0 keeps this for as long as its roster stands.
pub(crate) struct Notice {
    runtime: Arc<Runtime>,
    /// The task that writes the record, and that removes it once the sender is dropped.
    keeper: Mutex<Option<(oneshot::Sender<()>, JoinHandle<()>)>>,
}

impl Notice {
    pub fn post(
        runtime: Arc<Runtime>,
        desk: &Desk,
        store: Arc<dyn Store>,
        roster: &Roster,
    ) -> Self {
        let endpoint = runtime.endpoint();
        let some = roster.members.iter().step_by(roster.members.len().div_ceil(RANKS));
        let others = some.skip(1).map(|member| member.contact.clone()).collect();
        let record = endpoint.keys.write_record(endpoint.contact(), others);
        let (stop, stopped) = oneshot::channel();
        let turn = desk.notice_turn.clone();
        let task = endpoint.runtime().spawn(async move {
            let _turn = turn.lock().await;
            keep(store, record, stopped).await;
        });
        Self { runtime, keeper: Mutex::new(Some((stop, task))) }
    }

    /// Starts to remove the record, unless it is another's by now. The future ends when that is done.
    pub fn withdraw(&self) -> Option<impl Future<Output = ()> + Send + use<>> {
        let (_, task) = self.keeper.lock().take()?;
        Some(async { drop(task.await) })
    }
}

async fn keep(store: Arc<dyn Store>, record: Vec<u8>, mut stopped: oneshot::Receiver<()>) {
    let mut backoff = Backoff::new(PATIENCE, Duration::from_secs(600));
    // A write is not cut short by the end of the job, or it could land after the removal.
    while let outcome @ (Err(_) | Ok(Err(_))) = timeout(PATIENCE, store.set(KEY, &record)).await {
        tracing::debug!(?outcome, "the job cannot be found through its store");
        if timeout(backoff.next_pause(), &mut stopped).await.is_ok() {
            return;
        }
    }
    let _ = stopped.await;
    let deadline = Instant::now() + PATIENCE;
    if retry(deadline, || store.get(KEY)).await.is_ok_and(|found| found == Some(record)) {
        let _ = retry(deadline, || store.delete(KEY)).await;
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        let Some(removal) = self.withdraw() else { return };
        let ((done, removed), runtime) = (mpsc::channel::<()>(), self.runtime.clone());
        self.runtime.endpoint().runtime().spawn(async move {
            removal.await;
            drop((runtime, done));
        });
        let _ = removed.recv_timeout(REMOVAL);
    }
}

/// Describes the job that `founder` is rank 0 of, if that is another job and is still running.
///
/// A job that this process belongs to does not count, since a program may form one group after
/// another. Nor does one that has lost a rank, since its processes may be on their way to the next run.
pub(crate) async fn namesake(endpoint: &Endpoint, founder: &Contact) -> Option<String> {
    let deadline = Instant::now() + PROBE;
    match endpoint.dial_once(founder, SERVICE, 0, deadline).await {
        Ok(stream) => {
            let question = Question::Namesake { host: host::name(), pid: std::process::id() };
            timeout_at(deadline.into(), put(stream, &question)).await.ok()?.ok()?
        }
        Err(DialError::Incompatible(_)) => Some("with other settings".to_owned()),
        Err(_) => None,
    }
}

/// Fails if a job of this name is running already, whose newcomers could not be told from ours.
pub(crate) async fn refuse_namesake(
    endpoint: &Endpoint,
    store: &dyn Store,
    job: &str,
) -> Result<()> {
    // A store that fails is reported by the forming itself.
    let Ok(Ok(Some(record))) = timeout(PROBE, store.get(KEY)).await else { return Ok(()) };
    let Some(founder) = endpoint.read_record(&record) else { return Ok(()) };
    let Some(other) = namesake(endpoint, &founder).await else { return Ok(()) };
    let text = format!(
        "a job named {job:?} is running already in {} ({other}); set ALLHANDS_JOB to tell the two \
         apart, or ALLHANDS_JOIN=1 to join it",
        store.location()
    );
    Err(Error::new(ErrorKind::Connect, text).blaming(vec![0]))
}
