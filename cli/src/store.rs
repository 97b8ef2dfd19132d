//! `allhands store`: the HTTP store by itself.

use allhands::rendezvous::{Server, key_file};
use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
#[command(
    after_help = "It serves only clients that have its key: ALLHANDS_SECRET if that is set, and \
    otherwise the key in ~/.allhands-key."
)]
pub struct Options {
    /// Where to listen: HOST:PORT, or a port on loopback. Port 0 takes any free one.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:29400", value_parser = address)]
    listen: SocketAddr,
    /// Serve anyone who can reach the store. They can then disturb the forming of jobs, but not join them.
    #[arg(long)]
    open: bool,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    crate::runtime()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        allow_many_descriptors();
        let key = if options.open { None } else { Some(secret()?.map_or_else(home_key, Ok)?) };
        let server = serve(options.listen, key.as_deref())?;
        writeln!(io::stdout(), "{}", server.url())?;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// The value of `ALLHANDS_SECRET`, if it is set.
pub fn secret() -> Result<Option<String>> {
    Ok(allhands::internal::secret_from_env()?)
}

/// The key in the user's home folder, which is made on first use.
pub fn home_key() -> Result<String> {
    let key = key_file::in_home().and_then(|path| key_file::read_or_make(&path));
    key.context("the store has no key to keep strangers out, so set ALLHANDS_SECRET")
}

pub fn serve(address: SocketAddr, secret: Option<&str>) -> Result<Server> {
    Server::start(address, secret).with_context(|| format!("cannot serve a store on {address}"))
}

pub fn address(text: &str) -> Result<SocketAddr> {
    if let Ok(port) = text.trim().parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    let mut found = text.trim().to_socket_addrs().context("expected HOST:PORT, or a port")?;
    found.next().context("the host has no address")
}

/// Every rank costs a few descriptors, and the usual soft limit is only 1,024.
pub fn allow_many_descriptors() {
    // Not the hard limit itself: that can be a billion, and some programs loop over the range.
    const ENOUGH: u64 = 65_536;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(ENOUGH, |maximum| maximum.min(ENOUGH));
    if current.is_some_and(|current| current < wanted) {
        // If this is refused, whatever runs out of descriptors will say so.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}
