//! The launcher says by itself what its job is waiting for.

use crate::{say, text::plain};
use allhands::internal::status::{Health, Query, Report, ask_host};
use std::time::Duration;
use tokio::time::{sleep, timeout};

/// The ranks' time to answer before they are stopped, which shortens their grace.
const PARTING: Duration = Duration::from_millis(600);

async fn ask(timeout: Duration, stuck_after: Duration) -> Vec<Report> {
    let query = Query { timeout, stuck_after, stragglers: false };
    ask_host(Some(std::process::id()), None, query).await.unwrap_or_default()
}

/// Gives the verdict once for each wait that lasts so `long`. It asks about that often.
pub async fn watch(long: Duration) -> ! {
    let (mut pause, mut told) = (long, Vec::new());
    loop {
        sleep(pause).await;
        let reports = ask(Duration::from_secs(5), long).await;
        let is_due = |it: &&Report| {
            it.state == Health::Stuck && (it.longest_wait() >= long || it.ranks.is_empty())
        };
        let stuck = reports.iter().filter(is_due);
        for report in stuck.clone().filter(|report| !told.contains(&report.suspects)) {
            say(plain(&report.verdict));
        }
        told = stuck.map(|report| report.suspects.clone()).collect();
        let waits = reports.iter().map(Report::longest_wait).filter(|_| told.is_empty());
        pause = long.saturating_sub(waits.max().unwrap_or_default()).max(long / 20);
    }
}

/// Gives the verdict on a job that is about to be stopped.
pub async fn part() {
    let reports = timeout(PARTING * 2, ask(PARTING, Duration::from_secs(2))).await;
    for report in reports.unwrap_or_default() {
        say(format_args!("told to stop: {}", plain(&report.verdict)));
    }
}
