//! Servers that misbehave on purpose, and where the real ones are. The group tests use this too.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, Type};

pub const PATIENCE: Duration = Duration::from_secs(60);

// The servers that .ci/services starts.
pub const HDFS: &str = "hdfs://tester@127.0.0.1:29000/allhands tests";
pub const WEBHDFS: &str = "webhdfs://tester@127.0.0.1:29870/allhands tests";
pub const REDIS: &str = "redis://:test-password@127.0.0.1:26379/1";
pub const SMALL_REDIS: &str = "127.0.0.1:26380";
pub const TCPSTORE: &str = "tcp://127.0.0.1:29400";
pub const S3: &str = "s3://allhands/allhands tests";
pub const MINIO: &str = "http://127.0.0.1:29100";
pub const AZURE: &str = "az://allhands/allhands tests";
/// The key of Azurite's account, which is "test-password" in base64.
pub const AZURITE_KEY: &str = "dGVzdC1wYXNzd29yZA==";

/// A static key and Azurite's endpoint, without which the client would look for a metadata service.
pub fn azure_variables(key: &str) -> [(&str, &str); 4] {
    [
        ("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:29200/tester"),
        ("AZURE_ALLOW_HTTP", "true"),
        ("AZURE_STORAGE_ACCOUNT_NAME", "tester"),
        ("AZURE_STORAGE_ACCOUNT_KEY", key),
    ]
}

/// Static keys and an endpoint, without which the client would look for a metadata service.
pub fn s3_variables<'a>(endpoint: &'a str, password: &'a str) -> Vec<(&'a str, &'a str)> {
    vec![
        ("AWS_ENDPOINT", endpoint),
        ("AWS_ALLOW_HTTP", "true"),
        ("AWS_ACCESS_KEY_ID", "test-key"),
        ("AWS_SECRET_ACCESS_KEY", password),
    ]
}

/// Runs the current test again in a child whose environment is `variables`, and asserts that it
/// passes. Returns true in that child, which then does the work.
pub fn in_child_with(variables: &[(&str, &str)]) -> bool {
    in_child_under(&[], variables)
}

/// The same, with the child started by the command `wrapper`.
pub fn in_child_under(wrapper: &[&str], variables: &[(&str, &str)]) -> bool {
    const MARK: &str = "STORE_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let test = thread::current().name().unwrap().to_owned();
    let program = std::env::current_exe().unwrap();
    let words = [wrapper, &[program.to_str().unwrap()]].concat();
    let mut child = Command::new(words[0]);
    child
        .args(&words[1..])
        .args([&test, "--exact", "--include-ignored"])
        .env_clear()
        .env(MARK, "1")
        .envs(variables.iter().copied());
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains(" 1 passed"), "{text}");
    false
}

/// Asserts that there is a thread called `name`, and that each such blocks the usual signals.
#[cfg(target_os = "linux")]
pub fn assert_blocks_signals(name: &str) {
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
    let masks: Vec<_> = threads
        .filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok())
        .filter(|status| status.starts_with(&format!("Name:\t{name}\n")))
        .map(|status| u64::from_str_radix(&status.split_once("SigBlk:\t").unwrap().1[..16], 16))
        .collect();
    assert!(!masks.is_empty(), "no thread is called {name}");
    // SIGHUP, SIGINT and SIGTERM.
    let usual = 1 | 1 << 1 | 1 << 14;
    assert!(masks.iter().all(|mask| mask.as_ref().unwrap() & usual == usual), "{masks:x?}");
}

/// A port that refuses connections, and that only a server told of it can take.
pub fn reserve_port() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    socket.set_reuse_address(true).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// Handles each connection on a thread of its own, until the process ends.
pub fn listen(handle: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, handle) = (listener.local_addr().unwrap(), Arc::new(handle));
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handle = handle.clone();
            thread::spawn(move || handle(stream));
        }
    });
    address
}

pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: HashMap<String, String>,
    pub body: Vec<u8>,
}

