//! The background thread.

use super::{Contact, addresses, handshake::Key, lobby::Lobby};
use crate::{Error, ErrorKind, Result, types::settings::Settings};
use allhands_transports::host;
use futures_channel::oneshot;
use parking_lot::Mutex;
use std::{sync::Arc, time::Duration};
use tokio::runtime::{Builder, Handle};

/// A node's identity and doors. Tasks hold this, which does not keep the thread alive.
pub(crate) struct Endpoint {
    contact: Contact,
    runtime: Handle,
    pub(super) key: Key,
    pub(super) lobby: Arc<Mutex<Lobby>>,
}

impl Endpoint {
    pub fn contact(&self) -> &Contact {
        &self.contact
    }

    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Runs `work` on the node's thread. Any executor can await the result, and dropping the
    /// future stops the work.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (mut sender, receiver) = oneshot::channel();
        self.runtime.spawn(async move {
            tokio::select! {
                outcome = work => drop(sender.send(outcome)),
                () = sender.cancellation() => {}
            }
        });
        let stopped = |_| Err(Error::new(ErrorKind::System, "the background thread has stopped"));
        receiver.await.unwrap_or_else(stopped)
    }
}

/// A thread with a runtime and one listener. Dropping this ends both, and does not wait.
pub(crate) struct Node {
    endpoint: Arc<Endpoint>,
    stop: oneshot::Sender<()>,
    stopped: oneshot::Receiver<()>,
}

impl Node {
    /// Starts a node, which can dial in any case, and be dialled if it `listens`.
    pub fn start(settings: &Settings, listens: bool) -> Result<Self> {
        let id = super::random()?;
        let (listener, contact) = match listens {
            true => addresses::listen(id, settings)
                .map(|(listener, contact)| (Some(listener), contact))?,
            false => (None, Contact::unreachable(id)),
        };
        let ((stop, stopping), (done, stopped)) = (oneshot::channel(), oneshot::channel::<()>());
        let (ready, started) = std::sync::mpsc::channel();
        let key = Key::new(settings.secret());
        // The runtime is made and dropped on its own thread, since the caller may be inside another.
        host::spawn_quiet("allhands-watch", move || {
            let start = || {
                let mut builder = Builder::new_current_thread();
                let runtime =
                    builder.enable_all().thread_keep_alive(Duration::from_millis(500)).build()?;
                let lobby = Arc::default();
                let endpoint =
                    Arc::new(Endpoint { contact, runtime: runtime.handle().clone(), key, lobby });
                if let Some(listener) = listener {
                    let _inside = runtime.enter();
                    runtime.spawn(
                        endpoint.clone().accept(tokio::net::TcpListener::from_std(listener)?),
                    );
                }
                std::io::Result::Ok((runtime, endpoint))
            };
            match start() {
                Ok((runtime, endpoint)) => {
                    let _ = ready.send(Ok(endpoint));
                    let _ = runtime.block_on(stopping);
                    // A name look-up or a shared folder may hang for good.
                    runtime.shutdown_timeout(Duration::from_secs(1));
                }
                Err(error) => drop(ready.send(Err(error))),
            }
            drop(done);
        })?;
        let endpoint = started.recv().map_err(std::io::Error::other)??;
        Ok(Self { endpoint, stop, stopped })
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.endpoint
    }

    /// Ends the thread, and waits until it has closed everything.
    pub async fn stop(self) {
        drop((self.endpoint, self.stop));
        let _ = self.stopped.await;
    }
}
