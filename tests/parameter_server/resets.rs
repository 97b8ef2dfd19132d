//! A firewall that resets connections, and refuses new ones for a while.

use std::net::{Ipv4Addr, SocketAddr};
use std::thread;

use allhands::ErrorKind::{Exited, Frozen};
use tokio::io::copy_bidirectional;
use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::Runtime;

use super::*;
use crate::proxy::start_behind;

/// A relay in front of a server. Its port stays bound while it refuses, so no other test gets it.
struct Firewall {
    reserved: TcpSocket,
    server: SocketAddr,
    relay: Option<Runtime>,
}

fn bind(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Firewall {
    fn before(builder: impl Fn() -> ServerBuilder) -> (Self, Job) {
        let (store, reserved) = (MemoryStore::new(), bind((Ipv4Addr::LOCALHOST, 0).into()));
        let address = reserved.local_addr().unwrap().to_string();
        let (server, port) = start_behind(&address, builder, &store);
        let mut firewall =
            Self { reserved, server: (Ipv4Addr::LOCALHOST, port).into(), relay: None };
        firewall.open();
        (firewall, Job { store, servers: vec![server] })
    }

    fn open(&mut self) {
        let (runtime, server) = (Runtime::new().unwrap(), self.server);
        let listener = {
            let _inside = runtime.enter();
            bind(self.reserved.local_addr().unwrap()).listen(64).unwrap()
        };
        runtime.spawn(async move {
            loop {
                let mut near = listener.accept().await.unwrap().0;
                let mut far = TcpStream::connect(server).await.unwrap();
                for stream in [&near, &far] {
                    socket2::SockRef::from(stream).set_linger(Some(Duration::ZERO)).unwrap();
                }
                tokio::spawn(async move { copy_bidirectional(&mut near, &mut far).await });
            }
        });
        self.relay = Some(runtime);
    }

    /// Resets both ends of every connection, and refuses new ones.
    fn close(&mut self) {
        self.relay = None;
    }
}

#[test]
fn a_reset_and_two_seconds_of_refusals_are_taken_for_neither_a_workers_nor_a_servers_exit() {
    let (mut firewall, job) = Firewall::before(|| server(0, 1, 2));
    let [mut busy, mut idle] = job.dense(&adder(Mode::Synchronous), 1);
    firewall.close();
    thread::scope(|scope| {
        scope.spawn(|| busy.push(0, &[1.0], 1.0).unwrap());
        thread::sleep(Duration::from_secs(2));
        firewall.open();
    });
    idle.push(0, &[2.0], 1.0).unwrap();
    assert_eq!(values(&idle, 1), [3.0]);
}

#[test]
fn refusals_that_last_for_the_liveness_timeout_make_each_end_give_the_other_up() {
    let (mut firewall, job) =
        Firewall::before(|| server(0, 1, 1).liveness_timeout(Duration::from_secs(3)));
    let [mut table] = job.dense(&adder(Mode::Synchronous), 1);
    firewall.close();
    fails(table.push(0, &[1.0], 1.0), Exited, "server 0");
    assert_eq!(fails(job.servers[0].finished(), Frozen, "worker 0").culprits(), [0]);
}
