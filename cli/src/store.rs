//! `allhands store`: the HTTP store by itself.

use allhands::rendezvous::Server;
use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::ExitCode;
use tokio::signal::unix::{SignalKind, signal};

#[derive(clap::Args)]
#[command(
    after_help = "With ALLHANDS_SECRET set, only clients that have the same secret are served."
)]
pub struct Options {
    /// Where to listen: HOST:PORT, or a port on loopback. Port 0 takes any free one.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:29400", value_parser = address)]
    listen: SocketAddr,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    crate::runtime()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        allow_many_descriptors();
        let secret = crate::setting("ALLHANDS_SECRET");
        let server = serve(options.listen, secret.as_deref())?;
        if secret.is_none() && !options.listen.ip().is_loopback() {
            crate::say("whoever can reach this store can read and change it: set ALLHANDS_SECRET");
        }
        writeln!(io::stdout(), "{}", server.url())?;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        Ok(ExitCode::SUCCESS)
    })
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
