//! `allhands run`: starts a program as the ranks of a job, and starts it again if it fails.

mod nodes;
mod output;
mod rank;
pub mod reaper;
mod recording;
mod signals;
mod supervisor;
mod torchrun;
mod verdicts;

use crate::{say, setting, store};
use anyhow::{Context, Result, bail, ensure};
use clap::builder::RangedU64ValueParser;
use nodes::{Layout, Nodes};
use serde::{Deserialize, Serialize};
use signals::Signals;
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddr};
use std::{path::PathBuf, process::ExitCode, time::Duration};
use supervisor::Supervisor;

#[derive(clap::Args)]
pub struct Options {
    /// How many ranks to start on this node.
    #[arg(short = 'n', long, value_name = "N", value_parser = count())]
    ranks: usize,
    /// Where ranks meet: a URL or a folder [default: ALLHANDS_STORE, else a store of its own]
    #[arg(long, value_name = "URL")]
    store: Option<String>,
    /// Have node 0 serve the HTTP store at HOST:PORT; --store tells ranks how to reach it.
    #[arg(long, value_name = "ADDRESS", value_parser = store::address)]
    listen: Option<SocketAddr>,
    /// Keeps jobs apart in one store [default: ALLHANDS_JOB, else on one node a fresh name]
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// How many machines run this command. More than one needs --store, and --job or --listen.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count())]
    nodes: usize,
    /// Which of the machines this is, from 0.
    #[arg(long, value_name = "K")]
    node_rank: Option<usize>,
    /// Encrypt TCP traffic within a host too. Between hosts it is encrypted by default.
    #[arg(long)]
    encrypt: bool,
    /// How often to start the whole job again after a failure.
    #[arg(long, value_name = "N", default_value_t = 0)]
    max_restarts: u32,
    /// Let the job go on when ranks die, as long as this many are left on all nodes together.
    #[arg(long, value_name = "M", value_parser = count())]
    min_ranks: Option<usize>,
    /// How many dead ranks to replace on this node, with processes that join the running job.
    #[arg(long, value_name = "N", default_value_t = 0, requires = "min_ranks")]
    max_replacements: usize,
    /// How long the other ranks have, after a failure, to print their own errors and exit.
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = crate::duration)]
    stop_after: Duration,
    /// How long ranks have between being told to stop and being killed.
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = crate::duration)]
    grace: Duration,
    /// Say whom the job is waiting for, once a call has waited this long.
    #[arg(long, value_name = "TIME", default_value = "1m", value_parser = crate::duration)]
    warn_after: Duration,
    /// Do not put the rank before each line of output.
    #[arg(long)]
    no_prefix: bool,
    /// When the job ends, report which ranks kept the others waiting.
    #[arg(long)]
    stragglers: bool,
    /// When the job ends, write a timeline of all ranks' calls, which Perfetto opens.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The program and its arguments.
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Parses a number of ranks or nodes; the limit stops a slip of the finger from forking for ever.
pub fn count() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=4096)
}

impl Options {
    /// A job on this node, whose output is passed on as it is.
    pub fn unprefixed(ranks: usize, command: Vec<OsString>) -> Self {
        Self {
            ranks,
            command,
            no_prefix: true,
            stop_after: Duration::from_secs(2),
            grace: Duration::from_secs(1),
            warn_after: Duration::from_secs(60),
            nodes: 1,
            store: None,
            listen: None,
            job: None,
            node_rank: None,
            encrypt: false,
            max_restarts: 0,
            min_ranks: None,
            max_replacements: 0,
            stragglers: false,
            trace: None,
        }
    }

    fn node(&self) -> usize {
        self.node_rank.unwrap_or(0)
    }
}

/// Why a job failed.
#[derive(Clone, Serialize, Deserialize)]
struct Failure {
    text: String,
    /// The launcher's exit status.
    status: u8,
}

/// Where the ranks, and the launchers, of one job meet.
struct Venue {
    store: String,
    job: String,
    /// With none, the ranks and the launchers find a key as any job does.
    secret: Option<String>,
    _server: Option<allhands::rendezvous::Server>,
}

