//! Choosing the settings for a group.

use crate::{
    Group, Result, Transport, blocking,
    bootstrap::{self, Request},
    rendezvous::IntoStore,
    types::Tuning,
    types::settings::{FOREVER, Secret, Settings},
};
use std::{fmt, marker::PhantomData, ops::RangeInclusive, time::Duration};

/// The settings for forming a group. Each starts from its `ALLHANDS_*` variable, if that is set.
///
/// `G` is the kind of group that it makes: [`Group`] or [`blocking::Group`].
///
/// ```no_run
/// # async fn example(rank: usize, size: usize) -> allhands::Result<()> {
/// let group = allhands::Group::builder(rank, size)
///     .job("train-42")
///     .timeout(std::time::Duration::from_secs(300))
///     .connect("file:///shared/rendezvous")
///     .await?;
/// # Ok(()) }
/// ```
#[must_use]
pub struct Builder<G = Group> {
    rank: usize,
    size: usize,
    /// A variable that does not parse is reported on connecting.
    settings: Result<Settings>,
    makes: PhantomData<fn() -> G>,
}

impl<G> Builder<G> {
    pub(crate) fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, settings: Settings::from_env(), makes: PhantomData }
    }

    fn set(mut self, change: impl FnOnce(&mut Settings)) -> Self {
        if let Ok(settings) = &mut self.settings {
            change(settings);
        }
        self
    }

    /// The name that keeps this job apart from others in the store (`ALLHANDS_JOB`, else `default`).
    pub fn job(self, name: impl Into<String>) -> Self {
        self.set(|it| it.job = name.into())
    }

    /// How ranks on one host exchange data (`ALLHANDS_TRANSPORT`).
    pub fn transport(self, transport: Transport) -> Self {
        self.set(|it| it.transport = transport)
    }

    /// The interface, address or subnet to listen on (`ALLHANDS_INTERFACE`, else all of them).
    pub fn interface(self, interface: impl Into<String>) -> Self {
        self.set(|it| it.interface = Some(interface.into()))
    }

    /// The ports to choose from (`ALLHANDS_PORTS`, else any). Each rank listens on one.
    pub fn ports(self, ports: RangeInclusive<u16>) -> Self {
        self.set(|it| it.ports = Some(ports))
    }

    /// The `host` or `host:port` that peers should dial (`ALLHANDS_ADVERTISE`, else its own).
    pub fn advertise(self, address: impl Into<String>) -> Self {
        self.set(|it| it.advertise = Some(address.into()))
    }

    /// The limit on forming the group (`ALLHANDS_CONNECT_TIMEOUT`, else 5 minutes).
    pub fn connect_timeout(self, limit: Duration) -> Self {
        self.set(|it| it.connect_timeout = limit.min(FOREVER))
    }

    /// The limit on one call (`ALLHANDS_TIMEOUT`, else 30 minutes).
    pub fn timeout(self, limit: Duration) -> Self {
        self.set(|it| it.timeout = limit.min(FOREVER))
    }

    /// The silence after which a rank counts as frozen (`ALLHANDS_LIVENESS_TIMEOUT`, else 30
    /// seconds). The group uses the shortest that any rank asks for.
    pub fn liveness_timeout(self, limit: Duration) -> Self {
        self.set(|it| it.liveness_timeout = limit.min(FOREVER))
    }

    /// The secret that both ends of every connection must prove (`ALLHANDS_SECRET`, else none).
    pub fn secret(self, secret: impl Into<String>) -> Self {
        self.set(|it| it.secret = Some(Secret(secret.into())))
    }

    /// Gives float reductions the bits of a loop over the ranks in order, whatever the length or
    /// placement (`ALLHANDS_REPRODUCIBLE`). All ranks must choose the same.
    pub fn reproducible(self, on: bool) -> Self {
        self.set(|it| it.reproducible = on)
    }

    /// Makes it a [mismatch](crate::ErrorKind::Mismatch) when ranks give one collective call different
    /// [labels](Group::label) (`ALLHANDS_CHECK_LABELS`). All ranks must choose the same.
    pub fn check_labels(self, on: bool) -> Self {
        self.set(|it| it.check_labels = on)
    }

    /// Records arrival times for [`Group::stragglers`] (`ALLHANDS_STRAGGLERS`). All ranks must
    /// choose the same.
    pub fn stragglers(self, on: bool) -> Self {
        self.set(|it| it.stragglers = on)
    }

    /// The fewest ranks that [`Group::shrink`] may leave (`ALLHANDS_MIN_SIZE`, else 1).
    pub fn min_size(self, ranks: usize) -> Self {
        self.set(|it| it.min_size = ranks)
    }

    #[doc(hidden)]
    pub fn tuning(self, tuning: Tuning) -> Self {
        self.set(|it| it.tuning = tuning)
    }

    fn request(self, store: impl IntoStore, joins: bool) -> Result<Request> {
        let settings = self.settings?;
        let store = Some(store.into_store(settings.secret())?);
        Ok(Request { rank: self.rank, size: self.size, settings, store, joins })
    }
}

impl Builder<Group> {
    /// The same settings, for a [`blocking::Group`].
    pub fn blocking(self) -> blocking::Builder {
        Builder { rank: self.rank, size: self.size, settings: self.settings, makes: PhantomData }
    }
    /// Finds the other ranks through `store`, and connects to all of them.
    ///
    /// # Errors
    /// If a setting is wrong, the store cannot be used, or a rank is missing at the connect timeout.
    ///
    /// # Cancel safety
    /// Dropping the future withdraws this rank, which fails the others that have come.
    pub fn connect<S: IntoStore>(
        self,
        store: S,
    ) -> impl Future<Output = Result<Group>> + Send + use<S> {
        let request = self.request(store, false);
        async { bootstrap::form(request?, false).await }
    }

    /// Asks to join a job that is running, and waits until its members [`grow`](Group::grow). The
    /// builder's rank and size are ignored.
    ///
    /// # Errors
    /// As for [`connect`](Self::connect), or if nobody admits this process within the connect timeout.
    ///
    /// # Cancel safety
    /// Dropping the future withdraws the request.
    pub fn join<S: IntoStore>(
        self,
        store: S,
    ) -> impl Future<Output = Result<Group>> + Send + use<S> {
        let request = self.request(store, true);
        async { bootstrap::form(request?, false).await }
    }
}

impl Builder<blocking::Group> {
    /// Finds the other ranks through `store`, and connects to all of them. It fails as the async
    /// form does.
    pub fn connect(self, store: impl IntoStore) -> Result<blocking::Group> {
        blocking::Group::form(self.request(store, false)?)
    }

    /// Asks to join a job that is running, and waits until its members admit it. It fails as the
    /// async form does.
    pub fn join(self, store: impl IntoStore) -> Result<blocking::Group> {
        blocking::Group::form(self.request(store, true)?)
    }
}

impl<G> Clone for Builder<G> {
    fn clone(&self) -> Self {
        Self { settings: self.settings.clone(), ..*self }
    }
}

impl<G> fmt::Debug for Builder<G> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Builder")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("settings", &self.settings)
            .finish()
    }
}
