//! How the TCPStore client greets servers that are old, slow or gone.

use std::io::{self, Read, Write};
use std::sync::mpsc;

use allhands_rendezvous::StoreErrorKind::{Denied, Invalid, Unavailable};
use allhands_rendezvous::open;

use crate::fails;
use crate::support::{PATIENCE, listen};

fn take<const N: usize>(mut stream: impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).map(|()| bytes)
}

#[tokio::test]
async fn a_server_from_before_pytorch_2_2_is_named_and_never_sent_a_key() {
    let (lengths, sent) = mpsc::channel();
    // There, 0 sets a key and 6 counts the keys.
    let address = listen(move |mut stream| match take(&stream)? {
        [0] => take(&stream).map(|length| lengths.send(u64::from_le_bytes(length)).unwrap()),
        [6] => stream.write_all(&3i64.to_le_bytes()),
        _ => Ok(()),
    });
    let store = open(&format!("tcp://{address}"), None).unwrap();
    let words = ["PyTorch 2.2", "ALLHANDS_STORE"];
    fails(store.set("key", b"1").await, Invalid, &words);
    fails(store.delete("key").await, Invalid, &words);
    fails(store.wait(&["key"], PATIENCE).await, Invalid, &words);
    assert_eq!(sent.try_recv().ok(), None);
}

#[tokio::test]
async fn a_current_server_that_is_slow_to_answer_is_not_taken_for_an_old_one() {
    let address = listen(|mut stream| match take(&stream)? {
        [0, 0xCE, 0xF7, 0x85, 0x3C, 7] => {
            // Only once the client has lost patience.
            io::copy(&mut stream, &mut io::sink())?;
            stream.write_all(&3i64.to_le_bytes())
        }
        [0, 0xCE, 0xF7, 0x85, 0x3C, 5] => {
            stream.write_all(&[1])?;
            io::copy(&mut stream, &mut io::sink()).map(drop)
        }
        _ => Ok(()),
    });
    assert_eq!(open(&format!("tcp://{address}"), None).unwrap().get("key").await.unwrap(), None);
}

#[tokio::test]
async fn a_server_that_takes_only_tls_is_named_at_once() {
    // PyTorch 2.16 answers these four bytes to a request in the clear, and closes.
    let address =
        listen(|mut stream| take::<6>(&stream).and_then(|_| stream.write_all(b"RSL\x7F")));
    let store = open(&format!("tcp://{address}"), None).unwrap();
    fails(store.wait(&["key"], PATIENCE).await, Denied, &["TORCH_TCPSTORE_TLS", "ALLHANDS_STORE"]);
}

#[tokio::test]
async fn a_proxy_with_no_server_behind_it_yet_is_a_passing_fault() {
    let store = open(&format!("tcp://{}", listen(|_| Ok(()))), None).unwrap();
    fails(store.get("key").await, Unavailable, &[]);
}