impl Venue {
    fn prepare(options: &Options) -> Result<Self> {
        let (node, nodes) = (options.node(), options.nodes);
        ensure!(node < nodes, "--node-rank is {node}, which is not below --nodes ({nodes})");
        let given = |value: &Option<String>| value.clone().filter(|text| !text.trim().is_empty());
        let store = given(&options.store).or_else(|| setting("ALLHANDS_STORE"));
        let job = given(&options.job).or_else(|| setting("ALLHANDS_JOB"));
        if nodes > 1 {
            ensure!(options.node_rank.is_some(), "--nodes needs --node-rank: which node is this?");
            ensure!(store.is_some(), "--nodes needs --store: a URL or folder that all can reach");
            // The other nodes need not repeat node 0's --listen, and meet nobody if it has refused.
            let is_http = store.as_ref().is_some_and(|url| url.to_lowercase().contains("http://"));
            let has_own_store = is_http && (options.listen.is_some() || node > 0);
            ensure!(
                job.is_some() || has_own_store,
                "--nodes needs --job, a name that no other job in that store has; \
                 or let node 0 serve a store of the job's own, with --listen"
            );
        }
        let secret = match store::secret()? {
            None if nodes == 1 => Some(random::<32>()?),
            given => given,
        };
        let job = match job {
            Some(job) => job,
            None if nodes > 1 => "default".to_owned(),
            None => format!("run-{}", random::<8>()?),
        };
        let serve = |address| {
            let key = secret.clone().map_or_else(store::home_key, Ok)?;
            store::serve(address, Some(&key))
        };
        let (store, _server) = match store {
            Some(store) => {
                // Better one message here than the same from every rank.
                allhands::rendezvous::open(store.trim(), secret.as_deref())?;
                (
                    store.trim().to_owned(),
                    options.listen.filter(|_| node == 0).map(serve).transpose()?,
                )
            }
            None => {
                let server = serve(options.listen.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()))?;
                (server.url(), Some(server))
            }
        };
        Ok(Self { store, job, secret, _server })
    }

    /// The variables that all ranks of one attempt share.
    fn environment(&self, options: &Options, layout: &Layout) -> Vec<(&'static str, OsString)> {
        let mut variables = vec![
            ("ALLHANDS_SIZE", layout.size.to_string()),
            ("ALLHANDS_STORE", self.store.clone()),
            ("ALLHANDS_JOB", self.job.clone()),
            ("ALLHANDS_RESTARTS", layout.restarts.to_string()),
        ];
        variables.extend(self.secret.clone().map(|secret| ("ALLHANDS_SECRET", secret)));
        variables.extend(options.min_ranks.map(|least| ("ALLHANDS_MIN_SIZE", least.to_string())));
        variables.extend(options.encrypt.then(|| ("ALLHANDS_ENCRYPT", "1".to_owned())));
        if options.nodes == 1 && setting("ALLHANDS_INTERFACE").is_none() {
            variables.push(("ALLHANDS_INTERFACE", "lo".to_owned()));
        }
        variables.into_iter().map(|(name, value)| (name, value.into())).collect()
    }
}

fn random<const BYTES: usize>() -> Result<String> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).context("the system gives no random bytes")?;
    Ok(hex::encode(bytes))
}

pub fn main(options: &Options) -> Result<ExitCode> {
    store::allow_many_descriptors();
    let venue = Venue::prepare(options)?;
    recording::check_destination(options)?;
    crate::runtime()?.block_on(attempt_until_done(options, &venue))
}

async fn attempt_until_done(options: &Options, venue: &Venue) -> Result<ExitCode> {
    let mut signals = Signals::catch()?;
    let mut restarts = 0;
    loop {
        let master_port = torchrun::MasterPort::reserve()?;
        let (mut nodes, layout) = tokio::select! {
            met = Nodes::meet(options, venue, restarts, master_port.number) => met?,
            status = signals.fatal() => return Ok(status.into()),
        };
        if let Some(least) = options.min_ranks.filter(|&least| least > layout.size) {
            bail!("--min-ranks is {least}, but the job has only {} ranks", layout.size);
        }
        let mut environment = venue.environment(options, &layout);
        environment.extend(torchrun::for_node(options, &layout, &venue.job));
        let folder = layout.record.then(|| recording::prepare(&mut environment)).transpose()?;
        let supervisor = Supervisor::new(options, environment, layout.first_rank)?;
        let ending = supervisor.run(&mut nodes, &mut signals).await;
        let mut reported = Ok(());
        if let Some(folder) = &folder {
            reported = tokio::select! {
                reported = recording::finish(options, folder.path(), &mut nodes) => reported,
                status = signals.fatal() => return Ok(status.into()),
            };
        }
        let Some(failure) = ending.failure else { return reported.map(|()| ExitCode::SUCCESS) };
        if let Err(error) = reported {
            say(format_args!("{error:#}"));
        }
        say(format_args!("the job failed: {}", failure.text));
        if ending.is_final || layout.restarts >= options.max_restarts {
            return Ok(failure.status.into());
        }
        restarts = layout.restarts + 1;
        say(format_args!("restart {restarts} of {}", options.max_restarts));
    }
}
