//! A TCP proxy, which can end connections in good order while both of their ends live.

use parking_lot::Mutex;
use socket2::SockRef;
use std::{
    io::{self, Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

pub struct Proxy {
    listener: TcpListener,
    state: Arc<Mutex<State>>,
}

struct State {
    target: Option<SocketAddr>,
    streams: Vec<TcpStream>,
}

impl Proxy {
    pub fn start(address: SocketAddr, target: SocketAddr) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        let state = Arc::new(Mutex::new(State { target: Some(target), streams: Vec::new() }));
        let proxy = Self { listener: listener.try_clone().unwrap(), state: state.clone() };
        thread::spawn(move || {
            while let Ok((client, _)) = listener.accept() {
                let mut state = state.lock();
                match state.target.and_then(|target| TcpStream::connect(target).ok()) {
                    Some(server) => {
                        pump(&client, &server);
                        pump(&server, &client);
                        state.streams.extend([client, server]);
                    }
                    None => pump_nothing(client),
                }
            }
        });
        proxy
    }

    /// Sends a FIN to both ends of every connection.
    pub fn hang_up(&self) {
        for stream in self.state.lock().streams.drain(..) {
            let _ = stream.shutdown(Shutdown::Write);
        }
    }

    /// From now on, accepts each connection only to end it.
    pub fn lose_target(&self) {
        self.state.lock().target = None;
    }

    /// From now on, refuses connections.
    pub fn stop_listening(&self) {
        SockRef::from(&self.listener).shutdown(Shutdown::Both).unwrap();
    }
}

/// Reads to the end even when it cannot write, since closing with bytes unread sends a reset.
fn pump(from: &TcpStream, to: &TcpStream) {
    let (mut from, mut to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(length @ 1..) = from.read(&mut buffer) {
            let _ = to.write_all(&buffer[..length]);
        }
        let _ = to.shutdown(Shutdown::Write);
    });
}

fn pump_nothing(mut client: TcpStream) {
    let _ = client.shutdown(Shutdown::Write);
    thread::spawn(move || io::copy(&mut client, &mut io::sink()));
}
