//! Records every packet that crosses the router.

use crate::support::network::Network;
use socket2::{Domain, Protocol, Socket, Type};
use std::{
    io::Read,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

pub struct Capture {
    is_over: Arc<AtomicBool>,
    reader: JoinHandle<Vec<u8>>,
}

impl Capture {
    pub fn start(network: &Network) -> Self {
        let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
        let open = || Socket::new(Domain::PACKET, Type::DGRAM, Some(every_protocol)).unwrap();
        let mut socket = network.on_router(open);
        socket.set_recv_buffer_size(8 << 20).unwrap();
        socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
        let is_over = Arc::new(AtomicBool::new(false));
        let may_stop = is_over.clone();
        let reader = thread::spawn(move || {
            let (mut all, mut packet) = (Vec::new(), vec![0; 1 << 17]);
            loop {
                match socket.read(&mut packet) {
                    Ok(length) => all.extend(&packet[..length]),
                    Err(_) if may_stop.load(SeqCst) => return all,
                    Err(_) => {}
                }
            }
        });
        Self { is_over, reader }
    }

    /// Ends the capture, and says whether it holds `data`. It must have seen at least `traffic` bytes.
    pub fn holds(self, data: &[u8], traffic: usize) -> bool {
        self.is_over.store(true, SeqCst);
        let all = self.reader.join().unwrap();
        assert!(all.len() >= traffic, "only {} bytes were captured", all.len());
        all.windows(data.len()).any(|window| window == data)
    }
}
