//! A relay in front of a server, which counts bytes and loses them on demand.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use super::*;

#[derive(Default)]
pub struct Proxy {
    /// While this is set, the next reply is lost with its connection.
    pub lose_reply: AtomicBool,
    /// While this is set, the next reply to a request sets `swallows`.
    pub last_reply: AtomicBool,
    /// While this is set, nothing reaches the server.
    pub swallows: AtomicBool,
    /// The bytes that have reached the server.
    pub bytes_in: AtomicU64,
    /// While this is set, every greeting is lost with its connection.
    pub loses_greetings: AtomicBool,
    pub has_lost_greeting: AtomicBool,
}

/// Copies whatever `passes`, until that says to hang up.
fn pump(mut from: TcpStream, mut to: TcpStream, passes: impl Fn(&[u8]) -> Option<bool>) {
    let mut bytes = [0; 1 << 16];
    while let Ok(count @ 1..) = from.read(&mut bytes)
        && let Some(passes) = passes(&bytes[..count])
        && (!passes || to.write_all(&bytes[..count]).is_ok())
    {}
    let _ = to.shutdown(Shutdown::Both);
}

/// Starts a server that has workers dial `address`, and gives its own port too.
pub fn start_behind(
    address: &str,
    builder: impl Fn() -> ServerBuilder,
    store: &MemoryStore,
) -> (Server, u16) {
    // Another test may take a free port first.
    let start = |_| {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let builder = builder().ports(port..=port).advertise(address);
        Some((builder.blocking().start(store.clone()).ok()?, port))
    };
    (0..10).find_map(start).unwrap()
}

impl Proxy {
    /// Starts a server that can be reached only through the proxy.
    pub fn before(builder: impl Fn() -> ServerBuilder, store: &MemoryStore) -> (Arc<Self>, Server) {
        let (front, proxy) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Self::default()));
        let address = front.local_addr().unwrap().to_string();
        let ((server, port), relay) = (start_behind(&address, builder, store), proxy.clone());
        thread::spawn(move || relay.forward(&front, port));
        (proxy, server)
    }

    fn forward(self: Arc<Self>, listener: &TcpListener, port: u16) {
        for near in listener.incoming() {
            let Ok(far) = TcpStream::connect(("127.0.0.1", port)) else { return };
            let (near, inward, outward) = (near.unwrap(), self.clone(), self.clone());
            let (from, to) = (near.try_clone().unwrap(), far.try_clone().unwrap());
            [&from, &to].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
            thread::spawn(move || {
                pump(from, to, |bytes| {
                    let count = bytes.len();
                    // A greeting gives the worker's whereabouts.
                    let is_greeting = bytes.windows(6).any(|it| it == b", pid ");
                    if is_greeting && inward.loses_greetings.load(SeqCst) {
                        inward.has_lost_greeting.store(true, SeqCst);
                        return None;
                    }
                    let passes = !inward.swallows.load(SeqCst);
                    inward.bytes_in.fetch_add(count as u64 * u64::from(passes), SeqCst);
                    Some(passes)
                })
            });
            thread::spawn(move || {
                pump(far, near, |bytes| {
                    // A heartbeat's echo is one byte.
                    let is_due = |flag: &AtomicBool| bytes.len() > 1 && flag.swap(false, SeqCst);
                    outward.swallows.fetch_or(is_due(&outward.last_reply), SeqCst);
                    (!is_due(&outward.lose_reply)).then_some(true)
                })
            });
        }
    }
}
