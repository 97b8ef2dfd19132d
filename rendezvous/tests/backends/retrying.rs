//! The retry loop, on simulated time.

use std::cell::Cell;
use std::time::{Duration, Instant};

use allhands_rendezvous::StoreErrorKind::{Denied, Invalid, TimedOut, Unavailable};
use allhands_rendezvous::{Backoff, StoreError, open, retry};

use crate::fails;
use crate::support::{PATIENCE, listen, reserve_port, silent_server};

#[test]
fn pauses_grow_from_the_first_to_the_longest_and_are_jittered() {
    let ms = Duration::from_millis;
    let mut backoff = Backoff::new(ms(8), ms(100));
    let pauses: Vec<_> = (0..50).map(|_| backoff.next_pause()).collect();
    assert!((ms(4)..=ms(8)).contains(&pauses[0]), "{pauses:?}");
    assert!(pauses[12..].iter().all(|pause| (ms(50)..=ms(100)).contains(pause)), "{pauses:?}");
    assert!(pauses[12..].iter().any(|pause| *pause != pauses[12]), "{pauses:?}");
}

#[tokio::test(start_paused = true)]
async fn a_lasting_error_is_not_retried() {
    for kind in [Denied, Invalid] {
        let calls = Cell::new(0);
        let attempt = || async {
            calls.set(calls.get() + 1);
            Err::<(), _>(StoreError::new(kind, "no"))
        };
        fails(retry(Instant::now() + PATIENCE, attempt).await, kind, &["no"]);
        assert_eq!(calls.get(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn pauses_start_short_and_grow_and_the_last_cause_is_kept() {
    let start = tokio::time::Instant::now();
    let mut times = Vec::new();
    let attempt = || {
        times.push(start.elapsed());
        std::future::ready(Err::<(), _>(StoreError::new(
            Unavailable,
            format!("fault #{}", times.len()),
        )))
    };
    let outcome = retry(Instant::now() + PATIENCE, attempt).await;
    fails(outcome, TimedOut, &[&format!("fault #{}", times.len())]);
    assert!(times[1] <= Duration::from_millis(2) && times.len() < 300, "{times:?}");
    assert!(
        times.windows(2).all(|pair| pair[1] - pair[0] <= Duration::from_millis(502)),
        "{times:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_hung_attempt_is_cut_off_and_a_slow_store_still_gets_through() {
    let calls = Cell::new(0);
    let attempt = || async {
        calls.set(calls.get() + 1);
        tokio::time::sleep(Duration::from_secs(15)).await;
        Ok(())
    };
    retry(Instant::now() + PATIENCE, attempt).await.unwrap();
    assert_eq!(calls.get(), 2);
}

#[tokio::test]
async fn a_silent_server_is_named_at_the_deadline() {
    let url = format!("tcp://{}", silent_server());
    let store = open(&url, None).unwrap();
    fails(retry(Instant::now(), || store.get("key")).await, TimedOut, &[&url, "did not answer"]);
}

#[tokio::test]
async fn a_wait_on_an_absent_server_gives_the_key_the_url_and_the_cause() {
    let (_port, address) = reserve_port();
    let url = format!("tcp://{address}");
    let outcome = open(&url, None).unwrap().wait(&["key"], Duration::from_millis(50)).await;
    fails(outcome, TimedOut, &["\"key\"", &url, "refused"]);
}

#[tokio::test]
async fn a_server_that_is_no_tcpstore_is_not_retried() {
    let address = listen(|mut stream| {
        std::io::Write::write_all(&mut stream, b"HTTP/1.1 400 Bad Request\r\n\r\n")?;
        std::io::copy(&mut stream, &mut std::io::sink()).map(drop)
    });
    let store = open(&format!("tcp://{address}"), None).unwrap();
    fails(store.wait(&["key"], PATIENCE).await, Invalid, &["not a PyTorch TCPStore"]);
}
