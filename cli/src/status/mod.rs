//! `allhands status`: asks a running job what it is doing.

mod table;

use crate::{setting, store, text::plain};
use allhands::internal::status::{Health, Query, Report, ask_host, ask_store};
use anyhow::{Context, Result, anyhow, bail, ensure};
use std::io::{self, IsTerminal, Write};
use std::{fs, process::ExitCode, time::Duration};

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 0 for a job that goes on, 3 for one that is stuck or has \
    failed, and 1 if none was found."
)]
pub struct Options {
    /// Ask through this process, or through a rank that it has started [default: all jobs on this host]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Find the job through its store, from any host. If the job has an ALLHANDS_SECRET, set the same.
    #[arg(long, value_name = "URL", conflicts_with = "pid")]
    store: Option<String>,
    /// The job's name [default: any; with --store, ALLHANDS_JOB, the scheduler's id or `default`]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Ask again and again, and redraw.
    #[arg(long)]
    watch: bool,
    /// The pause between two questions.
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = crate::duration)]
    interval: Duration,
    /// A call in which nothing has moved for this long is stuck.
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = crate::duration)]
    stuck_after: Duration,
    /// How long ranks have to answer.
    #[arg(long, value_name = "TIME", default_value = "1500ms", value_parser = crate::duration)]
    timeout: Duration,
    /// Add a straggler report on the latest calls. The job needs ALLHANDS_STRAGGLERS=1.
    #[arg(long)]
    stragglers: bool,
    /// Print each job as a line of JSON.
    #[arg(long)]
    json: bool,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let limits = Duration::from_millis(10)..=Duration::from_secs(60);
    ensure!(limits.contains(&options.timeout), "--timeout must be from 10ms to 60s");
    store::allow_many_descriptors();
    let runtime = crate::runtime()?;
    loop {
        let reports = runtime.block_on(ask(options));
        let mut text = String::new();
        if options.watch && !options.json {
            text += if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "\n" };
        }
        let reports = reports?;
        for (index, report) in reports.iter().enumerate() {
            text += &match options.json {
                true => crate::text::plain_json(&serde_json::to_string(report)?) + "\n",
                false => ["\n"[..index.min(1)].into(), table::render(report)].concat(),
            };
        }
        io::stdout().write_all(text.as_bytes())?;
        if !options.watch {
            let is_stuck = reports.iter().any(|report| report.state >= Health::Stuck);
            return Ok(if is_stuck { crate::TROUBLE.into() } else { ExitCode::SUCCESS });
        }
        std::thread::sleep(options.interval);
    }
}

async fn ask(options: &Options) -> Result<Vec<Report>> {
    let Options { pid, timeout, stuck_after, stragglers, .. } = *options;
    let (query, job) = (Query { timeout, stuck_after, stragglers }, options.job.as_deref());
    let printable = |error: allhands::Error| anyhow::Error::msg(plain(&error.to_string()));
    if let Some(url) = &options.store {
        return Ok(vec![ask_store(url.trim(), job, query).await.map_err(printable)?]);
    }
    let mut reports = ask_host(pid, job, query).await.map_err(printable)?;
    if reports.is_empty() && pid.map(approach).transpose()? == Some(true) {
        reports = ask_host(pid, job, query).await.map_err(printable)?;
    }
    reports.sort_by(|a, b| (b.state, &a.job).cmp(&(a.state, &b.job)));
    let named = job.map_or(String::new(), |job| format!(" named {job:?}"));
    match pid {
        _ if !reports.is_empty() => Ok(reports),
        Some(pid) => bail!(
            "neither process {pid} nor any that it started is a rank of a job{named} of this user's"
        ),
        None if setting("ALLHANDS_STORE").is_some() => {
            bail!(
                "this user has no job{named} on this host; to ask through ALLHANDS_STORE, give it as --store"
            )
        }
        None => bail!(
            "this user has no job{named} on this host; for one elsewhere, give --store and --job"
        ),
    }
}

/// A rank in a container listens in that container's network. Returns whether this thread has moved there.
fn approach(pid: u32) -> Result<bool> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"));
    let threads = threads.map_err(|_| anyhow!("there is no process {pid}"))?;
    let ours = fs::read_link("/proc/thread-self/ns/net")?;
    let mut networks = threads.flatten().map(|thread| thread.path().join("ns/net"));
    let Some(theirs) = networks.find(|it| fs::read_link(it).is_ok_and(|it| it != ours)) else {
        return Ok(false);
    };
    let entered = fs::File::open(theirs).and_then(|network| enter(&network));
    let advice =
        || format!("process {pid} has a network of its own; ask from inside its container");
    entered.with_context(advice).map(|()| true)
}

#[cfg(target_os = "linux")]
fn enter(network: &impl std::os::fd::AsFd) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(network.as_fd(), None)?)
}

#[cfg(not(target_os = "linux"))]
fn enter(_: &fs::File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