impl Request {
    pub fn read(stream: impl Read) -> io::Result<Self> {
        let mut reader = BufReader::new(stream);
        let lines =
            (&mut reader).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        let lines = lines.collect::<io::Result<Vec<_>>>()?;
        let mut words =
            lines.first().ok_or(io::ErrorKind::UnexpectedEof)?.split(' ').map(str::to_owned);
        let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
        let headers: HashMap<_, _> =
            headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
        let mut body =
            vec![0; headers.get("content-length").map_or(0, |length| length.parse().unwrap())];
        reader.read_exact(&mut body)?;
        Ok(Self { method: words.next().unwrap(), target: words.next().unwrap(), headers, body })
    }

    /// Passes the request on, and returns the whole reply.
    pub fn forward(&self, server: SocketAddr) -> Option<Vec<u8>> {
        let headers: String =
            self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("{} {} HTTP/1.0\r\n{headers}\r\n", self.method, self.target);
        exchange(server, &[head.as_bytes(), &self.body].concat()).ok()
    }
}

/// Sends `bytes`, and reads until the server closes the connection.
pub fn exchange(server: SocketAddr, bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(server)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(bytes)?;
    let mut reply = Vec::new();
    match stream.read_to_end(&mut reply) {
        // A server that refuses a request before reading all of it resets after its reply.
        Err(error) if error.kind() != io::ErrorKind::ConnectionReset => Err(error),
        _ => Ok(reply),
    }
}

pub fn reply(status: u16, body: impl AsRef<[u8]>) -> Option<Vec<u8>> {
    let head = format!("HTTP/1.0 {status} -\r\nContent-Length: {}\r\n\r\n", body.as_ref().len());
    Some([head.as_bytes(), body.as_ref()].concat())
}

/// An HTTP server that closes after each reply, and resets the connection in place of `None`.
pub fn mock(answer: impl Fn(Request) -> Option<Vec<u8>> + Send + Sync + 'static) -> SocketAddr {
    listen(move |mut stream| match answer(Request::read(&stream)?) {
        Some(bytes) => stream.write_all(&bytes),
        None => SockRef::from(&stream).set_linger(Some(Duration::ZERO)),
    })
}

/// A server that takes requests and never answers.
pub fn silent_server() -> SocketAddr {
    listen(|mut stream| io::copy(&mut stream, &mut io::sink()).map(drop))
}

/// As strict as Horovod's and Paddle's servers: two path segments, no decoding, no long poll, a
/// length on every PUT. Unless it `deletes`, it only pretends to.
pub fn plain_server(deletes: bool) -> SocketAddr {
    let values = Mutex::new(HashMap::new());
    mock(move |request| {
        let mut values = values.lock().unwrap();
        match &*request.method {
            _ if request.target.matches('/').count() != 2 => return reply(400, ""),
            "GET" => {
                return values
                    .get(&request.target)
                    .map_or(reply(404, ""), |value| reply(200, value));
            }
            "PUT" if request.headers.contains_key("content-length") => {
                drop(values.insert(request.target, request.body))
            }
            "DELETE" if deletes => drop(values.remove(&request.target)),
            "DELETE" => {}
            _ => return None,
        }
        reply(200, "")
    })
}

/// Stands before `server`, and spoils three requests in ten: with a 503, with a reset, or by
/// passing the request on and losing the reply. The first three writes meet one fault each.
pub fn unreliable(server: SocketAddr) -> SocketAddr {
    let state = Mutex::new((fastrand::Rng::with_seed(1), 0..3));
    mock(move |request| {
        let fault = {
            let (random, first_writes) = &mut *state.lock().unwrap();
            (request.method == "PUT")
                .then(|| first_writes.next())
                .flatten()
                .unwrap_or_else(|| random.u8(..10))
        };
        match fault {
            0 => reply(503, "busy"),
            1 => None,
            2 => request.forward(server).and(None),
            _ => request.forward(server),
        }
    })
}
