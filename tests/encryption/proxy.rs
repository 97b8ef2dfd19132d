//! A proxy through which alone a listener can be reached.

use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, Shutdown, SocketAddr, TcpListener, TcpStream},
    ops::RangeInclusive,
    sync::Arc,
    thread,
};

/// What goes before TLS, from the dialler and from the listener.
pub const PREAMBLES: [usize; 2] = [60 + 56, 74];

pub struct Proxy {
    pub address: SocketAddr,
    /// Never listens. It keeps the port for a listener that also allows reuse.
    reserved: Socket,
}

impl Proxy {
    /// Gives `serve` the dialler's and the listener's side of each connection, on a thread.
    pub fn start(serve: impl Fn([TcpStream; 2]) + Send + Sync + 'static) -> Self {
        let reserved = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        reserved.set_reuse_address(true).unwrap();
        reserved.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        let front = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let proxy = Self { address: front.local_addr().unwrap(), reserved };
        let (target, serve) = (proxy.target(), Arc::new(serve));
        thread::spawn(move || {
            for dialler in front.incoming().flatten() {
                let Ok(listener) = TcpStream::connect(target) else { continue };
                let (ends, serve) = ([dialler, listener], serve.clone());
                ends.iter().for_each(|end| drop(end.set_nodelay(true)));
                thread::spawn(move || serve(ends));
            }
        });
        proxy
    }

    /// Passes everything on, and keeps each direction of each connection: the dialler's first.
    pub fn recording() -> (Self, Capture) {
        let capture = Capture::default();
        let kept = capture.clone();
        let proxy = Self::start(move |ends| {
            let mut all = kept.lock();
            let index = all.len();
            all.push(Default::default());
            drop(all);
            both_ways(&ends, |way, mut from, mut to| {
                let mut bytes = vec![0; 1 << 16];
                while let count @ 1.. = from.read(&mut bytes)? {
                    kept.lock()[index][way].extend_from_slice(&bytes[..count]);
                    to.write_all(&bytes[..count])?;
                }
                Ok(())
            });
        });
        (proxy, capture)
    }

    /// Where the listener is to be.
    pub fn target(&self) -> SocketAddr {
        self.reserved.local_addr().unwrap().as_socket().unwrap()
    }

    pub fn ports(&self) -> RangeInclusive<u16> {
        self.target().port()..=self.target().port()
    }

    pub fn before(&self, builder: allhands::Builder) -> allhands::Builder {
        builder.ports(self.ports()).advertise(self.address.to_string())
    }
}

pub type Capture = Arc<Mutex<Vec<[Vec<u8>; 2]>>>;

/// Runs `pump` from the dialler (way 0) and from the listener (way 1), and passes on each one's end.
pub fn both_ways(
    ends: &[TcpStream; 2],
    pump: impl Fn(usize, &TcpStream, &TcpStream) -> io::Result<()> + Sync,
) {
    let run = |way: usize| {
        let _ = pump(way, &ends[way], &ends[1 - way]);
        let _ = ends[1 - way].shutdown(Shutdown::Write);
        // Closing with bytes unread would send a reset.
        let _ = io::copy(&mut &ends[way], &mut io::sink());
    };
    thread::scope(|scope| {
        scope.spawn(|| run(0));
        run(1);
    });
}

pub fn pass_preamble(way: usize, from: &TcpStream, mut to: &TcpStream) -> io::Result<()> {
    io::copy(&mut from.take(PREAMBLES[way] as u64), &mut to).map(drop)
}

/// One whole record of TLS.
pub fn read_record(mut from: impl Read) -> io::Result<Vec<u8>> {
    let mut record = vec![0; 5];
    from.read_exact(&mut record)?;
    record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
    from.read_exact(&mut record[5..]).map(|()| record)
}
