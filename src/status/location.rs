//! The line at which this rank's program is, if a binding for another language can tell.

use std::{sync::OnceLock, time::Duration};

/// It may block for the time that it is given.
type Locator = fn(Duration) -> Option<String>;

static LOCATOR: OnceLock<Locator> = OnceLock::new();
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// Has this process answer `allhands status` with what `locator` gives. Only the first counts.
pub fn set_locator(locator: Locator) {
    let _ = LOCATOR.set(locator);
}

/// `patience` is how long the asker waits for this rank's whole answer.
pub(super) async fn find(patience: Duration) -> Option<String> {
    let (locator, limit) = (*LOCATOR.get()?, LONGEST_WAIT.min(patience / 4));
    let location = tokio::task::spawn_blocking(move || locator(limit)).await.ok()??;
    Some(format!("{location:.300}"))
}
