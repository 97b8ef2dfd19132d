//! The record in the store by which a running job is found from another host.

use crate::{
    rendezvous::{Backoff, Store, retry},
    runtime::{Contact, Runtime, roster::Roster},
};
use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    time::{Duration, Instant},
};
use tokio::{task::AbortHandle, time::sleep};

pub(super) const KEY: &str = "status";
/// A job that ends sooner leaves the store alone.
pub(super) const DELAY: Duration = Duration::from_secs(2);
/// How many ranks it names, since the first may be the one that has stopped.
const RANKS: usize = 4;
/// A drop waits this long for the removal, as the process may be about to exit.
const REMOVAL: Duration = Duration::from_millis(250);
const PATIENCE: Duration = Duration::from_secs(5);

/// Rank 0 keeps this for as long as its roster stands.
pub(crate) struct Notice {
    runtime: Arc<Runtime>,
    store: Arc<dyn Store>,
    record: Vec<u8>,
    writer: AbortHandle,
    /// Whether the store may hold it.
    is_out: Arc<AtomicBool>,
}

impl Notice {
    pub fn post(runtime: Arc<Runtime>, store: Arc<dyn Store>, roster: &Roster) -> Self {
        let some = roster.members.iter().step_by(roster.members.len().div_ceil(RANKS));
        let contacts: Vec<&Contact> = some.map(|member| &member.contact).collect();
        let record = postcard::to_stdvec(&contacts).expect("contacts can be written to memory");
        let is_out = Arc::new(AtomicBool::new(false));
        let theirs = (store.clone(), record.clone(), is_out.clone());
        let write = async move {
            let (store, record, is_out) = theirs;
            sleep(DELAY).await;
            is_out.store(true, SeqCst);
            let mut backoff = Backoff::new(PATIENCE, Duration::from_secs(600));
            while let Err(error) = store.set(KEY, &record).await {
                tracing::debug!(%error, "the job cannot be found through its store");
                sleep(backoff.next_pause()).await;
            }
        };
        let writer = runtime.endpoint().runtime().spawn(write).abort_handle();
        Self { runtime, store, record, writer, is_out }
    }

    /// Removes the record, unless it is another's by now. The future belongs on the background thread.
    pub fn withdraw(&self) -> Option<impl Future<Output = ()> + Send + use<>> {
        self.writer.abort();
        let (store, record) = (self.store.clone(), self.record.clone());
        self.is_out.swap(false, SeqCst).then_some(async move {
            let deadline = Instant::now() + PATIENCE;
            if retry(deadline, || store.get(KEY)).await.is_ok_and(|found| found == Some(record)) {
                let _ = retry(deadline, || store.delete(KEY)).await;
            }
        })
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
