//! The `allhands` command: launch a job, serve a store, run benchmarks.

mod bench;
mod run;
mod store;

use clap::Parser;
use std::io::{self, Write};
use std::{env, fmt::Display, process::ExitCode};
use tracing_subscriber::filter::LevelFilter;

/// Launch a job, serve a store, or run benchmarks.
#[derive(Parser)]
#[command(name = "allhands", version)]
enum Command {
    /// Start a program as the ranks of a job, and watch over them.
    Run(run::Options),
    /// Serve the HTTP store until interrupted.
    Store(store::Options),
    /// Time collectives and check their results.
    Bench(bench::Options),
    /// Kill a launcher's ranks once it has died.
    #[command(hide = true)]
    Reaper,
}

fn main() -> ExitCode {
    // The library prints nothing by itself.
    let warnings = tracing_subscriber::fmt().with_max_level(LevelFilter::WARN).without_time();
    warnings.with_target(false).with_writer(io::stderr).log_internal_errors(false).init();
    let outcome = match Command::parse() {
        Command::Run(options) => run::main(&options),
        Command::Store(options) => store::main(&options),
        Command::Bench(options) => bench::main(&options),
        Command::Reaper => Ok(run::reaper::main()),
    };
    outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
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
