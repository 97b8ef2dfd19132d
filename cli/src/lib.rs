//! The `allhands` command: launch a job, ask what it is doing, serve a store, run benchmarks.
//!
//! It is a library only so that the Python package can carry it too. Nothing here is promised.

mod bench;
mod run;
mod status;
mod store;
mod text;

use clap::Parser;
use std::io::{self, Write};
use std::{env, ffi::OsString, fmt::Display, process::ExitCode, sync::OnceLock};
use tracing_subscriber::filter::LevelFilter;

/// The exit status when a job is stuck or a link is faulty. 1 is an error, and 2 a wrong usage.
const TROUBLE: u8 = 3;

/// Launch a job, ask what it is doing, serve a store, or run benchmarks.
#[derive(Parser)]
#[command(name = "allhands", version)]
enum Command {
    /// Start a program as the ranks of a job, and watch over them.
    Run(run::Options),
    /// Ask a running job what it is doing, and whom it is waiting for.
    Status(status::Options),
    /// Serve the HTTP store until interrupted.
    Store(store::Options),
    /// Time collectives and check their results.
    Bench(bench::Options),
    /// Kill a launcher's ranks once it has died.
    #[command(hide = true)]
    Reaper,
}

/// The words that start this command, if that takes more than its executable, and its arguments.
static INVOCATION: OnceLock<(Vec<OsString>, Vec<OsString>)> = OnceLock::new();

/// Runs the command, once in a process. If an interpreter hosts it, `host` starts it again.
#[doc(hidden)]
pub fn main(host: Vec<OsString>, arguments: Vec<OsString>) -> ExitCode {
    let (_, arguments) = INVOCATION.get_or_init(|| (host, arguments));
    // The library prints nothing by itself.
    let warnings = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).without_time();
    warnings.with_target(false).with_writer(io::stderr).log_internal_errors(false).init();
    let outcome = match Command::parse_from([&"allhands".into()].into_iter().chain(arguments)) {
        Command::Run(options) => run::main(&options),
        Command::Status(options) => status::main(&options),
        Command::Store(options) => store::main(&options),
        Command::Bench(options) => bench::main(&options),
        Command::Reaper => Ok(run::reaper::main()),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// The words that start this command again, with `arguments` or else with those that it was given.
fn again(arguments: Option<&[OsString]>) -> io::Result<Vec<OsString>> {
    let (host, given) = INVOCATION.get_or_init(Default::default);
    let program = if host.is_empty() { vec![env::current_exe()?.into()] } else { host.clone() };
    Ok([&program, arguments.unwrap_or(given)].concat())
}

/// Tells the user something, in one write so that no rank's output splits it.
fn say(text: impl Display) {
    // With the terminal gone there is nobody to tell, and ranks may still need stopping.
    let _ = io::stderr().write_all(format!("allhands: {text}\n").as_bytes());
}

/// An environment variable, unless it is unset or blank.
fn setting(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Reads a duration as the library's settings do: `500ms`, `30s`, `5m` or bare seconds.
fn duration(text: &str) -> anyhow::Result<std::time::Duration> {
    const LONGEST: std::time::Duration = std::time::Duration::from_secs(24 * 60 * 60);
    let duration = match text.trim().parse() {
        Ok(seconds) => std::time::Duration::try_from_secs_f64(seconds)?,
        Err(_) => humantime::parse_duration(text.trim())?,
    };
    anyhow::ensure!(duration <= LONGEST, "the longest is a day");
    Ok(duration)
}
